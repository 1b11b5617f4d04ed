"""The servers that both copies read from, on loopback."""

import contextlib
import re
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import redis

HOST = "127.0.0.1"


class _Shards(BaseHTTPRequestHandler):
    """Serves `/<any prefix>/<shard>` with ranges, and notes the path of each GET."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        self.server.fetched.append(self.path)
        self.wfile.write(self._send_headers())

    def _send_headers(self):
        body = content = self.server.shards[self.path.rpartition("/")[2]]
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        self.send_response(206 if asked else 200)
        if asked:
            first = int(asked[1])
            body = content[first : int(asked[2] or len(content)) + 1]
            self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


class _WebServer(ThreadingHTTPServer):
    request_queue_size = 256  # A loader opens many connections at once.


@contextlib.contextmanager
def web_server(folder):
    with _WebServer((HOST, 0), _Shards) as server:
        server.shards = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.fetched, server.url = [], f"http://{HOST}:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def redis_server(folder):
    """Yields the server's port."""
    with socket.create_server((HOST, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    log = folder / "redis.log"
    log.touch()
    command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", "", "--dir", folder, "--logfile", log]
    with subprocess.Popen(command) as server:
        try:
            while "Ready to accept connections" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.02)
            yield port
        finally:
            server.kill()


@contextlib.contextmanager
def smartredis_database(port):
    """Yields the address of the tests' stand-in for RedisAI, with one list in it, in SmartRedis's layout."""
    (program,) = Path(__file__).parents[1].rglob("redisai_stand_in.py")
    with subprocess.Popen([sys.executable, program, str(port)], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
        address = f"{HOST}:{int(proxy.stdout.readline())}"
        with redis.Redis.from_url(f"redis://{address}", protocol=2) as client:
            for number, count in enumerate((5, 17, 9)):
                _append_dataset(client, f"{{list_{number}}}", np.random.default_rng(number), count)
        yield address


def _append_dataset(client, entry, random, count):
    tensors = {
        "samples": ("FLOAT", random.random((count, 3, 4, 4), np.float32)),
        "targets": ("INT64", random.integers(0, 4, count)),
    }
    for name, (dtype, array) in tensors.items():
        client.execute_command("AI.TENSORSET", f"{entry}.{name}", dtype, *array.shape, "BLOB", array.tobytes())
    names = b"\x07" + b"".join(len(name).to_bytes(8, "little") + name.encode() for name in tensors)
    client.hset(f"{entry}.meta", mapping={".tensor_names": names, ".COMPLETE": 1})
    client.rpush("list", entry)
