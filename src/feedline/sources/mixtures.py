"""`Mix` and `Weighted`, the sources that choose their own samples from a pool of others."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from feedline.errors import ConfigError, whole_number
from feedline.sampling.order import Indices, Picker
from feedline.sampling.weights import Laps, Quotas, Weights, checked_weights
from feedline.sources.adapters import check_dataset, reader_for
from feedline.sources.arrays import Arrays
from feedline.sources.combining import RemappedReader
from feedline.sources.growing import GrowingSource
from feedline.sources.protocol import Reader, Source, digest

# The loader passes a function that says in which order to go through an ordinary source.
PickerFor = Callable[[Any], Picker]

# This scale holds decimals, thirds and sevenths exactly, and is coarse enough to hide the last digits of a power.
_SHARE_SCALE = 2**6 * 3**3 * 5**6 * 7


class DrawnSource(Source):
    """Given to a loader, it draws anew for every epoch. Indexed like any dataset, it is one fixed epoch."""

    _length: int

    def _pool(self) -> Any:
        """Return the dataset that the picker's indices are of."""
        raise NotImplementedError

    def _picker(self, picker_for: PickerFor) -> Picker:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._pool()[int(self._fixed(np.array([range(self._length)[index]]))[0])]

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        name = digest(self._fixed_picker().describe(), str(self._length))
        reader = RemappedReader(self, reader_for(self._pool(), dtype), self._fixed, name)
        if not self._holds_each_once():
            kind = type(self).__name__
            reader.warning = (
                f"A {kind} inside another dataset is one fixed draw, so every epoch has the same samples; put the "
                f"Subset or ConcatDataset inside the {kind}, or join with Mix."
            )
        return reader

    def _holds_each_once(self) -> bool:
        """Tell whether every epoch is the whole pool, so that fixing one loses nothing."""
        return False

    def _fixed_picker(self) -> Picker:
        return self._picker(lambda source: Laps(len(source), shuffled=True))

    def _fixed(self, indices: Indices) -> Indices:
        return self._fixed_picker().pick(indices, 0)


def pool_of(dataset: Any) -> Any:
    """Return the dataset that the loader's indices refer to."""
    return dataset._pool() if is_drawn(dataset) else dataset


def pool_within(dataset: DrawnSource) -> Any:
    """Return the pool even of a subclass that reads samples in its own way."""
    return dataset._pool()


def picker_of(dataset: DrawnSource, picker_for: PickerFor) -> Picker:
    return dataset._picker(picker_for)


def is_drawn(dataset: Any) -> bool:
    """A subclass that reads samples in its own way does not count, and is indexed like any dataset."""
    return isinstance(dataset, DrawnSource) and type(dataset).__getitem__ is DrawnSource.__getitem__


class Mix(DrawnSource):
    """Mixes `sources` in the shares that `weights` gives, or else by their sizes to the power of 1 / `temperature`.

    An epoch has `length` samples, by default as many as the sources together. Each source is gone through completely
    before any of its samples comes again, across epochs too.
    """

    def __init__(
        self,
        sources: Sequence[Any],
        weights: Sequence[float] | None = None,
        *,
        temperature: float | None = None,
        length: int | None = None,
    ) -> None:
        if isinstance(sources, torch.utils.data.Dataset | str) or not isinstance(sources, Sequence) or not sources:
            kind = type(sources).__name__  # The value is not quoted, since a URL may hold a credential.
            raise ConfigError(f"This {kind} is not a list of datasets; pass at least one as sources, in a list.")
        for source in sources:
            _check_source(source)
        self._sources = list(sources)
        sizes = [len(source) for source in sources]
        self._weights = _shares(sizes, weights, temperature)
        self._length = sum(sizes) if length is None else whole_number("length", length, 1)

    def _pool(self) -> Any:
        return ConcatDataset([pool_of(source) for source in self._sources])

    def _holds_each_once(self) -> bool:
        return not any(is_drawn(source) and not source._holds_each_once() for source in self._sources) and all(
            weight * self._length == len(source) * sum(self._weights)
            for weight, source in zip(self._weights, self._sources, strict=True)
        )

    def _picker(self, picker_for: PickerFor) -> Picker:
        starts = [0, *itertools.accumulate(len(pool_of(source)) for source in self._sources)]
        used = [number for number, weight in enumerate(self._weights) if weight]
        sources = [self._sources[number] for number in used]
        return Quotas(
            tuple(source._picker(picker_for) if is_drawn(source) else picker_for(source) for source in sources),
            tuple(starts[number] for number in used),
            tuple(self._weights[number] for number in used),
            self._length,
        )


class Weighted(DrawnSource):
    """Draws `length` samples an epoch from `source`, independently and by weight. "balanced" evens out the classes."""

    def __init__(
        self, source: Any, weights: Sequence[float] | Literal["balanced"] | Any, *, length: int | None = None
    ) -> None:
        _check_source(source)
        if isinstance(weights, str):
            if weights != "balanced":
                raise ConfigError(f'weights={weights!r} is unknown; use "balanced", or a number for each sample.')
            _, classes, counts = np.unique(_labels_of(source), return_inverse=True, return_counts=True)
            weights = 1 / counts[classes]
        self._source, self._weights = source, Weights(weights)
        self._length = len(source) if length is None else whole_number("length", length, 1)
        self._pool()

    def _pool(self) -> Any:
        if self._weights.size != len(self._source):
            raise ConfigError(
                f"There are {self._weights.size} weights for {len(self._source)} samples; give each sample one (for a "
                "weight per class, index them by the labels)."
            )
        return self._source

    def _picker(self, picker_for: PickerFor) -> Picker:
        return self._weights


def _check_source(source: Any) -> None:
    if isinstance(source, str | os.PathLike):
        raise ConfigError("A source is a path or URL; open it first, with feedline.Tars or feedline.ImageFolder.")
    check_dataset(source)
    if isinstance(source, GrowingSource):
        raise ConfigError(f"A {type(source).__name__} grows, so it has no fixed share; give it a loader of its own.")


def _shares(sizes: list[int], weights: Sequence[float] | None, temperature: float | None) -> list[int]:
    """Turn the weights into whole numbers, so that the quotas are exact."""
    if weights is not None and temperature is not None:
        raise ConfigError("weights= and temperature= both set the shares; pass one.")
    if weights is None:
        if not any(sizes):
            raise ConfigError("All the sources are empty; mix at least one that has samples.")
        if temperature is None or temperature == 1:
            return sizes
        if not isinstance(temperature, Real) or not float(temperature) > 0:
            raise ConfigError(f"temperature={temperature!r} is not positive; 1 mixes by size, and more evens out.")
        weights = [math.pow(size / max(sizes), 1 / temperature) if size else 0 for size in sizes]
    values = checked_weights(weights)
    if len(values) != len(sizes):
        raise ConfigError(f"There are {len(values)} weights for {len(sizes)} sources; give each source one.")
    if empty := [number for number, size in enumerate(sizes) if values[number] and not size]:
        raise ConfigError(f"sources[{empty[0]}] is empty but has weight {values[empty[0]]:g}; leave it out.")
    if (values % 1).any():
        values = np.where(values > 0, np.maximum(np.rint(values / values.sum() * _SHARE_SCALE), 1), 0)
    whole = [int(value) for value in values]
    divisor = math.gcd(*whole)
    return [each // divisor for each in whole]


def _labels_of(source: Any) -> NDArray[Any]:
    if isinstance(source, Subset):
        return _labels_of(source.dataset)[np.asarray(source.indices, np.int64)]
    if isinstance(source, ConcatDataset):
        return np.concatenate([_labels_of(part) for part in source.datasets])
    columns = source.tensors if isinstance(source, TensorDataset) else source.arrays if type(source) is Arrays else ()
    labels = np.asarray(columns[1] if len(columns) > 1 else getattr(source, "targets", None))
    if labels.shape != (len(source),):
        raise ConfigError(
            f'weights="balanced" needs one label for each sample, which {type(source).__name__} does not list; give it '
            "a `targets` attribute, or pass the weights."
        )
    return labels
