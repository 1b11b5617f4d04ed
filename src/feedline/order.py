"""Which sample stands at each position of an epoch, computed on demand.

Like `keys`, this arithmetic is the meaning of every checkpoint and must never change.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from feedline.keys import Keys, derive, word, words

Indices = NDArray[np.int64]
Kind = Literal["sequential", "shuffled", "with replacement"]

_ROUNDS = 6
# A Feistel network over a few bits is visibly biased, so sizes up to this are sorted by hash instead.
_SORTED_SIZE = 1024


@dataclass(frozen=True)
class Order:
    size: int  # samples to choose from
    length: int  # positions in an epoch
    kind: Kind
    seed: int
    repeats: float = 1  # each sample stands at this many positions in a row

    def indices(self, epoch: int, positions: Indices) -> Indices:
        if self.repeats != 1:
            positions = np.floor(positions / self.repeats).astype(np.int64)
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
        """Saved in states, so a released wording must not change."""
        kind = self.kind if self.length == self.size else f"{self.kind} from {self.size}"
        return kind if self.repeats == 1 else f"{kind}, repeats={self.repeats:.15g}"

    def keys(self, epoch: int, positions: Indices) -> Keys:
        """The key from which everything random about each position's sample is drawn."""
        return words(derive(self.seed, "sample", epoch), positions)


def permute(places: Indices, size: int, key: int) -> Indices:
    """Look up `places` in the permutation of range(size) that `key` selects."""
    if size <= _SORTED_SIZE:
        return np.argsort(words(key, np.arange(size)), kind="stable")[places].astype(np.int64)
    bits = (size - 1).bit_length()
    values = _feistel(places.astype(np.uint64), bits, key)
    # The network permutes a power of two. Following a value's cycle back into range keeps it a bijection.
    outside = np.flatnonzero(values >= size)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, key)
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _feistel(values: Keys, bits: int, key: int) -> Keys:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> np.uint64(right_bits), values & np.uint64(2**right_bits - 1)
    for round_number in range(_ROUNDS):
        left, right = right, left ^ (words(word(key, round_number), right) >> np.uint64(64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    joined: Keys = (left << np.uint64(right_bits)) | right
    return joined
