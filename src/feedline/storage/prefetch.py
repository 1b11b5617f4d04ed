"""The bytes that were fetched ahead for one batch, as `Storage.read` finds them on the thread that makes it."""

import bisect
import contextlib
import heapq
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

from feedline.errors import FeedlineError
from feedline.storage.objects import StorageError, StoredObject

Outcome = bytes | memoryview | Exception


@dataclass(eq=False, slots=True)
class RangeRead:
    """One ranged read."""

    source: StoredObject
    start: int
    stop: int
    outcome: Outcome | None = None


class SampleRange(NamedTuple):
    """One sample's part of a fetch."""

    start: int
    stop: int
    fetch: RangeRead
    sample: int


class PackedRanges(NamedTuple):
    """Describes a supply to another process. The bytes follow it, end to end; a span with an error has none."""

    spans: list[tuple[StoredObject, int, int, Exception | None]]
    abandoned: bool


class AbandonedError(ConnectionAbortedError):
    """Nobody is waiting for this batch any more. As a lost connection, it is not blamed on the sample."""


class PrefetchedBytes:
    """`wait(condition)` blocks until it holds, or until `quit` is set."""

    def __init__(self, wait: Callable[[Callable[[], bool]], None], quit: threading.Event) -> None:
        self._wait, self.quit = wait, quit
        self.shares: dict[StoredObject, list[SampleRange]] = {}  # each in order, once planned
        self.is_planned = False

    def read(self, source: StoredObject, start: int, stop: int) -> memoryview | None:
        self._until(lambda: self.is_planned)
        shares = self.shares.get(source, [])
        place = bisect.bisect_right(shares, start, key=lambda share: share.start) - 1
        if place < 0 or shares[place].fetch.stop < stop:
            return None
        fetch = shares[place].fetch
        if isinstance(outcome := self._outcome(fetch), Exception):
            raise outcome
        return outcome[start - fetch.start : stop - fetch.start]

    def stalled_sample(self) -> int | None:
        shares = [share for its in self.shares.values() for share in its] if self.is_planned else []
        return next((share.sample for share in shares if share.fetch.outcome is None), None)

    def pack(self) -> tuple[PackedRanges, list[memoryview]]:
        """Waits for all of the batch's bytes."""
        spans: list[tuple[StoredObject, int, int, Exception | None]] = []
        pieces = []
        try:
            self._until(lambda: self.is_planned)
            for source, shares in self.shares.items():
                for start, stop, fetch, _ in shares:
                    outcome = self._outcome(fetch)
                    spans.append((source, start, stop, outcome if isinstance(outcome, Exception) else None))
                    if not isinstance(outcome, Exception):
                        pieces.append(outcome[start - fetch.start : stop - fetch.start])
        except AbandonedError:
            return PackedRanges([], abandoned=True), []
        return PackedRanges(spans, abandoned=False), pieces

    @staticmethod
    def unpack(parcel: PackedRanges, data: bytearray) -> "PrefetchedBytes":
        supply, place = PrefetchedBytes(lambda condition: None, threading.Event()), 0
        for source, start, stop, error in parcel.spans:
            fetch = RangeRead(source, start, stop, error or memoryview(data)[place : place + stop - start])
            supply.shares.setdefault(source, []).append(SampleRange(start, stop, fetch, -1))
            place += 0 if error else stop - start
        supply.is_planned = True
        if parcel.abandoned:
            supply.quit.set()
        return supply

    def _until(self, condition: Callable[[], bool]) -> None:
        if not condition():
            self._wait(condition)
        if self.quit.is_set():
            raise AbandonedError("The loader was closed while it waited for storage.")

    def _outcome(self, fetch: RangeRead) -> memoryview | Exception:
        self._until(lambda: fetch.outcome is not None)
        assert fetch.outcome is not None
        if isinstance(fetch.outcome, Exception):
            # Raised again and again, one exception would gather every traceback, and the batches that they hold.
            return type(fetch.outcome)(*fetch.outcome.args)
        return memoryview(fetch.outcome).toreadonly()


class _Current(threading.local):
    supply: PrefetchedBytes | None = None


current = _Current()


@contextlib.contextmanager
def using_prefetched(supply: PrefetchedBytes | None) -> Iterator[None]:
    outer, current.supply = current.supply, supply
    try:
        yield
    finally:
        current.supply = outer


_MOST_UNDER_WAY = 128
_MOST_BYTES_UNDER_WAY = 1 << 26
# A thread in a stalled request cannot be stopped. It is left behind, and ends when the request times out.
_PATIENCE_SECONDS = 1.0


_Download = Callable[[StoredObject, int, int, threading.Event], bytes | memoryview]


class QueuedRead(NamedTuple):
    first_step: int
    last_step: int
    download: _Download
    fetch: RangeRead


class Fetcher:
    """Steps are counted from 0. What an asked-for step needs is fetched whatever the budget, so nothing can jam."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.quit = threading.Event()
        self.budget = 0
        self.asked = self.done = 0  # steps
        self._waiting: deque[QueuedRead] = deque()
        self._held: list[tuple[int, int]] = []  # a heap of the last step and size of each read that has started
        self._held_bytes = self._under_way = self._bytes_under_way = 0
        self._started: SimpleQueue[QueuedRead | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    @property
    def is_running_low(self) -> bool:
        return len(self._waiting) < _MOST_UNDER_WAY

    def add(self, orders: list[QueuedRead]) -> None:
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

    def _may_start(self, order: QueuedRead) -> bool:
        if self.quit.is_set() or self._under_way >= _MOST_UNDER_WAY or self._bytes_under_way >= _MOST_BYTES_UNDER_WAY:
            return False
        return order.first_step < self.asked or self._held_bytes + order.fetch.stop - order.fetch.start <= self.budget

    def _serve(self) -> None:
        while (order := self._started.get()) is not None and not self.quit.is_set():
            self._run(order.download, order.fetch)
            del order  # or an idle thread would hold on to the bytes

    def _run(self, download: _Download, fetch: RangeRead) -> None:
        try:
            fetch.outcome = download(fetch.source, fetch.start, fetch.stop, self.quit)
        except FeedlineError as error:
            fetch.outcome = type(error)(*error.args)
        except BaseException as error:
            fetch.outcome = StorageError(f"Cannot read {fetch.source.url}: {type(error).__name__}: {error}")
        with self.changed:
            self._under_way -= 1
            self._bytes_under_way -= fetch.stop - fetch.start
            self.dispatch()
