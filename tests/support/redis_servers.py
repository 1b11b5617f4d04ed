"""Private Redis servers, on loopback or a Unix socket. A test module imports the fixtures that it uses by name.

FEEDLINE_TEST_REDIS_SERVER names another program to run, such as valkey-server. Nothing here imports torch.
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

HOST = "127.0.0.1"


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def program(name):
    if found := shutil.which(name):
        return found
    return missing(f"no {name}; install it with `sudo apt-get install redis-server openssl` or `brew install redis`")


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.01)


class RedisServer:
    """Runs inside a `with` block. `persistent` keeps its data over `kill` and `start`; `options` go to the server."""

    def __init__(self, *options, password=None, tls=False, unix=False, persistent=False):
        self._program = program(os.environ.get("FEEDLINE_TEST_REDIS_SERVER", "redis-server"))
        try:
            import redis
        except ImportError:
            missing("no redis-py; install it with `pip install redis hiredis`")
        self._redis, self._process = redis, None
        self._scratch = tempfile.TemporaryDirectory(prefix="redis")  # a socket's path must be short
        self.folder, self.port = Path(self._scratch.name), free_port()
        self.address = f"{HOST}:{self.port}"
        login = f":{password}@" if password else ""
        self._options = ["--bind", HOST, "--dir", self.folder, "--logfile", "log", "--save", "", *options]
        if unix:
            self._options += ["--port", 0, "--unixsocket", self.folder / "socket"]
            self.url = f"unix://{login}{self.folder / 'socket'}"
        elif tls:
            certificate, key = _self_signed(self.folder)
            self._options += ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            self._options += ["--tls-cert-file", certificate, "--tls-key-file", key]
            self.url = f"rediss://{login}{self.address}?ssl_ca_certs={certificate}"
        else:
            self._options += ["--port", self.port]
            self.url = f"redis://{login}{self.address}"
        if password:
            self._options += ["--requirepass", password]
        if persistent:
            self._options += ["--appendonly", "yes", "--appendfsync", "always"]
        self.client = redis.Redis.from_url(self.url, protocol=2, retry=None)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.kill()
        self._scratch.cleanup()

    def start(self):
        # So that a test run that is killed leaves no server behind.
        tie = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
        self._process = subprocess.Popen([*tie, self._program, *map(str, self._options)], stdin=subprocess.DEVNULL)
        try:
            wait_until(self._answers, "the server answers")
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.client.info("server")["process_id"] == self._process.pid and self.client.ping()
        except self._redis.ConnectionError:
            return False


@contextlib.contextmanager
def cluster_of_three(**options):
    """Its nodes. A node's cluster bus gets a free port of its own, which needs Redis 7."""
    with contextlib.ExitStack() as stack:
        buses = [free_port() for _ in range(3)]
        nodes = [
            stack.enter_context(RedisServer("--cluster-enabled", "yes", "--cluster-port", bus, **options))
            for bus in buses
        ]
        for number, node in enumerate(nodes):
            node.client.execute_command("CLUSTER", "ADDSLOTS", *range(16384 * number // 3, 16384 * (number + 1) // 3))
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for number, node in enumerate(nodes):
            node.client.execute_command("CLUSTER", "MEET", HOST, nodes[number - 1].port, buses[number - 1])
        for node in nodes:
            wait_until(lambda node=node: _is_in_service(node), "the cluster has formed")
        yield nodes


@pytest.fixture(scope="session")
def redis_server():
    """Shared, so never to be stopped or flushed: give each stream a name of its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster():
    with cluster_of_three() as nodes:
        yield nodes


@pytest.fixture
def place(redis_server):
    """The URL and name of a stream that does not exist yet."""
    return redis_server.url, f"test-{secrets.token_hex(4)}"


def _is_in_service(node):
    return b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO")


def _self_signed(folder):
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
    request += ["-addext", f"subjectAltName=IP:{HOST}", "-out", certificate, "-keyout", key]
    subprocess.run(request, check=True, capture_output=True)
    return certificate, key
