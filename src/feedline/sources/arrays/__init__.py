"""Samples that are the rows of arrays."""

import operator
from collections.abc import MutableSequence
from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError
from feedline.image.translate.recognize import Transform, check_callable, flatten
from feedline.sources.arrays.array_forms import form_for, in_form, row_of
from feedline.sources.arrays.array_reader import array_reader
from feedline.sources.arrays.columns import Array, Column, fingerprint_of
from feedline.sources.arrays.mapped import FileView, file_behind
from feedline.sources.protocol import Reader, Source


class Arrays(Source):
    """Sample i is row i of each array (NumPy's, a memmap or a tensor): a tuple, or the bare row if there is one array.

    `transform` is applied to the first array's row. The arrays are neither copied nor changed.
    """

    def __init__(self, *arrays: Any, transform: Transform | None = None) -> None:
        if not arrays:
            raise ConfigError("Arrays() has no arrays; pass one or more, as in Arrays(inputs, labels).")
        check_callable(transform=transform)
        self.arrays = tuple(_checked(number, array) for number, array in enumerate(arrays))
        self._files = {file_behind(array) for array in self.arrays}
        self.transform = transform
        check_lengths(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int) -> Any:
        first, *others = (row_of(array, operator.index(index)) for array in self.arrays)
        if self.transform is not None:
            first = self.transform(in_form(first, form_for(self.arrays[0], flatten(self.transform))))
        return (first, *others) if others else first

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{each.dtype}{list(each.shape)}' for each in self.arrays)})"

    def __getstate__(self) -> tuple[dict[str, Any], dict[int, str]]:
        arrays = [(file_behind(array) in self._files and FileView.of(array)) or array for array in self.arrays]
        mapped = {n: _fingerprint(self.arrays[n]) for n, each in enumerate(arrays) if isinstance(each, FileView)}
        return {**vars(self), "arrays": arrays}, mapped

    def __setstate__(self, state: tuple[dict[str, Any], dict[int, str]]) -> None:
        attributes, mapped = state
        arrays = list(attributes["arrays"])
        for number, fingerprint in mapped.items():
            path, arrays[number] = arrays[number].path, arrays[number].open()
            if _fingerprint(arrays[number]) != fingerprint:
                raise ConfigError(f"{path!r} has changed since it was mapped; make a new Arrays from it.")
        vars(self).update(attributes, arrays=tuple(arrays), _files={file_behind(array) for array in arrays})

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        check_lengths(self.arrays)
        return array_reader(self, dtype)


def check_lengths(arrays: tuple[Array, ...]) -> None:
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) > 1:
        raise ConfigError(f"The arrays have lengths {lengths}; each needs one row per sample, so make them equal.")


def _checked(number: int, array: Any) -> Array:
    kind = type(array).__name__
    if isinstance(array, MutableSequence | range):
        try:
            array = np.asarray(array)
        except ValueError:
            raise ConfigError(f"Array {number} has rows of several shapes; pad them to one.") from None
    if isinstance(array, np.ma.MaskedArray):
        raise ConfigError(f"Array {number} is masked, and a batch has no mask; pass array.filled(value).")
    if not isinstance(array, np.ndarray | torch.Tensor):
        raise ConfigError(f"Array {number} is a {kind}; pass NumPy arrays or tensors, and a transform as transform=.")
    if array.ndim == 0:
        raise ConfigError(f"Array {number} is a single value; it needs one row per sample.")
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if not array.is_cpu:
        raise ConfigError(f"Array {number} is on {array.device}; pass array.cpu(), and device= to the Loader.")
    return array.detach()


def _fingerprint(array: Array) -> str:
    return fingerprint_of([Column.of(array)])
