"""What makes batches, and the one that does so on the caller's thread."""

import threading
from collections.abc import Callable
from typing import Protocol

from feedline.errors import WorkerError
from feedline.runtime.assembly import Assembly
from feedline.runtime.buffers import Buffers
from feedline.runtime.made import Coming, Made
from feedline.runtime.samplewise import Samplewise
from feedline.runtime.seeding import globals_kept
from feedline.runtime.work import Work
from feedline.sampling.plan import Step
from feedline.sources.protocol import CurrentSample
from feedline.storage.prefetch import PrefetchedBytes, using_prefetched


class Engine(Protocol):
    depth: int  # how many batches to keep under way
    reads_across_epochs: bool
    outlives_epoch: bool

    def submit(self, step: Step, supply: PrefetchedBytes | None) -> Coming:
        """Start on a batch."""

    def close(self) -> None:
        """Stop, leaving nothing running."""


class Pending:
    """A batch that another thread will deliver."""

    def __init__(self) -> None:
        self._ready = threading.Lock()
        self._ready.acquire()
        self._batch: Made | None = None
        self._error: BaseException | None = None

    def settle(self, batch: Made | None, error: BaseException | None = None) -> None:
        self._batch, self._error = batch, error
        self._ready.release()

    def peek(self) -> Made | None:
        return self._batch

    def wait(self, timeout: float, stuck_on: Callable[[], str]) -> Made:
        if not self._ready.acquire(timeout=min(timeout, threading.TIMEOUT_MAX) or -1):
            raise WorkerError(
                f"Timed out after {timeout:g} s waiting for {stuck_on()}; check the storage that it lies on, or raise "
                "timeout=."
            )
        batch, self._batch = self._batch, None
        if self._error is not None:
            raise self._error
        assert batch is not None
        return batch


class Inline:
    depth = 0
    reads_across_epochs = False
    outlives_epoch = False

    def __init__(self, work: Work) -> None:
        self._work = work
        self._buffers = Buffers(work.pinned_for)
        self._samplewise = (
            None if work.is_native else Samplewise(work.reader, work.collate_fn, work.stand_ins, self._buffers)
        )

    def submit(self, step: Step, supply: PrefetchedBytes | None) -> Coming:
        def make() -> Made:
            with using_prefetched(supply):
                return self._batch(step)

        return Coming(make if supply else lambda: self._batch(step))

    def close(self) -> None:
        pass

    def _batch(self, step: Step) -> Made:
        if not self._work.reads:
            return Made(None, [], [])
        if self._samplewise is not None:
            with globals_kept():
                return self._samplewise.batch(step, [0], 0)
        assembly = Assembly(self._work, self._buffers, step)
        assembly.fill(0, len(step.indices), CurrentSample())
        return assembly.made()
