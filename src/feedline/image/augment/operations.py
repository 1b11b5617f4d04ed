"""The steps between a recipe's leading geometry and its table, as plain values that compare equal when they act alike.

Each random one draws from a stream of its own. A released seed keeps its draws, so their order may not change.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from feedline.image import recipe
from feedline.image.augment import effects
from feedline.image.augment.effects import Picture
from feedline.image.geometry import fixed_size
from feedline.image.renderer import Renderer
from feedline.sampling.keys import Draws
from feedline.util.threads import cached_property

Size = tuple[int, int] | None  # height and width; None where they depend on the image


class Move(Protocol):
    """One entry of a policy."""

    def apply(self, picture: Picture, draws: Draws) -> Picture: ...


@dataclass(frozen=True)
class Reshape:
    """Geometry that comes after another operation."""

    geometry: recipe.Geometry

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
    """Every effect once, in a random order, with a uniform amount between its two bounds."""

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
    """Draws `count` options and makes the moves of each. With `weights`, none is drawn twice."""

    options: tuple[tuple[Move, ...], ...]
    count: int
    weights: tuple[float, ...] | None
    stream: int

    def apply(self, picture: Picture, key: int) -> Picture:
        draws, weights = Draws(key, self.stream), list(self.weights or ())
        for _ in range(self.count):
            if weights:
                number = _weighted(weights, draws)
                weights[number] = 0.0
            else:
                number = draws.below(len(self.options))
            for move in self.options[number]:
                picture = move.apply(picture, draws)
        return picture


@dataclass(frozen=True)
class Choice:
    options: tuple[tuple["Operation", ...], ...]
    weights: tuple[float, ...]
    stream: int

    def apply(self, picture: Picture, key: int) -> Picture:
        return apply_all(self.options[_weighted(self.weights, Draws(key, self.stream))], picture, key)


Operation = Reshape | Grayscale | Jitter | Policy | Choice


def apply_all(operations: Sequence[Operation], picture: Picture, key: int) -> Picture:
    for operation in operations:
        picture = operation.apply(picture, key)
    return picture


def appended(operations: tuple[Operation, ...], step: Operation | recipe.Step) -> tuple[Operation, ...]:
    """Neighbouring geometric steps are joined, so that they take one pass."""
    if not isinstance(step, recipe.Step):
        return (*operations, step)
    if operations and isinstance(last := operations[-1], Reshape):
        return (*operations[:-1], Reshape((*last.geometry, step)))
    return (*operations, Reshape((step,)))


def size_after(operations: Sequence[Operation], size: Size) -> Size:
    for operation in operations:
        if isinstance(operation, Reshape):
            size = fixed_size(operation.geometry, size)
        elif isinstance(operation, Choice):
            sizes = {size_after(option, size) for option in operation.options}
            size = sizes.pop() if len(sizes) == 1 else None
    return size


def normal(draws: Draws) -> float:
    return math.sqrt(-2 * math.log(1 - draws.uniform())) * math.cos(math.tau * draws.uniform())


def signed(value: float, draws: Draws) -> float:
    return -value if draws.below(2) else value


def _weighted(weights: Sequence[float], draws: Draws) -> int:
    totals = list(itertools.accumulate(weights))
    return bisect.bisect_right(totals, draws.uniform() * totals[-1])
