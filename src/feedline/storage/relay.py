"""obstore hangs in a process that was forked after its first use, so such a process has a fresh one ask for it."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection

from feedline.storage import client
from feedline.storage.client import Refusal, Reply, Request

_START = "import sys; sys.path[:] = sys.argv[2:]; from feedline.storage.relay import serve; serve(int(sys.argv[1]))"


class _Relay:
    """Each request under way has a connection of its own. The process ends when this one does, however it ends."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.door: socket.socket | None = None  # through which new connections are passed
        self.process: subprocess.Popen[bytes] | None = None
        self.idle: list[Connection] = []

    def ask(self, request: Request) -> Reply | Refusal:
        try:
            message = pickle.dumps(request)
        except Exception as error:
            why = f"storage_options cannot be pickled for a worker process ({type(error).__name__})"
            return Refusal("options", f"{why}; define its credential_provider at a module's top level")
        try:
            connection = self._connection()
            connection.send_bytes(message)
            answer: Reply | Refusal = connection.recv()
        except (EOFError, OSError):
            return Refusal("passing", "the process that makes the requests has ended")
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


def perform(request: Request) -> Reply | Refusal:
    return client.perform(request) if _relay is None else _relay.ask(request)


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


def _answer_to(message: bytes) -> Reply | Refusal:
    try:
        request = pickle.loads(message)
    except (AttributeError, ImportError) as error:
        return Refusal("options", f"{error}; define the credential_provider in a module that can be imported")
    answer = client.perform(request)
    return answer._replace(data=bytes(answer.data)) if isinstance(answer, Reply) else answer


def _pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return ends


def _after_fork() -> None:
    global _relay
    if _relay is not None and _relay.door is not None:
        _relay.door.close()
    if client.has_started() or "obstore" in sys.modules:  # the user's own code may have used it
        _relay = _Relay()


os.register_at_fork(after_in_child=_after_fork)
