"""Reads a few samples twice in a throwaway process, to find a dataset whose samples depend on earlier reads.

The process is cut off from files and connections, and gives up where it would write to one. It needs Linux.
"""

import contextlib
import fcntl
import gc
import io
import os
import pickle
import select
import signal
import socket
import stat
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

_DESCRIPTORS = "/proc/self/fd"
_LONGEST_WAIT_SECONDS = 5
_WRITING = os.O_WRONLY | os.O_RDWR
_OUTWARD_EVENTS = frozenset(
    {"socket.connect", "socket.sendto", "socket.sendmsg", "sqlite3.connect", "subprocess.Popen"}
    | {f"os.{name}" for name in ("system", "fork", "posix_spawn", "kill", "remove", "rename", "rmdir", "truncate")}
)

Check = Callable[[], str]  # It reads one dataset twice, and says what differed, if anything did.


def can_reread() -> bool:
    return os.path.isdir(_DESCRIPTORS)


class Rereading:
    """The throwaway process. It runs beside the real work, and ends with the process that started it."""

    def __init__(self, checks: list[Check]) -> None:
        self._deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        self._owner, self._pid = os.getpid(), 0
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._pid = os.fork()
            if not self._pid:
                _run(checks, theirs.fileno())

    def verdict(self, waits: bool) -> str | None:
        """Return what a check found, "" if none found anything, or None if it is too early to say."""
        answered = select.poll()
        answered.register(self._socket, select.POLLIN)
        left = self._deadline - time.monotonic()
        if answered.poll(max(0, 1000 * left) if waits else 0):
            return self._socket.recv(1024).decode(errors="replace")
        return "" if waits else None

    def close(self) -> None:
        pid, self._pid = self._pid, 0
        if pid and self._owner == os.getpid():
            with contextlib.suppress(OSError):  # The script may reap all its children by itself.
                if os.waitpid(pid, os.WNOHANG)[0] == 0:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
            self._socket.close()

    __del__ = close


def _run(checks: list[Check], answer: int) -> NoReturn:
    try:
        _isolate(answer)
        for check in checks:
            with contextlib.suppress(Exception):  # A sample's error is reported when the loader gets to it.
                if finding := check():
                    os.write(answer, finding.encode())
                    break
    finally:
        os._exit(0)


def _isolate(answer: int) -> None:
    gc.disable()  # The finalizers of the parent's garbage must not run here.
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)
    for number in signal.SIGIO, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_DFL)
    for descriptor in map(int, os.listdir(_DESCRIPTORS)):
        with contextlib.suppress(OSError):
            if descriptor != answer:
                _replace(descriptor)
    # SIGIO ends this process when the other end closes, even if the user's code is stuck.
    fcntl.fcntl(answer, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(answer, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(answer, 1)
        os._exit(0)  # It had closed already.
    sys.addaudithook(_give_up_on_side_effects)


def _replace(descriptor: int) -> None:
    """Reopen a file for reading only, with an offset of its own. Anything else then leads nowhere."""
    is_file = descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode)
    offset, own = (os.lseek(descriptor, 0, os.SEEK_CUR) if is_file else 0), None
    with contextlib.suppress(OSError):
        own = os.open(f"{_DESCRIPTORS}/{descriptor}", os.O_RDONLY) if is_file else None
    own = os.open(os.devnull, os.O_RDWR) if own is None else own
    os.lseek(own, offset, os.SEEK_SET)
    os.dup2(own, descriptor)
    os.close(own)


def _give_up_on_side_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _OUTWARD_EVENTS or (event == "open" and arguments[2] & _WRITING):
        os._exit(0)


def as_bytes(sample: Any) -> bytes:
    stream = io.BytesIO()
    pickler = _ValuePickler(stream, 4)
    pickler.fast = True  # Otherwise the bytes would show which equal parts are one object.
    pickler.dump(sample)
    return stream.getvalue()


class _ValuePickler(pickle.Pickler):
    """Writes arrays by their values alone, whatever memory they lie in."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            data = value.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            return tuple, ((tuple(value.shape), data.numpy().tobytes()),)
        if isinstance(value, np.ndarray):
            return tuple, ((value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()),)
        return NotImplemented
