"""One pass over a loader."""

import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch

from feedline.errors import SampleError
from feedline.loading.cursor import Cursor, Place
from feedline.loading.stats import Tally
from feedline.runtime.delivery import Delivery
from feedline.runtime.feed import Feed
from feedline.runtime.made import Made
from feedline.runtime.samplewise import run_on_batch
from feedline.runtime.seeding import globals_kept
from feedline.runtime.stages import Part, keep
from feedline.runtime.upload import Upload
from feedline.runtime.work import Work
from feedline.sampling.plan import Plan, Step
from feedline.util.threads import cached_property
from feedline.util.timing import TRANSFORM, Recording


@dataclass(frozen=True)
class Setup:
    """A loader's settings, as they stood at the first `next`."""

    plan: Plan
    work: Work
    batch_transform: Callable[..., Any] | None
    part: Part
    delivery: Delivery
    tally: Tally

    @cached_property
    def transforms_late(self) -> bool:
        """Whether the caller's thread has more to do to a batch."""
        mixes = self.work.mixer is not None and not self.work.is_native
        return self.work.reads and (mixes or self.batch_transform is not None)

    def upload_early(self, feed: Feed) -> Upload | None:
        """Start on the next batch's copy, so that it overlaps the step also in a loop that waits for each one."""
        if self.delivery.gpu is None or self.transforms_late or self.part != "all" or (made := feed.peek()) is None:
            return None
        return Upload(made.batch, self.delivery.gpu)

    def finish(self, made: Made, step: Step, early: Upload | None) -> Any:
        batch, faults, costs = made
        self.tally.spend(costs)
        if faults:
            self.tally.note(faults, self.plan.order.size)
        if self.transforms_late:
            with Recording(TRANSFORM) as late_costs:
                batch = self._transformed(batch, step)
            self.tally.spend([late_costs])
        batch = self.delivery.deliver(keep(self.part, batch), early)
        if self.plan.tail != "mask":
            return batch
        valid = torch.arange(len(step.indices), device="cpu") < step.real
        for fault in faults:
            valid[fault.row] = False
        return batch, self.delivery.move(valid)

    def _transformed(self, batch: Any, step: Step) -> Any:
        if self.batch_transform is None:
            assert self.work.mixer is not None
            return self.work.mixer(batch, step, in_place=False)  # the user's collate may return its dataset's memory
        with globals_kept():
            arguments = batch if isinstance(batch, tuple | list) else [batch]
            return run_on_batch(step, "batch_transform", self.batch_transform, *arguments)


class Owner(Protocol):
    """What an iterator needs of its loader."""

    _cursor: Cursor
    _spare: list[Feed]  # at most one: workers, and perhaps batches, kept from the last epoch
    _iterations: "weakref.WeakSet[Iteration]"

    def __len__(self) -> int: ...
    def _begin(self) -> tuple[Setup, Place]: ...


class Iteration(Iterator[Any]):
    """Lazy: nothing is read, not even the position, until the first `next`.

    All of an epoch's closing work is done before its last batch is returned, since some trainers never ask again.
    """

    def __init__(self, loader: Owner) -> None:
        self._loader = loader
        self._cursor = loader._cursor
        self._setup: Setup | None = None
        self._feed: Feed | None = None
        self._early: Upload | None = None
        self._place = Place(0, 0)
        self._jumps_seen = self._requests_seen = 0
        self._handed_over = 0
        self._interrupted: Place | None = None  # where another iterator stood when this one began
        self._is_over = False

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        asked = time.perf_counter()
        try:
            return self._next()
        finally:
            if self._setup is not None:
                self._setup.tally.wait_seconds += time.perf_counter() - asked

    def _next(self) -> Any:
        if self._is_over:
            self._end()
        if self._setup is None:
            if any(other._setup is not None and not other._is_over for other in self._loader._iterations):
                self._interrupted = self._cursor.place
            self._setup, self._place = self._loader._begin()
            self._jumps_seen, self._requests_seen = self._cursor.jumps, self._cursor.requests
        setup = self._setup
        if self._jumps_seen != self._cursor.jumps:
            self._follow_jump()
        if setup.plan.count(self._place.position) == 0:
            self._finish(setup)
            self._end()
        try:
            batch, step = self._take(setup)
        except BaseException:
            self.close()
            raise
        self._handed_over += 1
        setup.tally.count(len(step.indices))
        if step.steps_left:
            self._cursor.move(self._place)
        else:
            self._finish(setup)
        return batch

    def close(self) -> None:
        """Stop the workers. A further `next` starts new ones."""
        feed, self._feed, self._early = self._feed, None, None
        if feed is not None:
            feed.close()

    def __del__(self) -> None:
        is_peek = self._handed_over == 1 and not self._is_over and self._cursor.place is self._place
        if is_peek and self._interrupted is not None and self._interrupted.epoch == self._place.epoch:
            self._cursor.move(self._interrupted)
        if self._setup is not None and self._setup.work.persistent_workers and not self._setup.work.is_native:
            self._release()

    def _take(self, setup: Setup) -> tuple[Any, Step]:
        if self._feed is None or self._feed.is_inherited:
            self._feed, self._early = self._claim(setup.work), None
        step, coming = self._feed.take(setup.plan, *self._place)
        try:
            batch = setup.finish(coming.wait(), step, self._early)
        except SampleError:
            # As with a DataLoader, a caller that catches the error and asks again gets the batch after.
            self._place = Place(step.epoch, step.end)
            raise
        self._place = Place(step.epoch, step.end)
        self._early = setup.upload_early(self._feed) if step.steps_left else None
        return batch, step

    def _claim(self, work: Work) -> Feed:
        while self._loader._spare:
            spare = self._loader._spare.pop()
            if spare.serves(work):
                return spare
            spare.close()
        return Feed(work)

    def _release(self) -> None:
        if self._feed is not None and self._feed.outlives_epoch and not self._loader._spare:
            self._loader._spare.append(self._feed)
            self._feed = None
        self.close()

    def _follow_jump(self) -> None:
        if self._cursor.landing.epoch != self._place.epoch:
            self._is_over = True
            self._release()
            raise StopIteration
        self._jumps_seen, self._place = self._cursor.jumps, self._cursor.landing

    def _end(self) -> NoReturn:
        if self._jumps_seen == self._cursor.jumps:
            self._cursor.forget_loaded()
        self._jumps_seen = -1
        raise StopIteration

    def _finish(self, setup: Setup) -> None:
        self._is_over = True
        self._cursor.finish(Place(self._place.epoch, setup.plan.order.length), self._requests_seen)
        if self._handed_over > 1:  # a single batch may have been a peek
            self._cursor.forget_loaded()
        self._release()
        setup.work.reader.end_epoch()
