"""Turns a loader's arguments and torch's samplers into an order, and shows that order as `loader.sampler`."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from feedline.errors import ConfigError, whole_number
from feedline.loading.torch_samplers import (
    OR_DROP_IN,
    Listed,
    check_sampler,
    fixed_settings,
    is_distributed,
    listed_indices,
)
from feedline.sampling.blocks import Blocks
from feedline.sampling.order import Kind, Order, Picker
from feedline.sampling.weights import DistinctWeights, Laps, Weights
from feedline.sources.cached import Cached, cached_source
from feedline.sources.mixtures import is_drawn, picker_of
from feedline.sources.parquet import block_order
from feedline.sources.protocol import digest, stored_sample_bytes

_SAMPLED = ("dataset", "data_source", "weights")  # Each sampler has one of these, as long as its dataset.


class _CountedSetEpoch:
    """Stands in for a sampler's `set_epoch`, so that a call shows even when it repeats the number."""

    def __init__(self, sampler: DistributedSampler[Any]) -> None:
        self.sampler = sampler
        self.calls = 0

    def __call__(self, epoch: int) -> None:
        self.sampler.epoch = epoch
        self.calls += 1


class Sampling:
    """The order that `shuffle`, `seed`, `generator` and `sampler` describe together."""

    # An older pickle does not have these.
    _batch_sampler: Any = None
    _fixed: dict[str, Any] | None = None
    _seeded_by: tuple[torch.Generator, int] | None = None

    def __init__(
        self,
        shuffle: Any,
        seed: int,
        repeats: float,
        lanes: int,
        generator: torch.Generator | None,
        sampler: Any,
        batch_sampler: Any = None,
    ) -> None:
        if shuffle not in (None, True, False, "blocks"):
            raise ConfigError(f'shuffle={shuffle!r} is not an order; use True, False or "blocks".')
        check_sampler(sampler)
        if shuffle and sampler is not None:
            raise ConfigError(f"shuffle={shuffle!r} and sampler= both set the order; leave shuffle out.")
        if not isinstance(repeats, Real) or not 1 <= float(repeats) < math.inf:
            raise ConfigError(f"repeats={repeats!r} is not a number of copies; use 1 (no repetition) or more.")
        self._sampler: Any = sampler
        self._repeats: float = float(repeats)
        self.has_sampler: bool = sampler is not None
        self._seen: tuple[int, int] | None = None
        self.distributed: DistributedSampler[Any] | None = sampler if is_distributed(sampler) else None
        self.shuffled: bool = bool(shuffle or getattr(sampler, "shuffle", hasattr(sampler, "generator")))
        self._lanes: int | None = whole_number("lanes", lanes, 1) if shuffle == "blocks" else None
        self._weighing: tuple[torch.Tensor, Any, Picker] | None = None
        self.seed: int = _choose_seed(whole_number("seed", seed), generator, sampler)
        self._batch_sampler, self._fixed = batch_sampler, fixed_settings(sampler, batch_sampler)
        if self.shuffled and self.distributed is None and (used := getattr(sampler, "generator", None) or generator):
            self._seeded_by = used, used.initial_seed()

    def ignored_changes(self) -> Iterator[tuple[str, str]]:
        """Refuse a sampler's setting that has changed, and yield a topic and a warning for what is harmless."""
        now = fixed_settings(self._sampler, self._batch_sampler)
        for name, value in (self._fixed or {}).items():
            if now[name] != value:
                raise ConfigError(
                    f"{name} was changed to {now[name]!r} after the Loader was made, which reads it only once; make a "
                    f"new Loader and call its set_epoch, or {OR_DROP_IN}."
                )
        if self._batch_sampler is not None and self._batch_sampler.sampler is not self._sampler:
            raise ConfigError(f"batch_sampler.sampler was replaced; make a new Loader, or {OR_DROP_IN}.")
        if self._seeded_by is not None and self._seeded_by[0].initial_seed() != self._seeded_by[1]:
            yield (
                "generator",
                "The generator was seeded again, which has no effect: a Loader reads its seed once. Each epoch has its "
                "own order anyway; to choose one, call loader.set_epoch(epoch).",
            )
        if getattr(self._sampler, "next_yielded", None):
            yield (
                "sampler's state",
                "The state that was loaded into the sampler is ignored, since a Loader does not run its sampler; save "
                "and load loader.state_dict() instead.",
            )

    def order(self, dataset: Any) -> Order:
        """Return the order for `dataset` as it now stands. Its indices refer to `pool_of(dataset)`."""
        sampler, size = self._sampler, len(dataset)
        listed = listed_indices(sampler, size)
        if sampler is not None and listed is None:
            sampled = next(len(vars(sampler)[name]) for name in _SAMPLED if name in vars(sampler))
            if sampled != size:
                raise ConfigError(
                    f"The sampler was made for {sampled} samples and the dataset has {size}; make it from this "
                    f"dataset, and use torch.utils.data.Subset to read a part, or {OR_DROP_IN}."
                )
        kind: Kind = "blocks" if self._lanes else "shuffled" if self.shuffled else "sequential"
        length = sampler.num_samples if type(sampler) in (RandomSampler, WeightedRandomSampler) else size
        picker: Picker | None = None
        if is_drawn(dataset):
            if getattr(sampler, "replacement", False) or type(sampler) is WeightedRandomSampler or listed is not None:
                raise ConfigError(
                    f"A {type(dataset).__name__} and this {type(sampler).__name__} both choose the samples; leave the "
                    f"sampler out, or {OR_DROP_IN}."
                )
            picker = picker_of(dataset, self._picker_for)
        elif listed is not None:
            length, picker = len(listed), Listed(listed, digest(listed), kind)
        elif type(sampler) is WeightedRandomSampler:
            picker = self._weighted_picker()
        elif getattr(sampler, "replacement", False):
            kind = "with replacement"
        elif self._lanes:
            picker = self._picker_for(dataset)
        return Order(size, length, kind, self.seed, self._repeats, picker)

    def _picker_for(self, source: Any) -> Picker:
        if self._lanes is None:
            return Laps(len(source), self.shuffled)
        if own := block_order(cached_source(source) if isinstance(source, Cached) else source, self._lanes):
            return own
        return Blocks.fitting(len(source), self._lanes, stored_sample_bytes(source))

    def _weighted_picker(self) -> Picker:
        """The picker is made again when the weights have changed, as they do in hard-example mining."""
        weights = torch.as_tensor(self._sampler.weights, dtype=torch.float64)
        distinct = None if self._sampler.replacement else self._sampler.num_samples
        if self._weighing is None or self._weighing[1] != distinct or not torch.equal(self._weighing[0], weights):
            weights = weights.clone()
            self._weighing = weights, distinct, DistinctWeights(weights, distinct) if distinct else Weights(weights)
        return self._weighing[2]

    def requested_epoch(self) -> int | None:
        """Return the epoch that the user's sampler was set to since the last call, or None if it was not set."""
        if self.distributed is None:
            return None
        sampler = self._sampler
        if not isinstance(sampler.set_epoch, _CountedSetEpoch) or sampler.set_epoch.sampler is not sampler:
            sampler.set_epoch = _CountedSetEpoch(sampler)
        seen, self._seen = self._seen, (sampler.set_epoch.calls, whole_number("epoch", sampler.epoch, 0))
        return None if seen == self._seen else self._seen[1]


def _choose_seed(seed: int, generator: torch.Generator | None, sampler: Any) -> int:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise ConfigError(f"generator={generator!r} is not a torch.Generator; pass one, or a number as seed=.")
    if is_distributed(sampler):
        # Scripts often seed `generator` by rank. Beside this sampler it does not set the order, so it is left out.
        other, origin = whole_number("the sampler's seed", sampler.seed), "the sampler's seed"
    else:
        generator = getattr(sampler, "generator", None) or generator
        other, origin = generator.initial_seed() if generator else 0, "the generator's seed"
    if seed and other and seed != other:
        raise ConfigError(f"seed={seed} differs from {origin}, {other}; give the seed in one place.")
    return seed or other


class _View:
    """Scripts and trainers look for `set_epoch` and lengths on a loader's `sampler` and `batch_sampler`."""

    _loader: Any

    def __init__(self, loader: Any) -> None:
        vars(self)["_loader"] = loader

    def __setattr__(self, name: str, value: Any) -> None:
        raise ConfigError(
            f"Setting {name} on a Loader's sampler would have no effect, since it only shows the order; call "
            f"loader.set_epoch, make a new Loader, or {OR_DROP_IN}."
        )


class SamplerView(_View):
    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return int(self._loader._plan().sample_count())

    def __iter__(self) -> Iterator[int]:
        return (index for batch in BatchSamplerView(self._loader) for index in batch)


class BatchSamplerView(_View):
    def __getattr__(self, name: str) -> Any:
        if name not in ("sampler", "batch_size", "drop_last"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        return (step.indices.tolist() for step in self._loader._listed_steps())
