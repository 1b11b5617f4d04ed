"""Describes the geometry of a transform as plain values, and resolves it into exact edits for one image.

A step says what the user asked for, such as a random crop. An edit is what that comes to for an image of a given size
and a given key. Each random step draws from its own `stream` of the key, so that no step disturbs another's draws.

native/image/geometry.cpp repeats this arithmetic operation for operation, and native/python/recipe.cpp reads the steps
by their class and field names. A released seed keeps its draws, so the arithmetic may not change in either language.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from feedline.sampling.keys import Draws

Filter = Literal["bilinear", "bicubic"]
DrawnFilter = Filter | Literal["random"]  # "random" picks either filter with equal probability.
PadMode = Literal["constant", "edge", "reflect", "symmetric"]
Colour = tuple[int, int, int]  # A one-channel image takes the first value.
Size = tuple[int, int] | None  # This is (height, width), or None if it differs from image to image.

_CROP_ATTEMPTS = 10


@dataclass(frozen=True)
class Resize:
    height: int
    width: int
    filter: Filter


@dataclass(frozen=True)
class ResizeKeepingAspect:
    """The short side becomes `short`, unless the long one would pass `longest`. A zero sets no limit."""

    short: int
    longest: int
    filter: Filter


@dataclass(frozen=True)
class ResizeToFit:
    """Keeps the aspect. The result just covers height x width if `longest` is 0, and just fits into it if that is 1."""

    height: int
    width: int
    longest: float
    filter: Filter


@dataclass(frozen=True)
class RandomResizeToFit:
    """Works like `ResizeToFit`, and may also scale and stretch the result, all in one resize."""

    height: int
    width: int
    longest: float
    filter: DrawnFilter
    scale_probability: float
    scale: tuple[float, float]
    scales_area: bool  # If true, `scale` is the share of the area that stays in view, not a factor for the sides.
    ratio_probability: float
    ratio: tuple[float, float]
    stream: int


@dataclass(frozen=True)
class CenterCrop:
    """Pads where the image is too small."""

    height: int
    width: int
    fill: Colour = (0, 0, 0)
    mode: PadMode = "constant"


@dataclass(frozen=True)
class RandomCropOrPad:
    """Along each axis, the smaller of the image and the result lies anywhere within the other."""

    height: int
    width: int
    fill: Colour
    mode: PadMode
    stream: int


@dataclass(frozen=True)
class RandomCrop:
    height: int
    width: int
    padding: tuple[int, int, int, int]  # The order is left, top, right, bottom, and none is negative.
    pad_if_needed: bool
    fill: Colour
    mode: PadMode
    stream: int


@dataclass(frozen=True)
class RandomResizedCrop:
    height: int
    width: int
    scale: tuple[float, float]
    ratio: tuple[float, float]
    filter: DrawnFilter
    stream: int


@dataclass(frozen=True)
class RandomFlip:
    vertical: bool
    probability: float
    stream: int


AspectStep = ResizeKeepingAspect | ResizeToFit | RandomResizeToFit
GeometryStep = Resize | AspectStep | CenterCrop | RandomCrop | RandomCropOrPad | RandomResizedCrop | RandomFlip
Geometry = tuple[GeometryStep, ...]


@dataclass(frozen=True)
class Crop:
    left: int
    top: int
    width: int
    height: int


@dataclass(frozen=True)
class Pad:
    left: int
    top: int
    right: int
    bottom: int
    mode: PadMode = "constant"
    fill: Colour = (0, 0, 0)


@dataclass(frozen=True)
class Mirror:
    vertical: bool


Edit = Crop | Pad | Mirror | Resize


def resolve(geometry: Geometry, width: int, height: int, key: int) -> tuple[list[Edit], int, int]:
    """Return the edits for an image of this size, and the width and height that they leave."""
    edits: list[Edit] = []
    for step in geometry:
        for edit in list(_edits(step, width, height, key)):
            edits.append(edit)
            if isinstance(edit, Pad):
                width, height = width + edit.left + edit.right, height + edit.top + edit.bottom
            elif not isinstance(edit, Mirror):
                if min(edit.width, edit.height) < 1:
                    raise ValueError(f"{step} leaves no pixel of a {width}x{height} image")
                width, height = edit.width, edit.height
    return edits, width, height


def fixed_size(geometry: Geometry, before: Size = None) -> Size:
    """Return the size of every result, given the size of every image."""
    for step in reversed(geometry):
        if isinstance(step, AspectStep):
            return None
        if not isinstance(step, RandomFlip):
            return step.height, step.width
    return before


def _edits(step: GeometryStep, width: int, height: int, key: int) -> Iterator[Edit]:
    match step:
        case Resize():
            yield step
        case ResizeKeepingAspect():
            yield _keeping_aspect(step, width, height)
        case ResizeToFit():
            yield Resize(*_fitted(step, width, height, 1.0, 1.0), step.filter)
        case RandomResizeToFit():
            yield _randomly_fitted(step, width, height, Draws(key, step.stream))
        case RandomCropOrPad():
            yield from _crop_or_pad(step, width, height, Draws(key, step.stream))
        case CenterCrop():
            yield from _center_crop(step, width, height)
        case RandomCrop():
            yield from _random_crop(step, width, height, Draws(key, step.stream))
        case RandomResizedCrop():
            draws = Draws(key, step.stream)
            yield _random_box(step, width, height, draws)
            yield Resize(step.height, step.width, _drawn_filter(step.filter, draws))
        case RandomFlip():
            if Draws(key, step.stream).uniform() < step.probability:
                yield Mirror(step.vertical)


def _keeping_aspect(step: ResizeKeepingAspect, width: int, height: int) -> Resize:
    short, long = min(width, height), max(width, height)
    if step.short:
        short, long = step.short, step.short * long // short
    if not step.short or 0 < step.longest < long:
        short, long = step.longest * short // long, step.longest
    return Resize(long, short, step.filter) if width <= height else Resize(short, long, step.filter)


def _drawn_filter(name: DrawnFilter, draws: Draws) -> Filter:
    if name != "random":
        return name
    return "bicubic" if draws.below(2) else "bilinear"


def _fitted(
    step: ResizeToFit | RandomResizeToFit, width: int, height: int, widen: float, heighten: float
) -> tuple[int, int]:
    across, down = width / step.width, height / step.height
    shrink = max(across, down) * step.longest + min(across, down) * (1 - step.longest)
    return round(height * heighten / shrink), round(width * widen / shrink)


def _randomly_fitted(step: RandomResizeToFit, width: int, height: int, draws: Draws) -> Resize:
    scale = stretch = 1.0
    if draws.uniform() < step.scale_probability:
        scale = draws.uniform(*step.scale)
        if step.scales_area:
            scale = 1 / math.sqrt(scale)
    if draws.uniform() < step.ratio_probability:
        stretch = math.sqrt(math.exp(draws.uniform(math.log(step.ratio[0]), math.log(step.ratio[1]))))
    size = _fitted(step, width, height, scale * stretch, scale / stretch)
    return Resize(*size, _drawn_filter(step.filter, draws))


def _crop_or_pad(step: RandomCropOrPad, width: int, height: int, draws: Draws) -> Iterator[Edit]:
    across, down = width - step.width, height - step.height
    top, left = draws.below(abs(down) + 1), draws.below(abs(across) + 1)
    left, before, after = (0, left, -across - left) if across < 0 else (left, 0, 0)
    top, above, below = (0, top, -down - top) if down < 0 else (top, 0, 0)
    if across < 0 or down < 0:
        yield Pad(before, above, after, below, step.mode, step.fill)
    yield Crop(left, top, step.width, step.height)


def _center_crop(step: CenterCrop, width: int, height: int) -> Iterator[Edit]:
    across, down = max(step.width - width, 0), max(step.height - height, 0)
    if across or down:
        yield Pad(across // 2, down // 2, (across + 1) // 2, (down + 1) // 2, step.mode, step.fill)
    # Python rounds a half to the even neighbour, and torchvision's crop relies on the same rule.
    left, top = round((width + across - step.width) / 2), round((height + down - step.height) / 2)
    yield Crop(left, top, step.width, step.height)


def _random_crop(step: RandomCrop, width: int, height: int, draws: Draws) -> Iterator[Edit]:
    left, top, right, bottom = step.padding
    if step.pad_if_needed:
        across = max(step.width - (width + left + right), 0)
        down = max(step.height - (height + top + bottom), 0)
        left, top, right, bottom = left + across, top + down, right + across, bottom + down
    width, height = width + left + right, height + top + bottom
    if width < step.width or height < step.height:
        raise ValueError(
            f"RandomCrop needs {step.width}x{step.height} pixels and the image has {width}x{height}; "
            "resize it first or pass pad_if_needed=True"
        )
    if left or top or right or bottom:
        yield Pad(left, top, right, bottom, step.mode, step.fill)
    yield _placed(step.width, step.height, width, height, draws)


def _random_box(step: RandomResizedCrop, width: int, height: int, draws: Draws) -> Crop:
    narrowest, widest = step.ratio
    for _ in range(_CROP_ATTEMPTS):
        area = width * height * draws.uniform(*step.scale)
        aspect = math.exp(draws.uniform(math.log(narrowest), math.log(widest)))
        box_width, box_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            return _placed(box_width, box_height, width, height, draws)
    box_width, box_height = width, height
    if width / height < narrowest:
        box_height = round(width / narrowest)
    elif width / height > widest:
        box_width = round(height * widest)
    return Crop((width - box_width) // 2, (height - box_height) // 2, box_width, box_height)


def _placed(box_width: int, box_height: int, width: int, height: int, draws: Draws) -> Crop:
    top = draws.below(height - box_height + 1)
    left = draws.below(width - box_width + 1)
    return Crop(left, top, box_width, box_height)
