"""A request to a bucket or a web server, what can come of it, and what a server's error reply means."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Verb = Literal["head", "get", "put", "list", "list level"]
FailureKind = Literal[
    "missing",
    "denied",
    "no credentials",
    "wrong clock",
    "archived",
    "refused",
    "no ranges",
    "past the end",
    "options",
    "unreachable",
    "transient",
    "throttled",
]

TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "20s", "timeout": "5min"}  # These are the defaults.

_SERVICE_CODE = re.compile(r"<Code>(\w{1,40})</Code>")
_BY_STATUS: dict[int, FailureKind] = {
    401: "denied",
    403: "denied",
    404: "missing",
    408: "transient",
    416: "past the end",
    429: "throttled",
}
# The clouds send these codes with a status that suggests another cause.
_BY_SERVICE_CODE: dict[str, FailureKind] = {
    "ExpiredToken": "denied",
    "InvalidToken": "denied",
    "TokenRefreshRequired": "denied",
    "InvalidAuthenticationInfo": "denied",
    "AuthenticationRequired": "denied",
    "RequestTimeTooSkewed": "wrong clock",
    "InvalidObjectState": "archived",
    "BlobArchived": "archived",
    "BlobBeingRehydrated": "archived",
    "RequestTimeout": "transient",
    "SlowDown": "throttled",
    "ServerBusy": "throttled",
}


@dataclass(frozen=True)
class Request:
    verb: Verb
    base: str = field(repr=False)  # This is a bucket or a web server, or a whole URL that must be sent as it is.
    path: str
    options: Mapping[str, Any] = field(repr=False)
    options_id: str  # Requests with the same id have the same options, so they can share a store.
    byte_range: tuple[int, int] | None = None
    data: bytes = field(default=b"", repr=False)
    between: tuple[str, str] | None = None  # A listing may leave out the paths that are not between these.
    is_checked: bool = False  # The caller checks the reply's version, so an earlier redirect may be used again.


class ObjectInfo(NamedTuple):
    path: str
    size: int
    version: str


class Response(NamedTuple):
    objects: list[ObjectInfo]
    data: bytes | memoryview = b""


class FailedRequest(NamedTuple):
    kind: FailureKind
    reason: str
    retry_after: float = 0  # The server asked for a pause of this many seconds.


Answer = Response | FailedRequest

NO_RANGES = FailedRequest("no ranges", "the server ignores Range requests")
OTHER_BYTES = FailedRequest("past the end", "the server sent other bytes than were asked for")
NO_CONNECTION = FailedRequest("unreachable", "no connection could be made")
UNTRUSTED = FailedRequest("unreachable", "its certificate is not trusted")
STALLED = FailedRequest("transient", "the server stalled")
CUT = FailedRequest("transient", "the connection was cut")


def failed_with(answer: Answer, *kinds: FailureKind) -> bool:
    return isinstance(answer, FailedRequest) and answer.kind in kinds


def error_reply(status: int, phrase: str, body: str, retry_after: float = 0) -> FailedRequest:
    """Class an error reply by its cause. Of its body, which may quote credentials, only the service's code is kept."""
    named = _SERVICE_CODE.search(body)
    kind = _BY_SERVICE_CODE.get(named[1] if named else "") or _BY_STATUS.get(status)
    if kind is None:
        kind = "refused" if status < 500 else "throttled" if retry_after else "transient"
    reason = f"the server answered {status} {phrase}".strip() + (f" ({named[1]})" if named else "")
    return FailedRequest(kind, reason, retry_after)


def version_of(tag: str | None, modified: float) -> str:
    """Return the ETag, which listings and reads quote differently, or else the time of the last change."""
    return (tag or "").removeprefix("W/").strip('"') or str(int(modified) or "")
