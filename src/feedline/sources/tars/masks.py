"""Keeps the masks of a sample in step with its image, or says that they are not."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from feedline.errors import SampleError, warn
from feedline.image.random_geometry import random_geometry_in
from feedline.image.translate.recognize import flatten
from feedline.sources.tars.fields import IMAGES, Choice, Fields
from feedline.sources.tars.format import kind_of
from feedline.sources.tars.samples import MemberName, Samples
from feedline.storage import StorageError

_PLACES = re.compile(r"(?<![a-z])(mask|seg|segmentation|depth|b?box|boxe|bboxe|keypoint|landmark)s?(?![a-z])")
_MASK_FILE = re.compile(r"(?<![a-z])(mask|seg|segmentation|gt|label|annotation|trimap)s?(?![a-z])")
_NAMED_PAIRS = 16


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


def warn_if_left_behind(fields: Fields, transform: Any, sample_transform: Any) -> None:
    """Warn if a transform moves only the image at random, and another field seems to refer to places in it."""
    names = fields.names or [""] * len(fields.choices)
    beside = [
        choice
        for field, (choice, name) in enumerate(zip(fields.choices, names, strict=True))
        if field != fields.image and (_holds_pixels(choice) or refers_to_places(f"{choice} {name}"))
    ]
    if fields.image is not None:
        warn_if_moved_alone(fields.choices[fields.image], beside, transform)
        warn_if_unwrapped([each for each in beside if not (_holds_pixels(each) or each.decoder)], sample_transform)


def refers_to_places(name: str) -> bool:
    return _PLACES.search(name.lower()) is not None


def warn_if_moved_alone(image: object, beside: Sequence[object], transform: Any) -> None:
    if beside and (step := random_geometry_in(transform)):
        warn(
            f"{step} in transform= moves the {image} of each sample and not its "
            f"{beside[0]}, so the two no longer fit; pass torchvision's v2 transforms as sample_transform= to move "
            "both, or leave the other out of fields=."
        )


def warn_if_unwrapped(plain: Sequence[object], sample_transform: Any) -> None:
    """Warn if only torchvision's own steps get the `plain` fields, since these move no array or list."""
    kinds = [type(step) for step in flatten(sample_transform)]
    may_wrap = any(not kind.__module__.startswith("torchvision.") or kind.__name__ == "Lambda" for kind in kinds)
    if plain and not may_wrap and (step := random_geometry_in(sample_transform)):
        warn(
            f"{step} in sample_transform= moves the image of each sample and not its {plain[0]}, so the two no longer "
            "fit; begin with a function that wraps it in a class of torchvision's tv_tensors, or leave it out of "
            "fields=."
        )


def warn_if_masks_are_samples(samples: Samples, fields: Fields) -> None:
    """Warn if the samples are lone images, and a good part of them, but not nearly all, are named like masks."""
    stored = [choice for choice in fields.choices if choice.codes]
    if len(stored) > 1 or fields.image is None:
        return
    names = _some_names(samples, stored[0])
    masks = [name for name in names if _MASK_FILE.search(name.lower())]
    if masks and len(names) <= 4 * len(masks) <= 3 * len(names):
        warn(
            f"Members such as {masks[0]!r} seem to be masks, but are read as images of their own, since a sample's "
            "members must agree in their folder and in their name up to the first dot. Write the shards with names "
            "such as 1.jpg and 1.mask.png, or pass fields= if they are no masks."
        )


def _some_names(samples: Samples, choice: Choice) -> list[str]:
    """Name evenly spread pairs of neighbours, since images and masks may alternate. A bucket is spared the requests."""
    starts = {len(samples) * part // _NAMED_PAIRS for part in range(_NAMED_PAIRS)}
    names = []
    for sample in sorted({min(start + step, len(samples) - 1) for start in starts for step in (0, 1)}):
        if not (shard := samples.shards[samples.locate(sample)[0]]).is_remote:
            with contextlib.suppress(SampleError, StorageError):  # The error is raised again when the sample is read.
                member = samples.span(sample, [choice]).members[0]
                headers = samples.index.storage.read(shard, member.start, member.start + member.header_bytes)
                names.append(MemberName(shard, headers).text)
    return names
