"""Looks through a rank's upcoming steps, and has their remote bytes fetched before the engine wants them.

A planner thread asks the reader where the samples are, a group of steps at a time. It merges their byte ranges into a
few large reads, and queues those with a `Fetcher`.
"""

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

_SLICE_SAMPLES = 512  # The reader is asked about this many samples at a time.
_MAX_GROUP_BYTES = 5 << 27  # This holds a round of 64 lanes on one rank, with some to spare.
_SMALLEST_BUDGET, _LARGEST_BUDGET = 1 << 27, 1 << 30
_MAX_SAMPLES_AHEAD = 1 << 16  # Planning pauses when it is this far ahead of the engine.
_EPOCH_BUDGETS = 10  # The next epoch may never come, so it starts early only if that would waste under a tenth of one.
_LONGEST_READ = 1 << 22
_LONGEST_GAP = 1 << 16  # Between consecutive samples, this many bytes of headers and unwanted members are read too.
_CHEAP_GAP = 32  # Between any two samples, a gap is read too if it is this many times shorter than the second.


@dataclass(frozen=True)
class RangeTable:
    """A table with a row for each byte range. `objects` holds the numbers that `ReadAhead` gives to stored objects."""

    steps: Indices
    samples: Indices
    objects: Indices
    starts: Indices
    stops: Indices

    @staticmethod
    def concatenate(tables: list["RangeTable"]) -> "RangeTable":
        if not tables:
            return RangeTable(*np.empty((5, 0), np.int64))
        return RangeTable(*map(np.concatenate, zip(*(vars(table).values() for table in tables), strict=True)))

    def __getitem__(self, rows: NDArray[Any]) -> "RangeTable":
        return RangeTable(*(column[rows] for column in vars(self).values()))

    @property
    def nbytes(self) -> int:
        return int((self.stops - self.starts).sum())


def merge(table: RangeTable) -> tuple[RangeTable, Indices]:
    """Join ranges into a few large reads that hold little else.

    Return the table sorted by object and offset, and the row at which each read begins.
    """
    table = table[np.lexsort((table.stops, table.starts, table.objects))]
    count = len(table.starts)
    if not count:
        return table, np.empty(0, np.int64)
    gaps = table.starts[1:] - table.stops[:-1]
    are_neighbours = (np.abs(np.diff(table.samples)) <= 1) & (gaps <= _LONGEST_GAP)
    is_cheap = gaps * _CHEAP_GAP <= table.stops[1:] - table.starts[1:]
    begins = np.concatenate([[True], (np.diff(table.objects) != 0) | ~(are_neighbours | is_cheap)])
    read_starts = table.starts[np.maximum.accumulate(np.where(begins, np.arange(count), 0))]
    begins[1:] |= np.diff((table.starts - read_starts) // _LONGEST_READ) != 0
    return table, np.flatnonzero(begins)


class _StepGroup(NamedTuple):
    table: RangeTable
    stop: int  # This is the number of the first step after the group.


class ReadAhead:
    """Gives the prefetched bytes of each step in turn, from a position on.

    Its threads never refer to its owner, so that the owner can be garbage collected while they run.
    """

    def __init__(self, find_ranges: RangeFinder, plan: Plan, epoch: int, position: int, outlives_epoch: bool) -> None:
        self._find_ranges, self._plan, self._outlives_epoch = find_ranges, plan, outlives_epoch
        self._fetcher = Fetcher()
        self._unpaired: dict[int, PrefetchedBytes] = {}
        self._object_numbers: dict[tuple[Storage, StoredObject], int] = {}
        self._objects: list[tuple[Storage, StoredObject]] = []
        self._planned_steps = 0
        self._max_samples_ahead = _MAX_SAMPLES_AHEAD
        self._has_failed = False
        self._planner = threading.Thread(target=self._run, args=(epoch, position), name="feedline-plan", daemon=True)
        self._planner.start()

    def next_prefetched(self) -> PrefetchedBytes:
        fetcher = self._fetcher
        with fetcher.changed:
            prefetched = self._prefetched_for(fetcher.requested_steps)
            prefetched.is_planned |= self._has_failed
            fetcher.requested_steps += 1
            fetcher.dispatch()
        return prefetched

    def note_done(self) -> None:
        """Note that the earliest unfinished step no longer needs its bytes."""
        with self._fetcher.changed:
            self._fetcher.finished_steps += 1
            self._fetcher.dispatch()

    def close(self) -> None:
        self._fetcher.close(self._planner)
        self._unpaired.clear()

    def _prefetched_for(self, number: int) -> PrefetchedBytes:
        """Return a step's bytes. The owner and the planner each ask once, in either order, and get the same object."""
        if number in self._unpaired:
            return self._unpaired.pop(number)
        return self._unpaired.setdefault(number, PrefetchedBytes(self._fetcher.wait, self._fetcher.quit))

    def _run(self, epoch: int, position: int) -> None:
        fetcher = self._fetcher
        try:
            while not fetcher.quit.is_set():
                nbytes = self._plan_epoch(self._plan.steps(epoch, position))
                if not self._outlives_epoch or nbytes <= _EPOCH_BUDGETS * fetcher.budget:
                    fetcher.wait(lambda: fetcher.requested_steps > self._planned_steps)
                epoch, position = epoch + 1, 0
        finally:
            with fetcher.changed:  # Whatever went wrong, batches can still be made by direct reads.
                self._has_failed = True
                for prefetched in list(self._unpaired.values()):
                    prefetched.is_planned = True
                fetcher.changed.notify_all()

    def _plan_epoch(self, steps: Iterator[Step]) -> int:
        """Queue an epoch's reads, and return the number of bytes that its samples need.

        Adjacent reads are merged across groups of steps, so that each block is fetched once.
        """
        fetcher, reach = self._fetcher, -(-_round_length(self._plan.order.picker) // self._plan.ranks)
        groups = self._groups(steps, reach)
        early: dict[int, list[SampleRange]] = {}  # These ranges belong to steps that are not yet fully planned.
        group, total = next(groups, None), 0
        while group is not None and not fetcher.quit.is_set():
            following = next(groups, None) if reach else None
            table = RangeTable.concatenate([group.table, following.table]) if following else group.table
            reads, rest = self._plan_reads(table, group.stop, early)
            total += table.nbytes - rest.nbytes
            with fetcher.changed:
                for number in range(self._planned_steps, group.stop):
                    self._prefetched_for(number).set_ranges(early.pop(number, []))
                self._planned_steps = group.stop
                fetcher.budget = min(max(fetcher.budget, table.nbytes, _SMALLEST_BUDGET), _LARGEST_BUDGET)
                fetcher.add(reads)
            del reads
            fetcher.wait(self._may_plan_on)
            group = _StepGroup(rest, following.stop) if following else next(groups, None)
        return total

    def _may_plan_on(self) -> bool:
        ahead = self._planned_steps - self._fetcher.requested_steps
        most = max(1, self._max_samples_ahead // self._plan.batch_size)
        return ahead <= 0 or (self._fetcher.is_running_low and ahead < most)

    def _groups(self, steps: Iterator[Step], reach: int) -> Iterator[_StepGroup]:
        """Yield groups of steps with at least `reach` samples each, or fewer if those would take too much memory."""
        number, samples, nbytes, tables = self._planned_steps, 0, 0, []
        slice_steps = max(1, _SLICE_SAMPLES // self._plan.batch_size)
        while not self._fetcher.quit.is_set() and (some := list(itertools.islice(steps, slice_steps))):
            table = self._locate(some, number)
            sizes = np.bincount(table.steps - number, table.stops - table.starts, len(some)).tolist()
            tables.append(table)
            for step, size in zip(some, sizes, strict=True):
                number, samples, nbytes = number + 1, samples + len(step.indices), nbytes + size
                if samples >= max(reach, _SLICE_SAMPLES) or nbytes >= _MAX_GROUP_BYTES or not step.steps_left:
                    table = RangeTable.concatenate(tables)
                    yield _StepGroup(table[table.steps < number], number)
                    samples, nbytes, tables = 0, 0, [table[table.steps >= number]]

    def _locate(self, steps: list[Step], first: int) -> RangeTable:
        indices = np.concatenate([step.indices for step in steps])
        numbers = np.repeat(np.arange(first, first + len(steps)), [len(step.indices) for step in steps])
        try:
            found = self._find_ranges(indices)
            for ranges in found:
                if ranges.prepare is not None:
                    # What is decoded ahead is outside the fetcher's budget, so it needs a limit of its own.
                    fitting = _SMALLEST_BUDGET // max(1, ranges.prepared_bytes)
                    self._max_samples_ahead = min(self._max_samples_ahead, fitting)
                    ranges.prepare(self._fetcher.quit)
        except Exception:  # Reading the sample raises the error again, in its turn and with the sample's name.
            found = []
        tables = []
        for ranges in found:
            distinct, which = np.unique(ranges.numbers, return_inverse=True)
            objects = np.array(
                [self._object_number(ranges.storage, ranges.objects[each]) for each in distinct], np.int64
            )
            starts, stops = ranges.starts.astype(np.int64), ranges.stops.astype(np.int64)
            table = RangeTable(numbers[ranges.rows], indices[ranges.rows], objects[which], starts, stops)
            tables.append(table[(table.objects >= 0) & (stops > starts)])
        return RangeTable.concatenate(tables)

    def _object_number(self, storage: Storage, stored: StoredObject) -> int:
        if not stored.is_remote:
            return -1
        number = self._object_numbers.setdefault((storage, stored), len(self._objects))
        if number == len(self._objects):
            self._objects.append((storage, stored))
        return number

    def _plan_reads(
        self, table: RangeTable, stop: int, by_step: dict[int, list[SampleRange]]
    ) -> tuple[list[QueuedRead], RangeTable]:
        """Return the reads that the steps before `stop` need, and the rows that those reads do not cover.

        The ranges that they do cover are added to `by_step`.
        """
        table, begins = merge(table)
        if not len(begins):
            return [], table
        ends = np.append(begins[1:], len(table.steps))
        firsts, lasts = np.minimum.reduceat(table.steps, begins), np.maximum.reduceat(table.steps, begins)
        stops = np.maximum.reduceat(table.stops, begins)
        rows = list(zip(*(column.tolist() for column in vars(table).values()), strict=True))
        reads = []
        for read in np.argsort(firsts, kind="stable")[: np.count_nonzero(firsts < stop)].tolist():
            storage, stored = self._objects[table.objects[begins[read]]]
            merged = RangeRead(stored, int(table.starts[begins[read]]), int(stops[read]))
            reads.append(QueuedRead(int(firsts[read]), int(lasts[read]), storage.fetch, merged))
            for step, sample, _, start, end in rows[begins[read] : ends[read]]:
                by_step.setdefault(step, []).append(SampleRange(start, end, merged, sample))
        return reads, table[np.repeat(firsts >= stop, ends - begins)]


def _round_length(picker: Picker | None) -> int:
    """Return the number of positions within which all samples of a block come, or 0 if the order has no blocks."""
    if isinstance(picker, Quotas):
        lengths = zip(map(_round_length, picker.parts), picker.weights, strict=True)
        longest = max(length * sum(picker.weights) // weight for length, weight in lengths)
        # A rare part of a mix is not worth looking far ahead for.
        return min(longest, 4 * sum(map(_round_length, picker.parts)))
    return picker.round_length if isinstance(picker, Blocks) else 0
