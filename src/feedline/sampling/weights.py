"""The orders of mixtures and weighted sources. Their arithmetic must never change."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.sampling.keys import derive, words
from feedline.sampling.order import Picker
from feedline.sampling.permutation import Indices, permute_in_groups

_QUOTA_BLOCK = 256


@dataclass(frozen=True)
class Laps:
    """Goes round a source again and again, so that no sample comes twice before all have come once."""

    size: int
    shuffled: bool

    def describe(self) -> str:
        return f"{self.size} {'shuffled' if self.shuffled else 'in order'}"

    def pick(self, draws: Indices, seed: int) -> Indices:
        laps, places = np.divmod(draws, self.size)
        if not self.shuffled:
            return places
        return permute_in_groups(places, laps, np.full_like(laps, self.size), derive(seed, "laps"))


@dataclass(frozen=True)
class Quotas:
    """Gives each part its exact share of every block of positions, in slots that are permuted.

    Without the permutation, an even mix on two ranks would give each rank one part.
    """

    parts: tuple[Picker, ...]
    starts: tuple[int, ...]  # Each part's indices start here.
    weights: tuple[int, ...]  # All of them are positive.
    length: int

    def describe(self) -> str:
        text = repr([self.weights, [part.describe() for part in self.parts]])
        return f"mixed {hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"

    def pick(self, draws: Indices, seed: int) -> Indices:
        positions = draws % self.length
        places = positions % _QUOTA_BLOCK
        firsts, sizes = draws - places, np.minimum(self.length - (positions - places), _QUOTA_BLOCK)
        slots = permute_in_groups(places, firsts, sizes, derive(seed, "slots"))
        edges, where = np.unique(np.stack([firsts, firsts + sizes]), return_inverse=True)
        weight_left, indices, where = sum(self.weights), np.empty_like(draws), where.reshape(2, -1)
        # Python's integers cannot overflow, but they would hold up a blend of thousands of files for many seconds.
        left = edges if int(edges.max(initial=1)) * weight_left < 2**63 else edges.astype(object)
        # Each part in turn takes its share of the draws that the earlier ones left.
        for number, (part, start, weight) in enumerate(zip(self.parts, self.starts, self.weights, strict=True)):
            taken = left * weight // weight_left
            left, weight_left = left - taken, weight_left - weight
            before, after = taken.astype(np.int64, copy=False).take(where)
            if (its := np.flatnonzero((slots >= 0) & (slots < after - before))).size:
                indices[its] = start + part.pick(before[its] + slots[its], derive(seed, "part", number))
            slots -= after - before
        return indices


class Weights:
    """Draws each index independently, as often as its weight says."""

    def __init__(self, weights: Any) -> None:
        values = checked_weights(weights)
        self.size = len(values)
        self._digest = hashlib.blake2b(values.astype("<f8", copy=False).data, digest_size=8).hexdigest()
        self._last_positive = self.size - 1 - int((values[::-1] > 0).argmax())
        self._bounds = np.cumsum(values)

    def describe(self) -> str:
        return f"weighted {self._digest}"

    def pick(self, draws: Indices, seed: int) -> Indices:
        points = _uniform(derive(seed, "weighted"), draws) * self._bounds[-1]
        indices: Indices = np.minimum(self._bounds.searchsorted(points, "right"), self._last_positive)
        return indices


class DistinctWeights:
    """Draws `length` different indices an epoch. Unlike the other orders, it looks at every weight once an epoch."""

    def __init__(self, weights: Any, length: int) -> None:
        self._weights, self._length = checked_weights(weights), length
        self._description = f"distinct {Weights(weights).describe()}"
        self.size = len(self._weights)
        if (positive := np.count_nonzero(self._weights)) < length:
            raise ConfigError(
                f"num_samples={length} without replacement needs that many positive weights and there are {positive}; "
                "draw fewer, or pass replacement=True."
            )

    def describe(self) -> str:
        return self._description

    def pick(self, draws: Indices, seed: int) -> Indices:
        epochs, positions = np.divmod(draws, self._length)
        indices = np.empty_like(draws)
        for epoch in np.unique(epochs).tolist():
            indices[epochs == epoch] = _draw_distinct(self, derive(seed, "race", epoch))[positions[epochs == epoch]]
        return indices


@lru_cache(maxsize=2)
def _draw_distinct(picker: DistinctWeights, key: int) -> Indices:
    """Draw without replacement, by sorting exponential waiting times whose rates are the weights."""
    running = np.flatnonzero(picker._weights)
    times = -np.log1p(-_uniform(key, running)) / picker._weights[running]
    return running[np.argsort(times, kind="stable")[: picker._length]]


def checked_weights(weights: Any) -> NDArray[np.float64]:
    try:
        numbers = weights.detach().cpu().double() if isinstance(weights, torch.Tensor) else weights
        values = np.ascontiguousarray(np.asarray(numbers, np.float64))
    except (TypeError, ValueError):
        raise ConfigError(f"weights={weights!r:.80} are not numbers; pass a list, array or tensor of them.") from None
    if values.ndim != 1:
        raise ConfigError(f"weights has shape {values.shape}; pass one number for each, in a flat list.")
    if (wrong := np.flatnonzero(~np.isfinite(values) | (values < 0))).size:
        raise ConfigError(f"weights[{wrong[0]}]={values[wrong[0]]} cannot be a share; use finite numbers from 0.")
    if not 0 < values.sum() < np.inf:
        raise ConfigError(f"The weights add up to {values.sum()}; make at least one positive, and their sum finite.")
    return values


def _uniform(key: int, counters: Indices) -> NDArray[np.float64]:
    return (words(key, counters) >> np.uint64(11)) * 2.0**-53
