"""Servers for the storage tests, all on loopback: a small S3 that can misbehave, and the real SeaweedFS.

A test module imports the fixtures that it uses by name. Nothing here imports torch.
"""

import contextlib
import hashlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

import pytest

from support.redis_servers import missing, wait_until

KEY, SECRET = "dummy-access-key", "dummy-secret-value"
QUICK_RETRIES = {"backoff": {"init_backoff": 0.001, "max_backoff": 0.01}}


def s3_options(endpoint: str, **more) -> dict:
    return {"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1", **more}


class Seen(NamedTuple):
    method: str  # GET, HEAD, PUT or LIST
    path: str
    span: tuple[int, int] | None
    query: str
    authorization: str


class Reply(NamedTuple):
    status: int
    headers: dict[str, str] | None = None
    code: str = ""  # the service's name for the error


class FaultyServer(ThreadingHTTPServer):
    """Serves `files` as a web server and as S3, in which a path's first part is the bucket.

    `fault(request)` gives None, a status, a `Reply`, or one of "cut", "short", "drop", "stall", "stall body",
    "no ranges" and "shifted".
    """

    request_queue_size = 1024

    def __init__(self, files: dict[str, bytes] | None = None, delay: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.delay = dict(files or {}), delay
        self.fault: Callable[[Seen], int | str | None] = lambda request: None
        self.page_length, self.has_versions = 1000, True
        self.seen: list[Seen] = []
        self.connections = 0
        self.sent: list[tuple[str, int]] = []  # the path and length of each body
        self.released = threading.Event()  # ends the stalls
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._tags: dict[str, tuple[bytes, str]] = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception) -> None:
        self.released.set()
        self.shutdown()
        self.server_close()

    def options(self, **more) -> dict:
        return s3_options(self.url, **{"retry_config": QUICK_RETRIES, **more})

    def bytes_sent(self, suffix: str = "") -> int:
        return sum(length for path, length in self.sent if path.endswith(suffix))

    def tag(self, path: str) -> str:
        data = self.files[path]
        if self._tags.get(path, (None,))[0] is not data:
            self._tags[path] = data, f'"{hashlib.sha1(data).hexdigest()}"'
        return self._tags[path][1]

    def get_request(self):
        self.connections += 1
        return super().get_request()

    def handle_error(self, request, client_address) -> None:
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FaultyServer

    def log_message(self, *arguments) -> None:
        pass

    def do_GET(self) -> None:
        server = self.server
        path, _, query = self.path.partition("?")
        path, asked = unquote(path).strip("/"), dict(parse_qsl(query))
        first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        span = (int(first), int(last) + 1) if first else None
        method = "LIST" if "list-type" in asked or asked.get("comp") == "list" else self.command
        upload = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Seen(method, path, span, query, self.headers.get("Authorization", ""))
        server.seen.append(request)
        fault = server.fault(request)
        time.sleep(server.delay)
        if fault == "stall":
            server.released.wait()
        if fault == "drop":
            self.close_connection = True
        elif isinstance(fault, int):  # S3 too repeats the request in its errors
            self._send(fault, f"<Error><Code>Injected</Code>{self.path} {request.authorization}</Error>".encode())
        elif isinstance(fault, Reply):
            body = f"<Error><Code>{fault.code}</Code></Error>" if fault.code else ""
            self._send(fault.status, body.encode(), fault.headers)
        elif method == "LIST" and "comp" in asked:
            self._send(200, self._azure_listing(path, asked.get("prefix", "")))
        elif method == "LIST":
            self._send(200, self._listing(path, asked), fault=fault)
        elif method == "PUT":
            server.files[path] = upload
            self._send(200, b"", {"ETag": server.tag(path)})
        elif path not in server.files:
            self._send(404, b"<Error><Code>NoSuchKey</Code></Error>")
        else:
            self._send_file(path, None if fault == "no ranges" else span, fault)

    do_HEAD = do_PUT = do_GET

    def _send_file(self, path: str, span: tuple[int, int] | None, fault) -> None:
        data, headers = memoryview(self.server.files[path]), {}
        if self.server.has_versions:
            headers = {"ETag": self.server.tag(path), "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        if span is not None:
            start, stop = span[0] + (fault == "shifted"), min(span[1], len(data))
            if start >= len(data):
                self._send(416, b"")
                return
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            data = data[start : stop - (fault == "short")]
        if self.command == "GET":
            self.server.sent.append((path, len(data)))
        self._send(206 if span else 200, data, headers, fault)

    def _send(self, status: int, body, headers: dict | None = None, fault=None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        self.close_connection = fault in ("cut", "stall body")
        self.wfile.write(body[: len(body) // 2] if self.close_connection else body)
        if fault == "stall body":
            self.server.released.wait()

    def _azure_listing(self, container: str, prefix: str) -> bytes:
        rows = [
            f"<Blob><Name>{escape(path[len(container) + 1 :])}</Name><Properties><Etag>{self.server.tag(path)}</Etag>"
            f"<Last-Modified>Mon, 01 Jan 2024 00:00:00 GMT</Last-Modified><Content-Length>{len(data)}</Content-Length>"
            "<Content-Type>application/x-tar</Content-Type><ResourceType>file</ResourceType></Properties></Blob>"
            for path, data in self.server.files.items()
            if path.startswith(f"{container}/{prefix}")
        ]
        return f"<EnumerationResults><Blobs>{''.join(rows)}</Blobs></EnumerationResults>".encode()

    def _listing(self, bucket: str, asked: dict[str, str]) -> bytes:
        prefix, after = asked.get("prefix", ""), asked.get("continuation-token", asked.get("start-after", ""))
        keys = sorted(path[len(bucket) + 1 :] for path in self.server.files if path.startswith(f"{bucket}/{prefix}"))
        keys = [key for key in keys if key > after and not ("delimiter" in asked and "/" in key[len(prefix) :])]
        page = keys[: self.server.page_length]
        rows = [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(self.server.files[f'{bucket}/{key}'])}</Size>"
            f"<LastModified>2024-01-01T00:00:00Z</LastModified><ETag>{self.server.tag(f'{bucket}/{key}')}</ETag>"
            "</Contents>"
            for key in page
        ]
        more = f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>" if page != keys else ""
        return f"<ListBucketResult>{''.join(rows)}{more}</ListBucketResult>".encode()


def outside_settings() -> list[str]:
    """The variables that could send a client to another host, or give it somebody's credentials."""
    return [
        name
        for name in os.environ
        if name.upper().startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.upper().endswith("_PROXY")
    ]


@pytest.fixture(autouse=True, scope="module")
def loopback_only() -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        for name in outside_settings():
            patch.delenv(name)
        yield


@pytest.fixture
def server(loopback_only) -> Iterator[FaultyServer]:
    with FaultyServer() as running:
        yield running


def failing(*faults: int | str | Reply, method: str = "GET") -> Callable[[Seen], int | str | None]:
    """Each of these faults once, on the first requests of one kind."""
    left = iter(faults)
    return lambda request: next(left, None) if request.method == method else None


@contextlib.contextmanager
def seaweedfs() -> Iterator[str]:
    """The endpoint of a private SeaweedFS, which checks signatures and makes a bucket at its first upload."""
    installed = Path(__file__).parents[2] / "build" / "seaweedfs" / "bin"
    program = shutil.which("weed", path=installed) or shutil.which("weed")
    if program is None:
        missing("no SeaweedFS; install it with .ci/seaweedfs")
    with tempfile.TemporaryDirectory(prefix="weed") as folder:  # a socket's path must be short
        login = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [login]}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        flags = {
            **ports,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "master.raftHashicorp": "true",
            "master.electionTimeout": "400ms",
            "volume.max": 32,
            "volume.minFreeSpace": "1MiB",
            "filer.localSocket": f"{folder}/filer",
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.localSocket": f"{folder}/s3",
            "s3.port.iceberg": 0,
        }
        command = [program, f"-logdir={folder}", "server", *(f"-{name}={value}" for name, value in flags.items())]
        log = Path(folder, "log")
        with log.open("wb") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as process:
            try:
                wait_until(lambda: process.poll() is not None or _is_open(ports["s3.port"]), "SeaweedFS listens", 120)
                assert process.poll() is None, log.read_text()
                yield f"http://127.0.0.1:{ports['s3.port']}"
            finally:
                process.kill()


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
