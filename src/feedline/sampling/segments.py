"""A shuffle for data that can only be read a whole segment at a time. Its arithmetic must never change.

The segments are permuted, each is shuffled within itself, and the result is cut into lanes. Position p reads from lane
p mod lanes, as with `Blocks`, so each lane has one segment open at a time.
"""

from dataclasses import dataclass, field

import numpy as np

from feedline.sampling.keys import derive
from feedline.sampling.permutation import Indices, permute, permute_in_groups


@dataclass(frozen=True)
class SegmentLanes:
    starts: Indices = field(compare=False)  # Segment k has the samples from `starts[k]` to `starts[k + 1]`.
    name: str  # This is a digest of `starts`.
    lanes: int
    _latest: dict[int, tuple[Indices, Indices]] = field(default_factory=dict, compare=False, repr=False)

    def describe(self) -> str:
        return f"{len(self.starts) - 1} blocks of row groups ({self.name}) in {self.lanes} lanes"

    def pick(self, draws: Indices, seed: int) -> Indices:
        laps, positions = np.divmod(draws, int(self.starts[-1]))
        indices = np.empty_like(draws)
        for lap in np.unique(laps).tolist():
            chosen = laps == lap
            order, ends = self._permuted(derive(seed, "segments", lap))
            slots = self._slots(positions[chosen])
            places = ends.searchsorted(slots, "right")
            segments = order[places]
            sizes = self.starts[segments + 1] - self.starts[segments]
            within = permute_in_groups(slots - ends[places] + sizes, segments, sizes, derive(seed, "rows", lap))
            indices[chosen] = self.starts[segments] + within
        return indices

    def _permuted(self, key: int) -> tuple[Indices, Indices]:
        """Return the segments in their new order, and where each ends in that sequence."""
        if (known := self._latest.get(key)) is None:
            order = permute(np.arange(len(self.starts) - 1), len(self.starts) - 1, key)
            self._latest.clear()
            known = self._latest[key] = order, np.diff(self.starts)[order].cumsum()
        return known

    def _slots(self, positions: Indices) -> Indices:
        """Find where each position reads in the sequence of permuted segments.

        A cut between lanes may go through a segment, which both then need. So the lanes lie in the order of their
        reversed bits, which keeps a rank's lanes together, and every other lane runs backwards, so that neighbours
        reach their shared segment at the same time.
        """
        numbers = np.arange(self.lanes)
        shortest, longer_lanes = divmod(int(self.starts[-1]), self.lanes)
        lengths = shortest + (numbers < longer_lanes)
        laid = np.lexsort([numbers >> bit & 1 for bit in reversed(range(self.lanes.bit_length()))])
        depths, lanes = np.divmod(positions, self.lanes)
        places = laid.argsort()[lanes]
        ends = lengths[laid].cumsum()[places]
        slots: Indices = np.where(places % 2, ends - 1 - depths, ends - lengths[lanes] + depths)
        return slots
