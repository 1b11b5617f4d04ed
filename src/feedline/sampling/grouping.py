"""Puts similar samples in one global batch. Like `keys`, this is the meaning of checkpoints and must never change.

The epoch's order is cut into windows of whole global batches. Each window is sorted and cut into batches, which are
then shuffled. The result depends on the global batch size, but not on the number of ranks.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.sampling.keys import derive, words
from feedline.sampling.order import Order
from feedline.sampling.permutation import Indices, permute

_WINDOW_BATCHES = 256


@dataclass(frozen=True, kw_only=True)
class GroupedOrder(Order):
    values: NDArray[Any] = field(compare=False)  # Each index that the order can give has one.
    values_name: str  # This tells one set of values from another.
    batch: int  # This is the global batch size.

    def indices(self, epoch: int, positions: Indices) -> Indices:
        batches = -(-self.length // self.batch)
        # With one window, the same samples would share a batch in every epoch.
        windows = max(-(-batches // _WINDOW_BATCHES), 2 if batches >= 4 and self.kind != "sequential" else 1)
        numbers = ((positions // self.batch + 1) * windows - 1) // batches
        indices = np.empty_like(positions)
        for number in np.unique(numbers).tolist():
            start, stop = (min(each * batches // windows * self.batch, self.length) for each in (number, number + 1))
            chosen = numbers == number
            indices[chosen] = self._window(epoch, start, stop)[positions[chosen] - start]
        return indices

    def describe(self) -> str:
        return f"{super().describe()}, grouped by {self.values_name} in batches of {self.batch}"

    def steps_at_a_time(self, batch_size: int) -> int:
        # Every rank sorts whole windows, so a longer look ahead would stall a large job.
        return min(super().steps_at_a_time(batch_size), _WINDOW_BATCHES)

    def _window(self, epoch: int, start: int, stop: int) -> Indices:
        indices = super().indices(epoch, np.arange(start, stop))
        indices = indices[np.argsort(self.values[indices], kind="stable")[::-1]]
        if self.kind == "sequential":
            return indices
        key, (count, rest) = derive(self.seed, "groups", epoch, start), divmod(len(indices), self.batch)
        # A partial batch comes last and may be dropped, so it must not always hold the smallest values.
        gap = key % (count + 1) * self.batch
        batches = np.delete(indices, slice(gap, gap + rest)).reshape(count, self.batch)
        batches = batches[permute(np.arange(count), count, key)]
        # Ranks take turns within a sorted batch, so their loads are even. Reversing some keeps rank 0 from leading.
        backwards = words(derive(key, "direction"), np.arange(count)) % np.uint64(2) == 1
        batches[backwards] = batches[backwards, ::-1]
        return np.concatenate([batches.ravel(), indices[gap : gap + rest]])
