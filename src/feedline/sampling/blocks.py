"""A shuffle that keeps reads sequential, for storage on which each request is slow. Its arithmetic must never change.

Blocks of consecutive samples are permuted and the result is cut into lanes. Position p reads from lane p mod lanes, so
a rank keeps to its own lanes if the number of ranks divides theirs. Each lane is shuffled a window of blocks at a time.
"""

from dataclasses import dataclass

import numpy as np

from feedline.sampling.keys import derive
from feedline.sampling.permutation import Indices, permute, permute_in_groups

_BLOCK_BYTES = 1 << 21
_USUAL_SAMPLE_BYTES = 1 << 17
_WINDOW_BLOCKS = 4


@dataclass(frozen=True)
class Blocks:
    size: int
    lanes: int
    block: int  # A block has this many samples.

    @staticmethod
    def fitting(size: int, lanes: int, sample_bytes: int | None) -> "Blocks":
        """Choose blocks of 1 to 2 MiB. In a small source they are no longer than a lane, or than 16 samples."""
        fit = max(1, _BLOCK_BYTES // max(1, sample_bytes or _USUAL_SAMPLE_BYTES))
        return Blocks(size, lanes, 1 << (min(fit, max(16, size // lanes)).bit_length() - 1))

    @property
    def round_length(self) -> int:
        """The number of positions that it takes to read one whole window of every lane."""
        return self.lanes * self.block * _WINDOW_BLOCKS

    def describe(self) -> str:
        return f"blocks of {self.block} in {self.lanes} lanes"

    def pick(self, draws: Indices, seed: int) -> Indices:
        laps, positions = np.divmod(draws, self.size)
        indices = np.empty_like(draws)
        for lap in np.unique(laps).tolist():
            chosen = laps == lap
            slots = self._slots(positions[chosen], derive(seed, "windows", lap))
            indices[chosen] = self._samples(slots, derive(seed, "blocks", lap))
        return indices

    def _slots(self, positions: Indices, key: int) -> Indices:
        """Find where each position reads in the sequence of permuted blocks."""
        depths, lanes = np.divmod(positions, self.lanes)
        shortest, longer_lanes = divmod(self.size, self.lanes)
        window = self.block * _WINDOW_BLOCKS
        tops = depths - depths % window
        starts = lanes * shortest + np.minimum(lanes, longer_lanes) + tops
        sizes = np.minimum(shortest + (lanes < longer_lanes) - tops, window)
        slots: Indices = starts + permute_in_groups(depths - tops, starts, sizes, key)
        return slots

    def _samples(self, slots: Indices, key: int) -> Indices:
        whole, rest = divmod(self.size, self.block)
        gap = key % (whole + 1) * self.block  # The short last block is put here.
        in_short = (slots >= gap) & (slots < gap + rest)
        indices = whole * self.block + slots - gap
        blocks, offsets = np.divmod(np.where(slots < gap, slots, slots - rest)[~in_short], self.block)
        indices[~in_short] = permute(blocks, whole, key) * self.block + offsets
        return indices
