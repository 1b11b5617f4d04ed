"""One pass over a loader: it takes each batch from the queue, finishes it and commits the position."""

import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import torch

from feedline.errors import SampleError
from feedline.loading.position import Pass, Position, is_for_statement
from feedline.loading.stats import Stats
from feedline.runtime.batch_queue import BatchQueue
from feedline.runtime.batching import globals_restored, run_on_batch
from feedline.runtime.context_parallel import ContextShare
from feedline.runtime.delivery import Delivery, StagePart, Upload, keep_part
from feedline.runtime.own_code.generators import OwnGenerators
from feedline.runtime.shared_buffers import SharedBuffers
from feedline.runtime.work import BatchResult, Work
from feedline.sampling.plan import Plan, Step
from feedline.util.threads import cached_property
from feedline.util.timing import TRANSFORM, Recording


@dataclass(frozen=True)
class Setup:
    """A loader's settings as they stood at the first `next` of a pass, and what they do to a batch once it is made."""

    plan: Plan
    work: Work
    batch_transform: Callable[..., Any] | None  # If the transform is keyed, `work` has it too.
    part: StagePart
    delivery: Delivery
    stats: Stats
    context: ContextShare | None = None

    @cached_property
    def transforms_late(self) -> bool:
        """Whether the batch transform is left for the caller's thread."""
        is_done_already = self.work.keyed_transform is not None and self.work.is_native
        return self.work.reads and self.batch_transform is not None and not is_done_already

    @cached_property
    def _transform_generators(self) -> OwnGenerators:
        return OwnGenerators(self.batch_transform)

    def upload_early(self, queue: BatchQueue) -> Upload | None:
        """Start on the next batch's copy, so that it overlaps the step even in a loop that waits for each one."""
        if (
            self.delivery.gpu is None
            or self.transforms_late
            or self.context is not None
            or self.part != "all"
            or (result := queue.if_ready()) is None
        ):
            return None
        return Upload(result.batch, self.delivery.gpu)

    def finish(self, result: BatchResult, step: Step, early: Upload | None) -> Any:
        batch, replacements, costs, images, notes = result
        for topic, warning in notes:
            self.work.facts.note(topic, warning)
        self.stats.add_costs(costs)
        if images:
            self.stats.add_images(images)
        if replacements:
            self.stats.add_replacements(replacements, self.plan.order.size)
        if self.transforms_late:
            with Recording(TRANSFORM) as late_costs:
                batch = self._transformed(batch, step)
            self.stats.add_costs([late_costs])
        if self.context is not None and self.work.reads:
            batch = self.context.of(batch)
        batch = self.delivery.deliver(keep_part(self.part, batch), early)
        if self.plan.tail != "mask":
            return batch
        valid = torch.arange(len(step.indices), device="cpu") < step.real
        for replacement in replacements:
            valid[replacement.row] = False
        return batch, self.delivery.move(valid)

    def _transformed(self, batch: Any, step: Step) -> Any:
        if self.work.keyed_transform is not None:
            # It works on a copy, since the user's collate_fn may have returned its dataset's own memory.
            return self.work.keyed_transform(batch, step, in_place=False)
        assert self.batch_transform is not None
        with globals_restored():
            arguments = batch if isinstance(batch, tuple | list) else [batch]
            return run_on_batch(step, "batch_transform", self._transform_generators, self.batch_transform, *arguments)


class LoaderQueues:
    """Keeps track of a loader's running queues, so that a later pass can take one over and `close` can stop them."""

    def __init__(self) -> None:
        self.iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()
        self._spare: list[BatchQueue] = []  # It holds at most one queue, which was kept from the last pass.
        # The buffers outlive a pass, so that the next one's workers need no fresh pages.
        self.shared_buffers = lru_cache(maxsize=1)(SharedBuffers)

    def queue_for(self, work: Work) -> BatchQueue:
        while self._spare:
            spare = self._spare.pop()
            if spare.serves(work):
                return spare
            spare.close()
        return BatchQueue(work)

    def give_back(self, queue: BatchQueue) -> None:
        if queue.outlives_epoch and not self._spare:
            self._spare.append(queue)
        else:
            queue.close()

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        while self._spare:
            self._spare.pop().close()
        self.shared_buffers.cache_clear()


class _IteratedLoader(Protocol):
    def __len__(self) -> int: ...
    def _begin(self, in_for_loop: bool) -> tuple[Setup, Pass]: ...
    def _before_second_step(self, setup: Setup, this_pass: Pass) -> None: ...


class LoaderIterator(Iterator[Any]):
    """Nothing is read, not even the position, until the first `next`.

    All of an epoch's closing work is done before its last batch is returned, since some trainers never ask again.
    """

    def __init__(self, loader: _IteratedLoader, queues: LoaderQueues) -> None:
        self._loader, self._queues = loader, queues
        self._begun: tuple[Setup, Pass] | None = None
        self._queue: BatchQueue | None = None
        self._early: Upload | None = None
        self._calls = 0
        queues.iterators.add(self)

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        asked = time.perf_counter()
        setup, this_pass = self._begun = self._begun or self._loader._begin(is_for_statement(sys._getframe().f_back))
        self._calls += 1
        try:
            if self._calls == 2:
                self._loader._before_second_step(setup, this_pass)
            batch, step = self._take(setup, this_pass)
        except BaseException:
            this_pass.is_open = False
            self.close()
            raise
        finally:
            setup.stats.wait_seconds += time.perf_counter() - asked
        setup.stats.add_batch(len(step.indices))
        # This comes last, so that a Ctrl-C at any earlier moment leaves the batch uncounted.
        this_pass.commit(step.end, not step.steps_left)
        return batch

    def close(self) -> None:
        """Stop the workers. A further `next` starts new ones."""
        queue, self._queue, self._early = self._queue, None, None
        if queue is not None:
            queue.close()

    def __del__(self) -> None:
        """Hand persistent worker processes back after a `break`. Any other queue closes itself when it is dropped."""
        if self._begun is not None and self._begun[0].work.persistent_workers and not self._begun[0].work.is_native:
            self._give_back()

    def _take(self, setup: Setup, this_pass: Pass) -> tuple[Any, Step]:
        this_pass.follow_seek()
        epoch, offset, _ = this_pass.position
        if this_pass.is_finished or not setup.plan.count(offset):
            self._give_back()
            if not this_pass.is_finished:
                setup.work.reader.end_epoch()
                this_pass.commit(setup.plan.order.length, is_last=True, batches=0)
            this_pass.stop()
            raise StopIteration
        if self._queue is None or self._queue.is_inherited:
            self._queue, self._early = self._queues.queue_for(setup.work), None
        step, future = self._queue.take(setup.plan, epoch, offset)
        try:
            batch = setup.finish(future.wait(), step, self._early)
        except SampleError:
            # As with a DataLoader, a caller that catches the error and asks again gets the batch after.
            this_pass.position = Position(epoch, step.end)
            raise
        if step.steps_left:
            self._early = setup.upload_early(self._queue)
        else:
            self._give_back()
            setup.work.reader.end_epoch()
        return batch, step

    def _give_back(self) -> None:
        queue, self._queue, self._early = self._queue, None, None
        if queue is not None:
            self._queues.give_back(queue)
