"""What an engine is asked to make, and what it gives back. An engine is a set of threads or worker processes."""

import multiprocessing
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple, Protocol

import torch

from feedline.errors import WorkerError, warn
from feedline.runtime.failures import Replacement
from feedline.runtime.shapes import BatchShapes
from feedline.runtime.shared_buffers import SharedBuffers
from feedline.sampling.order import Order
from feedline.sampling.plan import Step
from feedline.sources.own_datasets import EpochSeeds
from feedline.sources.protocol import Filler, RangeFinder, Reader, filler_of, range_finder_of
from feedline.storage.prefetch import PrefetchedBytes
from feedline.util.threads import cached_property
from feedline.util.timing import Costs

_TRIVIAL_BYTES = 1 << 20
_STALL_SECONDS = 30.0
_START_SECONDS = 300.0  # A worker that is not forked imports torch first, which is slow on a cluster's file system.


class KeyedTransform(Protocol):
    """A batch transform that draws from a step's keys and not from global generators, so that any thread may run it.

    A class offers one by defining `__feedline_keyed__(seed)`. Two must compare equal if their settings are equal.
    """

    def __call__(self, batch: Any, step: Step, in_place: bool) -> Any: ...


def is_keyed(batch_transform: Any) -> bool:
    """A subclass does not inherit this, because it may have overridden `__call__`."""
    return "__feedline_keyed__" in vars(type(batch_transform))


@dataclass(frozen=True)
class LoaderFacts:
    """What the code that makes batches must know about its loader, in whichever process it runs."""

    topics: set[str] = field(default_factory=set)  # This is the loader's own set of what it has warned of or checked.
    epoch_seeds: EpochSeeds = field(default_factory=EpochSeeds)
    batch_size: int = 0
    is_stream: bool = False  # No sample is read that was not asked for.

    def note(self, topic: str, warning: str) -> None:
        """Close a topic, with a warning if there is one."""
        if topic not in self.topics:
            self.topics.add(topic)
            if warning:
                warn(warning)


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
    facts: LoaderFacts = field(default_factory=LoaderFacts)

    @cached_property
    def shapes(self) -> BatchShapes | None:
        """This chooses the shape of a native batch, if samples of another shape are to be replaced."""
        if self.filler is None or self.replace_from is None or self.facts.is_stream:
            return None
        return BatchShapes(self.filler.shape_of, self.replace_from, self.batch_size)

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
        settings = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "dataset"}
        return settings | {"is_native": self.is_native, "reader": self.reader.signature()}


class BatchResult(NamedTuple):
    batch: Any
    replacements: list[Replacement]
    costs: list[Costs]
    images: Counter[str] | None = None  # These are the counts of `LazyImages`.
    notes: tuple[tuple[str, str], ...] = ()  # Each holds the arguments of a `LoaderFacts.note`.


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

    def future(
        self, work: Work, stuck_on: Callable[[], str], is_starting: Callable[[], bool] = lambda: False
    ) -> BatchFuture:
        """`stuck_on` names the sample to blame for a stall. A worker that `is_starting` gets more time."""
        return BatchFuture(lambda: self._wait(work, stuck_on, is_starting), lambda: self._result)

    def _wait(self, work: Work, stuck_on: Callable[[], str], is_starting: Callable[[], bool]) -> BatchResult:
        since = now = time.monotonic()
        deadline, sample = now + (work.timeout or float("inf")), None
        while not self._ready.acquire(timeout=min(deadline - now, _STALL_SECONDS / 30)):
            now, earlier, sample = time.monotonic(), sample, stuck_on()
            if now >= deadline:
                raise WorkerError(
                    f"Timed out after {work.timeout:g} s waiting for {sample}; {_stall_remedy(work)}, or raise "
                    "timeout=."
                )
            if sample != earlier:
                since = now
            elif now - since >= (_START_SECONDS if is_starting() else _STALL_SECONDS):
                work.facts.note(
                    "stall", f"Still waiting for {sample} after {now - since:.0f} s; {_stall_remedy(work)}."
                )
        result, self._result = self._result, None
        if self._error is not None:
            raise self._error
        assert result is not None
        return result


def _stall_remedy(work: Work) -> str:
    if work.is_native:
        return "check the storage that it lies on"
    return (
        "a dataset that owns a thread, lock or connection can hang in a worker process, so try num_workers=0. "
        "Otherwise check the storage that it lies on"
    )


class Engine(Protocol):
    depth: int  # This many batches are kept under way.
    reads_across_epochs: bool
    outlives_epoch: bool

    def submit(self, step: Step, prefetched: PrefetchedBytes | None) -> BatchFuture:
        """Start on a batch."""

    def close(self) -> None:
        """Stop, and leave nothing running."""
