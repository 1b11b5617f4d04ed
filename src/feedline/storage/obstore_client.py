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
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import unquote, urlsplit

from feedline.storage import messages
from feedline.storage.messages import Answer, FailedRequest, ObjectInfo, Request, Response

_MAX_STORES = 256  # A URL with a query needs a store of its own.
_UPLOAD_BYTES = 1 << 24  # An upload gets five minutes for each of these.
_LISTING_RETRIES = 3  # Only obstore can ask again for one page of a listing, so it does these retries.
_STATUS = re.compile(r"status code: (\d{3})([A-Za-z ]*)")
_S3_REQUEST = re.compile(r"Generic S3 error: Error performing [A-Z]+ (\S+)")
_TOKEN_REQUEST = re.compile(r"Generic \w+ error: Error (performing token request|getting token response)")
_PROVIDER = re.compile(r"The operation lacked valid authentication credentials for path External \w+ credential")
_VAGUE = re.compile(r"the server answered (400|403|503)")
_URL = re.compile(r"\w+://\S+")
_SECRET_NAME = re.compile(r"key|secret|token|password|account|signature|authorization", re.IGNORECASE)
_RELAY_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from feedline.storage.obstore_client import serve; serve(int(sys.argv[1]))"
)

# A forked process must never drop these stores, since that would call into obstore.
_stores: dict[tuple[str, str, bool, int], Any] = {}
_stores_lock = threading.Lock()
_relay: "_Relay | None" = None


def perform(request: Request) -> Answer:
    answer = _perform_here(request) if _relay is None else _relay.perform(request)
    if request.verb == "head" and isinstance(answer, FailedRequest) and _VAGUE.match(answer.reason):
        # The reply to HEAD has no body, and only that tells an expired token from a wrong region, or throttling.
        detailed = perform(replace(request, verb="get", byte_range=(0, 1)))
        if isinstance(detailed, FailedRequest) and detailed.kind not in ("past the end", "no ranges"):
            return detailed
    return answer


def _perform_here(request: Request) -> Answer:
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
    return ObjectInfo(meta["path"], meta["size"], messages.version_of(meta["e_tag"], meta["last_modified"].timestamp()))


def _store_for(request: Request) -> Any:
    """Return a store for the request. The most recently used stores are kept, with their connections."""
    is_listing = request.verb.startswith("list")
    upload_minutes = 5 * (1 + len(request.data) // _UPLOAD_BYTES) if request.verb == "put" else 0
    name = request.options_id, request.base, is_listing, upload_minutes
    with _stores_lock:
        store = _stores.pop(name, None) or _new_store(request, _LISTING_RETRIES if is_listing else 0, upload_minutes)
        _stores[name] = store
        if len(_stores) > _MAX_STORES:
            del _stores[next(iter(_stores))]
        return store


def _new_store(request: Request, retries: int, upload_minutes: int) -> Any:
    import obstore.store

    options = dict(request.options)
    given = options.pop("client_options")
    client: Any = {**messages.TIMEOUTS, **given}
    if upload_minutes:
        del client["read_timeout"]  # It would run while the data is sent, and the server is rightly silent then.
        client["timeout"] = given.get("timeout", f"{upload_minutes}min")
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
    if _PROVIDER.match(text):
        return FailedRequest("no credentials", _summary(error, request))
    failure = _classify_text(text) or FailedRequest("refused", _summary(error, request))
    if not _asks_for_credentials(text, request):
        return failure
    kind = failure.kind if failure.kind in ("unreachable", "transient", "throttled") else "no credentials"
    return FailedRequest(kind, f"the credential service gave no credentials, since {failure.reason}")


def _classify_text(text: str) -> FailedRequest | None:
    if status := _STATUS.search(text):
        return messages.error_reply(int(status[1]), status[2].strip(), text)
    if "Not a file, got x-ms-resource-type" in text:
        return FailedRequest("missing", "it is a folder")
    if "RangeNotSupported" in text or "NotPartial" in text:
        return messages.NO_RANGES
    if "UnexpectedRange" in text:
        return messages.OTHER_BYTES
    if "kind: Connect" in text or "ConnectError" in text:
        return messages.UNTRUSTED if "InvalidCertificate" in text else messages.NO_CONNECTION
    if "TimedOut" in text or "kind: Timeout" in text:
        return messages.STALLED
    if "HttpError" in text and "BadScheme" not in text:
        return messages.CUT
    return None


def _asks_for_credentials(text: str, request: Request) -> bool:
    """Tell whether the request that failed went to a credential service. For S3, only its URL shows that."""
    if asked := _S3_REQUEST.match(text):
        return not request.path or not unquote(asked[1]).endswith(request.path.strip("/"))
    return _TOKEN_REQUEST.match(text) is not None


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

    def perform(self, request: Request) -> Answer:
        try:
            message = pickle.dumps(request)
        except Exception as error:
            why = f"storage_options cannot be pickled for a worker process ({type(error).__name__})"
            return FailedRequest("options", f"{why}; define its credential_provider at a module's top level")
        try:
            connection = self._connection()
            connection.send_bytes(message)
            answer: Answer = connection.recv()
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


def _perform_pickled(message: bytes) -> Answer:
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
