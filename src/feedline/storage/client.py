"""Single requests through obstore. Its errors quote whole URLs and replies, so none of them leaves this file."""

import base64
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

_MOST_STORES = 256  # each presigned URL needs one of its own
_LISTING_RETRIES = 3  # of one page; obstore alone can ask for a page again
_STATUS = re.compile(r"status code: ((\d{3})[A-Za-z ]*)")
_SERVICE_CODE = re.compile(r"<Code>(\w{1,40})</Code>")
_URL = re.compile(r"\w+://\S+")
_SECRET_NAME = re.compile(r"key|secret|token|password|account|signature|authorization", re.IGNORECASE)

Verb = Literal["head", "get", "put", "list", "list level"]
Trouble = Literal["missing", "denied", "refused", "no ranges", "past the end", "options", "unreachable", "passing"]


@dataclass(frozen=True)
class Request:
    verb: Verb
    base: str = field(repr=False)  # a bucket, or a web server and a query
    path: str
    options: Mapping[str, Any] = field(repr=False)
    options_name: str  # equal for equal options
    span: tuple[int, int] | None = None
    data: bytes = field(default=b"", repr=False)
    between: tuple[str, str] | None = None  # a listing may leave out the paths beyond these


class Entry(NamedTuple):
    path: str
    size: int
    version: str


class Reply(NamedTuple):
    entries: list[Entry]
    data: bytes | memoryview = b""


class Refusal(NamedTuple):
    trouble: Trouble
    reason: str


class _State:
    stores: dict[tuple[str, str, bool], Any] = {}  # noqa: RUF012  (a forked process must never drop these)
    lock = threading.Lock()
    has_started = False


def has_started() -> bool:
    return _State.has_started


def perform(request: Request) -> Reply | Refusal:
    try:
        store = _store_for(request)
    except ImportError:
        return Refusal("options", "obstore is not installed; run pip install 'feedline[cloud]'")
    except BaseException as error:
        if not isinstance(error, Exception) and not _is_panic(error):
            raise
        return Refusal("options", f"{_summary(error, request)}; check the URL and storage_options")
    try:
        return _ask(store, request)
    except Exception as error:
        return _refusal(error, request)
    except BaseException as error:
        if not _is_panic(error):
            raise
        fix = "check the endpoint, the region and the credentials for a stray newline or space, or a missing https://"
        return Refusal("options", f"obstore cannot make the request ({_summary(error, request)}); {fix}")


def _is_panic(error: BaseException) -> bool:
    """Rust's, which is no `Exception` and cannot be imported."""
    return type(error).__name__ == "PanicException"


def _ask(store: Any, request: Request) -> Reply:
    if request.verb == "head":
        return Reply([_entry(store.head(request.path))])
    if request.verb == "put":
        store.put(request.path, request.data, use_multipart=False)
        return Reply([])
    if request.verb == "get":
        result = store.get(request.path, options={"range": request.span} if request.span else {})
        return Reply([_entry(result.meta)], memoryview(result.bytes()).toreadonly())
    if request.verb == "list level":
        return Reply([_entry(meta) for meta in store.list_with_delimiter(request.path or None)["objects"]])
    entries: list[Entry] = []
    offset = request.between[0][:-1].rstrip("./") if request.between else None
    for page in store.list(request.path or None, offset=offset or None, chunk_size=1000):
        entries += map(_entry, page)
        if request.between and entries and entries[-1].path >= request.between[1]:
            break
    return Reply(entries)


def _entry(meta: Mapping[str, Any]) -> Entry:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')  # listings and replies differ in their quotes
    return Entry(meta["path"], meta["size"], tag or str(int(meta["last_modified"].timestamp()) or ""))


def _store_for(request: Request) -> Any:
    name = request.options_name, request.base, request.verb.startswith("list")
    with _State.lock:
        store = _State.stores.pop(name, None) or _new_store(request, _LISTING_RETRIES if name[2] else 0)
        _State.stores[name] = store
        if len(_State.stores) > _MOST_STORES:
            del _State.stores[next(iter(_State.stores))]
        return store


def _new_store(request: Request, retries: int) -> Any:
    _State.has_started = True
    import obstore.store

    options = dict(request.options)
    client: Any = {"read_timeout": "20s", "timeout": "5min", **options.pop("client_options")}
    retry: Any = {"max_retries": retries}
    if not request.base.startswith(("http://", "https://")):
        return obstore.store.from_url(request.base, client_options=client, retry_config=retry, **options)
    parts = urlsplit(request.base)
    if parts.username is not None:  # which obstore would not send
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        client["default_headers"] = {"Authorization": f"Basic {login}", **client.get("default_headers", {})}
    client.setdefault("allow_http", parts.scheme == "http")
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return obstore.store.HTTPStore(url, client_options=client, retry_config=retry)


def _refusal(error: Exception, request: Request) -> Refusal:
    text = str(error)
    if status := _STATUS.search(text):
        code, named = int(status[2]), _SERVICE_CODE.search(text)
        reason = f"the server answered {status[1].strip()}" + (f" ({named[1]})" if named else "")
        if code >= 500 or code in (408, 429) or (named and named[1] == "RequestTimeout"):
            return Refusal("passing", reason)
        troubles: dict[int, Trouble] = {401: "denied", 403: "denied", 404: "missing", 416: "past the end"}
        return Refusal(troubles.get(code, "refused"), reason)
    if "RangeNotSupported" in text or "NotPartial" in text:
        return Refusal("no ranges", "the server ignores Range requests")
    if "UnexpectedRange" in text:
        return Refusal("past the end", "the server sent other bytes than were asked for")
    if "kind: Connect" in text or "ConnectError" in text:
        why = "its certificate is not trusted" if "InvalidCertificate" in text else "no connection could be made"
        return Refusal("unreachable", why)
    if "TimedOut" in text or "kind: Timeout" in text:
        return Refusal("passing", "the server stalled")
    if "HttpError" in text and "BadScheme" not in text:
        return Refusal("passing", "the connection was cut")
    return Refusal("refused", _summary(error, request))


def _summary(error: BaseException, request: Request) -> str:
    text = _URL.sub("the URL", str(error).partition("\n")[0])
    for secret in sorted(_secrets({**os.environ, **request.options}), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text[:300].rstrip(".") or type(error).__name__


def _secrets(settings: Mapping[str, Any]) -> list[str]:
    found = []
    for name, value in settings.items():
        if isinstance(value, Mapping):
            found += _secrets(value)
        elif _SECRET_NAME.search(str(name)) and len(str(value)) > 5:
            found.append(str(value))
    return found
