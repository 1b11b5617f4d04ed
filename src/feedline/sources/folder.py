"""Images in one folder per class."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from feedline.errors import ConfigError, warn, whole_number
from feedline.image.recognize import Transform, check_callable
from feedline.image.reference import open_rgb
from feedline.sources import scan
from feedline.sources.image_files import ImageFileReader, unreadable
from feedline.sources.listing import Listing
from feedline.sources.protocol import Reader, Source
from feedline.sources.skipped import Skipped


class ImageFolder(Source):
    """The images under `root/<class>/`, as (image, label), with the order and labels of torchvision's `ImageFolder`.

    `classes` fixes the labels, so that splits share them: a list of folder names, or a mapping from name to label.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        *,
        classes: Sequence[str] | Mapping[str, int] | None = None,
    ) -> None:
        check_callable(transform=transform, target_transform=target_transform)
        self.root = os.path.expanduser(os.fsdecode(root))
        self.transform = transform
        self.target_transform = target_transform
        folders, hidden = scan.class_folders(self.root)
        self._skipped = Skipped()
        for name in hidden:
            self._skipped.add(name, "hidden folder")
        self.class_to_idx = _class_map(folders if classes is None else classes)
        self.classes = sorted(self.class_to_idx, key=self.class_to_idx.__getitem__)
        if unknown := [name for name in folders if name not in self.class_to_idx]:
            raise ConfigError(
                f"{self.root!r} has folders that classes= lacks: {', '.join(unknown[:5])}; add them to classes=."
            )
        self._listing = Listing.of_names(
            os.path.join(self.root, ""),
            ((path, self.class_to_idx[name]) for name in folders for path in scan.images_below(self.root, name)),
        )
        if not self._listing:
            raise ConfigError(
                f"{self.root!r} has no images in class folders; lay them out as <root>/<class>/<image>, each ending "
                f"in one of {' '.join(scan.IMAGE_ENDINGS)}."
            )
        if classes is None and (shifting := [name for name in hidden if name < folders[-1]]):
            warn(
                f"Skipped the hidden folders {', '.join(shifting)} in {self.root!r}. torchvision counts them as "
                "classes, so its labels differ from these; pass classes= to fix the labels yourself."
            )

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
            image = open_rgb(path)
        except Exception as error:
            raise unreadable(path, error) from error
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.root!r}, {len(self)} images, {len(self.classes)} classes)"

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return ImageFileReader(self, self._listing, dtype)


def _class_map(classes: Sequence[str] | Mapping[str, int]) -> dict[str, int]:
    if isinstance(classes, Mapping):
        return {name: whole_number(f"classes[{name!r}]", label) for name, label in classes.items()}
    if isinstance(classes, str | set | frozenset) or len(set(classes)) != len(classes):
        raise ConfigError(f"classes={classes!r} does not give each class one label; pass a list of distinct names.")
    return {name: label for label, name in enumerate(classes)}
