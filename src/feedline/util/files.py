"""Writes and locks files that several processes share."""

import contextlib
import fcntl
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.003, 0.02
_HEARTBEAT_SECONDS = 1.0
_SILENCE_SECONDS = 20.0


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], *, sync: bool = False) -> Iterator[BinaryIO]:
    """Give a file that replaces `path` when the block ends, and is discarded if the block raises.

    Pass `sync=True` unless the contents carry a checksum that would show a file torn by a crash.
    """
    folder, name = os.path.split(os.fspath(path))
    # A long name is cut, so that the draft's own name fits wherever the final one does.
    draft = os.path.join(folder, f".{name if len(os.fsencode(name)) < 200 else name[:48]}.{secrets.token_hex(16)}")
    try:
        with open(draft, "xb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        remove(draft)


def draft_pattern(name_pattern: str) -> str:
    """Return the regular expression for what `atomic_write` leaves of such a file if its process is killed."""
    return rf"\.(?:{name_pattern})\.[0-9a-f]{{32}}"


def remove(path: str | os.PathLike[str]) -> bool:
    """Delete a file if that is possible, and tell whether it is gone."""
    try:
        os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return True


@contextlib.contextmanager
def locked(
    descriptor: int, seconds: float, *, give_up: Callable[[], bool] | None = None, inherited: bool = False
) -> Iterator[bool]:
    """Hold a file's exclusive lock, and tell whether it came within `seconds`. A killed process gives it up.

    Pass `inherited=True` if other processes got the same descriptor from this one. The lock then belongs to the
    process and not to the descriptor, so it does not keep this process's other threads out.
    """
    lock = fcntl.lockf if inherited else fcntl.flock
    busy = [BlockingIOError, PermissionError] if inherited else [BlockingIOError]  # POSIX lets lockf raise either.
    # A wait without an end is left to the kernel, which hands a busy lock over at once.
    mode = fcntl.LOCK_EX if seconds == math.inf and give_up is None else fcntl.LOCK_EX | fcntl.LOCK_NB
    began, is_held = time.monotonic(), False
    try:
        while True:
            with contextlib.suppress(*busy):
                lock(descriptor, mode)
                is_held = True
            waited = time.monotonic() - began
            if is_held or waited >= seconds or (give_up is not None and give_up()):
                break
            # A long wait polls less often, since many ranks may be asking one file server.
            time.sleep(min(max(_POLL_SECONDS, waited / 50), _SLOWEST_POLL_SECONDS))
        yield is_held
    finally:
        # Closing the file would not release the lock if a child that was forked meanwhile has the descriptor.
        with contextlib.suppress(OSError):
            lock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def building(lock_path: str) -> Iterator[None]:
    """One process builds. The others wait until it finishes or is silent for 20 s, and then enter together.

    If the builder is killed, one of the others takes its place. The lock only saves work, so the block also runs where
    no lock can be had.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(lock_path), exist_ok=True)
            descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, descriptor)
            with contextlib.ExitStack() as attempt:
                is_held = attempt.enter_context(locked(descriptor, math.inf, give_up=_silence_of(descriptor)))
                if is_held and os.fstat(descriptor).st_nlink:  # A builder deletes the file when it has finished.
                    stack.enter_context(attempt.pop_all())
                    stack.callback(remove, lock_path)
                    stack.enter_context(_heartbeat(descriptor))
        yield


def is_being_built(lock_path: str) -> bool:
    """Tell whether a builder has lately given a sign of life, for a caller that would rather not wait for it."""
    with contextlib.suppress(OSError):
        return abs(time.time() - os.stat(lock_path).st_mtime) < _SILENCE_SECONDS
    return False


def _silence_of(descriptor: int) -> Callable[[], bool]:
    """Return a function that tells whether the file's builder has stopped touching it."""
    beat, heard_at = 0, time.monotonic()

    def is_silent() -> bool:
        nonlocal beat, heard_at
        if (latest := os.fstat(descriptor).st_mtime_ns) != beat:
            beat, heard_at = latest, time.monotonic()
        return time.monotonic() - heard_at >= _SILENCE_SECONDS

    return is_silent


@contextlib.contextmanager
def _heartbeat(descriptor: int) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(_HEARTBEAT_SECONDS):
                os.utime(descriptor)

    thread = threading.Thread(target=beat, name="feedline-lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
