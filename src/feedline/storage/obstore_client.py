"""Single requests through obstore. Its errors quote whole URLs and replies, so none of them leaves this file."""

import base64
import os
import pickle
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote, urlsplit

_MOST_STORES = 256  # each presigned URL needs one of its own
_LISTING_RETRIES = 3  # of one page; obstore alone can ask for a page again
_STATUS = re.compile(r"status code: ((\d{3})[A-Za-z ]*)")
_SERVICE_CODE = re.compile(r"<Code>(\w{1,40})</Code>")
_URL = re.compile(r"\w+://\S+")
_SECRET_NAME = re.compile(r"key|secret|token|password|account|signature|authorization", re.IGNORECASE)

Verb = Literal["head", "get", "put", "list", "list level"]
FailureKind = Literal["missing", "denied", "refused", "no ranges", "past the end", "options", "unreachable", "passing"]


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


class ObjectInfo(NamedTuple):
    path: str
    size: int
    version: str


class Response(NamedTuple):
    entries: list[ObjectInfo]
    data: bytes | memoryview = b""


class FailedRequest(NamedTuple):
    trouble: FailureKind
    reason: str


class _State:
    stores: dict[tuple[str, str, bool], Any] = {}  # noqa: RUF012  (a forked process must never drop these)
    lock = threading.Lock()
    has_started = False


def has_started() -> bool:
    return _State.has_started


def _perform_here(request: Request) -> Response | FailedRequest:
    try:
        store = _store_for(request)
    except ImportError:
        return FailedRequest("options", "obstore is not installed; run pip install 'feedline[cloud]'")
    except BaseException as error:
        if not isinstance(error, Exception) and not _is_panic(error):
            raise
        return FailedRequest("options", f"{_summary(error, request)}; check the URL and storage_options")
    try:
        return _ask(store, request)
    except Exception as error:
        return _refusal(error, request)
    except BaseException as error:
        if not _is_panic(error):
            raise
        fix = "check the endpoint, the region and the credentials for a stray newline or space, or a missing https://"
        return FailedRequest("options", f"obstore cannot make the request ({_summary(error, request)}); {fix}")


def _is_panic(error: BaseException) -> bool:
    """Rust's, which is no `Exception` and cannot be imported."""
    return type(error).__name__ == "PanicException"


def _ask(store: Any, request: Request) -> Response:
    if request.verb == "head":
        return Response([_entry(store.head(request.path))])
    if request.verb == "put":
        store.put(request.path, request.data, use_multipart=False)
        return Response([])
    if request.verb == "get":
        result = store.get(request.path, options={"range": request.span} if request.span else {})
        return Response([_entry(result.meta)], memoryview(result.bytes()).toreadonly())
    if request.verb == "list level":
        return Response([_entry(meta) for meta in store.list_with_delimiter(request.path or None)["objects"]])
    entries: list[ObjectInfo] = []
    offset = request.between[0][:-1].rstrip("./") if request.between else None
    for page in store.list(request.path or None, offset=offset or None, chunk_size=1000):
        entries += map(_entry, page)
        if request.between and entries and entries[-1].path >= request.between[1]:
            break
    return Response(entries)


def _entry(meta: Mapping[str, Any]) -> ObjectInfo:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')  # listings and replies differ in their quotes
    return ObjectInfo(meta["path"], meta["size"], tag or str(int(meta["last_modified"].timestamp()) or ""))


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


def _refusal(error: Exception, request: Request) -> FailedRequest:
    text = str(error)
    if status := _STATUS.search(text):
        code, named = int(status[2]), _SERVICE_CODE.search(text)
        reason = f"the server answered {status[1].strip()}" + (f" ({named[1]})" if named else "")
        if code >= 500 or code in (408, 429) or (named and named[1] == "RequestTimeout"):
            return FailedRequest("passing", reason)
        troubles: dict[int, FailureKind] = {401: "denied", 403: "denied", 404: "missing", 416: "past the end"}
        return FailedRequest(troubles.get(code, "refused"), reason)
    if "RangeNotSupported" in text or "NotPartial" in text:
        return FailedRequest("no ranges", "the server ignores Range requests")
    if "UnexpectedRange" in text:
        return FailedRequest("past the end", "the server sent other bytes than were asked for")
    if "kind: Connect" in text or "ConnectError" in text:
        why = "its certificate is not trusted" if "InvalidCertificate" in text else "no connection could be made"
        return FailedRequest("unreachable", why)
    if "TimedOut" in text or "kind: Timeout" in text:
        return FailedRequest("passing", "the server stalled")
    if "HttpError" in text and "BadScheme" not in text:
        return FailedRequest("passing", "the connection was cut")
    return FailedRequest("refused", _summary(error, request))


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


_START = (
    "import sys; sys.path[:] = sys.argv[2:]; from feedline.storage.obstore_client import serve; serve(int(sys.argv[1]))"
)


class _Relay:
    """Each request under way has a connection of its own. The process ends when this one does, however it ends."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.door: socket.socket | None = None  # through which new connections are passed
        self.process: subprocess.Popen[bytes] | None = None
        self.idle: list[Connection] = []

    def ask(self, request: Request) -> Response | FailedRequest:
        try:
            message = pickle.dumps(request)
        except Exception as error:
            why = f"storage_options cannot be pickled for a worker process ({type(error).__name__})"
            return FailedRequest("options", f"{why}; define its credential_provider at a module's top level")
        try:
            connection = self._connection()
            connection.send_bytes(message)
            answer: Response | FailedRequest = connection.recv()
        except (EOFError, OSError):
            return FailedRequest("passing", "the process that makes the requests has ended")
        self.idle.append(connection)
        return answer

    def _connection(self) -> Connection:
        with self.lock:
            if self.door is None or self.process is None or self.process.poll() is not None:
                self.idle.clear()
                self.door, theirs = _pair()
                with theirs:
                    command = [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path]
                    self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
            if self.idle:
                return self.idle.pop()
            ours, theirs = _pair()
            with theirs:
                socket.send_fds(self.door, [b"+"], [theirs.fileno()])
            return Connection(ours.detach())


_relay: _Relay | None = None


def perform(request: Request) -> Response | FailedRequest:
    return _perform_here(request) if _relay is None else _relay.ask(request)


def serve(descriptor: int) -> None:
    door = socket.socket(fileno=descriptor)
    while passed := socket.recv_fds(door, 1, 1)[1]:
        threading.Thread(target=_answer, args=(Connection(passed[0]),), daemon=True).start()
    os._exit(0)


def _answer(connection: Connection) -> None:
    with connection:
        while True:
            try:
                message = connection.recv_bytes()
                connection.send(_answer_to(message))
            except (EOFError, OSError):
                return


def _answer_to(message: bytes) -> Response | FailedRequest:
    try:
        request = pickle.loads(message)
    except (AttributeError, ImportError) as error:
        return FailedRequest("options", f"{error}; define the credential_provider in a module that can be imported")
    answer = _perform_here(request)
    return answer._replace(data=bytes(answer.data)) if isinstance(answer, Response) else answer


def _pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ends


def _after_fork() -> None:
    global _relay
    if _relay is not None and _relay.door is not None:
        _relay.door.close()
    if has_started() or "obstore" in sys.modules:  # the user's own code may have used it
        _relay = _Relay()


os.register_at_fork(after_in_child=_after_fork)
