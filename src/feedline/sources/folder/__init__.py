"""Images in one folder per class, or with a file that labels them."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from feedline.errors import ConfigError, warn, whole_number
from feedline.image.decoding import open_rgb
from feedline.image.translate.recognize import Transform, check_callable
from feedline.sources.folder import listing_cache
from feedline.sources.folder.class_folders import label_by_folder
from feedline.sources.folder.image_files import ImageFileReader, unreadable
from feedline.sources.folder.labels import Labels, label_by_name
from feedline.sources.folder.listing import Listing
from feedline.sources.folder.skipped import some
from feedline.sources.protocol import Reader, Source
from feedline.util.threads import cached_property

_log = logging.getLogger("feedline")


class ImageFolder(Source):
    """The images under `root/<class>/`, as (image, label), with the order and labels of torchvision's `ImageFolder`.

    `classes` fixes the labels, so that splits share them: a list of folder names, or a mapping from name to label.
    `labels` replaces the class folders: a CSV, TSV or text file of names and labels, or a mapping between them.
    `exif` turns each image upright by its EXIF orientation.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        *,
        classes: Sequence[str] | Mapping[str, int] | None = None,
        labels: Labels | None = None,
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
            raise ConfigError(f"labels={labels!r:.80} names no files; pass a path, or a mapping from name to label.")
        given = None if classes is None else _class_map(classes)
        tree, kept = listing_cache.scan(self.root)
        self._listing, self.class_to_idx, self._skipped, warnings = (
            label_by_folder(self.root, tree, given) if labels is None else label_by_name(self.root, tree, labels, given)
        )
        self.classes = sorted(self.class_to_idx, key=self.class_to_idx.__getitem__)
        self._notes = [f"Listing: {tree.listed:,} of {len(tree.directories):,} folders listed anew; {kept}."]
        if self._skipped:
            self._notes.append(f"Skipped: {self._skipped.describe()}.")
        _log.info("%r: %s", self.root, " ".join(self._notes))
        if warnings:
            warn(f"In {self.root!r}: {' '.join(warnings)}")

    @property
    def samples(self) -> Sequence[tuple[str, int]]:
        """(path, label) of every image, made on demand. Assign a list to read those instead."""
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
        try:
            image = open_rgb(path, self.exif)
        except Exception as error:
            raise unreadable(path, error) from error
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.root!r}, {len(self)} images, {len(self.classes)} classes)"

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return _FolderReader(self, self._listing, dtype)


class _FolderReader(ImageFileReader):
    def explain(self) -> list[str]:
        return [*super().explain(), *self.dataset._notes]


def _class_map(classes: Sequence[str] | Mapping[str, int]) -> dict[str, int]:
    if isinstance(classes, Mapping):
        if backwards := [key for key, name in classes.items() if str(key).isdigit() and isinstance(name, str)]:
            raise ConfigError(
                f"classes= maps {backwards[0]!r} to {classes[backwards[0]]!r:.80}; map each name to its label, which "
                "is a whole number, not the other way round."
            )
        pairs = [(_class_name(name), whole_number(f"classes[{name!r}]", label)) for name, label in classes.items()]
    elif isinstance(classes, Iterable) and not isinstance(classes, str | bytes | set | frozenset):
        pairs = [(_class_name(name), label) for label, name in enumerate(classes)]
    else:
        raise ConfigError(
            f"classes={classes!r:.80} does not give each class one label; pass a list of names, in the order of their "
            "labels, or a mapping from name to label."
        )
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ConfigError(f"classes= has {some(repeated)} more than once; give each name one label.")
    return dict(pairs)


def _class_name(name: Any) -> str:
    if not isinstance(name, str | Integral):
        raise ConfigError(f"classes= has {name!r:.80}, which is not a name; give each class as text or a whole number.")
    return str(name)
