"""Renders samples whose transform augments pixels: native geometry, the operations, the native table, then erasing."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.image import recipe
from feedline.image.augment.effects import as_pixels
from feedline.image.augment.operations import Eraser, Operation, apply_all
from feedline.image.decoding import File, Files, Pixels
from feedline.image.recipe import fixed_size
from feedline.image.rendering import Indices, Renderer, blaming, check_fit
from feedline.image.seek_cache import SeekStore
from feedline.sampling.keys import Keys
from feedline.util.timing import TRANSFORM, spent_on

# Samples pass each stage in groups, which are large enough to take the GIL rarely and small enough for the CPU's cache.
_GROUP_BYTES = 1 << 20


class AugmentingRenderer(Renderer):
    """Has a `Renderer`'s methods, and runs the operations between two plain renderers."""

    def __init__(
        self,
        geometry: recipe.Geometry,
        operations: tuple[Operation, ...],
        table: NDArray[Any] | None,
        eraser: Eraser | None,
        store: SeekStore | None,
        exif: bool = False,
    ) -> None:
        self._geometry, self._operations, self._eraser = geometry, operations, eraser
        self._geometry_pass, self._table_pass = Renderer(geometry, None, store, exif), Renderer((), table)

    def files(
        self, paths: Files, indices: Indices, keys: Keys, out: NDArray[Any], rows: Indices, done: NDArray[np.uint8]
    ) -> None:
        size = fixed_size(self._geometry)

        def apply_geometry(group: slice) -> Any:
            if size is None:
                return [self._geometry_pass.file(paths[int(indices[group][0])], int(keys[group][0]))]
            shaped, staged_rows = _staging(len(indices[group]), 3, size)
            self._geometry_pass.files(paths, indices[group], keys[group], shaped, staged_rows, done[group])
            return shaped

        for group in _groups(len(indices), size, out):
            self._finish_group(
                apply_geometry(group), keys[group], out, rows[group], _blame_among(paths, indices[group])
            )
            done[group] = 1

    def arrays(self, images: NDArray[np.uint8], indices: Indices, keys: Keys, out: NDArray[Any], rows: Indices) -> None:
        size = fixed_size(self._geometry, (images.shape[1], images.shape[2]))

        def apply_geometry(group: slice) -> Any:
            if size is None:
                return [self._geometry_pass.array(images[indices[group][0]], int(keys[group][0]))]
            shaped, staged_rows = _staging(len(indices[group]), images.shape[3], size)
            self._geometry_pass.arrays(images, indices[group], keys[group], shaped, staged_rows)
            return shaped

        for group in _groups(len(indices), size, out):
            self._finish_group(apply_geometry(group), keys[group], out, rows[group], contextlib.nullcontext)

    def file(self, path: File, key: int) -> NDArray[Any]:
        shaped = self._geometry_pass.file(path, key)
        with blaming(path):
            return self._finish_one(shaped, key)

    def array(self, image: NDArray[np.uint8], key: int) -> NDArray[Any]:
        return self._finish_one(self._geometry_pass.array(image, key), key)

    def _augmented(self, shaped: NDArray[np.uint8], key: int) -> Pixels:
        return as_pixels(apply_all(self._operations, shaped.transpose(1, 2, 0), key))

    @spent_on(TRANSFORM)
    def _finish_one(self, shaped: NDArray[np.uint8], key: int) -> NDArray[Any]:
        sample = self._table_pass.array(self._augmented(shaped, key), key)
        if self._eraser:
            self._eraser.erase(sample, key)
        return sample

    @spent_on(TRANSFORM)
    def _finish_group(
        self, shaped: Any, keys: Keys, out: NDArray[Any], rows: Indices, blame: Callable[[int], Any]
    ) -> None:
        """`shaped` holds a (C, H, W) array for each sample. The context `blame(k)` names sample k in an error."""
        _, channels, height, width = out.shape
        in_place = isinstance(shaped, np.ndarray) and shaped.shape[1:] == out.shape[1:]
        staged = (shaped if in_place else _staging(len(keys), channels, (height, width))[0]).transpose(0, 2, 3, 1)
        for number, key in enumerate(keys.tolist()):
            try:
                pixels = self._augmented(shaped[number], key)
                check_fit(pixels.transpose(2, 0, 1), out)
            except Exception:
                with blame(number):
                    raise
            staged[number] = pixels  # NumPy skips the copy if no operation ran, since both are then the same memory.
        self._table_pass.arrays(staged, np.arange(len(keys), dtype=np.int64), keys, out, rows)
        if self._eraser:
            for row, key in zip(rows.tolist(), keys.tolist(), strict=True):
                self._eraser.erase(out[row], key)


def _groups(count: int, size: recipe.Size, out: NDArray[Any]) -> list[slice]:
    length = 1 if size is None else max(_GROUP_BYTES // (out.shape[1] * math.prod(size)), 1)
    return [slice(start, start + length) for start in range(0, count, length)]


def _staging(count: int, channels: int, size: tuple[int, int]) -> tuple[NDArray[np.uint8], Indices]:
    """Return an empty channels-last batch, and the numbers of its rows."""
    return np.empty((count, *size, channels), np.uint8).transpose(0, 3, 1, 2), np.arange(count, dtype=np.int64)


def _blame_among(paths: Files, indices: Indices) -> Callable[[int], Any]:
    return lambda number: blaming(paths[int(indices[number])])
