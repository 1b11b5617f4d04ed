"""Keeps the masks of a sample in step with its image, or says that they are not."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from feedline.errors import warn
from feedline.image.random_geometry import random_geometry_in
from feedline.sources.tars.fields import IMAGES, Choice, Fields
from feedline.sources.tars.format import kind_of

_PLACES = re.compile(r"(?<![a-z])(mask|seg|segmentation|depth|b?box|boxe|bboxe|keypoint|landmark)s?(?![a-z])")


def _holds_pixels(choice: Choice) -> bool:
    return choice.decoder is None and kind_of(choice.extensions[0].removesuffix(".gz")) in IMAGES


def with_masks(fields: Fields, values: list[Any]) -> list[Any]:
    """Make a `Mask` of each image but the main one, since torchvision's transforms leave an array where it is."""
    return [
        as_mask(value) if field != fields.image and _holds_pixels(choice) and isinstance(value, np.ndarray) else value
        for field, (choice, value) in enumerate(zip(fields.choices, values, strict=True))
    ]


def as_mask(pixels: Any) -> Any:
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:  # torch can neither flip nor pad uint16.
        pixels = pixels.astype(np.int32)
    tensor = torch.from_numpy(pixels)
    return tv_tensors.Mask(tensor.permute(2, 0, 1).contiguous() if tensor.ndim == 3 else tensor)


def warn_if_left_behind(fields: Fields, transform: Any) -> None:
    """Warn if `transform` moves the image at random, and another field seems to refer to places in it."""
    names = fields.names or [""] * len(fields.choices)
    beside = [
        choice
        for field, (choice, name) in enumerate(zip(fields.choices, names, strict=True))
        if field != fields.image and (_holds_pixels(choice) or refers_to_places(f"{choice} {name}"))
    ]
    if fields.image is not None:
        warn_if_moved_alone(fields.choices[fields.image], beside, transform)


def refers_to_places(name: str) -> bool:
    return _PLACES.search(name.lower()) is not None


def warn_if_moved_alone(image: object, beside: Sequence[object], transform: Any) -> None:
    if beside and (step := random_geometry_in(transform)):
        warn(
            f"{step} in transform= moves the {image} of each sample and not its "
            f"{beside[0]}, so the two no longer fit; pass torchvision's v2 transforms as sample_transform= to move "
            "both, or leave the other out of fields=."
        )
