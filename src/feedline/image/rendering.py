"""Turns files or pixels into finished samples, written straight into the batch.

The native extension gets each sample first. Whatever it declines goes through Pillow, which gives the same pixels or
says what is wrong. `apply_with_pillow` is the reference that defines the right pixels.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from feedline.errors import SampleError
from feedline.image.decoding import File, Files, InMemory, InRun, Paths, most_pixels, open_rgb, to_image, to_pixels
from feedline.image.extension import native_missing
from feedline.image.recipe import CenterCrop, Crop, Edit, Geometry, Mirror, Pad, Resize, resolve
from feedline.image.seek_cache import SeekStore
from feedline.sampling.keys import Keys
from feedline.util.timing import TRANSFORM, note_native, spent_on

if TYPE_CHECKING:
    from feedline._native import Catalogue, Pipeline


Indices = NDArray[np.int64]

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


class Renderer:
    """Applies `geometry`, then writes `table[channel][pixel]`, or the pixel itself without a table.

    With `exif`, a file's image is first turned upright. Many threads may use one renderer at the same time.
    """

    def __init__(
        self,
        geometry: Geometry,
        table: NDArray[Any] | None = None,
        store: SeekStore | None = None,
        exif: bool = False,
        **augmentations: Any,
    ) -> None:
        """`augmentations` go to the extension. A subclass that passes any must do the same in `_declined`."""
        self._geometry = geometry
        self._table = None if table is None else np.array(table, order="C")
        self._store = store
        self._exif = exif
        self._pipeline: Pipeline | None = None
        if native_missing() is None:
            from feedline import _native

            with contextlib.suppress(ValueError):  # Pillow takes over if a step's numbers are out of range.
                self._pipeline = _native.Pipeline(geometry, self._table, exif, **augmentations)
            self._take_costs = _native.take_costs

    @spent_on(TRANSFORM)
    def files(
        self, paths: Files, indices: Indices, keys: Keys, out: NDArray[Any], rows: Indices, done: NDArray[np.uint8]
    ) -> None:
        """Write file `indices[k]`, drawn with `keys[k]`, to `out[rows[k]]` and then set `done[k]`, for each k in turn.

        `out` is (N, C, H, W), contiguous or channels-last.
        """
        sample = 0
        while sample < len(indices):
            if self._pipeline:
                rest = keys, out, rows, done, sample, *self._decode_options()
                self._take_costs()  # What this thread decoded elsewhere, or before a fork, must not count.
                if isinstance(paths, Paths):
                    sample = self._pipeline.files(paths.prefix, paths.names, paths.offsets, indices, *rest)
                elif isinstance(paths, InRun):
                    sample = self._pipeline.in_run(paths.run, indices, *rest)
                else:
                    sample = self._pipeline.in_memory([paths[index] for index in indices.tolist()], *rest)
                note_native(*self._take_costs())
                if sample == len(indices):
                    break
            path, only = paths[int(indices[sample])], slice(sample, sample + 1)
            with blaming(path):
                pixels = to_pixels(open_rgb(path, self._exif))
                self.arrays(pixels[np.newaxis], np.zeros(1, np.int64), keys[only], out, rows[only])
            done[sample] = 1
            sample += 1
        if self._store:
            self._store.sync_if_due()

    @spent_on(TRANSFORM)
    def arrays(self, images: NDArray[np.uint8], indices: Indices, keys: Keys, out: NDArray[Any], rows: Indices) -> None:
        """Do what `files` does, for (N, H, W, C) pixels."""
        sample = 0
        while sample < len(indices):
            if self._pipeline:
                sample = self._pipeline.arrays(images, indices, keys, out, rows, sample)
                if sample == len(indices):
                    break
            result = self.array(images[indices[sample]], int(keys[sample]))
            check_fit(result, out)
            out[rows[sample]] = result
            sample += 1

    @spent_on(TRANSFORM)
    def file(self, path: File, key: int) -> NDArray[Any]:
        """Return one sample as a new (C, H, W) array. It is contiguous with a table, and channels-last without."""
        with blaming(path):
            result = None
            if self._pipeline:
                self._take_costs()
                if isinstance(path, InMemory):
                    result = self._pipeline.one_in_memory(path, key, *self._decode_options())
                else:
                    result = self._pipeline.file(os.fsencode(path), key, *self._decode_options())
                note_native(*self._take_costs())
            if result is None:
                return self.array(to_pixels(open_rgb(path, self._exif)), key)
        if self._store:
            self._store.sync_if_due()
        return self._typed(result)

    @spent_on(TRANSFORM)
    def array(self, image: NDArray[np.uint8], key: int) -> NDArray[Any]:
        """Do what `file` does, for (H, W, C) pixels."""
        if self._pipeline and (result := self._pipeline.array(image, key)) is not None:
            return self._typed(result)
        return self._declined(image, key)

    def _declined(self, image: NDArray[np.uint8], key: int) -> NDArray[Any]:
        """Render an image that the extension has not."""
        pixels = to_pixels(apply_with_pillow(self._geometry, to_image(image), key))
        planes = pixels.transpose(2, 0, 1)
        if self._table is None:
            return planes.copy(order="K")
        if len(self._table) != len(planes):
            raise ValueError("the image and the table must have as many channels")
        return np.stack([values.take(plane) for values, plane in zip(self._table, planes, strict=True)])

    def _typed(self, bits: NDArray[Any]) -> NDArray[Any]:
        return bits if self._table is None else bits.view(self._table.dtype)

    def _decode_options(self) -> "tuple[Catalogue | None, int]":
        return self._store.catalogue() if self._store else None, most_pixels()


def decodes_natively(file: File, store: SeekStore | None = None, exif: bool = False) -> bool:
    """Tell whether the native decoder takes this file. Asking for one pixel is enough, since it checks them all."""
    renderer = Renderer((CenterCrop(1, 1),), None, store, exif)
    if renderer._pipeline is None:
        return False
    if isinstance(file, InMemory):
        return renderer._pipeline.one_in_memory(file, 0, *renderer._decode_options()) is not None
    return renderer._pipeline.file(os.fsencode(file), 0, *renderer._decode_options()) is not None


def check_fit(sample: NDArray[Any], batch: NDArray[Any]) -> None:
    if sample.shape != batch.shape[1:]:
        raise ValueError(
            f"the transform gives {sample.shape[2]}x{sample.shape[1]} pixels and the batch holds "
            f"{batch.shape[3]}x{batch.shape[2]}; end it with a Resize to a fixed (height, width) or with a crop"
        )


@contextlib.contextmanager
def blaming(path: object) -> Iterator[None]:
    """Turn any error in the block into a `SampleError` that names the file."""
    try:
        yield
    except Exception as error:
        raise SampleError(f"Cannot load {path}: {str(error) or type(error).__name__}") from error


def apply_with_pillow(geometry: Geometry, image: Image.Image, key: int) -> Image.Image:
    """Return `image`, which is in mode L or RGB, after every step."""
    for edit in resolve(geometry, image.width, image.height, key)[0]:
        image = _edited(image, edit)
    return image


def _edited(image: Image.Image, edit: Edit) -> Image.Image:
    match edit:
        case Crop(left, top, width, height):
            return image.crop((left, top, left + width, top + height))
        case Mirror(vertical):
            return ImageOps.flip(image) if vertical else ImageOps.mirror(image)
        case Resize(height, width, name):
            # Two calls fix the order of the passes, which Pillow otherwise picks differently from version to version.
            return image.resize((width, image.height), _FILTERS[name]).resize((width, height), _FILTERS[name])
        case Pad(left, top, right, bottom, mode, fill):
            if mode == "constant":
                return ImageOps.expand(image, (left, top, right, bottom), fill if image.mode == "RGB" else fill[0])
            rows, columns = _padded(image.height, top, bottom, mode), _padded(image.width, left, right, mode)
            return to_image(to_pixels(image).take(rows, 0).take(columns, 1))


def _padded(size: int, before: int, after: int, mode: str) -> "np.typing.NDArray[np.intp]":
    """Return each padded place's source. Older versions of `np.pad` reflect wrongly beyond the image's own size."""
    forth = np.arange(size)
    places = np.arange(-before, size + after)
    if mode == "edge":
        return forth.take(places, mode="clip")
    back = forth[::-1] if mode == "symmetric" else forth[-2:0:-1]
    return np.concatenate([forth, back]).take(places, mode="wrap")
