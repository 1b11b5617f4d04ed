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
_SHORT_EPOCH_BATCHES = 128  # A shorter epoch is one window, since its halves would give loose batches.


@dataclass(frozen=True, kw_only=True)
class GroupedOrder(Order):
    values: NDArray[Any] = field(compare=False)  # Each index that the order can give has one.
    values_name: str  # This tells one set of values from another.
    batch: int  # This is the global batch size.

    def indices(self, epoch: int, positions: Indices) -> Indices:
        batches = -(-self.length // self.batch)
        # Each epoch deals the samples to the windows anew, so with two or more they meet others.
        is_halved = batches >= _SHORT_EPOCH_BATCHES and self.kind != "sequential"
        windows = max(-(-batches // _WINDOW_BATCHES), 2 if is_halved else 1)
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
        places = np.arange(len(indices))
        if len(indices) == self.length:
            # Samples near the edge of a batch may cross it, or else every epoch would have the same batches.
            reach = np.uint64(min(self.batch, max(self.batch // 4, 8)))
            places = np.argsort(places + (words(derive(key, "edges"), places) % reach).astype(np.int64), kind="stable")
        # A partial batch comes last and may be dropped, so it must not always hold the smallest values.
        gap = key % (count + 1) * self.batch
        batches = np.sort(np.delete(places, slice(gap, gap + rest)).reshape(count, self.batch))
        batches = batches[permute(np.arange(count), count, key)]
        # Ranks take turns within a sorted batch, so their loads are even. Reversing some keeps rank 0 from leading.
        backwards = words(derive(key, "direction"), np.arange(count)) % np.uint64(2) == 1
        batches[backwards] = batches[backwards, ::-1]
        return indices.take(np.concatenate([batches.ravel(), np.sort(places[gap : gap + rest])]))
