"""A loader's `sampler` and `batch_sampler`, where scripts and trainers look for `set_epoch` and lengths."""

from collections.abc import Iterator
from typing import Any


class SamplerView:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return int(self._loader._plan().sample_count())

    def __iter__(self) -> Iterator[int]:
        return (index for batch in BatchSamplerView(self._loader) for index in batch)


class BatchSamplerView:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        if name not in ("sampler", "batch_size", "drop_last"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        return (step.indices.tolist() for step in self._loader._plan().steps(self._loader.epoch, 0))
