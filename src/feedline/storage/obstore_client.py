"""Makes single requests through obstore. No other file depends on that library.

obstore has no error types for most failures, so this file matches the texts of its errors, and
tests/storage/test_obstore_client.py fails when they change. Those texts quote whole URLs and responses, which may hold
credentials, so no error of obstore's leaves this file.

obstore hangs in a process that was forked after its first use. Such a process starts a fresh one, the relay, which
makes the requests for it.
"""

import base64
import contextlib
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

_MAX_STORES = 256  # Each presigned URL needs a store of its own.
_LISTING_RETRIES = 3  # Only obstore can ask again for one page of a listing, so it does these retries.
_STATUS = re.compile(r"status code: ((\d{3})[A-Za-z ]*)")
_SERVICE_CODE = re.compile(r"<Code>(\w{1,40})</Code>")
_URL = re.compile(r"\w+://\S+")
_SECRET_NAME = re.compile(r"key|secret|token|password|account|signature|authorization", re.IGNORECASE)
_RELAY_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from feedline.storage.obstore_client import serve; serve(int(sys.argv[1]))"
)

Verb = Literal["head", "get", "put", "list", "list level"]
FailureKind = Literal[
    "missing", "denied", "refused", "no ranges", "past the end", "options", "unreachable", "transient"
]


@dataclass(frozen=True)
class Request:
    verb: Verb
    base: str = field(repr=False)  # This is a bucket, or a web server with a query.
    path: str
    options: Mapping[str, Any] = field(repr=False)
    options_id: str  # Requests with the same id have the same options, so they can share a store.
    byte_range: tuple[int, int] | None = None
    data: bytes = field(default=b"", repr=False)
    between: tuple[str, str] | None = None  # A listing may leave out the paths that are not between these.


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


# A forked process must never drop these stores, since that would call into obstore.
_stores: dict[tuple[str, str, bool], Any] = {}
_stores_lock = threading.Lock()
_relay: "_Relay | None" = None


def perform(request: Request) -> Response | FailedRequest:
    return _perform_here(request) if _relay is None else _relay.perform(request)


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
        return _send(store, request)
    except Exception as error:
        return _classify(error, request)
    except BaseException as error:
        if not _is_panic(error):
            raise
        fix = "check the endpoint, the region and the credentials for a stray newline or space, or a missing https://"
        return FailedRequest("options", f"obstore cannot make the request ({_summary(error, request)}); {fix}")


def _is_panic(error: BaseException) -> bool:
    """Tell whether Rust panicked. That error is not an `Exception`, and its class cannot be imported."""
    return type(error).__name__ == "PanicException"


def _send(store: Any, request: Request) -> Response:
    if request.verb == "head":
        return Response([_object_info(store.head(request.path))])
    if request.verb == "put":
        store.put(request.path, request.data, use_multipart=False)
        return Response([])
    if request.verb == "get":
        result = store.get(request.path, options={"range": request.byte_range} if request.byte_range else {})
        return Response([_object_info(result.meta)], memoryview(result.bytes()).toreadonly())
    if request.verb == "list level":
        return Response([_object_info(meta) for meta in store.list_with_delimiter(request.path or None)["objects"]])
    objects: list[ObjectInfo] = []
    offset = request.between[0][:-1].rstrip("./") if request.between else None
    for page in store.list(request.path or None, offset=offset or None, chunk_size=1000):
        objects += map(_object_info, page)
        if request.between and objects and objects[-1].path >= request.between[1]:
            break
    return Response(objects)


def _object_info(meta: Mapping[str, Any]) -> ObjectInfo:
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')  # Listings and reads quote the ETag differently.
    return ObjectInfo(meta["path"], meta["size"], tag or str(int(meta["last_modified"].timestamp()) or ""))


def _store_for(request: Request) -> Any:
    """Return a store for the request. The most recently used stores are kept, with their connections."""
    is_listing = request.verb.startswith("list")
    name = request.options_id, request.base, is_listing
    with _stores_lock:
        store = _stores.pop(name, None) or _new_store(request, _LISTING_RETRIES if is_listing else 0)
        _stores[name] = store
        if len(_stores) > _MAX_STORES:
            del _stores[next(iter(_stores))]
        return store


def _new_store(request: Request, retries: int) -> Any:
    import obstore.store

    options = dict(request.options)
    client: Any = {"read_timeout": "20s", "timeout": "5min", **options.pop("client_options")}
    retry: Any = {"max_retries": retries}
    if not request.base.startswith(("http://", "https://")):
        return obstore.store.from_url(request.base, client_options=client, retry_config=retry, **options)
    parts = urlsplit(request.base)
    if parts.username is not None:  # obstore would not send a login that is part of the URL.
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        client["default_headers"] = {"Authorization": f"Basic {login}", **client.get("default_headers", {})}
    client.setdefault("allow_http", parts.scheme == "http")
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return obstore.store.HTTPStore(url, client_options=client, retry_config=retry)


def _classify(error: Exception, request: Request) -> FailedRequest:
    text = str(error)
    if status := _STATUS.search(text):
        code, named = int(status[2]), _SERVICE_CODE.search(text)
        reason = f"the server answered {status[1].strip()}" + (f" ({named[1]})" if named else "")
        if code >= 500 or code in (408, 429) or (named and named[1] == "RequestTimeout"):
            return FailedRequest("transient", reason)
        kinds: dict[int, FailureKind] = {401: "denied", 403: "denied", 404: "missing", 416: "past the end"}
        return FailedRequest(kinds.get(code, "refused"), reason)
    if "RangeNotSupported" in text or "NotPartial" in text:
        return FailedRequest("no ranges", "the server ignores Range requests")
    if "UnexpectedRange" in text:
        return FailedRequest("past the end", "the server sent other bytes than were asked for")
    if "kind: Connect" in text or "ConnectError" in text:
        why = "its certificate is not trusted" if "InvalidCertificate" in text else "no connection could be made"
        return FailedRequest("unreachable", why)
    if "TimedOut" in text or "kind: Timeout" in text:
        return FailedRequest("transient", "the server stalled")
    if "HttpError" in text and "BadScheme" not in text:
        return FailedRequest("transient", "the connection was cut")
    return FailedRequest("refused", _summary(error, request))


def _summary(error: BaseException, request: Request) -> str:
    """Return the first line of an error, without URLs and secrets."""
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


class _Relay:
    """Has another process make the requests, each over a connection of its own.

    That process ends when this one does, however this one ends.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.control: socket.socket | None = None  # New connections are passed to the relay through this socket.
        self.process: subprocess.Popen[bytes] | None = None
        self.idle: list[Connection] = []

    def perform(self, request: Request) -> Response | FailedRequest:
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
            return FailedRequest("transient", "the process that makes the requests has ended")
        self.idle.append(connection)
        return answer

    def _connection(self) -> Connection:
        with self.lock:
            if self.control is None or self.process is None or self.process.poll() is not None:
                self.idle.clear()
                self.control, theirs = _socket_pair()
                with theirs:
                    command = [sys.executable, "-c", _RELAY_PROGRAM, str(theirs.fileno()), *sys.path]
                    self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
            if self.idle:
                return self.idle.pop()
            ours, theirs = _socket_pair()
            with theirs:
                socket.send_fds(self.control, [b"+"], [theirs.fileno()])
            return Connection(ours.detach())


def serve(descriptor: int) -> None:
    """Run the relay process until the other end of its control socket is closed."""
    control = socket.socket(fileno=descriptor)
    while passed := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_serve_connection, args=(Connection(passed[0]),), daemon=True).start()
    os._exit(0)


def _serve_connection(connection: Connection) -> None:
    with connection, contextlib.suppress(EOFError, OSError):
        while True:
            connection.send(_perform_pickled(connection.recv_bytes()))


def _perform_pickled(message: bytes) -> Response | FailedRequest:
    try:
        request = pickle.loads(message)
    except (AttributeError, ImportError) as error:
        return FailedRequest("options", f"{error}; define the credential_provider in a module that can be imported")
    answer = _perform_here(request)
    return answer._replace(data=bytes(answer.data)) if isinstance(answer, Response) else answer


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # The user may have called socket.setdefaulttimeout.
    return ends


def _after_fork() -> None:
    global _relay
    if _relay is not None and _relay.control is not None:
        _relay.control.close()
    # The user's own code may have used obstore too. If the lock is held, a thread was about to import it.
    if "obstore" in sys.modules or _stores_lock.locked():
        _relay = _Relay()


os.register_at_fork(after_in_child=_after_fork)
