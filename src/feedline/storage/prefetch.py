"""Fetches byte ranges ahead of time, and holds each batch's bytes where `Storage.read` finds them.

`runtime/read_ahead.py` decides what to fetch.
"""

import bisect
import contextlib
import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

from feedline.errors import FeedlineError
from feedline.storage.objects import StorageError, StoredObject
from feedline.util.threads import join_briefly

_MAX_READS_IN_FLIGHT = 128
_MAX_BYTES_IN_FLIGHT = 1 << 26


@dataclass(eq=False, slots=True)
class RangeRead:
    """One request for a range of bytes. Its outcome is None until it has finished."""

    stored: StoredObject
    start: int
    stop: int
    outcome: bytes | memoryview | Exception | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start


class SampleRange(NamedTuple):
    """The part of a read that one sample needs."""

    start: int
    stop: int
    read: RangeRead
    sample: int


class PackedRanges(NamedTuple):
    """Describes prefetched bytes to another process. The bytes follow, end to end. A range with an error has none."""

    ranges: list[tuple[StoredObject, int, int, Exception | None]]
    abandoned: bool


class AbandonedError(ConnectionAbortedError):
    """Nobody is waiting for this batch any more. It is a ConnectionError, so that no sample is blamed for it."""


class PrefetchedBytes:
    """The bytes that are fetched ahead for one batch. They may not have arrived, or even been planned, yet.

    `wait(condition)` must block until the condition holds or `quit` is set.
    """

    def __init__(self, wait: Callable[[Callable[[], bool]], None], quit: threading.Event) -> None:
        self._wait, self.quit = wait, quit
        self.ranges: dict[StoredObject, list[SampleRange]] = {}  # Each list is sorted by offset.
        self.is_planned = False

    def set_ranges(self, ranges: list[SampleRange]) -> None:
        for each in sorted(ranges, key=lambda each: each[:2]):
            self.ranges.setdefault(each.read.stored, []).append(each)
        self.is_planned = True

    def read(self, stored: StoredObject, start: int, stop: int) -> memoryview | None:
        """Wait for these bytes and return them, or return None if they are not among those being fetched."""
        self._wait_until(lambda: self.is_planned)
        ranges = self.ranges.get(stored, [])
        index = bisect.bisect_right(ranges, start, key=lambda each: each.start) - 1
        if index < 0 or ranges[index].read.stop < stop:
            return None
        if isinstance(outcome := self._outcome(ranges[index].read, start, stop), Exception):
            raise outcome
        return outcome

    def stalled_sample(self) -> int | None:
        """Return a sample whose bytes have not arrived, if there is one, so that a timeout can name it."""
        ranges = itertools.chain(*self.ranges.values()) if self.is_planned else ()
        return next((each.sample for each in ranges if each.read.outcome is None), None)

    def pack(self) -> tuple[PackedRanges, list[memoryview]]:
        """Wait for all of the batch's bytes, and return them in the form in which they go to a worker process."""
        packed, pieces = PackedRanges([], abandoned=False), []
        try:
            self._wait_until(lambda: self.is_planned)
            for start, stop, read, _ in itertools.chain(*self.ranges.values()):
                outcome = self._outcome(read, start, stop)
                packed.ranges.append((read.stored, start, stop, outcome if isinstance(outcome, Exception) else None))
                if not isinstance(outcome, Exception):
                    pieces.append(outcome)
        except AbandonedError:
            return PackedRanges([], abandoned=True), []
        return packed, pieces

    @staticmethod
    def unpack(packed: PackedRanges, data: bytearray) -> "PrefetchedBytes":
        prefetched, ranges, offset = PrefetchedBytes(lambda condition: None, threading.Event()), [], 0
        for stored, start, stop, error in packed.ranges:
            read = RangeRead(stored, start, stop, error or memoryview(data)[offset : offset + stop - start])
            ranges.append(SampleRange(start, stop, read, -1))
            offset += 0 if error else read.size
        prefetched.set_ranges(ranges)
        if packed.abandoned:
            prefetched.quit.set()
        return prefetched

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        if not condition():
            self._wait(condition)
        if self.quit.is_set():
            raise AbandonedError("The loader was closed while it waited for storage.")

    def _outcome(self, read: RangeRead, start: int, stop: int) -> memoryview | Exception:
        self._wait_until(lambda: read.outcome is not None)
        assert read.outcome is not None
        if isinstance(read.outcome, Exception):
            # One exception that is raised many times would collect every traceback, and the batches that those hold.
            return type(read.outcome)(*read.outcome.args)
        return memoryview(read.outcome).toreadonly()[start - read.start : stop - read.start]


class _ThreadBytes(threading.local):
    prefetched: PrefetchedBytes | None = None


current = _ThreadBytes()


@contextlib.contextmanager
def using_prefetched(prefetched: PrefetchedBytes | None) -> Iterator[None]:
    """Make `Storage.read` on this thread look in these bytes first. With None, it reads directly."""
    outer, current.prefetched = current.prefetched, prefetched
    try:
        yield
    finally:
        current.prefetched = outer


class QueuedRead(NamedTuple):
    """A read, the first and the last step that need its bytes, and the function that makes it."""

    first_step: int
    last_step: int
    download: Callable[[StoredObject, int, int, threading.Event], bytes | memoryview]
    read: RangeRead


class Fetcher:
    """Makes reads in parallel, in the order in which they are needed, within a budget of memory.

    Steps are counted from 0. The reads of a step that has been requested start whatever the budget, so that a small
    budget cannot cause a deadlock.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.quit = threading.Event()
        self.budget = 0
        self.requested_steps = self.finished_steps = 0
        self._waiting: deque[QueuedRead] = deque()
        self._held: list[tuple[int, int]] = []  # This heap has the last step and the size of each started read.
        self._held_bytes = self._reads_in_flight = self._bytes_in_flight = 0
        self._started: SimpleQueue[QueuedRead | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    @property
    def is_running_low(self) -> bool:
        return len(self._waiting) < _MAX_READS_IN_FLIGHT

    def add(self, reads: list[QueuedRead]) -> None:
        with self.changed:
            self._waiting.extend(reads)
            self.dispatch()

    def wait(self, condition: Callable[[], bool]) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.quit.is_set() or condition())

    def dispatch(self) -> None:
        """Start the reads that the limits allow. The caller must hold `changed`."""
        while self._held and self._held[0][0] < self.finished_steps:
            self._held_bytes -= heapq.heappop(self._held)[1]
        while self._waiting and self._may_start(self._waiting[0]):
            queued = self._waiting.popleft()
            size = queued.read.size
            heapq.heappush(self._held, (queued.last_step, size))
            self._held_bytes += size
            self._bytes_in_flight += size
            self._reads_in_flight += 1
            self._started.put(queued)
            if self._reads_in_flight > len(self._threads):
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
        # A thread in a stalled request cannot be stopped. It is left behind, and ends when the request times out.
        join_briefly([*others, *self._threads])

    def _may_start(self, queued: QueuedRead) -> bool:
        if (
            self.quit.is_set()
            or self._reads_in_flight >= _MAX_READS_IN_FLIGHT
            or self._bytes_in_flight >= _MAX_BYTES_IN_FLIGHT
        ):
            return False
        return queued.first_step < self.requested_steps or self._held_bytes + queued.read.size <= self.budget

    def _serve(self) -> None:
        while (queued := self._started.get()) is not None and not self.quit.is_set():
            self._run(queued)
            del queued  # Otherwise an idle thread would keep the bytes alive.

    def _run(self, queued: QueuedRead) -> None:
        read = queued.read
        try:
            read.outcome = queued.download(read.stored, read.start, read.stop, self.quit)
        except FeedlineError as error:
            read.outcome = type(error)(*error.args)
        except BaseException as error:
            read.outcome = StorageError(f"Cannot read {read.stored.url}: {type(error).__name__}: {error}")
        with self.changed:
            self._reads_in_flight -= 1
            self._bytes_in_flight -= read.size
            self.dispatch()
