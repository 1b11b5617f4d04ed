"""Builds batches from samples, and finds the tensors in them, whether they are tuples, dicts or other objects."""

import copy
import enum
import uuid
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.errors import ConfigError, SampleError
from feedline.image.lazy import Allocate
from feedline.runtime.buffers import Buffers
from feedline.runtime.mismatches import first_mismatch, warn_of_dropped_keys
from feedline.runtime.own_collate import is_row_major
from feedline.util.torch_internals import collate, collate_tensor_fn, default_collate_fn_map

_LARGEST_UNPOOLED = 1 << 17
_OPAQUE = (str, bytes, Sequence, Mapping, np.ndarray, torch.Tensor, enum.Enum, Image.Image, ModuleType, BaseException)
_VALUES = (Number, uuid.UUID)  # The attributes of these are their insides, and not fields.


def stacker(allocate: Allocate) -> Callable[..., torch.Tensor]:
    """Return a function that collates tensors. torch's own would use /dev/shm in a worker, which is often too small."""

    def stack(tensors: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
        first = tensors[0]
        if (
            first.layout == torch.strided
            and first.nbytes * len(tensors) > _LARGEST_UNPOOLED
            and first.is_cpu
            and not first.is_quantized
            and all(each.dtype == first.dtype and not each.requires_grad for each in tensors)
        ):
            stacked = allocate((len(tensors), *first.shape), first.dtype)
            torch.stack(tuple(tensors), out=stacked)
            return stacked
        return torch.stack(tuple(tensors))

    return stack


def pooled_collate(buffers: Buffers) -> Callable[[Any], Any]:
    """Return a function that gives what `default_collate` gives outside a worker, with large tensors in `buffers`."""
    pooled = stacker(buffers.empty)

    def stack(tensors: Any, *, collate_fn_map: Any = None) -> Any:
        # torch.stack takes its type and layout from its inputs, and a pooled tensor is plain and row-major.
        first = tensors[0]
        if _is_large_and_row_major(first, len(tensors)) and all(type(each) is torch.Tensor for each in tensors):
            return pooled(tensors)
        return collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)

    def collate_samples(samples: Any) -> Any:
        rules = default_collate_fn_map
        if rules[torch.Tensor] is collate_tensor_fn:
            rules = {**rules, torch.Tensor: stack}
        return collate(samples, collate_fn_map=rules)

    return collate_samples


def _is_large_and_row_major(tensor: torch.Tensor, count: int) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return tensor.nbytes * count > _LARGEST_UNPOOLED and is_row_major(tensor)


def default_collator(allocate: Allocate) -> Callable[[Sequence[Any]], Any]:
    """Return `default_collate`, stacking into pooled memory and extended to dataclasses, plain objects and None."""
    rules = {
        **default_collate_fn_map,
        torch.Tensor: stacker(allocate),
        type(None): _collate_none,
        Image.Image: _refuse_images,
        _PlainObject: _collate_objects,
    }

    def collate_samples(samples: Sequence[Any]) -> Any:
        try:
            batch = collate(samples, collate_fn_map=rules)
        except _HasImages:
            raise ConfigError(
                "The samples hold PIL images, which cannot be batched; end the transform with ToTensor()"
            ) from None
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            if not isinstance(samples, list) or (mismatch := first_mismatch(samples, attributes)) is None:
                raise
            raise (ConfigError if isinstance(error, ConfigError) else SampleError)(mismatch) from error
        warn_of_dropped_keys(samples)
        return batch

    return collate_samples


class _HasImages(Exception):
    """No other mismatch matters as much as this one."""


class _HasAttributes(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return bool(attributes(value))


class _PlainObject(metaclass=_HasAttributes):
    """`isinstance` takes any dataclass or plain object for one of these."""


def _collate_objects(objects: Sequence[Any], *, collate_fn_map: Any) -> Any:
    fields = {
        name: collate([getattr(each, name) for each in objects], collate_fn_map=collate_fn_map)
        for name in attributes(objects[0])
    }
    return with_attributes(objects[0], fields)


def _collate_none(values: Sequence[Any], *, collate_fn_map: Any) -> Any:
    if all(value is None for value in values):
        return None
    if not all(isinstance(value, str | bytes | None) for value in values):
        raise ConfigError("Some samples have None where others have a value; pass a collate_fn that handles that")
    return values  # torch does the same if the first row has the text.


def _refuse_images(images: Sequence[Any], *, collate_fn_map: Any) -> None:
    raise _HasImages


def attributes(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass or plain object. Anything else has none."""
    kind = type(value)
    if isinstance(value, _OPAQUE) or callable(value) or kind.__module__.startswith(("pathlib", "builtins")):
        return {}
    # SciPy's sparse matrices and pandas' tables have this priority.
    if isinstance(value, _VALUES) or hasattr(kind, "__array_priority__"):
        return {}
    slots = (name for base in kind.__mro__ for name in _slots(base) if not name.startswith("__"))
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def with_attributes(value: Any, changes: Mapping[str, Any]) -> Any:
    """Copy `value` with these fields changed. Its constructor is not called, since its arguments are unknown."""
    changed = copy.copy(value)
    for name, field in changes.items():
        object.__setattr__(changed, name, field)
    return changed


def map_tensors(function: Callable[[Any], Any], value: Any, method: str = "", _above: tuple[int, ...] = ()) -> Any:
    """Apply `function` to each tensor in `value`, and to each object that has `method`, without editing `value`."""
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
    """Put `items` in a tuple, named tuple or list of the same type as `sequence`."""
    kind: Any = type(sequence)
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def _slots(kind: type) -> Sequence[str]:
    slots: str | Sequence[str] = vars(kind).get("__slots__", ())
    return [slots] if isinstance(slots, str) else slots
