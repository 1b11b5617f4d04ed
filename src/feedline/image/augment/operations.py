"""Defines the augmentations and how each draws, as plain values that compare equal when they act alike.

Operations run between a recipe's leading geometry and its lookup table. Erasing runs last, in the finished sample. Each
random one draws from a stream of its own. A released seed keeps its draws, so their order may not change.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.image.augment import effects
from feedline.image.augment.effects import Picture
from feedline.image.recipe import Geometry, GeometryStep, Size, fixed_size
from feedline.image.rendering import Renderer
from feedline.sampling.keys import Draws, word, words
from feedline.util.threads import cached_property

Noise = Literal["per pixel", "per channel"]

_ERASING_ATTEMPTS = 10
_ANGLE_BITS = 12
_TURN = np.arange(1 << _ANGLE_BITS) * math.tau / (1 << _ANGLE_BITS) + math.pi / (1 << _ANGLE_BITS)
_DIRECTIONS = np.stack([np.cos(_TURN), np.sin(_TURN)])
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PolicyEntry(Protocol):
    """Applies one effect of a policy, such as RandAugment's."""

    def apply(self, picture: Picture, draws: Draws) -> Picture: ...


@dataclass(frozen=True)
class Geometric:
    """Applies geometric steps that come after another operation."""

    geometry: Geometry

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.geometry)

    def apply(self, picture: Picture, key: int) -> Picture:
        return self._renderer.array(effects.as_pixels(picture), key).transpose(1, 2, 0)


@dataclass(frozen=True)
class Grayscale:
    def apply(self, picture: Picture, key: int) -> Picture:
        return effects.grayscale(picture)


@dataclass(frozen=True)
class Jitter:
    """Applies every effect once, in a random order, with an amount drawn uniformly between its two bounds."""

    ranges: tuple[tuple[Callable[[Picture, float], Picture], float, float], ...]
    stream: int

    def apply(self, picture: Picture, key: int) -> Picture:
        draws, left = Draws(key, self.stream), list(self.ranges)
        while left:
            effect, low, high = left.pop(draws.below(len(left)))
            picture = effect(picture, draws.uniform(low, high))
        return picture


@dataclass(frozen=True)
class Policy:
    """Draws `count` options and applies the entries of each. With `weights`, no option is drawn twice."""

    options: tuple[tuple[PolicyEntry, ...], ...]
    count: int
    weights: tuple[float, ...] | None
    stream: int

    def apply(self, picture: Picture, key: int) -> Picture:
        draws, weights = Draws(key, self.stream), list(self.weights or ())
        for _ in range(self.count):
            if weights:
                number = _draw_weighted(weights, draws)
                weights[number] = 0.0
            else:
                number = draws.below(len(self.options))
            for entry in self.options[number]:
                picture = entry.apply(picture, draws)
        return picture


@dataclass(frozen=True)
class RandomChoice:
    options: tuple[tuple["Operation", ...], ...]
    weights: tuple[float, ...]
    stream: int

    def apply(self, picture: Picture, key: int) -> Picture:
        return apply_all(self.options[_draw_weighted(self.weights, Draws(key, self.stream))], picture, key)


Operation = Geometric | Grayscale | Jitter | Policy | RandomChoice


def apply_all(operations: Sequence[Operation], picture: Picture, key: int) -> Picture:
    for operation in operations:
        picture = operation.apply(picture, key)
    return picture


def appended(operations: tuple[Operation, ...], step: Operation | GeometryStep) -> tuple[Operation, ...]:
    """Return `operations` and then `step`. Neighbouring geometric steps are joined, so that they take one pass."""
    if not isinstance(step, GeometryStep):
        return (*operations, step)
    if operations and isinstance(last := operations[-1], Geometric):
        return (*operations[:-1], Geometric((*last.geometry, step)))
    return (*operations, Geometric((step,)))


def size_after(operations: Sequence[Operation], size: Size) -> Size:
    for operation in operations:
        if isinstance(operation, Geometric):
            size = fixed_size(operation.geometry, size)
        elif isinstance(operation, RandomChoice):
            sizes = {size_after(option, size) for option in operation.options}
            size = sizes.pop() if len(sizes) == 1 else None
    return size


def draw_normal(draws: Draws) -> float:
    return math.sqrt(-2 * math.log(1 - draws.uniform())) * math.cos(math.tau * draws.uniform())


def draw_sign(value: float, draws: Draws) -> float:
    return -value if draws.below(2) else value


def _draw_weighted(weights: Sequence[float], draws: Draws) -> int:
    totals = list(itertools.accumulate(weights))
    return bisect.bisect_right(totals, draws.uniform() * totals[-1])


@dataclass(frozen=True)
class Erasing:
    probability: float
    area: tuple[float, float]  # This bounds the share of the image that all boxes cover together.
    log_aspect: tuple[float, float]  # The aspect is height over width.
    count: tuple[int, int]
    fill: Noise | tuple[float, ...]  # This is standard normal noise, or a value for each channel.
    stream: int

    def boxes(self, height: int, width: int, key: int) -> Iterator[tuple[slice, slice]]:
        draws = Draws(key, self.stream)
        if draws.uniform() >= self.probability:
            return
        count = self.count[0] + draws.below(self.count[1] - self.count[0] + 1)
        for _ in range(count):
            for _ in range(_ERASING_ATTEMPTS):
                area = draws.uniform(*self.area) * height * width / count
                aspect = math.exp(draws.uniform(*self.log_aspect))
                down, across = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
                if down < height and across < width:
                    top, left = draws.below(height - down + 1), draws.below(width - across + 1)
                    yield slice(top, top + down), slice(left, left + across)
                    break


class Eraser:
    """Writes what erasing a tensor of dtype `made` and then casting it to `wanted` would give.

    Only the constructor uses torch, because the threads that erase must not.
    """

    def __init__(self, erasings: tuple[Erasing, ...], made: torch.dtype, wanted: torch.dtype) -> None:
        self._erasings, self._wanted = erasings, wanted
        self._colours = {
            each: bits_of(torch.tensor(each.fill, dtype=made, device="cpu").to(wanted)).reshape(-1, 1, 1)
            for each in erasings
            if not isinstance(each.fill, str)
        }

    def erase(self, sample: NDArray[Any], key: int) -> None:
        """Erase in place. `sample` holds the bits of a (C, H, W) tensor, with any strides."""
        for erasing in self._erasings:
            for number, (rows, columns) in enumerate(erasing.boxes(sample.shape[1], sample.shape[2], key)):
                box = sample[:, rows, columns]
                if isinstance(erasing.fill, str):
                    shape = box.shape if erasing.fill == "per pixel" else (len(box), 1, 1)
                    # The noise is seeded from the far end of the stream, which the boxes' draws never reach.
                    seed = word(key, ((erasing.stream + 1) << 32) - 1 - number)
                    box[...] = _cast(standard_normal(seed, math.prod(shape)), self._wanted).reshape(shape)
                else:
                    box[...] = self._colours[erasing]


def standard_normal(key: int, count: int) -> NDArray[np.float32]:
    """Draw by the Box-Muller method. Each word gives two values, from a radius of 52 bits and an angle of 12."""
    bits = words(key, np.arange((count + 1) // 2))
    uniform = ((bits >> np.uint64(_ANGLE_BITS)).view(np.int64) + 0.5) * 2.0 ** (_ANGLE_BITS - 64)
    pairs = _DIRECTIONS.take(bits.view(np.int64) & (len(_TURN) - 1), axis=1)
    pairs *= np.sqrt(-2 * np.log(uniform))
    return pairs.reshape(-1)[:count].astype(np.float32)


def bits_of(tensor: torch.Tensor) -> NDArray[Any]:
    """View a tensor as unsigned integers, since NumPy lacks some of torch's dtypes."""
    return tensor.view(_BITS[tensor.dtype.itemsize]).numpy().view(f"u{tensor.dtype.itemsize}")


def _cast(values: NDArray[np.float32], dtype: torch.dtype) -> NDArray[Any]:
    if dtype == torch.bfloat16:
        bits = values.view(np.uint32)
        return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)  # This rounds to nearest, ties to even.
    return values.astype(f"f{dtype.itemsize}", copy=False).view(f"u{dtype.itemsize}")
