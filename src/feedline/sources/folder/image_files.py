"""Reads labelled image files, for Feedline's `ImageFolder` and torchvision's alike."""

import contextlib
import os
import statistics
from typing import Any

import torch

from feedline.errors import SampleError
from feedline.image.seek_cache import SeekStore
from feedline.sources.encoded import EncodedImageReader
from feedline.sources.folder.listing import Listing
from feedline.sources.protocol import Run, Source

_FILES_LOOKED_AT = 9


class ImageFileReader(EncodedImageReader):
    def __init__(self, dataset: Any, listing: Listing, dtype: torch.dtype | None) -> None:
        super().__init__(dataset, 3, dtype)
        self.listing = listing
        self.exif = isinstance(dataset, Source) and bool(getattr(dataset, "exif", False))
        self.store = seek_store_of(listing)

    def sample(self, index: int, key: int) -> Any:
        path, label = self.listing[index]
        return self._finish(self._image(index, key, path), label)

    def _fill(self, run: Run) -> None:
        run.columns[1][run.rows] = self.listing.labels[run.indices]
        self._fill_images(run, lambda indices: (self.listing.paths, indices))

    def name(self, index: int) -> str:
        return f"{super().name(index)} ({self.file(index)})"

    def fingerprint(self) -> str:
        return self.listing.fingerprint

    def signature(self) -> Any:
        return super().signature(), id(self.listing), id(self.store), self.exif

    def file(self, index: int) -> str:
        return self.listing.paths[index]

    file_name = file

    def _usual_bytes_unless_jpeg(self) -> int | None:
        paths = [self.file(len(self.listing) * part // _FILES_LOOKED_AT) for part in range(_FILES_LOOKED_AT)]
        others = [path for path in paths if not path.lower().endswith((".jpg", ".jpeg"))]
        with contextlib.suppress(OSError):  # it is reported when its turn comes
            if 2 * len(others) > len(paths):
                return statistics.median_low(map(os.path.getsize, others))
        return None

    def _contents(self) -> Any:
        return self.listing.paths.prefix, self.listing.fingerprint


def seek_store_of(listing: Listing) -> SeekStore:
    return SeekStore.of(os.path.realpath(os.fsdecode(listing.paths.prefix)))


def unreadable(path: str, cause: Exception) -> SampleError:
    return SampleError(f"Cannot load {path}: {cause}")
