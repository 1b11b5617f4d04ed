"""`ImageFolder`, and the reader that serves both it and torchvision's class of that name."""

import contextlib
import functools
import logging
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchvision.datasets.folder import DatasetFolder, default_loader, pil_loader

from feedline.errors import ConfigError, SampleError, warn, whole_number
from feedline.image.decoding import File, Files, InMemory, open_rgb
from feedline.image.seek_cache import SeekStore
from feedline.image.translate.recognize import Transform, check_callable
from feedline.sampling.permutation import Indices
from feedline.sources.folder.class_folders import label_by_folder
from feedline.sources.folder.labels import Labels, class_map, label_by_name
from feedline.sources.folder.listing import Listing, Skipped
from feedline.sources.folder.listing_cache import scan_with_cache
from feedline.sources.folder.overrides import label_by_overrides
from feedline.sources.images import EncodedImageReader
from feedline.sources.protocol import LocalFinder, Reader, Run, Source
from feedline.storage.local_prefetch import STAMP, STAMP_AND_FILE, LocalRead, file_version, is_reading_ahead, take_local
from feedline.util.formats import format_of
from feedline.util.threads import cached_property

_log = logging.getLogger("feedline")
_FILES_LOOKED_AT = 9


class ImageFolder(Source):
    """The images under `root/<class>/`, as (image, label), with the order and labels of torchvision's `ImageFolder`.

    `classes` fixes the labels, so that splits share them: a list of folder names, or a mapping from name to label.
    `labels` replaces the class folders: a CSV, TSV or text file of names and labels, or a mapping between them.
    `label_column` is the heading of that file's column of labels, or its number from 0.
    `exif` turns each image upright by its EXIF orientation.
    """

    # A subclass may override these, and reach torchvision's through super().
    find_classes = DatasetFolder.find_classes
    make_dataset = staticmethod(DatasetFolder.make_dataset)

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        *,
        classes: Sequence[str] | Mapping[str, int] | None = None,
        labels: Labels | None = None,
        label_column: int | str | None = None,
        exif: bool = False,
    ) -> None:
        check_callable(transform=transform, target_transform=target_transform)
        if not isinstance(root, str | bytes | os.PathLike):
            raise ConfigError(f"root={root!r:.80} is not a path; pass the folder that holds the images.")
        if exif not in (True, False):
            raise ConfigError(f"exif={exif!r:.80} is neither True nor False; pass one of them.")
        self.root = os.path.expanduser(os.fsdecode(root))
        self.transform = transform
        self.target_transform = target_transform
        self.exif = bool(exif)
        if not isinstance(labels, str | os.PathLike | Mapping | None):
            raise ConfigError(
                f"labels= is a {type(labels).__name__}; pass a path, or a mapping from name to label, such as "
                "dict(zip(names, labels))."
            )
        if label_column is not None and (labels is None or isinstance(labels, Mapping)):
            raise ConfigError(f"label_column={label_column!r:.80} needs a label file; pass its path as labels=.")
        if not isinstance(label_column, str | None):
            label_column = whole_number("label_column", label_column)
        if os.path.isfile(self.root) and (found := format_of(self.root)):
            raise ConfigError(f"root={self.root!r} is not a folder but {found}.")
        given = None if classes is None else class_map(classes)
        if labels is None and (overridden := label_by_overrides(self, given)):
            labelled, self.classes = overridden
            self._notes = [f"Listing: by {labelled.origin}."]
        else:
            tree, kept = scan_with_cache(self.root)
            self._notes = [f"Listing: {tree.listed:,} of {len(tree.directories):,} folders listed anew; {kept}."]
            if labels is None:
                labelled = label_by_folder(self.root, tree, given)
            else:
                labelled = label_by_name(self.root, tree, labels, given, label_column)
                self._notes.append(f"Labels: from {labelled.origin}.")
            self.classes = sorted(labelled.class_to_idx, key=labelled.class_to_idx.__getitem__)
        self._listing, self.class_to_idx, self._skipped, warnings, _ = labelled
        if self._skipped:
            self._notes.append(f"Skipped: {self._skipped.describe()}.")
        _log.info("%r: %s", self.root, " ".join(self._notes))
        if warnings:
            warn(f"In {self.root!r}: {' '.join(warnings)}")

    @property
    def samples(self) -> Sequence[tuple[str, int]]:
        """The (path, label) of every image, made on demand. Assign a list to read those images instead."""
        return self._listing

    @samples.setter
    def samples(self, samples: Sequence[tuple[str, int]]) -> None:
        self._listing = Listing.of_samples(self.root, samples)
        vars(self).pop("targets", None)

    imgs = samples

    @cached_property
    def targets(self) -> list[int]:
        labels: list[int] = self._listing.labels.tolist()
        return labels

    def __len__(self) -> int:
        return len(self._listing)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, label = self._listing[index]
        loader = assigned_loader(self)
        try:
            image = open_rgb(_file_at(path), self.exif) if loader is None else loader(path)
        except Exception as error:
            raise SampleError(f"Cannot load {path}: {error}") from error
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.root!r}, {len(self)} images, {len(self.classes)} classes)"

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return ImageFileReader(self, self._listing, dtype, bool(self.exif), self._notes)


def assigned_loader(folder: ImageFolder) -> Callable[[str], Any] | None:
    """Return a function that a script has set to open the images. As in torchvision, a method does not count."""
    loader = vars(folder).get("loader")
    return loader if callable(loader) and loader not in (default_loader, pil_loader) else None


def skipped_of(folder: ImageFolder) -> Skipped:
    """Return what the scan left out. A subclass that lists its files in its own way has no such record."""
    return folder._skipped if hasattr(folder, "_skipped") else Skipped()


def _file_at(path: str) -> File:
    """Return the file's bytes if they were read ahead for this thread's batch, and otherwise its path."""
    data = take_local(path)
    return path if data is None else InMemory(path, data)


class ImageFileReader(EncodedImageReader):
    """Reads the files of a listing. `notes` are further lines for `explain`."""

    def __init__(
        self, dataset: Any, listing: Listing, dtype: torch.dtype | None, exif: bool = False, notes: Sequence[str] = ()
    ) -> None:
        super().__init__(dataset, 3, dtype)
        self.listing, self.exif, self._notes = listing, exif, notes
        self.store = SeekStore.of(os.path.realpath(os.fsdecode(listing.paths.prefix)))

    def sample(self, index: int, key: int) -> Any:
        path, label = self.listing[index]
        return self._run_python_steps(self._image(index, key, _file_at(path)), label)

    def _fill(self, run: Run) -> None:
        run.columns[1][run.rows] = self.listing.labels[run.indices]
        self._fill_images(run, lambda indices: (self.listing.paths, indices))

    def local_finder(self) -> LocalFinder:
        return self._local_reads

    def _local_reads(self, indices: Indices) -> list[LocalRead]:
        catalogue = self.store.catalogue()
        if not self._cached:
            return [LocalRead(self.file_name(index), None, catalogue) for index in indices.tolist()]
        uncached = set(self._uncached(indices))
        return [
            LocalRead(self.file_name(index), STAMP_AND_FILE if index in uncached else STAMP, catalogue)
            for index in indices.tolist()
        ]

    def _render_images(self, run: Run, find: Callable[[Indices], tuple[Files, Indices]]) -> None:
        if not is_reading_ahead():
            super()._render_images(run, find)
            return
        render, ready = super()._render_images, list[InMemory]()

        def part(start: int, stop: int) -> Run:
            return run._replace(rows=run.rows[start:stop], indices=run.indices[start:stop], keys=run.keys[start:stop])

        def render_ready(stop: int) -> None:
            render(part(stop - len(ready), stop), lambda _: (ready, np.arange(len(ready))))
            ready.clear()

        for number, index in enumerate(run.indices.tolist()):
            run.current.name = functools.partial(self.name, index)
            if isinstance(file := self.file(index), InMemory):
                ready.append(file)
            else:
                # This file is read at once, which gives the I/O threads time to reach the next ones.
                render_ready(number)
                render(part(number, number + 1), find)
        render_ready(len(run.indices))

    def name(self, index: int) -> str:
        return f"{super().name(index)} ({self.file_name(index)})"

    def fingerprint(self) -> str:
        return self.listing.fingerprint

    def signature(self) -> Any:
        return super().signature(), id(self.listing), id(self.store), self.exif

    def explain(self) -> list[str]:
        return [*super().explain(), *self._notes]

    def file(self, index: int) -> File:
        return _file_at(self.file_name(index))

    def file_name(self, index: int) -> str:
        return self.listing.paths[index]

    def _file_version(self, index: int) -> int | None:
        return file_version(self.file_name(index))

    def _usual_bytes_unless_jpeg(self) -> int | None:
        paths = [self.file_name(len(self.listing) * part // _FILES_LOOKED_AT) for part in range(_FILES_LOOKED_AT)]
        others = [path for path in paths if not path.lower().endswith((".jpg", ".jpeg"))]
        with contextlib.suppress(OSError):  # An unreadable file is reported when its sample is read.
            if 2 * len(others) > len(paths):
                return statistics.median_low(map(os.path.getsize, others))
        return None

    def _contents(self) -> Any:
        return self.listing.paths.prefix, self.listing.fingerprint
