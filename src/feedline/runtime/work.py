"""What an engine is asked to make, and what it gives back. An engine is a set of threads or worker processes."""

import multiprocessing
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple, Protocol

import torch

from feedline.errors import WorkerError
from feedline.runtime.failures import Replacement
from feedline.runtime.shared_buffers import SharedBuffers
from feedline.sampling.order import Order
from feedline.sampling.plan import Step
from feedline.sources.protocol import Filler, RangeFinder, Reader, filler_of, range_finder_of
from feedline.storage.prefetch import PrefetchedBytes
from feedline.util.threads import cached_property
from feedline.util.timing import Costs

_TRIVIAL_BYTES = 1 << 20


class KeyedTransform(Protocol):
    """A batch transform that draws from a step's keys and not from global generators, so that any thread may run it.

    A class offers one by defining `__feedline_keyed__(seed)`. Two must compare equal if their settings are equal.
    """

    def __call__(self, batch: Any, step: Step, in_place: bool) -> Any: ...


def is_keyed(batch_transform: Any) -> bool:
    """A subclass does not inherit this, because it may have overridden `__call__`."""
    return "__feedline_keyed__" in vars(type(batch_transform))


@dataclass(frozen=True)
class Work:
    """Everything that an engine needs, as it stood at the start of a pass."""

    dataset: Any  # A worker process makes a reader of its own from this.
    reader: Reader
    reads: bool  # The middle stages of a split pipeline read nothing.
    collate_fn: Callable[[list[Any]], Any] | None
    replace_from: Order | None  # A bad sample is replaced from this order. Without one, it raises.
    batch_size: int
    channels_last: bool
    keyed_transform: KeyedTransform | None
    pinned_for: torch.device | None
    workers: int
    prefetch_factor: int
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    persistent_workers: bool
    context: BaseContext | None
    shared_buffers: Callable[[int], SharedBuffers]  # This gives the loader's own, for so many batches under way.

    @cached_property
    def filler(self) -> Filler | None:
        return filler_of(self.reader)

    @cached_property
    def range_finder(self) -> RangeFinder | None:
        return range_finder_of(self.reader) if self.reads else None

    @cached_property
    def is_native(self) -> bool:
        """Whether the filler makes the batches. Otherwise samples are read one by one and collated."""
        return self.filler is not None and self.collate_fn is None and not self.is_better_forked

    @cached_property
    def is_better_forked(self) -> bool:
        """Whether processes would beat threads. Only fork counts, as spawn needs a script that was written for it."""
        method = self.context.get_start_method() if self.context else multiprocessing.get_start_method(allow_none=True)
        forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
        may_fork = forks and not multiprocessing.current_process().daemon
        return self.workers > 1 and may_fork and self.filler is not None and self.filler.is_gil_bound()

    @property
    def is_trivial(self) -> bool:
        """Whether a batch takes less time to make than to hand over from another thread."""
        if self.filler is None or not self.is_native or not self.filler.in_memory or self.timeout:
            return False
        return self.filler.layout.sample_bytes * self.batch_size <= _TRIVIAL_BYTES

    def signature(self) -> Any:
        """Return a value that is equal for two passes if the engine of one can serve the other."""
        settings = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "dataset"}
        return settings | {"is_native": self.is_native, "reader": self.reader.signature()}


class BatchResult(NamedTuple):
    batch: Any
    replacements: list[Replacement]
    costs: list[Costs]
    images: Counter[str] | None = None  # These are the counts of `LazyImages`.


class BatchFuture(NamedTuple):
    wait: Callable[[], BatchResult]  # This raises the batch's error, if it has one.
    if_ready: Callable[[], BatchResult | None] = lambda: None  # This gives the same batch, but only if it is ready.


class BatchPromise:
    """The other end of a `BatchFuture`, which the thread that finishes the batch settles."""

    def __init__(self) -> None:
        self._ready = threading.Lock()
        self._ready.acquire()
        self._result: BatchResult | None = None
        self._error: BaseException | None = None

    def settle(self, result: BatchResult | None, error: BaseException | None = None) -> None:
        self._result, self._error = result, error
        self._ready.release()

    def future(self, timeout: float, stuck_on: Callable[[], str]) -> BatchFuture:
        """`stuck_on` names the sample to blame for a timeout."""
        return BatchFuture(lambda: self._wait(timeout, stuck_on), lambda: self._result)

    def _wait(self, timeout: float, stuck_on: Callable[[], str]) -> BatchResult:
        if not self._ready.acquire(timeout=min(timeout, threading.TIMEOUT_MAX) or -1):
            raise WorkerError(
                f"Timed out after {timeout:g} s waiting for {stuck_on()}; check the storage that it lies on, or raise "
                "timeout=."
            )
        result, self._result = self._result, None
        if self._error is not None:
            raise self._error
        assert result is not None
        return result


class Engine(Protocol):
    depth: int  # This many batches are kept under way.
    reads_across_epochs: bool
    outlives_epoch: bool

    def submit(self, step: Step, prefetched: PrefetchedBytes | None) -> BatchFuture:
        """Start on a batch."""

    def close(self) -> None:
        """Stop, and leave nothing running."""
