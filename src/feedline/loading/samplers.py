"""Turns a loader's arguments and torch's samplers into an order, and shows that order as `loader.sampler`.

Only the settings of torch's samplers are read. They are never run.
"""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler, WeightedRandomSampler

from feedline.errors import ConfigError, whole_number
from feedline.sampling.blocks import Blocks
from feedline.sampling.order import Kind, Order, Picker
from feedline.sampling.weights import DistinctWeights, Laps, Weights
from feedline.sources.mixtures import is_drawn, picker_of
from feedline.sources.protocol import stored_sample_bytes

_KNOWN = (DistributedSampler, RandomSampler, SequentialSampler, WeightedRandomSampler)
_SAMPLED = ("dataset", "data_source", "weights")  # Each sampler has one of these, as long as its dataset.
_INSTEAD = {
    "RepeatAugSampler": "pass shuffle=True and repeats=",
    "RASampler": "pass shuffle=True and repeats=",
    "OrderedDistributedSampler": "leave it out: every loader is divided over the ranks",
    "SubsetRandomSampler": "pass torch.utils.data.Subset(dataset, indices) with shuffle=True",
    "BatchSampler": "pass its sampler as sampler=, with batch_size= and drop_last=",
}
_OTHERWISE = "use shuffle=True, or for a fixed list of indices pass torch.utils.data.Subset(dataset, indices)"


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

    def __init__(
        self, shuffle: Any, seed: int, repeats: float, lanes: int, generator: torch.Generator | None, sampler: Any
    ) -> None:
        if shuffle not in (None, True, False, "blocks"):
            raise ConfigError(f'shuffle={shuffle!r} is not an order; use True, False or "blocks".')
        if sampler is not None and type(sampler) not in _KNOWN:
            name = type(sampler).__name__
            raise ConfigError(
                f"sampler={name} cannot be used: Feedline computes the order itself, and reads only torch's own "
                f"{', '.join(kind.__name__ for kind in _KNOWN)}. Instead, {_INSTEAD.get(name, _OTHERWISE)}."
            )
        if shuffle and sampler is not None:
            raise ConfigError(f"shuffle={shuffle!r} and sampler= both set the order; leave shuffle out.")
        if not isinstance(repeats, Real) or not 1 <= float(repeats) < math.inf:
            raise ConfigError(f"repeats={repeats!r} is not a number of copies; use 1 (no repetition) or more.")
        self._sampler: Any = sampler
        self._repeats: float = float(repeats)
        self.has_sampler: bool = sampler is not None
        self._seen: tuple[int, int] | None = None
        self.distributed: DistributedSampler[Any] | None = sampler if type(sampler) is DistributedSampler else None
        self.shuffled: bool = bool(shuffle or getattr(sampler, "shuffle", hasattr(sampler, "generator")))
        self._lanes: int | None = whole_number("lanes", lanes, 1) if shuffle == "blocks" else None
        self._weighing: tuple[torch.Tensor, Any, Picker] | None = None
        self.seed: int = _choose_seed(whole_number("seed", seed), generator, sampler)

    def order(self, dataset: Any) -> Order:
        """Return the order for `dataset` as it now stands. Its indices refer to `pool_of(dataset)`."""
        sampler, size = self._sampler, len(dataset)
        if sampler is not None:
            sampled = next(len(vars(sampler)[name]) for name in _SAMPLED if name in vars(sampler))
            if sampled != size:
                raise ConfigError(
                    f"The sampler was made for {sampled} samples and the dataset has {size}; make it from this "
                    "dataset, and use torch.utils.data.Subset to read a part."
                )
        kind: Kind = "blocks" if self._lanes else "shuffled" if self.shuffled else "sequential"
        length = sampler.num_samples if type(sampler) in (RandomSampler, WeightedRandomSampler) else size
        picker: Picker | None = None
        if is_drawn(dataset):
            if getattr(sampler, "replacement", False) or type(sampler) is WeightedRandomSampler:
                raise ConfigError(
                    f"A {type(dataset).__name__} and this {type(sampler).__name__} both choose the samples; leave the "
                    "sampler out."
                )
            picker = picker_of(dataset, self._picker_for)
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
    if type(sampler) is DistributedSampler:
        # Scripts often seed `generator` by rank. Beside this sampler it does not set the order, so it is left out.
        other, origin = whole_number("the sampler's seed", sampler.seed), "the sampler's seed"
    else:
        generator = getattr(sampler, "generator", None) or generator
        other, origin = generator.initial_seed() if generator else 0, "the generator's seed"
    if seed and other and seed != other:
        raise ConfigError(f"seed={seed} differs from {origin}, {other}; give the seed in one place.")
    return seed or other


class SamplerView:
    """Scripts and trainers look for `set_epoch` and lengths on a loader's `sampler` and `batch_sampler`."""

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
