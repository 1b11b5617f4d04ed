"""Looks through a rank's upcoming steps, and has their remote bytes fetched before the engine wants them."""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.sampling.blocks import Blocks
from feedline.sampling.order import Picker
from feedline.sampling.permutation import Indices
from feedline.sampling.plan import Plan, Step
from feedline.sampling.weights import Quotas
from feedline.sources.protocol import RangeFinder
from feedline.storage import Storage, StoredObject
from feedline.storage.prefetch import Fetcher, PrefetchedBytes, QueuedRead, RangeRead, SampleRange

_SLICE_SAMPLES = 512  # are located at a time
_LARGEST_STRETCH = 5 << 27  # bytes: a round of 64 lanes on one rank, and some to spare
_SMALLEST_BUDGET, _LARGEST_BUDGET = 1 << 27, 1 << 30
_MOST_SAMPLES_AHEAD = 1 << 16  # planned, beyond the stretch in use
_EPOCH_BUDGETS = 10  # the next epoch may never come, so it is started early only where that would waste under a tenth


_LONGEST_READ = 1 << 22
_LONGEST_GAP = 1 << 16  # of headers and unwanted members, between samples that follow each other
_CHEAP_GAP = 32  # between any two samples, a gap is read too if it is this many times shorter than the second


@dataclass(frozen=True)
class RangeTable:
    """A row for each span."""

    steps: Indices
    samples: Indices
    sources: Indices
    starts: Indices
    stops: Indices

    @staticmethod
    def joining(tables: list["RangeTable"]) -> "RangeTable":
        if not tables:
            return RangeTable(*np.empty((5, 0), np.int64))
        return RangeTable(*map(np.concatenate, zip(*(vars(table).values() for table in tables), strict=True)))

    def __getitem__(self, rows: NDArray[Any]) -> "RangeTable":
        return RangeTable(*(column[rows] for column in vars(self).values()))

    @property
    def nbytes(self) -> int:
        return int((self.stops - self.starts).sum())


def merge(table: RangeTable) -> tuple[RangeTable, Indices]:
    """The table in the order of the bytes, and the row at which each read begins."""
    table = table[np.lexsort((table.stops, table.starts, table.sources))]
    count = len(table.starts)
    if not count:
        return table, np.empty(0, np.int64)
    gaps = table.starts[1:] - table.stops[:-1]
    are_neighbours = (np.abs(np.diff(table.samples)) <= 1) & (gaps <= _LONGEST_GAP)
    is_cheap = gaps * _CHEAP_GAP <= table.stops[1:] - table.starts[1:]
    begins = np.concatenate([[True], (np.diff(table.sources) != 0) | ~(are_neighbours | is_cheap)])
    run_starts = table.starts[np.maximum.accumulate(np.where(begins, np.arange(count), 0))]
    begins[1:] |= np.diff((table.starts - run_starts) // _LONGEST_READ) != 0
    return table, np.flatnonzero(begins)


class _Stretch(NamedTuple):
    table: RangeTable
    stop: int  # the number of the step after it


class ReadAhead:
    """Serves the steps from one place on, in order. Its threads never refer back to the feed."""

    def __init__(self, find_ranges: RangeFinder, plan: Plan, epoch: int, position: int, outlives_epoch: bool) -> None:
        self._find_ranges, self._plan, self._outlives_epoch = find_ranges, plan, outlives_epoch
        self._fetcher = Fetcher()
        self._supplies: dict[int, PrefetchedBytes] = {}  # those that only one of the feed and the planner has had
        self._sources: dict[tuple[Storage, StoredObject], int] = {}
        self._source_list: list[tuple[Storage, StoredObject]] = []
        self._planned = 0  # steps
        self._has_failed = False
        self._planner = threading.Thread(target=self._run, args=(epoch, position), name="feedline-plan", daemon=True)
        self._planner.start()

    def next_prefetched(self) -> PrefetchedBytes:
        fetcher = self._fetcher
        with fetcher.changed:
            supply = self._supply(fetcher.asked)
            supply.is_planned |= self._has_failed
            fetcher.asked += 1
            fetcher.dispatch()
        return supply

    def note_done(self) -> None:
        """The earliest step under way no longer needs its bytes."""
        with self._fetcher.changed:
            self._fetcher.done += 1
            self._fetcher.dispatch()

    def close(self) -> None:
        self._fetcher.close(self._planner)
        self._supplies.clear()

    def _supply(self, number: int) -> PrefetchedBytes:
        if number in self._supplies:
            return self._supplies.pop(number)
        return self._supplies.setdefault(number, PrefetchedBytes(self._fetcher.wait, self._fetcher.quit))

    def _run(self, epoch: int, position: int) -> None:
        fetcher = self._fetcher
        try:
            while not fetcher.quit.is_set():
                nbytes = self._plan_epoch(self._plan.steps(epoch, position))
                if not self._outlives_epoch or nbytes <= _EPOCH_BUDGETS * fetcher.budget:
                    fetcher.wait(lambda: fetcher.asked > self._planned)
                epoch, position = epoch + 1, 0
        finally:
            with fetcher.changed:  # whatever went wrong, batches are still made, by direct reads
                self._has_failed = True
                for supply in list(self._supplies.values()):
                    supply.is_planned = True
                fetcher.changed.notify_all()

    def _plan_epoch(self, steps: Iterator[Step]) -> int:
        """A read that a stretch needs takes along its neighbours in the next, so a block is one read wherever cut."""
        fetcher, reach = self._fetcher, -(-_round_length(self._plan.order.picker) // self._plan.ranks)
        most_steps_ahead = max(1, _MOST_SAMPLES_AHEAD // self._plan.batch_size)
        stretches = self._stretches(steps, reach)
        early: dict[int, list[SampleRange]] = {}  # of steps that are not yet planned in full
        stretch, total = next(stretches, None), 0
        while stretch is not None and not fetcher.quit.is_set():
            following = next(stretches, None) if reach else None
            table = RangeTable.joining([stretch.table, following.table]) if following else stretch.table
            orders, rest = self._orders(table, stretch.stop, early)
            total += table.nbytes - rest.nbytes
            with fetcher.changed:
                for number in range(self._planned, stretch.stop):
                    _stock(self._supply(number), early.pop(number, []))
                self._planned = stretch.stop
                fetcher.budget = min(max(fetcher.budget, table.nbytes, _SMALLEST_BUDGET), _LARGEST_BUDGET)
                fetcher.add(orders)
            del orders
            fetcher.wait(
                lambda: (
                    fetcher.asked >= self._planned
                    or (fetcher.is_running_low and self._planned - fetcher.asked < most_steps_ahead)
                )
            )
            stretch = _Stretch(rest, following.stop) if following else next(stretches, None)
        return total

    def _stretches(self, steps: Iterator[Step], reach: int) -> Iterator[_Stretch]:
        """Runs of steps with at least `reach` samples, unless they would take too much memory."""
        number, samples, nbytes, tables = self._planned, 0, 0, []
        slice_steps = max(1, _SLICE_SAMPLES // self._plan.batch_size)
        while not self._fetcher.quit.is_set() and (some := list(itertools.islice(steps, slice_steps))):
            table = self._locate(some, number)
            sizes = np.bincount(table.steps - number, table.stops - table.starts, len(some)).tolist()
            tables.append(table)
            for step, size in zip(some, sizes, strict=True):
                number, samples, nbytes = number + 1, samples + len(step.indices), nbytes + size
                if samples >= max(reach, _SLICE_SAMPLES) or nbytes >= _LARGEST_STRETCH or not step.steps_left:
                    table = RangeTable.joining(tables)
                    yield _Stretch(table[table.steps < number], number)
                    samples, nbytes, tables = 0, 0, [table[table.steps >= number]]

    def _locate(self, steps: list[Step], first: int) -> RangeTable:
        indices = np.concatenate([step.indices for step in steps])
        numbers = np.repeat(np.arange(first, first + len(steps)), [len(step.indices) for step in steps])
        try:
            found = self._find_ranges(indices)
        except Exception:  # reading the sample raises it again, in its turn and with its name
            found = []
        tables = []
        for spans in found:
            objects, which = np.unique(spans.numbers, return_inverse=True)
            sources = np.array([self._number(spans.storage, spans.objects[each]) for each in objects], np.int64)
            starts, stops = spans.starts.astype(np.int64), spans.stops.astype(np.int64)
            table = RangeTable(numbers[spans.rows], indices[spans.rows], sources[which], starts, stops)
            tables.append(table[(table.sources >= 0) & (stops > starts)])
        return RangeTable.joining(tables)

    def _number(self, storage: Storage, source: StoredObject) -> int:
        if not source.is_remote:
            return -1
        number = self._sources.setdefault((storage, source), len(self._source_list))
        if number == len(self._source_list):
            self._source_list.append((storage, source))
        return number

    def _orders(
        self, table: RangeTable, stop: int, shares: dict[int, list[SampleRange]]
    ) -> tuple[list[QueuedRead], RangeTable]:
        """The reads that steps before `stop` need, and the spans that they leave out. Each step's `shares` grow."""
        table, begins = merge(table)
        if not len(begins):
            return [], table
        ends = np.append(begins[1:], len(table.steps))
        firsts, lasts = np.minimum.reduceat(table.steps, begins), np.maximum.reduceat(table.steps, begins)
        stops = np.maximum.reduceat(table.stops, begins)
        rows = list(zip(*(column.tolist() for column in vars(table).values()), strict=True))
        orders = []
        for read in np.argsort(firsts, kind="stable")[: np.count_nonzero(firsts < stop)].tolist():
            storage, source = self._source_list[table.sources[begins[read]]]
            fetch = RangeRead(source, int(table.starts[begins[read]]), int(stops[read]))
            orders.append(QueuedRead(int(firsts[read]), int(lasts[read]), storage.fetch, fetch))
            for step, sample, _, start, end in rows[begins[read] : ends[read]]:
                shares.setdefault(step, []).append(SampleRange(start, end, fetch, sample))
        return orders, table[np.repeat(firsts >= stop, ends - begins)]


def _stock(supply: PrefetchedBytes, shares: list[SampleRange]) -> None:
    for share in sorted(shares, key=lambda share: share[:2]):
        supply.shares.setdefault(share.fetch.source, []).append(share)
    supply.is_planned = True


def _round_length(picker: Picker | None) -> int:
    """Within how many positions all samples of a block come; 0 if the order has no blocks."""
    if isinstance(picker, Quotas):
        lengths = zip(map(_round_length, picker.parts), picker.weights, strict=True)
        longest = max(length * sum(picker.weights) // weight for length, weight in lengths)
        return min(longest, 4 * sum(map(_round_length, picker.parts)))  # a rare part is not worth looking far for
    return picker.round_length if isinstance(picker, Blocks) else 0
