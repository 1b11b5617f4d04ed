"""Says in which field samples differ, when they cannot be put in one batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feedline.errors import warn

Attributes = Callable[[Any], dict[str, Any]]

_OWN_COLLATE = "pass a collate_fn that handles that, or leave the field out (with fields= in Tars and Parquet)"
_DEEPEST = 32


def first_mismatch(samples: Sequence[Any], attributes: Attributes) -> str | None:
    return next(_mismatches(samples, "sample", attributes, 0), None)


def _mismatches(values: Sequence[Any], path: str, attributes: Attributes, depth: int) -> Iterator[str]:
    first, kind = values[0], _kind(values[0])
    if depth > _DEEPEST or isinstance(first, str | bytes):  # Texts are batched as a list, whatever is among them.
        return
    if first is None and all(isinstance(value, str | bytes | None) for value in values):
        return
    for row, value in enumerate(values):
        if _kind(value) != kind:
            remedy = (
                _OWN_COLLATE
                if depth
                else "pass a collate_fn for that, or raise an error for a bad sample and pass on_error='replace'"
            )
            if _is_array(value) and _is_array(first):
                remedy = "give them one size, as with a crop or a Resize to (height, width), or pass a collate_fn"
            yield f"{path} is {kind} in row 0 of the batch and {_kind(value)} in row {row}; {remedy}"
    parts = [_parts(value, attributes) for value in values]
    for name in parts[0]:
        if (lacking := next((row for row, each in enumerate(parts) if name not in each), None)) is not None:
            yield f"{path}{name} is in row 0 of the batch and missing from row {lacking}; {_OWN_COLLATE}"
        else:
            yield from _mismatches([each[name] for each in parts], path + name, attributes, depth + 1)
    is_numeric = isinstance(first, int | float | torch.Tensor) or (_is_array(first) and first.dtype.kind in "biufc")
    if not (is_numeric or parts[0] or first is None or isinstance(first, Mapping | Sequence | np.generic)):
        name = f"an array of {first.dtype}" if _is_array(first) else kind
        yield f"{path} is {name}, which cannot be batched; make it a tensor, a number or text, or pass a collate_fn"
    for row, value in enumerate(values):
        if flaw := _flaw(value, first):
            yield f"{path} in row {row} of the batch is {flaw}"


def _flaw(value: Any, first: Any) -> str | None:
    """Say why torch cannot make a tensor of a value that has the right shape."""
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return f"a whole number that does not fit in int64; {_OWN_COLLATE}"
    if isinstance(value, np.datetime64 | np.timedelta64):
        return f"a {type(value).__name__}; make it a number or text, or pass a collate_fn"
    if not isinstance(value, np.ndarray):
        return None
    if isinstance(first, torch.Tensor):
        return "a NumPy array, and a tensor in row 0; give every sample the same type, or pass a collate_fn"
    if not value.dtype.isnative or any(stride < 0 for stride in value.strides):
        return (
            "an array that is flipped or has another machine's byte order; return "
            "array.astype(array.dtype.newbyteorder('='), order='C'), or pass a collate_fn"
        )
    return None


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _kind(value: Any) -> str:
    """Describe a value, so that values that can be batched get equal descriptions."""
    if _is_array(value):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    if isinstance(value, int | float | np.number | np.bool_):
        return "a number"
    return "None" if value is None else "a dict" if isinstance(value, Mapping) else f"a {type(value).__name__}"


def _parts(value: Any, attributes: Attributes) -> dict[str, Any]:
    if isinstance(value, Mapping | list | tuple):
        return {f"[{key!r}]": part for key, part in (value.items() if isinstance(value, Mapping) else enumerate(value))}
    return {f".{name}": part for name, part in attributes(value).items()}


def warn_of_dropped_keys(values: Sequence[Any]) -> None:
    """torch's collation takes the keys of the first sample. The samples must already have been collated."""
    first = values[0]
    if isinstance(first, Mapping) and max(map(len, values)) > len(first):
        key = next(key for value in values for key in value if key not in first)
        warn(
            f"Only some samples have the key {key!r}, so a batch whose first sample lacks it is left without it; give "
            "every sample the same keys, or pass a collate_fn."
        )
    if _may_hold_keys(first):
        for key, part in first.items() if isinstance(first, Mapping) else enumerate(first):
            if _may_hold_keys(part):
                warn_of_dropped_keys([value[key] for value in values])


def _may_hold_keys(value: Any) -> bool:
    """A list may be thousands of numbers, so only its last item is looked at."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[-1], Mapping)
    return isinstance(value, Mapping | tuple)
