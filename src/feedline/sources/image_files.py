"""Reads labelled image files, for Feedline's `ImageFolder` and torchvision's alike."""

import os
from typing import Any

import torch

from feedline.errors import SampleError
from feedline.image.seek_store import SeekStore
from feedline.sources.encoded import EncodedImageReader
from feedline.sources.listing import Listing
from feedline.sources.protocol import Run, Source


class ImageFileReader(EncodedImageReader):
    def __init__(self, dataset: Any, listing: Listing, dtype: torch.dtype | None) -> None:
        super().__init__(dataset, 3, dtype)
        self._listing = listing
        self._exif = isinstance(dataset, Source) and bool(getattr(dataset, "exif", False))
        self.store = seek_store_of(listing)

    def sample(self, index: int, key: int) -> Any:
        path, label = self._listing[index]
        return self._finish(self._image(index, key, path), label)

    def fill(self, run: Run) -> None:
        run.columns[1][run.rows] = self._listing.labels[run.indices]
        self._fill_images(run, lambda indices: (self._listing.paths, indices))

    def name(self, index: int) -> str:
        return f"{super().name(index)} ({self._file(index)})"

    def fingerprint(self) -> str:
        return self._listing.fingerprint

    def signature(self) -> Any:
        return super().signature(), id(self._listing), id(self.store), self._exif

    def _file(self, index: int) -> str:
        return self._listing.paths[index]

    _file_name = _file

    def _contents(self) -> Any:
        return self._listing.paths.prefix, self._listing.fingerprint


def seek_store_of(listing: Listing) -> SeekStore:
    return SeekStore.of(os.path.realpath(os.fsdecode(listing.paths.prefix)))


def unreadable(path: str, cause: Exception) -> SampleError:
    return SampleError(f"Cannot load {path}: {cause}")
