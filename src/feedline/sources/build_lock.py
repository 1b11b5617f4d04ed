"""Lets one process build something while the others wait. It only saves work: whatever fails, the caller goes on."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator

_BEAT_SECONDS = 1.0
_SILENCE_SECONDS = 20.0
_POLL_SECONDS = 0.02


@contextlib.contextmanager
def building(path: str) -> Iterator[None]:
    """Enter alone; or, with all who waited, once the builder has left or stands still. A killed one is replaced."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, descriptor)
            if _acquire(descriptor):
                stack.enter_context(_holding(path, descriptor))
        yield


def _acquire(descriptor: int) -> bool:
    beat, heard_at = 0, time.monotonic()
    while time.monotonic() - heard_at < _SILENCE_SECONDS:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if (latest := os.fstat(descriptor).st_mtime_ns) != beat:
                beat, heard_at = latest, time.monotonic()
            time.sleep(_POLL_SECONDS)
            continue
        if os.fstat(descriptor).st_nlink:
            return True
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # the builder deleted the file, so it is done
        break
    return False


@contextlib.contextmanager
def _holding(path: str, descriptor: int) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(_BEAT_SECONDS):
                os.utime(descriptor)

    heart = threading.Thread(target=beat, name="feedline-lock", daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        with contextlib.suppress(OSError):
            os.unlink(path)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a forked child has the descriptor
