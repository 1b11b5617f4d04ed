"""What the readers of encoded images share, wherever the files lie: decoding, the seek index and the pixel cache."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedline.image.decoding import File, Files, Pixels, open_rgb, read_info
from feedline.image.recipe import Geometry
from feedline.image.rendering import Indices, Renderer, blaming
from feedline.image.seek_cache import SeekStore
from feedline.sources.images import ImageReader, as_bits
from feedline.sources.pixel_cache import PixelCache
from feedline.sources.protocol import Filler, Run

_SMALL_FILE_BYTES = 16_000  # below this, Pillow takes about as long to open a file as to decode it
_WORTH_PROCESSES = 2000  # samples


class _Shortcut(NamedTuple):
    """The cache, and the work before and after it."""

    cache: PixelCache
    first_slot: int
    beginning: Renderer
    ending: Renderer
    batch_ending: Renderer


class EncodedImageReader(ImageReader):
    store: SeekStore
    _shortcut: _Shortcut | None = None

    def file(self, index: int) -> File:
        raise NotImplementedError

    def file_name(self, index: int) -> object:
        """Prints as the file's name."""
        raise NotImplementedError

    def _contents(self) -> Any:
        """Equal while every index has the same image."""
        raise NotImplementedError

    def _usual_bytes_unless_jpeg(self) -> int | None:
        """The size of a typical file; None if they are mostly named as JPEGs."""
        raise NotImplementedError

    def _fill(self, run: Run) -> None:
        raise NotImplementedError

    def filler(self) -> Filler | None:
        if self.layout is None:
            return None
        return Filler(
            self.layout,
            self._fill,
            self._shape_of,
            is_constant=True,
            is_gil_bound=self._is_gil_bound,
            pixel_table=self._pixel_table,
        )

    def _is_gil_bound(self) -> bool:
        if self._shortcut or len(self.dataset) < _WORTH_PROCESSES:
            return False
        size = self._usual_bytes_unless_jpeg()
        return size is not None and size < _SMALL_FILE_BYTES

    def _shape_of(self, index: int, key: int) -> tuple[int, ...]:
        rendered = self._through_cache(index, key, None)
        return (self._batch_renderer.file(self.file(index), key) if rendered is None else rendered).shape

    def cache_key(self) -> Any:
        return (self._contents(), self.exif, self._fixed_geometry()) if self.translation.known else None

    def use_cache(self, cache: PixelCache, first_slot: int) -> None:
        fixed = self._fixed_geometry()
        endings = (self._renderer_from(len(fixed), table) for table in (self._table, self._batch_table))
        self._shortcut = _Shortcut(cache, first_slot, Renderer(fixed, None, self.store, self.exif), *endings)

    def bypass_cache(self) -> None:
        """Read every image from its file, and keep none."""
        self._shortcut = None

    def explain(self) -> list[str]:
        kept = [f"Cached: {self._shortcut.cache.describe()}."] if self._shortcut else []
        return [*super().explain(), f"Seek index: {self.store.describe()}.", *kept]

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.store.refresh()

    def end_epoch(self) -> None:
        self.store.flush()

    def _image(self, index: int, key: int, file: File) -> Any:
        """The image after the known transforms."""
        if not self.translation.known:
            with blaming(file):
                return open_rgb(file, self.exif)
        rendered = self._through_cache(index, key, file)
        image = self._wrap(self._renderer.file(file, key) if rendered is None else rendered)
        if isinstance(image, Image.Image):
            with contextlib.suppress(OSError):  # a cached image needs no file
                image.info = read_info(file, self.exif)  # the user's code may look for EXIF or a colour profile
        return image

    def _fill_images(self, run: Run, find: Callable[[Indices], tuple[Files, Indices]]) -> None:
        """`find(indices)` gives files, and the place of each of those samples among them."""
        if self._shortcut:
            run = self._fill_from_cache(self._shortcut, run)
        indices, done = run.indices, np.zeros(len(run.rows), np.uint8)
        if len(indices):
            files, places = find(indices)
            # Not through `run`: that cycle would keep the batch's memory from being used again.
            run.current.name = lambda: self.name(int(indices[done.argmin()]))
            self._batch_renderer.files(files, places, run.keys, as_bits(run.columns[0]), run.rows, done)

    def _fixed_geometry(self) -> Geometry:
        return tuple(itertools.takewhile(lambda step: not hasattr(step, "stream"), self.translation.geometry))

    def _through_cache(self, index: int, key: int, file: File | None) -> NDArray[Any] | None:
        if self._shortcut is None or (pixels := self._pixels(self._shortcut, index, file)) is None:
            return None
        with blaming(self.file_name(index)):
            return self._shortcut.ending.array(pixels, key)

    def _fill_from_cache(self, shortcut: _Shortcut, run: Run) -> Run:
        """Fills what it can, and returns the rest."""
        out, left, first = as_bits(run.columns[0]), [], np.zeros(1, np.int64)
        for number, index in enumerate(run.indices.tolist()):
            run.current.name = functools.partial(self.name, index)
            if (pixels := self._pixels(shortcut, index, None)) is None:
                left.append(number)
                continue
            only = slice(number, number + 1)
            try:
                shortcut.batch_ending.arrays(pixels[np.newaxis], first, run.keys[only], out, run.rows[only])
            except ValueError:
                with blaming(self.file_name(index)):
                    raise
        return run._replace(rows=run.rows[left], indices=run.indices[left], keys=run.keys[left])

    def _pixels(self, shortcut: _Shortcut, index: int, file: File | None) -> Pixels | None:
        """From the cache, which is added to while there is room."""
        pixels = shortcut.cache.get(shortcut.first_slot + index)
        if pixels is None and not shortcut.cache.is_full:
            pixels = shortcut.beginning.file(self.file(index) if file is None else file, 0).transpose(1, 2, 0)
            shortcut.cache.put(shortcut.first_slot + index, pixels)
        return pixels
