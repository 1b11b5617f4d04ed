"""Keyed permutations, looked up on demand. Like `keys`, this is the meaning of checkpoints and must never change."""

import numpy as np
from numpy.typing import NDArray

from feedline.sampling.keys import Keys, words

Indices = NDArray[np.int64]

_ROUNDS = 6
# A Feistel network over a few bits is visibly biased, so sizes up to this are sorted by hash instead.
_SORTED_SIZE = 1024
_FEWEST_BITS = 6


def permute(places: Indices, size: int, key: int) -> Indices:
    """Look up `places` in the permutation of range(size) that `key` selects."""
    if size <= _SORTED_SIZE:
        return np.argsort(words(key, np.arange(size)), kind="stable")[places].astype(np.int64)
    return permute_each(places, size, np.array([key], np.uint64))


def permute_each(places: Indices, size: int, keys: Keys) -> Indices:
    """Look up each place in the permutation that its own key selects. A single key serves all places."""
    bits = max((size - 1).bit_length(), _FEWEST_BITS)
    round_keys = words(keys, np.arange(_ROUNDS)[:, np.newaxis])  # The shape is (rounds, keys).
    values = _feistel(places.astype(np.uint64), bits, round_keys)
    # The network permutes a power of two. Following a value's cycle back into range keeps it a bijection.
    outside = np.flatnonzero(values >= size)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, round_keys if len(keys) == 1 else round_keys[:, outside])
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def permute_in_groups(places: Indices, groups: Indices, sizes: Indices, key: int) -> Indices:
    """Look up each place in its own group's permutation. The groups have only a few different sizes."""
    keys, result = words(key, groups), np.empty_like(places)
    for size in np.unique(sizes).tolist():
        chosen = sizes == size
        result[chosen] = permute_each(places[chosen], size, keys[chosen])
    return result


def _feistel(values: Keys, bits: int, round_keys: Keys) -> Keys:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> np.uint64(right_bits), values & np.uint64(2**right_bits - 1)
    for round_key in round_keys:
        shift = np.uint64(64 - left_bits)
        if len(round_key) == 1 and 2**right_bits < len(right):  # It is quicker to hash each possible half once.
            mask = (words(round_key, np.arange(2**right_bits)) >> shift).take(right.view(np.int64))
        else:
            mask = words(round_key, right) >> shift
        left, right = right, left ^ mask
        left_bits, right_bits = right_bits, left_bits
    joined: Keys = (left << np.uint64(right_bits)) | right
    return joined
