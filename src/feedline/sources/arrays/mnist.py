"""MNIST and Fashion-MNIST."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets

from feedline.errors import ConfigError, warn
from feedline.image.translate.recognize import Transform, check_callable
from feedline.sources.arrays.download import download as download_files
from feedline.sources.arrays.idx import read_idx
from feedline.sources.arrays.pixels import labelled_reader
from feedline.sources.protocol import Reader, Source

_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "MNIST",
    (7, 2, 1, 0, 4, 1, 4, 9, 5, 9): "MNIST",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "FashionMNIST",
    (9, 2, 1, 1, 6, 1, 4, 6, 5, 7): "FashionMNIST",
}


class MNIST(Source):
    """(image, label), as from torchvision's `MNIST`.

    The IDX files, plain or gzipped, lie in `root/MNIST/raw` or in `root` itself. Only `download=True` ever writes.
    """

    mirrors: Sequence[str] = list(datasets.MNIST.mirrors)
    resources: Sequence[tuple[str, str]] = list(datasets.MNIST.resources)
    classes: Sequence[str] = list(datasets.MNIST.classes)

    def __init__(
        self,
        root: str | os.PathLike[str],
        train: bool = True,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        download: bool = False,
    ) -> None:
        if train not in (True, False):
            raise ConfigError(f"train={train!r} is not True or False; pass a transform as transform=.")
        check_callable(transform=transform, target_transform=target_transform)
        self.root = os.path.expanduser(os.fsdecode(root))
        self.train = train
        self.transform = transform
        self.target_transform = target_transform
        self.data, self.targets = self._load(download)

    @property
    def raw_folder(self) -> str:
        return os.path.join(self.root, type(self).__name__, "raw")

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, label = Image.fromarray(self.data[index].numpy()), int(self.targets[index])
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.root!r}, train={self.train}, {len(self)} images)"

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        reader = labelled_reader(self, dtype)
        if reader is None:
            raise ConfigError(
                f"The {type(self).__name__}'s data and targets are no longer uint8 images and a whole number for each; "
                "change both alike, or use feedline.Arrays(data, targets)."
            )
        return reader

    def _load(self, may_download: bool) -> tuple[torch.Tensor, torch.Tensor]:
        split = "train" if self.train else "t10k"
        names = f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte"
        if may_download:
            try:
                return self._read(names)
            except ConfigError:  # missing, or a .gz that another program cut short
                download_files(self.raw_folder, self.mirrors, self.resources)
        return self._read(names)

    def _read(self, names: tuple[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
        for folder in self.raw_folder, self.root:
            images, labels = (_find(folder, name) for name in names)
            if images and labels:
                targets = read_idx(labels, 1).astype(np.int64)
                found = _FIRST_LABELS.get(tuple(targets[:10].tolist()))
                if folder == self.root and found and (found == "FashionMNIST") != isinstance(self, FashionMNIST):
                    warn(
                        f"The files in {folder!r} are {found}'s, which have the same names as {type(self).__name__}'s; "
                        f"use feedline.{found}, or another root."
                    )
                return torch.from_numpy(read_idx(images, 3, len(targets))), torch.from_numpy(targets)
        raise _NotFound(
            f"Neither {self.raw_folder!r} nor {self.root!r} has both {names[0]} and {names[1]}, plain or as .gz; put "
            "them there, or pass download=True."
        )


class FashionMNIST(MNIST):
    """Like `MNIST`, with its files in `root/FashionMNIST/raw` or in `root` itself."""

    mirrors: Sequence[str] = list(datasets.FashionMNIST.mirrors)
    resources: Sequence[tuple[str, str]] = list(datasets.FashionMNIST.resources)
    classes: Sequence[str] = list(datasets.FashionMNIST.classes)


class _NotFound(ConfigError, RuntimeError):
    """Also what torchvision raises, so that a script that catches it keeps working."""


def _find(folder: str, name: str) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(folder, name + ending) for ending in ("", ".gz"))), None)
