"""Picks as much of a folder as fits in a minute, and holds some of it out."""

import contextlib
import copy
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Subset
from torchvision import transforms as T

from feedline.sources.folder import ImageFolder

MOST_IMAGES = 1200
_FEWEST_IMAGES = 15
_MOST_BYTES = 150 * 10**6  # the time to decode a file goes with its size
_CLASSES_WANTED = 8
_HOLD_OUT_ONE_IN = 5


@dataclass(frozen=True)
class Selection:
    """`training` and `held_out` are indices into `folder`; `labels` are those that occur there, sorted."""

    folder: ImageFolder
    training: list[int]
    held_out: list[int]
    labels: list[int]
    mean_file_bytes: float

    def training_set(self, crop: int, at_least: int) -> Subset[Any]:
        """The training images with ImageNet's usual augmentation, repeated if there are fewer than `at_least`."""
        indices = self.training * math.ceil(at_least / len(self.training))
        return self._subset(indices, T.RandomResizedCrop(crop), T.RandomHorizontalFlip())

    def held_out_set(self, crop: int) -> Subset[Any]:
        return self._subset(self.held_out, T.Resize(crop * 8 // 7), T.CenterCrop(crop))

    def _subset(self, indices: list[int], *geometry: Any) -> Subset[Any]:
        folder: Any = copy.copy(self.folder)  # listing it again may take minutes
        normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        folder.transform = T.Compose([*geometry, T.ToTensor(), normalize])
        return Subset(folder, indices)


def select(folder: ImageFolder) -> Selection:
    """The largest classes first: a network learns nothing from one image each of a thousand."""
    rng = np.random.default_rng(0)
    targets = np.array(folder.targets)
    labels, counts = np.unique(targets, return_counts=True)
    mean_file_bytes = float(np.mean([_size(folder.samples[i][0]) for i in rng.integers(len(folder), size=200)]))
    room = int(np.clip(_MOST_BYTES / max(mean_file_bytes, 1), _FEWEST_IMAGES, MOST_IMAGES))
    most_of_a_class = room if len(folder) <= room else math.ceil(room / min(len(labels), _CLASSES_WANTED))
    training: list[int] = []
    held_out: list[int] = []
    for label in labels[np.argsort(-counts, kind="stable")]:
        members = rng.permutation(np.flatnonzero(targets == label))[: min(most_of_a_class, room)].tolist()
        cut = len(members) // _HOLD_OUT_ONE_IN
        held_out += members[:cut]
        training += members[cut:]
        room -= len(members)
        if not room:
            break
    return Selection(folder, training, held_out, np.unique(targets[training]).tolist(), mean_file_bytes)


def _size(path: str) -> int:
    with contextlib.suppress(OSError):  # the loader reports an unreadable file, if it comes to that one
        return os.path.getsize(path)
    return 0
