"""What an engine is asked to make."""

import math
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, fields
from multiprocessing.context import BaseContext
from typing import Any

import torch

from feedline.image.mixup import Mixer
from feedline.sampling.order import Order
from feedline.sources.protocol import Reader, filler_of, range_finder_of
from feedline.util.threads import cached_property

_TRIVIAL_BYTES = 1 << 20


@dataclass(frozen=True)
class Work:
    """Everything that an engine needs, as it stood at the start of an iteration."""

    dataset: Any
    reader: Reader
    reads: bool  # False on the middle stages of a split pipeline
    collate_fn: Callable[[list[Any]], Any] | None
    stand_ins: Order | None  # where to find a stand-in for a bad sample; None to raise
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

    @cached_property
    def filler(self) -> Any:
        return filler_of(self.reader)

    @cached_property
    def range_finder(self) -> Any:
        return range_finder_of(self.reader)

    @cached_property
    def is_native(self) -> bool:
        return self.filler is not None and self.collate_fn is None and not self.is_better_forked

    @cached_property
    def is_better_forked(self) -> bool:
        """Only forking needs no care from a script that was written with threads in mind."""
        method = self.context.get_start_method() if self.context else multiprocessing.get_start_method(allow_none=True)
        forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
        may_fork = forks and not multiprocessing.current_process().daemon
        return self.workers > 1 and may_fork and self.filler is not None and self.filler.is_gil_bound()

    @property
    def is_trivial(self) -> bool:
        """Whether a batch takes less time to make than to hand over from another thread."""
        if not self.is_native or not self.filler.in_memory or self.timeout:
            return False
        sample_bytes = sum(math.prod(shape or ()) * dtype.itemsize for shape, dtype in self.filler.layout.fields)
        return sample_bytes * self.batch_size <= _TRIVIAL_BYTES

    def signature(self) -> Any:
        """Equal if an engine that was started for one is right for the other."""
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        return settings | {"dataset": None, "is_native": self.is_native, "reader": self.reader.signature()}
