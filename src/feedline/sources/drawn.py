"""What the loader needs of a source that chooses its own samples from a pool of others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from feedline.sampling.order import Indices, Picker
from feedline.sampling.weights import Laps
from feedline.sources.adapters import reader_for
from feedline.sources.combining import Remapped
from feedline.sources.protocol import Reader, Source, digest

PickerFor = Callable[[Any], Picker]  # how the loader goes round an ordinary source


class DrawnSource(Source):
    """Given to a loader, it draws anew for every epoch. Indexed like any dataset, it is one fixed epoch."""

    _length: int

    def _pool(self) -> Any:
        """The dataset that the picker's indices are of."""
        raise NotImplementedError

    def _picker(self, picker_for: PickerFor) -> Picker:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._pool()[int(self._fixed(np.array([range(self._length)[index]]))[0])]

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        name = digest(self._fixed_picker().describe(), str(self._length))
        reader = Remapped(self, reader_for(self._pool(), dtype), self._fixed, name)
        if not self._holds_each_once():
            kind = type(self).__name__
            reader.warning = (
                f"A {kind} inside another dataset is one fixed draw, so every epoch has the same samples; put the "
                f"Subset or ConcatDataset inside the {kind}, or join with Mix."
            )
        return reader

    def _holds_each_once(self) -> bool:
        """Whether every epoch is the whole pool, so that fixing one loses nothing."""
        return False

    def _fixed_picker(self) -> Picker:
        return self._picker(lambda source: Laps(len(source), shuffled=True))

    def _fixed(self, indices: Indices) -> Indices:
        return self._fixed_picker().pick(indices, 0)


def pool_of(dataset: Any) -> Any:
    return dataset._pool() if is_drawn(dataset) else dataset


def is_drawn(dataset: Any) -> bool:
    """False for a subclass that reads samples in its own way, which must then be indexed like any dataset."""
    return isinstance(dataset, DrawnSource) and type(dataset).__getitem__ is DrawnSource.__getitem__
