"""Defines the augmentations and how each draws, as plain values that compare equal when they act alike.

Operations run between a recipe's leading geometry and its lookup table. Each random one draws from a stream of its own.
A released seed keeps its draws, so their order may not change.

native/augment/operations.cpp repeats these draws, and native/python/augment.cpp reads the classes by their names.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from feedline.image.augment import effects
from feedline.image.augment.effects import Picture
from feedline.image.augment.entries import PolicyEntry
from feedline.image.recipe import Geometry, GeometryStep, Size, fixed_size
from feedline.image.rendering import Renderer
from feedline.sampling.keys import Draws
from feedline.util.threads import cached_property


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


def _draw_weighted(weights: Sequence[float], draws: Draws) -> int:
    totals = list(itertools.accumulate(weights))
    return bisect.bisect_right(totals, draws.uniform() * totals[-1])
