"""Cuts an epoch's positions into steps, and gives one rank its share of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from feedline.sampling.keys import Keys
from feedline.sampling.order import Indices, Order

# A tail is how an epoch ends. "exact" gives each sample once, "even" leaves out those that do not divide over the
# ranks, "drop" leaves out a partial step, and "repeat" and "mask" add padding.
Tail = Literal["exact", "even", "drop", "repeat", "mask"]


class Step(NamedTuple):
    """One rank's share of one global batch."""

    epoch: int
    begin: int  # The step covers the epoch's positions from here.
    end: int  # It ends here. The last step ends at the epoch's length, even if samples were dropped.
    steps_left: int  # This many steps follow this one.
    indices: Indices
    keys: Keys
    real: int  # The samples after this many are padding.


@dataclass(frozen=True)
class Plan:
    order: Order
    batch_size: int  # This is one rank's share.
    rank: int
    ranks: int
    tail: Tail

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.ranks

    def count(self, start: int = 0) -> int:
        """Count the steps from position `start` to the end of the epoch. Every rank has as many."""
        return -(-self._covered(start) // self.global_batch_size)

    def sample_count(self) -> int:
        """Count the samples that this rank gets in a whole epoch, padding included."""
        return len(range(self.rank, self._covered(0), self.ranks))

    def forces_padding(self, start: int) -> bool:
        """Tell whether samples are repeated although the user did not ask for it."""
        return self.tail == "exact" and start + self._covered(start) > self.order.length

    def position_after(self, start: int, steps: int) -> int:
        return self.order.length if steps >= self.count(start) else start + self._boundary(self._covered(start), steps)

    def epoch_and_position_after(self, epoch: int, start: int, steps: int) -> tuple[int, int]:
        """Return the epoch and position after one or more steps, which may reach into later epochs."""
        if steps <= self.count(start):
            return epoch, self.position_after(start, steps)
        whole_epochs, rest = divmod(steps - self.count(start) - 1, self.count())
        return epoch + 1 + whole_epochs, self.position_after(0, rest + 1)

    def steps(self, epoch: int, start: int) -> Iterator[Step]:
        length, covered, count = self.order.length, self._covered(start), self.count(start)
        chunk_steps = self.order.steps_at_a_time(self.batch_size)
        for first in range(0, count, chunk_steps):
            last = min(first + chunk_steps, count)
            begin, stop = start + self._boundary(covered, first), start + self._boundary(covered, last)
            # Padding wraps round to the epoch's first positions.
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
        """Count the positions that the steps from `start` cover, less what is dropped and with any padding."""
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
        """Count how many of the covered positions the first `steps` steps take."""
        full_steps, rest = divmod(covered, self.global_batch_size)
        if steps == full_steps and 0 < rest < self.ranks:
            # The last step would leave some rank empty, so the one before gives up half of its samples.
            return steps * self.global_batch_size - self.batch_size // 2 * self.ranks
        return min(steps * self.global_batch_size, covered)


class WholeBatchPlan(Plan):
    """Gives each rank consecutive positions, so that the ranks take turns with the batches of a one-rank run.

    A rank that has none in the last step gets the first position, as padding.
    """

    def forces_padding(self, start: int) -> bool:
        return False

    def steps(self, epoch: int, start: int) -> Iterator[Step]:
        length, begins = self.order.length, range(start, self.order.length, self.global_batch_size)
        for done, begin in enumerate(begins, 1):
            first = begin + self.rank * self.batch_size
            own = range(first, min(first + self.batch_size, length))
            positions, end = np.array(own or [0], np.int64), min(begin + self.global_batch_size, length)
            indices, keys = self.order.indices(epoch, positions), self.order.keys(epoch, positions)
            yield Step(epoch, begin, end, len(begins) - done, indices, keys, len(own))

    def _covered(self, start: int) -> int:
        return self.order.length - start

    def _boundary(self, covered: int, steps: int) -> int:
        return min(steps * self.global_batch_size, covered)
