"""The images of `feedline demo`: it draws a set if the user has none, and picks as many as fit in a minute."""

import contextlib
import copy
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageDraw
from torch.utils.data import Subset
from torchvision import transforms as T

from feedline.cli.opening import imagenet_transform
from feedline.sources.folder import ImageFolder

# These are half the width and half the height of each class's shape. Colours are random, so they give nothing away.
_SHAPES = {"beams": (70, 12), "discs": (32, 32), "posts": (12, 70), "rings": (42, 42)}
_SHAPES_PER_IMAGE = 14
_SIZES = (500, 375), (500, 375), (500, 333), (375, 500)
_GRAIN_SIZE = 1024

MOST_IMAGES = 1200
_FEWEST_IMAGES = 15
_MOST_BYTES = 150 * 10**6  # The time to decode a file grows with its size.
_CLASSES_WANTED = 8
_HOLD_OUT_ONE_IN = 5


def draw_images(root: Path, count: int) -> Iterator[Path]:
    """Write `count` JPEGs to `root/<class>/` and yield each path. They cost about as much to decode as ImageNet's."""
    rng = np.random.default_rng(0)
    grain = _grain(rng)
    for number in range(count):
        shape = list(_SHAPES)[number % len(_SHAPES)]
        path = root / shape / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        _picture(shape, grain, rng).save(path, quality=92, subsampling="4:4:4" if rng.random() < 0.5 else "4:2:0")
        yield path


def _grain(rng: np.random.Generator) -> Image.Image:
    """Make noise at several scales around mid-grey. Without it the files would be tiny and any decoder fast."""
    layers = [
        Image.fromarray(rng.normal(0, 9, (size, size)).astype(np.float32)).resize((_GRAIN_SIZE, _GRAIN_SIZE))
        for size in (_GRAIN_SIZE, _GRAIN_SIZE // 2, _GRAIN_SIZE // 5, _GRAIN_SIZE // 16)
    ]
    brightness = np.sum([np.asarray(layer) for layer in layers], axis=0)[..., np.newaxis]
    tint = rng.normal(0, 5, (_GRAIN_SIZE, _GRAIN_SIZE, 3))
    return Image.fromarray((128 + brightness + tint).clip(0, 255).astype(np.uint8))


def _picture(shape: str, grain: Image.Image, rng: np.random.Generator) -> Image.Image:
    width, height = _SIZES[rng.integers(len(_SIZES))]
    ground = Image.fromarray(rng.integers(30, 150, (3, 3, 3), np.uint8))
    picture = ground.resize((width, height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    for _ in range(_SHAPES_PER_IMAGE):
        centre, reach = rng.uniform((0, 0), (width, height)), rng.uniform(0.7, 1.3) * np.array(_SHAPES[shape])
        box, colour = (*(centre - reach), *(centre + reach)), tuple(rng.integers(110, 256, 3).tolist())
        if shape == "discs":
            pen.ellipse(box, fill=colour)
        elif shape == "rings":
            pen.ellipse(box, outline=colour, width=10)
        else:
            pen.rectangle(box, fill=colour)
    left, top = rng.integers((_GRAIN_SIZE - width, _GRAIN_SIZE - height)).tolist()
    return ImageChops.add(picture, grain.crop((left, top, left + width, top + height)), offset=-128)


@dataclass(frozen=True)
class Split:
    """`training` and `held_out` are indices into `folder`, and `labels` are the sorted labels of `training`."""

    folder: ImageFolder
    training: list[int]
    held_out: list[int]
    labels: list[int]
    mean_file_bytes: float

    def training_set(self, crop: int, at_least: int) -> Subset[Any]:
        """Return the augmented training images, repeated if there are fewer than `at_least`."""
        indices = self.training * math.ceil(at_least / len(self.training))
        return self._subset(indices, T.RandomResizedCrop(crop), T.RandomHorizontalFlip())

    def held_out_set(self, crop: int) -> Subset[Any]:
        return self._subset(self.held_out, T.Resize(crop * 8 // 7), T.CenterCrop(crop))

    def _subset(self, indices: list[int], *geometry: Any) -> Subset[Any]:
        folder: Any = copy.copy(self.folder)  # Listing it again could take minutes.
        folder.transform = imagenet_transform(*geometry)
        return Subset(folder, indices)


def split_folder(folder: ImageFolder) -> Split:
    """Take the largest classes first, since a network learns nothing from one image each of a thousand classes."""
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
    return Split(folder, training, held_out, np.unique(targets[training]).tolist(), mean_file_bytes)


def _size(path: str) -> int:
    with contextlib.suppress(OSError):  # The loader reports an unreadable file if it comes to read it.
        return os.path.getsize(path)
    return 0
