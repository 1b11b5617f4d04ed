"""Overlaps calls that wait for storage."""

import contextlib
import functools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_THREADS = 8
_PATIENCE_SECONDS = 1.0


def as_finished(
    work: Callable[[_Item, threading.Event], _Result],
    items: Sequence[_Item],
    threads: int = _THREADS,
    name: str = "feedline-index",
) -> Generator[tuple[_Item, _Result], None, None]:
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

    crew = [threading.Thread(target=serve, name=name, daemon=True) for _ in items[:threads]]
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


def in_order(
    call: Callable[[_Item], _Result], items: Sequence[_Item], threads: int, name: str
) -> Generator[_Result, None, None]:
    """`map`, on such threads."""
    early: dict[int, _Result] = {}
    with contextlib.closing(as_finished(lambda place, _: call(items[place]), range(len(items)), threads, name)) as done:
        for place in range(len(items)):
            while place not in early:
                early.update([next(done)])
            yield early.pop(place)


__all__ = ["as_finished", "cached_property", "in_order"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """Without the lock that all instances share: a child forked while a thread held it would wait for ever."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            super().__init__(function)
            self.lock = nullcontext()
