"""Cuts an epoch's positions into steps, and gives one rank its share of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from feedline.sampling.keys import Keys
from feedline.sampling.order import Indices, Order

# "exact": each sample once. "even": the same, less those that do not divide over the ranks. "drop": whole steps only.
Tail = Literal["exact", "even", "drop", "repeat", "mask"]

# The order is computed for this many samples at a time, since NumPy's cost per call dwarfs a batch's worth of work.
_CHUNK_SAMPLES = 16384


class Step(NamedTuple):
    """One rank's share of one global batch."""

    epoch: int
    begin: int  # the epoch's position before this step
    end: int  # and after it; the epoch's length after the last step, whatever was dropped
    steps_left: int  # after this one
    indices: Indices
    keys: Keys
    real: int  # the samples after this many are filler


@dataclass(frozen=True)
class Plan:
    order: Order
    batch_size: int  # per rank
    rank: int
    ranks: int
    tail: Tail

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.ranks

    def count(self, start: int = 0) -> int:
        """The steps from position `start` to the end of the epoch; the same on every rank."""
        return -(-self._covered(start) // self.global_batch_size)

    def sample_count(self) -> int:
        """The samples that this rank gets in a whole epoch, filler included."""
        return len(range(self.rank, self._covered(0), self.ranks))

    def forces_filler(self, start: int) -> bool:
        """Whether samples are repeated although the user did not ask for it."""
        return self.tail == "exact" and start + self._covered(start) > self.order.length

    def position_after(self, start: int, steps: int) -> int:
        return self.order.length if steps >= self.count(start) else start + self._boundary(self._covered(start), steps)

    def place_after(self, epoch: int, start: int, steps: int) -> tuple[int, int]:
        """The epoch and position after one or more steps, which may reach into later epochs."""
        if steps <= self.count(start):
            return epoch, self.position_after(start, steps)
        whole_epochs, rest = divmod(steps - self.count(start) - 1, self.count())
        return epoch + 1 + whole_epochs, self.position_after(0, rest + 1)

    def steps(self, epoch: int, start: int) -> Iterator[Step]:
        length, covered, count = self.order.length, self._covered(start), self.count(start)
        chunk_steps = max(1, _CHUNK_SAMPLES // self.batch_size)
        for first in range(0, count, chunk_steps):
            last = min(first + chunk_steps, count)
            begin, stop = start + self._boundary(covered, first), start + self._boundary(covered, last)
            # Filler wraps round to the epoch's first positions.
            positions = np.arange(begin + self.rank, stop, self.ranks, dtype=np.int64) % length
            indices, keys = self.order.indices(epoch, positions), self.order.keys(epoch, positions)
            taken = 0
            for done in range(first + 1, last + 1):
                end = start + self._boundary(covered, done)
                share = slice(taken, taken + len(range(begin + self.rank, end, self.ranks)))
                real = len(range(begin + self.rank, min(end, length), self.ranks))
                yield Step(
                    epoch, begin, end if done < count else length, count - done, indices[share], keys[share], real
                )
                begin, taken = end, share.stop

    def _covered(self, start: int) -> int:
        """How many positions the steps from `start` cover: fewer than are left if some drop, more with filler."""
        left, whole = self.order.length - start, self.global_batch_size
        if self.tail == "drop":
            return left - left % whole
        if self.tail == "even":
            return left - left % self.ranks
        if self.tail == "mask":
            return left + -left % whole
        can_share = left > whole and self.batch_size > 1
        if self.tail == "repeat" or (0 < left % whole < self.ranks and not can_share):
            return left + -left % self.ranks
        return left

    def _boundary(self, covered: int, steps: int) -> int:
        """How many of the covered positions the first `steps` steps take."""
        full_steps, rest = divmod(covered, self.global_batch_size)
        if steps == full_steps and 0 < rest < self.ranks:
            # The last step would leave some rank empty, so the one before gives up half of its samples.
            return steps * self.global_batch_size - self.batch_size // 2 * self.ranks
        return min(steps * self.global_batch_size, covered)
