"""Which of torch's samplers a `Loader` takes. Only their settings are read, and they are never run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from feedline.errors import ConfigError
from feedline.sampling.order import Indices, Kind, Order

_KNOWN = (DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)
_LISTS = (list, tuple, range, np.ndarray, torch.Tensor)
_INSTEAD = {
    "RepeatAugSampler": "pass shuffle=True and repeats=",
    "RASampler": "pass shuffle=True and repeats=",
    "OrderedDistributedSampler": "leave it out, since every loader is divided over the ranks",
    "BatchSampler": "pass it as batch_sampler=",
}
_OTHERWISE = "use shuffle=True, or pass a list of indices"
OR_DROP_IN = "use feedline.DataLoader, which takes all that torch's does"


def check_sampler(sampler: Any) -> None:
    if sampler is not None and type(sampler) not in _KNOWN + _LISTS and not is_distributed(sampler):
        name = type(sampler).__name__
        if any(name == kind.__name__ for kind in _KNOWN):
            name = f"{type(sampler).__module__}.{name}"
        raise ConfigError(
            f"sampler={name} cannot be used: Loader computes the order itself, and reads only torch's own "
            f"{', '.join(kind.__name__ for kind in _KNOWN)}. Instead, {_INSTEAD.get(name, _OTHERWISE)}, or "
            f"{OR_DROP_IN}."
        )


def is_distributed(sampler: Any) -> bool:
    return type(sampler) is DistributedSampler or _is_torchdatas(sampler, "StatefulDistributedSampler")


def _is_torchdatas(sampler: Any, name: str) -> bool:
    return type(sampler).__name__ == name and type(sampler).__module__.startswith("torchdata.")


def unpack_batch_sampler(batch_sampler: Any, **others: Any) -> tuple[Any, int, bool]:
    """Return the sampler, batch size and `drop_last` that it stands for. `others` are arguments that it excludes."""
    if type(batch_sampler) is not BatchSampler and not _is_torchdatas(batch_sampler, "BatchSampler"):
        raise ConfigError(
            f"batch_sampler={type(batch_sampler).__name__} cannot be used: Loader cuts the batches itself, so that "
            "they are the same on any number of ranks, and reads only torch's own BatchSampler. Pass batch_size=, "
            f"shuffle= and drop_last= instead, or {OR_DROP_IN}."
        )
    for name, value in others.items():
        if value is not None and value is not False and (name, value) != ("batch_size", 1):  # That is torch's default.
            raise ConfigError(f"batch_sampler= and {name}= both decide the batches; leave {name} out.")
    return batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last


def fixed_settings(sampler: Any, batch_sampler: Any) -> dict[str, Any]:
    """Return the settings that a loader reads only once, although torch would follow a change."""
    settings: dict[str, Any] = {}
    if is_distributed(sampler):
        names = "shuffle", "seed", "rank", "num_replicas", "drop_last"
        settings |= {f"sampler.{name}": getattr(sampler, name) for name in names}
    if batch_sampler is not None:
        settings |= {f"batch_sampler.{name}": getattr(batch_sampler, name) for name in ("batch_size", "drop_last")}
    return settings


def listed_indices(sampler: Any, size: int) -> Indices | None:
    """Return the indices of a list or a `SubsetRandomSampler` as they now stand, and None for any other sampler."""
    if type(sampler) is not SubsetRandomSampler and type(sampler) not in _LISTS:
        return None
    listed = sampler.indices if type(sampler) is SubsetRandomSampler else sampler
    try:
        indices = np.asarray(listed.cpu() if isinstance(listed, torch.Tensor) else listed)
    except (TypeError, ValueError):
        indices = np.array(None)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise ConfigError(f"The sampler's indices are not a flat list of whole numbers; pass one, or {OR_DROP_IN}.")
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise ConfigError(
            f"The sampler has index {outside[0]} and the dataset has {size} samples; remove it, or {OR_DROP_IN}."
        )
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + size, indices)


@dataclass(frozen=True)
class Listed:
    """Picks the samples of a `Subset` with these indices, in that subset's order."""

    indices: Indices = field(compare=False)
    name: str
    kind: Kind

    def pick(self, draws: Indices, seed: int) -> Indices:
        order, picked = Order(len(self.indices), len(self.indices), self.kind, seed), np.empty_like(draws)
        epochs, positions = np.divmod(draws, order.size)
        for epoch in np.unique(epochs).tolist():
            picked[epochs == epoch] = self.indices[order.indices(epoch, positions[epochs == epoch])]
        return picked

    def is_share_of(self, rank: int, ranks: int, size: int) -> bool:
        """Tell whether these are the indices that a script gives one rank when it divides the samples by itself."""
        return ranks > 1 and len(self.indices) > 1 and np.array_equal(self.indices, np.arange(rank, size, ranks))

    def describe(self) -> str:
        return f"{self.kind} from the list {self.name}"
