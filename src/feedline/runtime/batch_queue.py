"""Keeps an engine a few batches ahead of the training loop."""

import atexit
import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator

from feedline.runtime.processes.pool import Processes
from feedline.runtime.read_ahead import ReadAhead
from feedline.runtime.threads import Inline, InProcess, Threads
from feedline.runtime.work import BatchFuture, BatchResult, Engine, Work
from feedline.sampling.plan import Plan, Step
from feedline.sources.protocol import RangeFinder

_open: weakref.WeakSet["BatchQueue"] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for queue in list(_open):
        queue.close()


def engine_for(work: Work) -> Callable[[Work], Engine]:
    if work.workers == 0 or not work.reads or work.is_trivial:
        return Inline
    return Threads if work.is_native else Processes


class BatchQueue:
    """Owns an engine, and closes it when dropped. The engine's threads never refer back to it."""

    _engine: Engine | None = None
    _read_ahead: ReadAhead | None = None

    def __init__(self, work: Work) -> None:
        self._work = work
        self._signature = work.signature()
        self._owner = os.getpid()
        self._expected: tuple[Plan, int, int] | None = None
        self._following: tuple[Plan, int, int] | None = None  # This is where the last step that was taken ends.
        self._steps: Iterator[Step] = iter(())
        self._under_way: deque[tuple[Step, BatchFuture]] = deque()
        self._engine = engine_for(work)(work)
        self.outlives_epoch = self._engine.outlives_epoch
        _open.add(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked copy, whose workers are another process's and must be left alone."""
        return self._owner != os.getpid()

    def serves(self, work: Work) -> bool:
        return self._engine is not None and not self.is_inherited and self._signature == work.signature()

    def take(self, plan: Plan, epoch: int, position: int) -> tuple[Step, BatchFuture]:
        """Return the step that starts at this position, and its batch. Only steps asked for in order are prefetched."""
        engine = self._engine
        assert engine is not None
        find_ranges = self._work.range_finder
        # Remote data needs many blocks for an epoch's first batches, so `ReadAhead` decides whether to start early.
        reads_across_epochs = engine.reads_across_epochs and find_ranges is None
        if self._expected != (plan, epoch, position):
            self._under_way.clear()
            self._steps = plan.steps(epoch, position)
            if reads_across_epochs:
                later = (step for each in itertools.count(epoch + 1) for step in plan.steps(each, 0))
                self._steps = itertools.chain(self._steps, later)
            if isinstance(engine, InProcess):
                self._steps = engine.look_ahead(self._steps)
        if find_ranges is not None:
            self._fetch_from(find_ranges, plan, epoch, position)
        for step in itertools.islice(self._steps, engine.depth + 1 - len(self._under_way)):
            prefetched = None if self._read_ahead is None else self._read_ahead.next_prefetched()
            self._under_way.append((step, engine.submit(step, prefetched)))
        step, future = self._under_way.popleft()
        self._following = (plan, epoch, step.end) if step.steps_left else (plan, epoch + 1, 0)
        self._expected = self._following if step.steps_left or reads_across_epochs else None
        return step, future

    def if_ready(self) -> BatchResult | None:
        """Return the batch after the last one taken, if it is ready."""
        return self._under_way[0][1].if_ready() if self._under_way else None

    def _fetch_from(self, find_ranges: RangeFinder, plan: Plan, epoch: int, position: int) -> None:
        if self._read_ahead is not None and self._following == (plan, epoch, position):
            self._read_ahead.note_done()
            return
        if self._read_ahead is not None:
            self._read_ahead.close()
        self._read_ahead = ReadAhead(find_ranges, plan, epoch, position, self.outlives_epoch)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None and not self.is_inherited:
            if self._read_ahead is not None:
                self._read_ahead.close()  # This comes first, since the engine's threads may be waiting for it.
                self._read_ahead = None
            engine.close()
            self._under_way.clear()
            self._work.reader.end_epoch()

    __del__ = close
