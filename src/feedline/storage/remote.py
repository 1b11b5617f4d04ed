"""Objects in buckets and on web servers: requests are repeated while that may help, and replies are checked."""

import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from feedline.errors import ConfigError
from feedline.storage import relay
from feedline.storage.client import Entry, Refusal, Reply, Request, Trouble, Verb
from feedline.storage.objects import Object, StorageError, changed, check_address, is_web, shown
from feedline.storage.settings import Settings

_BUCKET_SCHEMES = "s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl"
_FIRST_CONTACT_ATTEMPTS = 4  # a server that has never answered is more likely a wrong address than an outage
_REMEDIES: dict[Trouble, str] = {
    "missing": "check the name, and that nothing deletes the data while it is read",
    "denied": "check the credentials in the environment or in storage_options, and that they have not expired",
    "refused": "check the URL, and the endpoint and region in the environment or in storage_options",
    "no ranges": "serve the files from one that honours them, such as nginx or any S3 server, or copy them to a disk",
    "past the end": "check the server, and any proxy on the way",
    "unreachable": (
        "check the address, the endpoint and the network, and that a bucket has credentials (a public one needs "
        "storage_options={'skip_signature': True})"
    ),
    "passing": "check the server, or allow more time with storage_options['retry_config']",
}


class Remote:
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._settings = Settings(storage_options)
        self._has_answered = False

    def head(self, address: str) -> Object | None:
        # A presigned URL is good for GET alone, and some web servers know no HEAD.
        answer = None if is_web(address) and "?" in address else self._ask("head", address)
        if answer is None or (is_web(address) and _is(answer, "denied", "refused")):
            answer = self._ask("get", address, span=(0, 1))
        if _is(answer, "missing"):
            return None
        return self._object(address, _granted(answer, "find", address).entries[0])

    def listing(self, folder: str, is_deep: bool, between: tuple[str, str] | None = None) -> list[Object]:
        """The objects under a bucket's folder. `between` are two addresses beyond which none are needed."""
        paths = None if between is None else (_split(between[0])[1], _split(between[1])[1])
        answer = self._ask("list" if is_deep else "list level", folder, between=paths)
        bucket = "/".join(folder.split("/")[:3])
        return [self._object(f"{bucket}/{entry.path}", entry) for entry in _granted(answer, "list", folder).entries]

    def read(self, source: Object, start: int, stop: int, quit: threading.Event | None = None) -> bytes | memoryview:
        span = None if stop - start == source.size else (start, stop)
        answer = self._ask("get", source.address, quit, span=span)
        if _is(answer, "past the end") and (now := self.head(source.address)) and now != source:
            raise changed(source, now.size, now.version)
        (entry,), data = _granted(answer, "read", source.address)
        if (entry.size, entry.version) != (source.size, source.version):
            raise changed(source, entry.size, entry.version)
        return data

    def get(self, address: str) -> bytes | None:
        answer = self._ask("get", address)
        return None if _is(answer, "missing") else bytes(_granted(answer, "read", address).data)

    def put(self, address: str, data: bytes) -> None:
        _granted(self._ask("put", address, data=bytes(data)), "write", address)

    def _object(self, address: str, entry: Entry) -> Object:
        return Object(shown(address), entry.size, entry.version, address, self._settings.endpoint(_scheme(address)))

    def _ask(self, verb: Verb, address: str, quit: threading.Event | None = None, **details: Any) -> Reply | Refusal:
        check_address(address)
        options = self._settings.options(_scheme(address))
        request = Request(verb, *_split(address), options, self._settings.name, **details)
        began, pauses, attempts = time.monotonic(), self._settings.pauses(), 0
        while True:
            answer, attempts = _whole(relay.perform(request), request), attempts + 1
            self._has_answered |= not _is(answer, "unreachable")
            if isinstance(answer, Reply) or not _is(answer, "passing", "unreachable"):
                return answer
            pause, spent = next(pauses, None), time.monotonic() - began
            is_hopeless = not self._has_answered and attempts >= _FIRST_CONTACT_ATTEMPTS
            if pause is None or is_hopeless or spent + pause > self._settings.patience:
                return answer._replace(reason=f"{answer.reason} ({attempts} attempt(s) in {spent:.0f} s)")
            if (quit or threading.Event()).wait(pause):
                return answer


def _whole(answer: Reply | Refusal, request: Request) -> Reply | Refusal:
    """A body that ends with its connection, or a range whose length is wrong, looks complete to obstore."""
    if isinstance(answer, Reply) and request.verb == "get":
        size = answer.entries[0].size
        start, stop = request.span or (0, size)
        if len(answer.data) != min(stop, size) - start:
            return Refusal("passing", "the reply had the wrong length")
    return answer


def _is(answer: Reply | Refusal, *troubles: Trouble) -> bool:
    return isinstance(answer, Refusal) and answer.trouble in troubles


def _granted(answer: Reply | Refusal, verb: str, address: str) -> Reply:
    if isinstance(answer, Reply):
        return answer
    if answer.trouble == "options":
        raise ConfigError(f"Cannot {verb} {shown(address)}: {answer.reason}.")
    raise StorageError(f"Cannot {verb} {shown(address)}: {answer.reason}; {_REMEDIES[answer.trouble]}.")


def _scheme(address: str) -> str:
    scheme = address.partition("://")[0].lower()
    if scheme not in _BUCKET_SCHEMES and not is_web(address):
        raise ConfigError(f"{scheme}:// is not a kind of storage; use a path, s3://, gs://, az:// or https://.")
    return scheme


def _split(address: str) -> tuple[str, str]:
    """What obstore makes a store from, and the path within that store."""
    rest, mark, query = address.partition("?") if is_web(address) else (address, "", "")
    host, _, path = rest.partition("://")[2].partition("/")
    base = f"{_scheme(address)}://{host}"
    if not is_web(address):
        return base, path
    if query or "%2f" in path.lower() or "//" in path:  # these must reach the server just as they were written
        return f"{base}/{path}{mark}{query}", ""
    return base, unquote(path)
