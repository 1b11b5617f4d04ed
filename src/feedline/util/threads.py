"""Tools for threads: parallel calls that Ctrl-C can interrupt, and a `cached_property` that is safe to fork beside."""

import contextlib
import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

__all__ = ["as_finished", "cached_property", "in_order", "join_briefly"]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_THREADS = 8
_PATIENCE_SECONDS = 1.0

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """Drops the lock that all instances share. A child that was forked while a thread held it would hang."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            super().__init__(function)
            self.lock = contextlib.nullcontext()


def join_briefly(threads: Iterable[threading.Thread]) -> None:
    """Wait up to a second in all for threads to end. One that is stuck in a call is left behind."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():  # The garbage collector may run a clean-up on any thread.
            thread.join(max(0.0, deadline - time.monotonic()))


def as_finished(
    work: Callable[[_Item, threading.Event], _Result],
    items: Sequence[_Item],
    threads: int = _THREADS,
    name: str = "feedline-index",
) -> Generator[tuple[_Item, _Result], None, None]:
    """Yield each item with the result of `work(item, stop)`, as the calls finish.

    An executor would make Ctrl-C or an error wait for the calls under way. This sets `stop`, and waits only briefly.
    """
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

    pool = [threading.Thread(target=serve, name=name, daemon=True) for _ in items[:threads]]
    for thread in pool:
        thread.start()
    try:
        for _ in items:
            item, result, error = finished.get()
            if error is not None:
                raise error
            yield item, result
    finally:
        stop.set()
        join_briefly(pool)


def in_order(
    call: Callable[[_Item], _Result], items: Sequence[_Item], threads: int, name: str
) -> Generator[_Result, None, None]:
    """Yield the result of `call(item)` for each item in order, while the calls run as in `as_finished`."""
    early: dict[int, _Result] = {}
    with contextlib.closing(as_finished(lambda index, _: call(items[index]), range(len(items)), threads, name)) as done:
        for index in range(len(items)):
            while index not in early:
                early.update([next(done)])
            yield early.pop(index)
