"""All of Feedline's randomness, as hashes of where a draw is needed.

This arithmetic is the meaning of every seed and checkpoint. It must never change; golden tests pin it.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]

_MASK = 2**64 - 1
_GAMMA = 0x9E3779B97F4A7C15
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9
_SECOND_MULTIPLIER = 0x94D049BB133111EB


def derive(seed: int, purpose: str, *counters: int) -> int:
    """Make a 64-bit key. The parts are hashed and not added, so that seed 1 is not seed 0 one epoch later."""
    text = ":".join([str(seed), purpose, *map(str, counters)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def word(key: int, counter: int) -> int:
    """Return output number `counter` of the splitmix64 generator seeded with `key`."""
    z = (key + _GAMMA * (counter + 1)) & _MASK
    z = ((z ^ (z >> 30)) * _FIRST_MULTIPLIER) & _MASK
    z = ((z ^ (z >> 27)) * _SECOND_MULTIPLIER) & _MASK
    return z ^ (z >> 31)


def words(key: int | Keys, counters: NDArray[np.integer]) -> Keys:
    """Compute `word` for whole arrays."""
    z: Keys = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(_GAMMA) + np.asarray(key, np.uint64)
    z ^= z >> np.uint64(30)
    z *= np.uint64(_FIRST_MULTIPLIER)
    z ^= z >> np.uint64(27)
    z *= np.uint64(_SECOND_MULTIPLIER)
    z ^= z >> np.uint64(31)
    return z


class Draws:
    """The random numbers of one transform for one sample.

    Each random transform has its own `stream`, so how many numbers it takes never shifts another's.
    """

    def __init__(self, key: int, stream: int) -> None:
        self._key = key
        self._counter = stream << 32

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        bits = word(self._key, self._counter) >> 11
        self._counter += 1
        return low + (high - low) * (bits * 2.0**-53)

    def below(self, count: int) -> int:
        return int(self.uniform() * count)
