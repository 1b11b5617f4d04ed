"""Finds the user's datasets inside wrappers, and gives Scaling-style ones the seed of each epoch."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from feedline.sources.adapters import scaling_method
from feedline.sources.cached import Cached, cached_source
from feedline.sources.mixtures import DrawnSource, pool_within

# For each dataset, by its id, this holds its last arguments. Repacking is slow, and loaders may share a dataset.
_last_seeded: dict[int, tuple[int, bool]] = {}


def datasets_in(dataset: Any) -> Iterator[Any]:
    """Yield `dataset` and all that it wraps. A `Cached` only passes its source's methods on, and is left out."""
    if isinstance(dataset, Cached):
        yield from datasets_in(cached_source(dataset))
        return
    yield dataset
    if isinstance(dataset, DrawnSource):
        yield from datasets_in(pool_within(dataset))
    elif isinstance(dataset, Subset | ConcatDataset):
        for part in getattr(dataset, "datasets", ()) if isinstance(dataset, ConcatDataset) else [dataset.dataset]:
            yield from datasets_in(part)


@dataclass(frozen=True)
class EpochSeeds:
    """Calls `set_seed(seed + epoch, shuffle)`, as Scaling's own loader does."""

    datasets: tuple[Any, ...] = ()
    seed: int = 0
    shuffle: bool = False

    @staticmethod
    def of(dataset: Any, seed: int, shuffle: bool) -> "EpochSeeds":
        found = tuple(each for each in datasets_in(dataset) if scaling_method(each, "set_seed"))
        return EpochSeeds(found, seed, shuffle)

    def set_epoch(self, epoch: int) -> None:
        arguments = self.seed + epoch, self.shuffle
        for dataset in self.datasets:
            if (last := _last_seeded.get(id(dataset))) != arguments:
                dataset.set_seed(*arguments)
                with contextlib.suppress(TypeError):  # Without weak references, it is seeded every time.
                    if last is None:
                        weakref.finalize(dataset, _last_seeded.pop, id(dataset), None)
                    _last_seeded[id(dataset)] = arguments


def dataset_with_state(dataset: Any) -> str:
    """Name a dataset that has a state of its own, as torchdata's loader would save it. A module's is its weights."""
    for each in datasets_in(dataset):
        if callable(getattr(type(each), "state_dict", None)) and not isinstance(each, torch.nn.Module):
            return type(each).__name__
    return ""
