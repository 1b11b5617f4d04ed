"""What makes batches, and the one that does so on the caller's thread."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import WorkerError
from feedline.image.mixup import Mixer
from feedline.plan import Step
from feedline.runtime.buffers import Buffers
from feedline.runtime.samplewise import Samplewise
from feedline.runtime.seeding import globals_kept
from feedline.sources.protocol import Reader, Run, Watch

_TRIVIAL_BYTES = 1 << 20


@dataclass(frozen=True)
class Work:
    """Everything that an engine needs, as it stood at the start of an iteration."""

    reader: Reader
    reads: bool  # False on the middle stages of a split pipeline
    collate_fn: Callable[[list[Any]], Any] | None
    batch_size: int
    channels_last: bool
    mixer: Mixer | None
    pinned_for: torch.device | None
    workers: int
    prefetch_factor: int
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    persistent_workers: bool
    context: BaseContext | None

    @property
    def is_native(self) -> bool:
        return self.reader.layout is not None and self.collate_fn is None

    @property
    def is_trivial(self) -> bool:
        """Whether a batch takes less time to make than to hand over from another thread."""
        if self.reader.layout is None or not self.is_native or not self.reader.in_memory or self.timeout:
            return False
        sample_bytes = sum(math.prod(shape or ()) * dtype.itemsize for shape, dtype in self.reader.layout.fields)
        return sample_bytes * self.batch_size <= _TRIVIAL_BYTES

    def signature(self) -> Any:
        """Equal if an engine that was started for one is right for the other."""
        return vars(self) | {"reader": self.reader.signature()}


class Engine(Protocol):
    depth: int  # how many batches to keep under way
    reads_across_epochs: bool
    outlives_epoch: bool

    def submit(self, step: Step) -> Callable[[], Any]:
        """Start on a batch. The result waits for it and returns it, or raises its error."""

    def close(self) -> None:
        """Stop, leaving nothing running."""


class Pending:
    """A batch that another thread will deliver."""

    def __init__(self) -> None:
        self._ready = threading.Lock()
        self._ready.acquire()
        self._batch: Any = None
        self._error: BaseException | None = None

    def settle(self, batch: Any, error: BaseException | None = None) -> None:
        self._batch, self._error = batch, error
        self._ready.release()

    def wait(self, timeout: float, stuck_on: Callable[[], str]) -> Any:
        if not self._ready.acquire(timeout=min(timeout, threading.TIMEOUT_MAX) or -1):
            raise WorkerError(
                f"Timed out after {timeout:g} s waiting for {stuck_on()}; check the storage that it lies on, or raise "
                "timeout=."
            )
        batch, self._batch = self._batch, None
        if self._error is not None:
            raise self._error
        return batch


class Assembly:
    """A batch's tensors, while a native reader fills them."""

    def __init__(self, work: Work, buffers: Buffers, step: Step) -> None:
        assert work.reader.layout is not None
        self._reader, self._mixer, self._step = work.reader, work.mixer, step
        fields, self._bare = work.reader.layout
        self._tensors: list[torch.Tensor] = []
        self._columns: list[NDArray[Any]] = []
        for shape, dtype in fields:
            if shape is None:
                shape = work.reader.shape_of(int(step.indices[0]), int(step.keys[0]))
            if work.channels_last and not self._tensors and len(shape) == 3:
                tensor, array = buffers.tensor_and_array((len(step.indices), *shape[1:], shape[0]), dtype)
                tensor, array = tensor.permute(0, 3, 1, 2).detach(), array.transpose(0, 3, 1, 2)
            else:
                tensor, array = buffers.tensor_and_array((len(step.indices), *shape), dtype)
            self._tensors.append(tensor)
            self._columns.append(array)

    def fill(self, start: int, stop: int, watch: Watch) -> None:
        step, rows = self._step, np.arange(start, stop, dtype=np.int64)
        self._reader.fill(Run(self._columns, rows, step.indices[start:stop], step.keys[start:stop], watch))

    def batch(self) -> Any:
        batch = self._tensors[0] if self._bare else self._tensors
        return batch if self._mixer is None else self._mixer(batch, self._step, in_place=True)


class Inline:
    depth = 0
    reads_across_epochs = False
    outlives_epoch = False

    def __init__(self, work: Work) -> None:
        self._work = work
        self._buffers = Buffers(work.pinned_for)
        self._samplewise = None if work.is_native else Samplewise(work.reader, work.collate_fn, self._buffers)

    def submit(self, step: Step) -> Callable[[], Any]:
        return lambda: self._batch(step)

    def close(self) -> None:
        pass

    def _batch(self, step: Step) -> Any:
        if not self._work.reads:
            return None
        if self._samplewise is not None:
            with globals_kept():
                return self._samplewise.batch(step, [0], 0)
        assembly = Assembly(self._work, self._buffers, step)
        assembly.fill(0, len(step.indices), Watch())
        return assembly.batch()
