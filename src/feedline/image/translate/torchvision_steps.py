"""Reads the parameters of torchvision's transforms, v1 and v2."""

import math
from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.image import recipe
from feedline.image.augment import effects
from feedline.image.augment.erasing import Erasing
from feedline.image.augment.operations import Choice, Grayscale, Jitter, Operation
from feedline.image.translate import settings
from feedline.image.translate.settings import Unsupported
from feedline.image.translate.torchvision_policies import POLICIES, policy

_JITTERS = (
    ("brightness", effects.brightness),
    ("contrast", effects.contrast),
    ("saturation", effects.saturation),
    ("hue", effects.hue),
)


def torchvision_step(transform: Any, channels: int, stream: int) -> recipe.Step | Operation | Erasing:
    kind = type(transform)
    if kind in (v1.Resize, v2.Resize):
        return _resize(transform)
    if kind in (v1.CenterCrop, v2.CenterCrop):
        return recipe.CenterCrop(*settings.size(transform.size))
    if kind in (v1.RandomCrop, v2.RandomCrop):
        return _random_crop(transform, channels, stream)
    if kind in (v1.RandomResizedCrop, v2.RandomResizedCrop):
        size, scale = settings.size(transform.size), settings.bounds("scale", transform.scale)
        return recipe.RandomResizedCrop(
            *size, scale, _ratio(transform), settings.resize_filter(transform.interpolation), stream
        )
    if kind in (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip, v1.RandomVerticalFlip, v2.RandomVerticalFlip):
        vertical = kind in (v1.RandomVerticalFlip, v2.RandomVerticalFlip)
        return recipe.RandomFlip(vertical, settings.probability(transform.p), stream)
    if kind in POLICIES:
        return policy(transform, channels, stream)
    if kind in (v1.ColorJitter, v2.ColorJitter):
        return _jitter(transform, stream)
    if kind in (v1.Grayscale, v2.Grayscale):
        if transform.num_output_channels != channels:
            raise settings.odd("num_output_channels", transform.num_output_channels, f"the image's {channels}")
        return Grayscale()
    if kind in (v1.RandomGrayscale, v2.RandomGrayscale):
        return sometimes((Grayscale(),), transform.p, stream)
    if kind in (v1.RandomErasing, v2.RandomErasing):
        return _erasing(transform, channels, stream)
    raise Unsupported(
        "is not a transform that Feedline knows, and only steps before it can be fused; do it last, or on the GPU"
    )


def sometimes(operations: tuple[Operation, ...], probability: Any, stream: int) -> Choice:
    share = settings.probability(probability)
    return Choice((operations, ()), (share, 1 - share), stream)


def _resize(transform: Any) -> recipe.Step:
    longest = 0 if transform.max_size is None else settings.whole("max_size", transform.max_size, 1)
    sides = [0] if transform.size is None and longest else settings.whole_numbers("size", transform.size, (1, 2), 1)
    if longest and (len(sides) == 2 or longest <= sides[0]):
        raise settings.odd("max_size", longest, "more than a size of one number")
    name = settings.resize_filter(transform.interpolation)
    if len(sides) == 2:
        return recipe.Resize(sides[0], sides[1], name)
    return recipe.ResizeKeepingAspect(sides[0], longest, name)


def _random_crop(transform: Any, channels: int, stream: int) -> recipe.Step:
    padding = [0] if transform.padding is None else settings.whole_numbers("padding", transform.padding, (1, 2, 4), 0)
    left, top, right, bottom = padding * (4 // len(padding))
    if isinstance(transform, v2.RandomCrop) and len(padding) == 4:
        top, right = right, top  # v2 keeps left, right, top, bottom
    fill, mode = settings.fill_of(transform, channels), settings.pad_mode(transform.padding_mode)
    if mode in ("reflect", "symmetric") and transform.pad_if_needed and any(padding):
        raise Unsupported(f"pads twice in mode {mode!r}; use either padding or pad_if_needed to run natively")
    sides = (left, top, right, bottom)
    return recipe.RandomCrop(*settings.size(transform.size), sides, bool(transform.pad_if_needed), fill, mode, stream)


def _ratio(transform: Any) -> tuple[float, float]:
    ratio = settings.positive_bounds("ratio", transform.ratio)
    if isinstance(transform, v2.Transform):
        # v2 draws from a copy that it took at construction, and so ignores a later change.
        drawn_from = transform._log_ratio.exp().tolist()
        if not all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(drawn_from, ratio, strict=True)):
            raise Unsupported("had its ratio changed after construction; make a new one to run natively")
    return ratio


def _jitter(transform: Any, stream: int) -> Jitter:
    ranges = []
    for name, effect in _JITTERS:
        if (value := getattr(transform, name)) is not None:
            low, high = settings.bounds(name, value, -0.5 if name == "hue" else 0.0)
            if name == "hue" and high > 0.5:
                raise settings.odd(name, value, "at most 0.5")
            ranges.append((effect, low, high))
    return Jitter(tuple(ranges), stream)


def _erasing(transform: Any, channels: int, stream: int) -> Erasing:
    value, (narrowest, widest) = transform.value, _ratio(transform)
    colour = None
    if value is not None and not isinstance(value, str):
        colour = tuple(
            settings.number("value", each) for each in (value if isinstance(value, list | tuple) else [value])
        )
        if len(colour) not in (1, channels):
            raise settings.odd("value", value, f"one number or {channels}")
    return Erasing(
        settings.probability(transform.p),
        settings.bounds("scale", transform.scale),
        (math.log(narrowest), math.log(widest)),
        (1, 1),
        "per pixel" if colour is None else colour * (channels // len(colour)),
        stream,
    )
