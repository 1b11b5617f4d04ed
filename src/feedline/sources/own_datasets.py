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


def datasets_in(dataset: Any, enters_subsets: bool = True) -> Iterator[Any]:
    """Yield `dataset` and all that it wraps. A `Cached` only passes its source's methods on, and is left out."""
    if isinstance(dataset, Cached):
        yield from datasets_in(cached_source(dataset), enters_subsets)
        return
    yield dataset
    if isinstance(dataset, DrawnSource):
        yield from datasets_in(pool_within(dataset), enters_subsets)
    elif isinstance(dataset, ConcatDataset):
        for part in getattr(dataset, "datasets", ()):
            yield from datasets_in(part, enters_subsets)
    elif isinstance(dataset, Subset) and enters_subsets:
        yield from datasets_in(dataset.dataset)


def _seedable_in(dataset: Any, enters_subsets: bool = False) -> tuple[Any, ...]:
    return tuple(each for each in datasets_in(dataset, enters_subsets) if scaling_method(each, "set_seed"))


@dataclass(frozen=True)
class EpochSeeds:
    """Calls `set_seed(seed + epoch, shuffle)`, as Scaling's own loader does.

    A dataset inside a `Subset` is left alone, since a new seed would move samples from one split to another.
    """

    datasets: tuple[Any, ...] = ()
    seed: int = 0
    shuffle: bool = False
    joins: tuple[ConcatDataset[Any], ...] = ()  # These remember their parts' lengths. The innermost comes first.
    left_alone: str = ""  # This names a dataset that a `Subset` hides.

    @staticmethod
    def of(dataset: Any, seed: int, shuffle: bool) -> "EpochSeeds":
        if not (everywhere := _seedable_in(dataset, enters_subsets=True)):
            return EpochSeeds()
        found = _seedable_in(dataset)
        joins = [each for each in datasets_in(dataset, False) if isinstance(each, ConcatDataset) and _seedable_in(each)]
        hidden = (type(each).__name__ for each in everywhere if not any(each is other for other in found))
        return EpochSeeds(found, seed, shuffle, tuple(reversed(joins)), next(hidden, ""))

    def set_epoch(self, epoch: int) -> None:
        arguments = self.seed + epoch, self.shuffle
        for dataset in self.datasets:
            if (last := _last_seeded.get(id(dataset))) != arguments:
                dataset.set_seed(*arguments)
                with contextlib.suppress(TypeError):  # Without weak references, it is seeded every time.
                    if last is None:
                        weakref.finalize(dataset, _last_seeded.pop, id(dataset), None)
                    _last_seeded[id(dataset)] = arguments
        for join in self.joins:
            join.cumulative_sizes = join.cumsum(join.datasets)  # type: ignore[no-untyped-call]


def dataset_with_state(dataset: Any) -> str:
    """Name a dataset that has a state of its own, as torchdata's loader would save it. A module's is its weights."""
    for each in datasets_in(dataset):
        if callable(getattr(type(each), "state_dict", None)) and not isinstance(each, torch.nn.Module):
            return type(each).__name__
    return ""
