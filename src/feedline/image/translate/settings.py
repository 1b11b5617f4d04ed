"""Reads the attributes of other libraries' transforms, and refuses any value that a recipe cannot hold."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, get_args

from PIL import Image
from torchvision.transforms import InterpolationMode

from feedline.image import recipe

_LARGEST_SIDE = 65535
_RESAMPLINGS = {
    spelling: Image.Resampling[name.upper()]
    for name in ("nearest", "bilinear", "bicubic")
    for spelling in (name, InterpolationMode(name), Image.Resampling[name.upper()])
}


class Unsupported(Exception):
    """Says why a transform cannot be translated, and gives the remedy. The text follows the transform's name."""


def bad_value(name: str, value: Any, wanted: str) -> Unsupported:
    return Unsupported(f"has {name}={value!r}; use {wanted} to run natively")


def resampling(value: Any) -> Image.Resampling:
    if value not in _RESAMPLINGS:
        raise bad_value("interpolation", value, "nearest, bilinear or bicubic")
    return _RESAMPLINGS[value]


def resize_filter(value: Any) -> recipe.Filter:
    if not _RESAMPLINGS.get(value):
        raise bad_value("interpolation", value, "bilinear or bicubic")
    return "bicubic" if _RESAMPLINGS[value] == Image.Resampling.BICUBIC else "bilinear"


def pad_mode(value: Any) -> recipe.PadMode:
    modes: tuple[recipe.PadMode, ...] = get_args(recipe.PadMode)
    if value not in modes:
        raise bad_value("padding_mode", value, "one of torchvision's modes")
    return modes[modes.index(value)]


def size(value: Any) -> tuple[int, int]:
    sides = whole_numbers("size", value, (1, 2), 1)
    return sides[0], sides[-1]


def colour(value: Any, channels: int) -> recipe.Colour:
    given = value if isinstance(value, Sequence) else [0 if value is None else value]
    # torchvision's v2 keeps whole numbers as floats.
    numbers = [int(part) if isinstance(part, float) and part.is_integer() else part for part in given]
    parts = whole_numbers("fill", numbers, (1, channels), 0, 255)
    red, green, blue = parts * (3 // len(parts))
    return red, green, blue


def number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise bad_value(name, value, "a number")
    return float(value)


def probability(value: Any) -> float:
    return min(max(number("p", value), 0.0), 1.0)


def weights(name: str, value: Any, count: int) -> tuple[float, ...]:
    values = tuple(number(name, each) for each in value)
    if len(values) != count or min(values, default=0) < 0 or not 1e-300 < sum(values) < math.inf:
        raise bad_value(name, value, "a weight for each choice, none negative and not all zero,")
    return values


def bounds(name: str, value: Any, least: float = 0.0) -> tuple[float, float]:
    if isinstance(value, Sequence) and len(value) == 2 and all(isinstance(end, Real) for end in value):
        low, high = float(value[0]), float(value[1])
        if least <= low <= high < math.inf:
            return low, high
    raise bad_value(name, value, f"two numbers from {least:g}, the smaller first,")


def positive_bounds(name: str, value: Any) -> tuple[float, float]:
    if (result := bounds(name, value))[0] == 0:
        raise bad_value(name, value, "positive numbers")
    return result


def whole(name: str, value: Any, least: int, most: int = _LARGEST_SIDE) -> int:
    return whole_numbers(name, [value], (1,), least, most)[0]


def whole_numbers(name: str, value: Any, counts: tuple[int, ...], least: int, most: int = _LARGEST_SIDE) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in counts or not all(isinstance(v, Integral) and least <= int(v) <= most for v in values):
        raise bad_value(name, values[0] if len(values) == 1 else value, f"whole numbers from {least} to {most}")
    return [int(v) for v in values]
