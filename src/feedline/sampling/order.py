"""Which sample stands at each position of an epoch, computed on demand.

Like `keys`, this arithmetic is the meaning of every checkpoint and must never change.
"""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from feedline.errors import ConfigError
from feedline.sampling.keys import Keys, derive, words
from feedline.sampling.permutation import Indices, permute

__all__ = ["Indices", "Kind", "Order", "Picker"]

Kind = Literal["sequential", "shuffled", "with replacement", "blocks"]

# The order is computed for this many samples at a time, since NumPy's cost per call dwarfs a batch's worth of work.
_CHUNK_SAMPLES = 16384


class Picker(Protocol):
    """An endless sequence of indices, in which each epoch takes the next `length` draws."""

    def pick(self, draws: Indices, seed: int) -> Indices: ...

    def describe(self) -> str:
        """Name the order in a few words, which are saved in states."""


@dataclass(frozen=True)
class Order:
    size: int  # There are this many samples to choose from.
    length: int  # An epoch has this many positions.
    kind: Kind
    seed: int
    repeats: float = 1  # Each sample stands at this many positions in a row.
    picker: Picker | None = None  # Blocks, mixtures and weights need more than `kind`.

    @property
    def last_epoch(self) -> float:
        """A picker counts its draws through all epochs, in 64 bits. Other orders have no last epoch."""
        return math.inf if self.picker is None else 2**62 // max(1, self.length)

    def indices(self, epoch: int, positions: Indices) -> Indices:
        if self.repeats != 1:
            positions = np.floor(positions / self.repeats).astype(np.int64)
        if self.picker is not None:
            if (epoch + 1) * self.length >= 2**63:
                raise ConfigError(f"Epoch {epoch} is too far on for this order; use one up to {self.last_epoch}.")
            return self.picker.pick(epoch * self.length + positions, self.seed)
        if self.kind == "sequential":
            return positions
        if self.kind == "with replacement":
            return (words(derive(self.seed, "draw", epoch), positions) % np.uint64(self.size)).astype(np.int64)
        # An epoch longer than the source goes round it again, in a new order each lap.
        laps, places = np.divmod(positions, self.size)
        indices = np.empty_like(positions)
        for lap in np.unique(laps).tolist() if self.length > self.size else [0]:
            chosen = laps == lap
            indices[chosen] = permute(places[chosen], self.size, derive(self.seed, "shuffle", epoch, lap))
        return indices

    def describe(self) -> str:
        """Name the order. States hold this text, so a released wording must not change."""
        kind = self.kind if self.length == self.size else f"{self.kind} from {self.size}"
        if self.picker is not None:
            kind = self.picker.describe()
        return kind if self.repeats == 1 else f"{kind}, repeats={self.repeats:.15g}"

    def steps_at_a_time(self, batch_size: int) -> int:
        """Say for how many steps a rank should ask at once."""
        return max(1, _CHUNK_SAMPLES // batch_size)

    def keys(self, epoch: int, positions: Indices) -> Keys:
        """Return the key from which everything random about each position's sample is drawn."""
        return words(derive(self.seed, "sample", epoch), positions)
