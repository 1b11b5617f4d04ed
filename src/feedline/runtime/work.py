"""What an engine is asked to make."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

import torch

from feedline.image.mixup import Mixer
from feedline.order import Order
from feedline.sources.protocol import Reader

_TRIVIAL_BYTES = 1 << 20


@dataclass(frozen=True)
class Work:
    """Everything that an engine needs, as it stood at the start of an iteration."""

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
