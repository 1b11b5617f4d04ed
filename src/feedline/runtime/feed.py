"""Keeps an engine a few batches ahead of the training loop."""

import atexit
import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator

from feedline.runtime.engine import Engine, Inline
from feedline.runtime.made import Coming, Made
from feedline.runtime.processes.pool import Processes
from feedline.runtime.read_ahead import ReadAhead
from feedline.runtime.threads import Threads
from feedline.runtime.work import Work
from feedline.sampling.plan import Plan, Step

_open: weakref.WeakSet["Feed"] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for feed in list(_open):
        feed.close()


def engine_for(work: Work) -> Callable[[Work], Engine]:
    if work.workers == 0 or not work.reads or work.is_trivial:
        return Inline
    return Threads if work.is_native else Processes


class Feed:
    """Owns an engine, and closes it when dropped. The engine's threads never refer back to it."""

    _engine: Engine | None = None
    _read_ahead: ReadAhead | None = None

    def __init__(self, work: Work) -> None:
        self._work = work
        self._signature = work.signature()
        self._owner = os.getpid()
        self._expected: tuple[Plan, int, int] | None = None
        self._following: tuple[Plan, int, int] | None = None  # the place after the last step taken
        self._steps: Iterator[Step] = iter(())
        self._under_way: deque[tuple[Step, Coming]] = deque()
        self._engine = engine_for(work)(work)
        self.outlives_epoch = self._engine.outlives_epoch
        _open.add(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked copy, whose workers are another process's and must be left alone."""
        return self._owner != os.getpid()

    def serves(self, work: Work) -> bool:
        return self._engine is not None and not self.is_inherited and self._signature == work.signature()

    def take(self, plan: Plan, epoch: int, position: int) -> tuple[Step, Coming]:
        """The step that starts at this place, and its batch. Asking in order is what makes it quick."""
        engine = self._engine
        assert engine is not None
        is_remote = self._work.reads and self._work.range_finder is not None
        # An epoch's first batches need a whole round of blocks: whether to fetch that early is read-ahead's choice.
        reads_across_epochs = engine.reads_across_epochs and not is_remote
        if self._expected != (plan, epoch, position):
            self._under_way.clear()
            self._steps = plan.steps(epoch, position)
            if reads_across_epochs:
                later = (step for each in itertools.count(epoch + 1) for step in plan.steps(each, 0))
                self._steps = itertools.chain(self._steps, later)
        if is_remote:
            self._follow(plan, epoch, position)
        for step in itertools.islice(self._steps, engine.depth + 1 - len(self._under_way)):
            supply = None if self._read_ahead is None else self._read_ahead.next_prefetched()
            self._under_way.append((step, engine.submit(step, supply)))
        step, coming = self._under_way.popleft()
        self._following = (plan, epoch, step.end) if step.steps_left else (plan, epoch + 1, 0)
        self._expected = self._following if step.steps_left or reads_across_epochs else None
        return step, coming

    def peek(self) -> Made | None:
        """The batch after the last one taken, if it is ready."""
        return self._under_way[0][1].peek() if self._under_way else None

    def _follow(self, plan: Plan, epoch: int, position: int) -> None:
        if self._read_ahead is not None and self._following == (plan, epoch, position):
            self._read_ahead.note_done()
            return
        if self._read_ahead is not None:
            self._read_ahead.close()
        self._read_ahead = ReadAhead(self._work.range_finder, plan, epoch, position, self.outlives_epoch)

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None and not self.is_inherited:
            if self._read_ahead is not None:
                self._read_ahead.close()  # first, since the engine's threads may be waiting for it
                self._read_ahead = None
            engine.close()
            self._under_way.clear()
            self._work.reader.end_epoch()

    __del__ = close
