"""Turns a recipe's steps into exact edits for one image, by drawing from its key.

The native code repeats this arithmetic operation for operation. A released seed keeps its draws, so neither may change.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from feedline.image import recipe
from feedline.keys import Draws

_CROP_ATTEMPTS = 10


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
    mode: recipe.PadMode = "constant"
    fill: tuple[int, int, int] = (0, 0, 0)


@dataclass(frozen=True)
class Mirror:
    vertical: bool


Edit = Crop | Pad | Mirror | recipe.Resize


def resolve(geometry: recipe.Geometry, width: int, height: int, key: int) -> tuple[list[Edit], int, int]:
    """The edits for an image of this size, then the width and height that they leave."""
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


def fixed_size(geometry: recipe.Geometry) -> tuple[int, int] | None:
    """The (height, width) of every result, or None where it depends on the image."""
    for step in reversed(geometry):
        if isinstance(step, recipe.ResizeKeepingAspect):
            return None
        if not isinstance(step, recipe.RandomFlip):
            return step.height, step.width
    return None


def _edits(step: recipe.Step, width: int, height: int, key: int) -> Iterator[Edit]:
    match step:
        case recipe.Resize():
            yield step
        case recipe.ResizeKeepingAspect():
            yield _keeping_aspect(step, width, height)
        case recipe.CenterCrop():
            yield from _center_crop(step, width, height)
        case recipe.RandomCrop():
            yield from _random_crop(step, width, height, Draws(key, step.stream))
        case recipe.RandomResizedCrop():
            yield _random_box(step, width, height, Draws(key, step.stream))
            yield recipe.Resize(step.height, step.width, step.filter)
        case recipe.RandomFlip():
            if Draws(key, step.stream).uniform() < step.probability:
                yield Mirror(step.vertical)


def _keeping_aspect(step: recipe.ResizeKeepingAspect, width: int, height: int) -> recipe.Resize:
    short, long = min(width, height), max(width, height)
    if step.short:
        short, long = step.short, step.short * long // short
    if not step.short or 0 < step.longest < long:
        short, long = step.longest * short // long, step.longest
    return recipe.Resize(long, short, step.filter) if width <= height else recipe.Resize(short, long, step.filter)


def _center_crop(step: recipe.CenterCrop, width: int, height: int) -> Iterator[Edit]:
    across, down = max(step.width - width, 0), max(step.height - height, 0)
    if across or down:
        yield Pad(across // 2, down // 2, (across + 1) // 2, (down + 1) // 2)
    # round() goes to the even neighbour, as torchvision's does.
    left, top = round((width + across - step.width) / 2), round((height + down - step.height) / 2)
    yield Crop(left, top, step.width, step.height)


def _random_crop(step: recipe.RandomCrop, width: int, height: int, draws: Draws) -> Iterator[Edit]:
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


def _random_box(step: recipe.RandomResizedCrop, width: int, height: int, draws: Draws) -> Crop:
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
