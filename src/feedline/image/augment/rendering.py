"""Renders samples whose transform augments pixels: the geometry, the operations, the table, and then erasing."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedline.image.augment import effects
from feedline.image.augment.entries import TorchvisionEntry
from feedline.image.augment.erasing import Eraser
from feedline.image.augment.operations import Grayscale, Jitter, Operation, Policy, apply_all
from feedline.image.decoding import File, Files, Pixels
from feedline.image.extension import native_missing
from feedline.image.recipe import Geometry
from feedline.image.rendering import Indices, Renderer, blaming, check_fit
from feedline.image.seek_cache import SeekStore
from feedline.sampling.keys import Keys, words
from feedline.util.timing import TRANSFORM, spent_on

_FIRST = np.zeros(1, np.int64)


def renderer_for(
    geometry: Geometry,
    operations: tuple[Operation, ...],
    table: NDArray[Any] | None,
    eraser: Eraser | None,
    store: SeekStore | None = None,
    exif: bool = False,
) -> Renderer:
    if not operations and not eraser:
        return Renderer(geometry, table, store, exif)
    staged = StagedRenderer(geometry, operations, table, eraser, store, exif)
    if native_missing() or (operations and not native_effects_are_exact()):
        return staged
    return _NativeRenderer(staged, geometry, table, store, exif, operations=operations, eraser=eraser)


class _NativeRenderer(Renderer):
    """Does all the work for a run of samples in one call of the extension."""

    def __init__(self, staged: "StagedRenderer", *arguments: Any, **augmentations: Any) -> None:
        super().__init__(*arguments, **augmentations)
        self._staged = staged

    def _declined(self, image: NDArray[np.uint8], key: int) -> NDArray[Any]:
        return self._staged.array(image, key)


class StagedRenderer(Renderer):
    """Has a `Renderer`'s methods, and runs the operations through Pillow, between two plain renderers."""

    def __init__(
        self,
        geometry: Geometry,
        operations: tuple[Operation, ...],
        table: NDArray[Any] | None,
        eraser: Eraser | None,
        store: SeekStore | None = None,
        exif: bool = False,
    ) -> None:
        self._operations, self._eraser = operations, eraser
        self._geometry_pass, self._table_pass = Renderer(geometry, None, store, exif), Renderer((), table)

    def files(
        self, paths: Files, indices: Indices, keys: Keys, out: NDArray[Any], rows: Indices, done: NDArray[np.uint8]
    ) -> None:
        for sample, (index, key) in enumerate(zip(indices.tolist(), keys.tolist(), strict=True)):
            shaped = self._geometry_pass.file(path := paths[index], key)
            with blaming(path):
                self._finish_into(shaped, key, out, rows[sample : sample + 1])
            done[sample] = 1

    def arrays(self, images: NDArray[np.uint8], indices: Indices, keys: Keys, out: NDArray[Any], rows: Indices) -> None:
        for sample, (index, key) in enumerate(zip(indices.tolist(), keys.tolist(), strict=True)):
            self._finish_into(self._geometry_pass.array(images[index], key), key, out, rows[sample : sample + 1])

    def file(self, path: File, key: int) -> NDArray[Any]:
        shaped = self._geometry_pass.file(path, key)
        with blaming(path):
            return self._finished(shaped, key)

    def array(self, image: NDArray[np.uint8], key: int) -> NDArray[Any]:
        return self._finished(self._geometry_pass.array(image, key), key)

    def _augmented(self, shaped: NDArray[np.uint8], key: int) -> Pixels:
        return np.ascontiguousarray(effects.as_pixels(apply_all(self._operations, shaped.transpose(1, 2, 0), key)))

    @spent_on(TRANSFORM)
    def _finished(self, shaped: NDArray[np.uint8], key: int) -> NDArray[Any]:
        sample = self._table_pass.array(self._augmented(shaped, key), key)
        if self._eraser:
            self._eraser.erase(sample, key)
        return sample

    @spent_on(TRANSFORM)
    def _finish_into(self, shaped: NDArray[np.uint8], key: int, out: NDArray[Any], row: Indices) -> None:
        pixels = self._augmented(shaped, key)
        check_fit(pixels.transpose(2, 0, 1), out)
        self._table_pass.arrays(pixels[np.newaxis], _FIRST, np.array([key], np.uint64), out, row)
        if self._eraser:
            self._eraser.erase(out[row[0]], key)


@functools.cache
def native_effects_are_exact() -> bool:
    """Tell whether the extension rounds as this Pillow does, which one built with fused multiply-adds does not.

    Fifths and tenths put many results right on a whole value, where a difference shows.
    """
    from feedline import _native

    def entry(name: str, resampling: Image.Resampling, *magnitudes: float) -> Operation:
        only = TorchvisionEntry(name, 1, magnitudes, len(magnitudes), 0, False, resampling, (1, 2, 3))
        return Policy(((only,),), 1, None, 0)

    nearest, *smooth = (Image.Resampling[name] for name in ("NEAREST", "BILINEAR", "BICUBIC"))
    blends = effects.brightness, effects.contrast, effects.saturation, effects.sharpness
    amounts: list[tuple[Any, float]] = [(effect, factor) for effect in blends for factor in (0.6, 1.1)]
    amounts += [(effects.hue, 0.13), (effects.blur, 0.3), (effects.blur, 1.7)]
    warps = ("ShearX", 0.2), ("ShearY", 0.2), ("TranslateX", 3), ("Rotate", 36.86989764584402)  # Its sine is 0.6.
    trials = [
        *(Jitter(((effect, amount, amount),), 0) for effect, amount in amounts),
        *(entry(name, resampling, magnitude) for name, magnitude in warps for resampling in (nearest, *smooth)),
        *(entry(name, nearest) for name in ("AutoContrast", "Equalize")),
        Grayscale(),
    ]
    pixels = (words(0, np.arange(64 * 64 * 3)) % np.uint64(230) + np.uint64(9)).astype(np.uint8).reshape(64, 64, 3)
    for trial in trials:
        ours = _native.Pipeline((), None, operations=(trial,)).array(pixels, 0)
        if ours is None or not np.array_equal(ours.transpose(1, 2, 0), effects.as_pixels(trial.apply(pixels, 0))):
            return False
    return True
