"""Finds the tensors in a batch of any make: tuples, lists, dicts, dataclasses and plain objects."""

import copy
import enum
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

_OPAQUE = (str, bytes, Sequence, Mapping, np.ndarray, torch.Tensor, enum.Enum, Image.Image, ModuleType, BaseException)


def attributes(value: Any) -> dict[str, Any]:
    """The fields of a dataclass or plain object; none for anything else."""
    kind = type(value)
    if isinstance(value, _OPAQUE) or callable(value) or kind.__module__.startswith(("pathlib", "builtins")):
        return {}
    slots = (name for base in kind.__mro__ for name in _slots(base) if not name.startswith("__"))
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def with_attributes(value: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of `value` with these fields, made without its constructor, whose arguments are unknown."""
    changed = copy.copy(value)
    for name, field in changes.items():
        object.__setattr__(changed, name, field)
    return changed


def map_tensors(function: Callable[[Any], Any], value: Any, method: str = "", _above: tuple[int, ...] = ()) -> Any:
    """`value` with `function` applied to each tensor, and to each object that has `method`. Nothing is edited."""
    if isinstance(value, torch.Tensor) or (method and callable(getattr(value, method, None))):
        return function(value)
    if id(value) in _above:
        return value
    parts: Mapping[Any, Any]
    if isinstance(value, Mapping):
        parts = value
    else:
        parts = dict(enumerate(value)) if isinstance(value, tuple | list) else attributes(value)
    mapped = {name: map_tensors(function, part, method, (*_above, id(value))) for name, part in parts.items()}
    if all(mapped[name] is part for name, part in parts.items()):
        return value
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update(mapped)
        return changed
    if isinstance(value, Mapping):
        return mapped
    return like(value, list(mapped.values())) if isinstance(value, tuple | list) else with_attributes(value, mapped)


def like(sequence: Sequence[Any], items: list[Any]) -> Any:
    """`items`, in a tuple, named tuple or list of the same type as `sequence`."""
    kind: Any = type(sequence)
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def _slots(kind: type) -> Sequence[str]:
    slots: str | Sequence[str] = vars(kind).get("__slots__", ())
    return [slots] if isinstance(slots, str) else slots
