"""Seeds the random generators that the user's code keeps for itself. A released seed keeps these draws too."""

import pickle
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.runtime.own_code.search import Held, search
from feedline.sampling.keys import derive, word
from feedline.sources.combining import leaves_of, locate
from feedline.sources.protocol import Reader


class _Generator(NamedTuple):
    salt: int  # This comes from its path, so that two generators never repeat each other's numbers.
    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


class OwnGenerators:
    """The generators under one object. `restore` puts them back as they were before the first `seed`."""

    def __init__(self, root: Any) -> None:
        self.held: Held = search(root)
        self._generators = _generators_in(self.held)
        self._saved: list[Any] | None = None

    def __bool__(self) -> bool:
        return bool(self._generators)

    def seed(self, key: int) -> None:
        if self._saved is None:
            self._saved = [each.get_state() for each in self._generators]
        for salt, seed, _, _ in self._generators:
            seed(word(key, salt))

    def restore(self) -> None:
        saved, self._saved = self._saved, None
        for each, state in zip(self._generators, saved or (), strict=False):
            each.set_state(state)

    def states(self) -> bytes:
        states = (each.get_state() for each in self._generators)
        return pickle.dumps([state.numpy() if isinstance(state, torch.Tensor) else state for state in states])


class DatasetGenerators:
    """The generators of each part of a dataset. A part is searched when it is first read, since there may be many."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._leaves = reader, leaves_of(reader)
        self._found: dict[Reader, OwnGenerators] = {}
        self._seeded: dict[OwnGenerators, None] = {}
        self.may_have_any = True

    def of(self, leaf: Reader) -> OwnGenerators:
        if leaf not in self._found:
            self._found[leaf] = OwnGenerators(leaf.dataset)
            self.may_have_any = len(self._found) < len(self._leaves) or any(self._found.values())
        return self._found[leaf]

    def seed(self, index: int, key: int) -> None:
        if generators := self.of(self._leaves[0] if len(self._leaves) == 1 else locate(self._reader, index)[0]):
            self._seeded[generators] = None
            generators.seed(key)

    def restore(self) -> None:
        while self._seeded:  # The last comes first, since parts may share a transform.
            self._seeded.popitem()[0].restore()

    def states(self) -> list[bytes]:
        return [each.states() for each in self._seeded]

    def have_changed(self) -> bool:
        """Tell whether reading has changed any part that was read, as far as a search can see."""
        found = self._found.items()
        return any(
            each.held.has_iterator() or search(leaf.dataset).summary != each.held.summary for leaf, each in found
        )


def _generators_in(held: Held) -> list[_Generator]:
    # The global generators are seeded in their own way, even if the dataset holds one.
    of_numpy, of_python = (getattr(draw, "__self__", None) for draw in (np.random.rand, random.random))
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
    seen = {id(torch.default_generator), id(of_numpy), id(bits), id(of_python)}
    found = []
    for path, value in held.objects.items():
        if issubclass(type(value), np.random.Generator):
            value = value.bit_generator
        if id(value) not in seen and (methods := _methods_of(value)):
            seen.add(id(value))
            found.append(_Generator(derive(0, "generator" + path.encode(errors="replace").decode()), *methods))
    return found


def _methods_of(value: Any) -> tuple[Any, Any, Any] | None:
    kind = type(value)
    if issubclass(kind, np.random.BitGenerator):
        return partial(_seed_bits, value), partial(getattr, value, "state"), partial(setattr, value, "state")
    if issubclass(kind, np.random.RandomState) and value.get_state(legacy=False)["bit_generator"] == "MT19937":
        return lambda key: value.seed(key >> 32), value.get_state, value.set_state
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return value.seed, value.getstate, value.setstate
    if issubclass(kind, torch.Generator) and value.device.type == "cpu":
        return value.manual_seed, value.get_state, value.set_state
    return None


def _seed_bits(bits: Any, key: int) -> None:
    if type(bits) is np.random.PCG64:  # This is `default_rng`'s. Making a new one would take ten times as long.
        state: Any = {"state": key << 64 | word(key, 0), "inc": key | 1}
        bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        bits.state = type(bits)(key).state
