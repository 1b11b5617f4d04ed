"""Reads labelled image files, for Feedline's `ImageFolder` and torchvision's alike."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.errors import SampleError
from feedline.image.reference import open_rgb
from feedline.image.seek_store import SeekStore
from feedline.sources.images import ImageReader, as_bits
from feedline.sources.listing import Listing
from feedline.sources.protocol import Run


class ImageFileReader(ImageReader):
    is_constant = True
    store: SeekStore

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
        image = self._wrap(self._renderer.file(path, key))
        if isinstance(image, Image.Image):
            with Image.open(path) as original:
                image.info = original.info  # the user's code may look for EXIF or a colour profile
        return self._finish(image, label)

    def fill(self, run: Run) -> None:
        images, labels = run.columns
        indices, done = run.indices, np.zeros(len(run.rows), np.uint8)
        # Not through `run`: that cycle would keep the batch's memory from being used again.
        run.watch.current = lambda: self.name(int(indices[done.argmin()]))
        self._batch_renderer.files(self._listing.paths, indices, run.keys, as_bits(images), run.rows, done)
        labels[run.rows] = self._listing.labels[run.indices]

    def shape_of(self, index: int, key: int) -> tuple[int, ...]:
        return self._batch_renderer.file(self._listing.paths[index], key).shape

    def name(self, index: int) -> str:
        return f"{super().name(index)} ({self._listing.paths[index]})"

    def fingerprint(self) -> str:
        return self._listing.fingerprint

    def signature(self) -> Any:
        return super().signature(), id(self._listing), id(self.store)

    def explain(self) -> list[str]:
        return [*super().explain(), f"Seek index: {self.store.describe()}."]

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self.store.refresh()

    def end_epoch(self) -> None:
        self.store.flush()


def unreadable(path: str, cause: Exception) -> SampleError:
    return SampleError(f"Cannot load {path}: {cause}")
