"""Decides which shape a batch has when its samples differ, so that all ranks replace the same ones."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from feedline.runtime.failures import is_the_samples_fault
from feedline.sampling.order import Indices, Order
from feedline.sampling.plan import Step
from feedline.util.threads import cached_property

_PROBES, _CLEAR_MAJORITY = 9, 6

ShapeOf = Callable[[int, int], Hashable]  # It takes a sample's index and key.


class BatchShapes:
    """A batch has the dataset's usual shape, unless no sample of its global batch has; then it has their commonest.

    A rank that holds a sample of the usual shape therefore needs to see no other rank's samples.
    """

    def __init__(self, shape_of: ShapeOf, order: Order, batch_size: int) -> None:
        self._shape_of, self._order, self._batch_size = shape_of, order, batch_size

    def choose(self, step: Step, own: Iterable[Hashable]) -> Any:
        """`own` has the shapes of some of this rank's samples, without padding. None means that any shape will do."""
        usual, is_clear = self._usual
        if self._batch_size == 1 and not is_clear:
            return None  # Images of all sizes are being read one at a time, as for detection.
        if usual is not None and usual in own:
            return usual
        counts: Counter[Hashable] = Counter()
        for shape in self._at(step.epoch, np.arange(step.begin, step.end)):
            if shape == usual:
                return usual
            counts[shape] += 1
        return counts.most_common(1)[0][0] if counts else usual

    @cached_property
    def _usual(self) -> tuple[Hashable, bool]:
        counts: Counter[Hashable] = Counter()
        for shape in self._at(0, np.arange(_PROBES) * self._order.length // _PROBES):
            counts[shape] += 1
            if counts[shape] == _CLEAR_MAJORITY:
                return shape, True
        return counts.most_common(1)[0][0] if counts else None, False

    def _at(self, epoch: int, positions: Indices) -> Iterator[Hashable]:
        return readable_shapes(
            self._shape_of, self._order.indices(epoch, positions), self._order.keys(epoch, positions)
        )


def readable_shapes(shape_of: ShapeOf, indices: Any, keys: Any) -> Iterator[Hashable]:
    for index, key in zip(indices.tolist(), keys.tolist(), strict=True):
        try:
            yield shape_of(index, key)
        except Exception as error:
            if not is_the_samples_fault(error):
                raise


def shapes_in(sample: Any) -> tuple[tuple[int, ...], ...]:
    """List the shapes of a sample's tensors and arrays, apart from single numbers."""
    if isinstance(sample, torch.Tensor | np.ndarray):
        return (tuple(sample.shape),) if sample.ndim else ()
    if isinstance(sample, Mapping):
        sample = [sample[name] for name in sorted(sample, key=str)]
    return tuple(shape for part in sample for shape in shapes_in(part)) if isinstance(sample, tuple | list) else ()
