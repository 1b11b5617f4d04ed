"""A mirror of MNIST on loopback, which can be told to fail."""

import gzip
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import feedline
from feedline.sources.arrays import mnist
from support.arrays import mnist_files

FILES = {f"{name}.gz": gzip.compress(data, mtime=0) for name, data in mnist_files().items()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror, name = self.server, self.path[1:]
        mirror.asked.append(name)
        fault = mirror.faults.pop(0) if mirror.faults else None
        if fault == "busy" or name not in FILES:
            self.send_error(503 if fault else 404)
            return
        body = FILES[name][::-1] if fault == "wrong" else FILES[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:20])
        if fault in ("stall", "hold"):
            mirror.stalled.set()
            mirror.released.wait(60)
        if fault not in ("cut", "stall"):
            self.wfile.write(body[20:])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.faults = [], []
        server.stalled, server.released = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(feedline.MNIST, "mirrors", [server.url])
        monkeypatch.setattr(feedline.MNIST, "resources", [(n, hashlib.md5(b).hexdigest()) for n, b in FILES.items()])
        monkeypatch.setattr(mnist, "_PAUSES", (0, 0, 0, 0))
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.released.set()
        server.shutdown()
        thread.join()
