"""Turns files or pixels into finished samples, written straight into the batch."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import SampleError
from feedline.image import recipe, reference
from feedline.image.seek_store import SeekStore
from feedline.keys import Keys

Indices = NDArray[np.int64]


def native_missing() -> str | None:
    """None when the extension is in use, else the reason why it is not."""
    return "the extension was not built"


@dataclass(frozen=True)
class Paths:
    """File `i` is `prefix + names[offsets[i] : offsets[i + 1]]`."""

    prefix: bytes
    names: bytes
    offsets: Indices

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(self.prefix + self.names[self.offsets[index] : self.offsets[index + 1]])


class Renderer:
    def __init__(
        self, geometry: recipe.Geometry, table: NDArray[Any] | None = None, store: SeekStore | None = None
    ) -> None:
        self._geometry = geometry
        self._table = table

    def files(
        self, paths: Paths, indices: Indices, keys: Keys, out: NDArray[Any], rows: Indices, done: NDArray[np.uint8]
    ) -> None:
        for sample in range(len(indices)):
            path = paths[int(indices[sample])]
            result = self.file(path, int(keys[sample]))
            try:
                _place(result, out, int(rows[sample]))
            except ValueError as error:
                raise SampleError(f"Cannot load {path}: {error}") from error
            done[sample] = 1

    def arrays(self, images: NDArray[np.uint8], indices: Indices, keys: Keys, out: NDArray[Any], rows: Indices) -> None:
        for index, key, row in zip(indices, keys, rows, strict=True):
            _place(self.array(images[index], int(key)), out, row)

    def file(self, path: str, key: int) -> NDArray[Any]:
        try:
            return self.array(reference.to_pixels(reference.open_rgb(path)), key)
        except Exception as error:
            raise SampleError(f"Cannot load {path}: {error}") from error

    def array(self, image: NDArray[np.uint8], key: int) -> NDArray[Any]:
        pixels = reference.to_pixels(reference.apply(self._geometry, reference.to_image(image), key))
        if self._table is None:
            return pixels.copy().transpose(2, 0, 1)
        return np.stack([self._table[channel][pixels[:, :, channel]] for channel in range(pixels.shape[2])])


def _place(result: NDArray[Any], out: NDArray[Any], row: int) -> None:
    if result.shape != out.shape[1:]:
        raise ValueError(
            f"it gives {result.shape[2]}x{result.shape[1]} pixels and the batch holds {out.shape[3]}x{out.shape[2]}; "
            "add a Resize to a fixed (height, width) or a crop to the transform"
        )
    out[row] = result
