"""Runs ranged reads side by side, in the order in which they are needed, within a budget of memory."""

import heapq
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

from feedline.errors import FeedlineError
from feedline.storage.handle import Storage
from feedline.storage.objects import StorageError
from feedline.storage.supply import Fetch

_MOST_UNDER_WAY = 128
_MOST_BYTES_UNDER_WAY = 1 << 26
# A thread in a stalled request cannot be stopped. It is left behind, and ends when the request times out.
_PATIENCE_SECONDS = 1.0


class Order(NamedTuple):
    first_step: int
    last_step: int
    storage: Storage
    fetch: Fetch


class Fetcher:
    """Steps are counted from 0. What an asked-for step needs is fetched whatever the budget, so nothing can jam."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.quit = threading.Event()
        self.budget = 0
        self.asked = self.done = 0  # steps
        self._waiting: deque[Order] = deque()
        self._held: list[tuple[int, int]] = []  # a heap of the last step and size of each read that has started
        self._held_bytes = self._under_way = self._bytes_under_way = 0
        self._started: SimpleQueue[Order | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    @property
    def is_running_low(self) -> bool:
        return len(self._waiting) < _MOST_UNDER_WAY

    def add(self, orders: list[Order]) -> None:
        with self.changed:
            self._waiting.extend(orders)
            self.dispatch()

    def wait(self, condition: Callable[[], bool]) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.quit.is_set() or condition())

    def dispatch(self) -> None:
        """Start what may start. The caller holds `changed`."""
        while self._held and self._held[0][0] < self.done:
            self._held_bytes -= heapq.heappop(self._held)[1]
        while self._waiting and self._may_start(self._waiting[0]):
            order = self._waiting.popleft()
            size = order.fetch.stop - order.fetch.start
            heapq.heappush(self._held, (order.last_step, size))
            self._held_bytes += size
            self._bytes_under_way += size
            self._under_way += 1
            self._started.put(order)
            if self._under_way > len(self._threads):
                thread = threading.Thread(target=self._serve, name="feedline-fetch", daemon=True)
                thread.start()
                self._threads.append(thread)
        self.changed.notify_all()

    def close(self, *others: threading.Thread) -> None:
        with self.changed:
            self.quit.set()
            self._waiting.clear()
            self.changed.notify_all()
        for _ in self._threads:
            self._started.put(None)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in *others, *self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close from any thread
                thread.join(max(0.0, deadline - time.monotonic()))

    def _may_start(self, order: Order) -> bool:
        if self.quit.is_set() or self._under_way >= _MOST_UNDER_WAY or self._bytes_under_way >= _MOST_BYTES_UNDER_WAY:
            return False
        return order.first_step < self.asked or self._held_bytes + order.fetch.stop - order.fetch.start <= self.budget

    def _serve(self) -> None:
        while (order := self._started.get()) is not None and not self.quit.is_set():
            self._run(order.storage, order.fetch)
            del order  # or an idle thread would hold on to the bytes

    def _run(self, storage: Storage, fetch: Fetch) -> None:
        try:
            fetch.outcome = storage.fetch(fetch.source, fetch.start, fetch.stop, self.quit)
        except FeedlineError as error:
            fetch.outcome = type(error)(*error.args)
        except BaseException as error:
            fetch.outcome = StorageError(f"Cannot read {fetch.source.url}: {type(error).__name__}: {error}")
        with self.changed:
            self._under_way -= 1
            self._bytes_under_way -= fetch.stop - fetch.start
            self.dispatch()
