"""Reads the parameters of torchvision's geometric transforms, v1 and v2, and refuses any that a recipe cannot hold."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, get_args

from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.image import recipe

_FILTERS: dict[Any, recipe.Filter] = {
    **dict.fromkeys([v1.InterpolationMode.BILINEAR, "bilinear", Image.Resampling.BILINEAR], "bilinear"),
    **dict.fromkeys([v1.InterpolationMode.BICUBIC, "bicubic", Image.Resampling.BICUBIC], "bicubic"),
}
_LARGEST_SIDE = 65535


class Unsupported(Exception):
    """Why a transform cannot be translated, and the remedy, worded to follow the transform's name."""


def geometry_step(transform: Any, channels: int, stream: int) -> recipe.Step:
    kind = type(transform)
    if kind in (v1.Resize, v2.Resize):
        return _resize(transform)
    if kind in (v1.CenterCrop, v2.CenterCrop):
        return recipe.CenterCrop(*_size(transform.size))
    if kind in (v1.RandomCrop, v2.RandomCrop):
        return _random_crop(transform, channels, stream)
    if kind in (v1.RandomResizedCrop, v2.RandomResizedCrop):
        return _random_resized_crop(transform, stream)
    if kind in (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip, v1.RandomVerticalFlip, v2.RandomVerticalFlip):
        if not isinstance(transform.p, Real):
            raise _odd("p", transform.p, "a number")
        return recipe.RandomFlip(kind in (v1.RandomVerticalFlip, v2.RandomVerticalFlip), float(transform.p), stream)
    raise Unsupported("is not a transform that Feedline knows; put it as late as it can go, or apply it to the batch")


def _resize(transform: Any) -> recipe.Step:
    longest = 0 if transform.max_size is None else _whole_numbers("max_size", transform.max_size, (1,), 1)[0]
    sides = [0] if transform.size is None and longest else _whole_numbers("size", transform.size, (1, 2), 1)
    if longest and (len(sides) == 2 or longest <= sides[0]):
        raise _odd("max_size", longest, "more than a size of one number")
    if len(sides) == 2:
        return recipe.Resize(sides[0], sides[1], _filter(transform))
    return recipe.ResizeKeepingAspect(sides[0], longest, _filter(transform))


def _random_crop(transform: Any, channels: int, stream: int) -> recipe.Step:
    padding = [0] if transform.padding is None else _whole_numbers("padding", transform.padding, (1, 2, 4), 0)
    left, top, right, bottom = padding * (4 // len(padding))
    fill = transform.fill
    if isinstance(transform, v2.RandomCrop):
        top, right = (right, top) if len(padding) == 4 else (top, right)  # v2 keeps left, right, top, bottom
        fill = transform._fill["others"] if list(transform._fill) == ["others"] else transform._fill
    if isinstance(fill, Sequence):  # v2 keeps these as floats
        fill = [int(part) if isinstance(part, float) and part.is_integer() else part for part in fill]
    colour = _whole_numbers("fill", 0 if fill is None else fill, (1, channels), 0, 255)
    mode = transform.padding_mode
    if mode not in get_args(recipe.PadMode):
        raise _odd("padding_mode", mode, "one of torchvision's modes")
    if mode in ("reflect", "symmetric") and transform.pad_if_needed and any(padding):
        raise Unsupported(f"pads twice in mode {mode!r}; use either padding or pad_if_needed to run natively")
    red, green, blue = colour * (3 // len(colour))
    return recipe.RandomCrop(
        *_size(transform.size),
        (left, top, right, bottom),
        bool(transform.pad_if_needed),
        (red, green, blue),
        mode,
        stream,
    )


def _random_resized_crop(transform: Any, stream: int) -> recipe.Step:
    scale, ratio = _range("scale", transform.scale), _range("ratio", transform.ratio)
    if ratio[0] == 0:
        raise _odd("ratio", transform.ratio, "positive numbers")
    if isinstance(transform, v2.RandomResizedCrop):
        # v2 draws from a copy that it took at construction, and so ignores a later change.
        drawn_from = transform._log_ratio.exp().tolist()
        if not all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(drawn_from, ratio, strict=True)):
            raise Unsupported("had its ratio changed after construction; make a new one to run natively")
    return recipe.RandomResizedCrop(*_size(transform.size), scale, ratio, _filter(transform), stream)


def _filter(transform: Any) -> recipe.Filter:
    if transform.interpolation not in _FILTERS:
        raise _odd("interpolation", transform.interpolation, "bilinear or bicubic")
    return _FILTERS[transform.interpolation]


def _size(size: Any) -> tuple[int, int]:
    sides = _whole_numbers("size", size, (1, 2), 1)
    return sides[0], sides[-1]


def _range(name: str, value: Any) -> tuple[float, float]:
    if isinstance(value, Sequence) and len(value) == 2 and all(isinstance(end, Real) for end in value):
        low, high = float(value[0]), float(value[1])
        if 0 <= low <= high < math.inf:
            return low, high
    raise _odd(name, value, "two numbers from 0, the smaller first,")


def _whole_numbers(name: str, value: Any, counts: tuple[int, ...], least: int, most: int = _LARGEST_SIDE) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in counts or not all(isinstance(v, Integral) and least <= int(v) <= most for v in values):
        raise _odd(name, value, f"whole numbers from {least} to {most}")
    return [int(v) for v in values]


def _odd(name: str, value: Any, wanted: str) -> Unsupported:
    return Unsupported(f"has {name}={value!r}; use {wanted} to run natively")
