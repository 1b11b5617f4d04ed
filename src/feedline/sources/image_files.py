"""Reads labelled image files, for Feedline's `ImageFolder` and torchvision's alike."""

import contextlib
import functools
import itertools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from feedline.errors import SampleError
from feedline.image.recipe import Geometry
from feedline.image.reference import Pixels, open_rgb
from feedline.image.renderer import Paths, Renderer
from feedline.image.seek_store import SeekStore
from feedline.sources.images import ImageReader, as_bits
from feedline.sources.listing import Listing
from feedline.sources.pixel_cache import PixelCache
from feedline.sources.protocol import Run


class ImageFileReader(ImageReader):
    is_constant = True
    store: SeekStore
    _shortcut: "_Shortcut | None" = None

    def __init__(self, dataset: Any, listing: Listing, dtype: torch.dtype | None) -> None:
        super().__init__(dataset, 3, dtype)
        self._listing = listing
        self.store = SeekStore.of(os.path.realpath(os.fsdecode(listing.paths.prefix)))

    def sample(self, index: int, key: int) -> Any:
        path, label = self._listing[index]
        if not self._translation.known:
            try:
                image = open_rgb(path)
            except Exception as error:
                raise unreadable(path, error) from error
            return self._finish(image, label)
        rendered = self._shortcut.sample(index, key) if self._shortcut else None
        image = self._wrap(self._renderer.file(path, key) if rendered is None else rendered)
        if isinstance(image, Image.Image):
            with contextlib.suppress(OSError), Image.open(path) as original:  # a cached image needs no file
                image.info = original.info  # the user's code may look for EXIF or a colour profile
        return self._finish(image, label)

    def fill(self, run: Run) -> None:
        images, labels = run.columns
        labels[run.rows] = self._listing.labels[run.indices]
        if self._shortcut:
            run = self._shortcut.fill(run)
        indices, done = run.indices, np.zeros(len(run.rows), np.uint8)
        if len(indices):
            # Not through `run`: that cycle would keep the batch's memory from being used again.
            run.watch.current = lambda: self.name(int(indices[done.argmin()]))
            self._batch_renderer.files(self._listing.paths, indices, run.keys, as_bits(images), run.rows, done)

    def shape_of(self, index: int, key: int) -> tuple[int, ...]:
        rendered = self._shortcut.sample(index, key) if self._shortcut else None
        return (self._batch_renderer.file(self._listing.paths[index], key) if rendered is None else rendered).shape

    def cache_key(self) -> Any:
        if not self._translation.known:
            return None
        return self._listing.paths.prefix, self._listing.fingerprint, self._fixed_geometry()

    def use_cache(self, cache: PixelCache, first_slot: int) -> None:
        fixed = self._fixed_geometry()
        endings = (self._renderer_from(len(fixed), table) for table in (self._table, self._batch_table))
        self._shortcut = _Shortcut(self._listing.paths, cache, first_slot, Renderer(fixed, None, self.store), *endings)

    def _fixed_geometry(self) -> Geometry:
        return tuple(itertools.takewhile(lambda step: not hasattr(step, "stream"), self._translation.geometry))

    def name(self, index: int) -> str:
        return f"{super().name(index)} ({self._listing.paths[index]})"

    def fingerprint(self) -> str:
        return self._listing.fingerprint

    def signature(self) -> Any:
        return super().signature(), id(self._listing), id(self.store)

    def explain(self) -> list[str]:
        kept = [f"Cached: {self._shortcut.cache.describe()}."] if self._shortcut else []
        return [*super().explain(), f"Seek index: {self.store.describe()}.", *kept]

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self.store.refresh()

    def end_epoch(self) -> None:
        self.store.flush()


@dataclass(frozen=True)
class _Shortcut:
    """Finishes samples from cached pixels, and adds to them while there is room."""

    paths: Paths
    cache: PixelCache
    first_slot: int
    beginning: Renderer
    ending: Renderer
    batch_ending: Renderer

    def sample(self, index: int, key: int) -> NDArray[Any] | None:
        pixels = self._pixels(index)
        try:
            return None if pixels is None else self.ending.array(pixels, key)
        except ValueError as error:
            raise unreadable(self.paths[index], error) from error

    def fill(self, run: Run) -> Run:
        """Fills what it can, and returns the rest."""
        out, left, first = as_bits(run.columns[0]), [], np.zeros(1, np.int64)
        for number, index in enumerate(run.indices.tolist()):
            run.watch.current = functools.partial(self.paths.__getitem__, index)
            if (pixels := self._pixels(index)) is None:
                left.append(number)
                continue
            only = slice(number, number + 1)
            try:
                self.batch_ending.arrays(pixels[np.newaxis], first, run.keys[only], out, run.rows[only])
            except ValueError as error:
                raise unreadable(self.paths[index], error) from error
        return run._replace(rows=run.rows[left], indices=run.indices[left], keys=run.keys[left])

    def _pixels(self, index: int) -> Pixels | None:
        pixels = self.cache.get(self.first_slot + index)
        if pixels is None and not self.cache.is_full:
            pixels = self.beginning.file(self.paths[index], 0).transpose(1, 2, 0)
            self.cache.put(self.first_slot + index, pixels)
        return pixels


def unreadable(path: str, cause: Exception) -> SampleError:
    return SampleError(f"Cannot load {path}: {cause}")
