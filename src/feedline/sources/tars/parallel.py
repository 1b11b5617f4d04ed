"""Work on several shards at once, within a process and between processes."""

import contextlib
import fcntl
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_THREADS = 8
_PATIENCE_SECONDS = 1.0


def as_finished(
    work: Callable[[_Item, threading.Event], _Result], items: Sequence[_Item], threads: int = _THREADS
) -> Iterator[tuple[_Item, _Result]]:
    """Each item with `work(item, stop)`. Unlike an executor's, these threads never keep Ctrl-C or an error waiting."""
    waiting, stop = deque(items), threading.Event()
    finished: SimpleQueue[tuple[_Item, Any, BaseException | None]] = SimpleQueue()

    def serve() -> None:
        with contextlib.suppress(IndexError):
            while not stop.is_set():
                item = waiting.popleft()
                try:
                    finished.put((item, work(item, stop), None))
                except BaseException as error:
                    finished.put((item, None, error))

    crew = [threading.Thread(target=serve, name="feedline-index", daemon=True) for _ in items[:threads]]
    for thread in crew:
        thread.start()
    try:
        for _ in items:
            item, result, error = finished.get()
            if error is not None:
                raise error
            yield item, result
    finally:
        stop.set()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in crew:
            thread.join(max(0.0, deadline - time.monotonic()))


@contextlib.contextmanager
def locked(path: str, wait: bool = True) -> Iterator[bool]:
    """False if another holds the lock. The kernel frees it when its holder is killed.

    It only spares work, since files are written whole, so where it cannot be had everyone goes ahead.
    """
    with contextlib.ExitStack() as stack:
        is_ours = True
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = stack.enter_context(open(path, "ab"))
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough once a fork has copied it
        except OSError as error:
            is_ours = not isinstance(error, BlockingIOError)
        yield is_ours
