"""Turns the arrays or tensors of one `put` into bytes, without importing torch."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.stream.wire import DTYPES, LARGEST_CHUNK_BYTES, FieldType


def encode(arrays: Mapping[str, Any]) -> tuple[int, list[str | memoryview]]:
    """The number of samples, and each field's spelling followed by its bytes."""
    if not arrays:
        raise ConfigError("put() has no arrays; name one or more, as in put(samples=x, targets=y).")
    fields = {name: _field(name, value) for name, value in arrays.items()}
    counts = {name: len(values) for name, (_, values) in fields.items()}
    if len(set(counts.values())) > 1:
        raise ConfigError(f"The arrays have lengths {counts}; each needs one row per sample, so make them equal.")
    if (size := sum(values.nbytes for _, values in fields.values())) > LARGEST_CHUNK_BYTES:
        raise ConfigError(
            f"The chunk has {size:,} bytes and Redis takes {LARGEST_CHUNK_BYTES:,}; put it in several parts."
        )
    parts: list[str | memoryview] = []
    for name, (kind, values) in fields.items():
        flat = np.ascontiguousarray(values, kind.stored_as).reshape(-1)
        parts += kind.spelled(name), flat.view(np.uint8).data
    return max(counts.values()), parts


def _field(name: str, value: Any) -> tuple[FieldType, NDArray[Any]]:
    if not name or not name.isprintable() or ":" in name or "," in name:
        raise ConfigError(f"{name!r} cannot name a field; use some printable text without a colon or a comma.")
    dtype, values = _as_array(name, value)
    if dtype not in DTYPES:
        raise ConfigError(f"{name} has dtype {dtype}, which a stream cannot hold; use one of {', '.join(DTYPES)}.")
    if values.ndim == 0:
        raise ConfigError(f"{name} is a single value; axis 0 counts the samples, so pass [{name}] for one sample.")
    if 0 in values.shape[1:]:
        raise ConfigError(f"{name} has shape {values.shape}, so its samples are empty; leave the field out.")
    return FieldType(dtype, values.shape[1:]), values.view(np.int16) if dtype == "bfloat16" else values


def _as_array(name: str, value: Any) -> tuple[str, NDArray[Any]]:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if isinstance(value, np.ma.MaskedArray):
        raise ConfigError(f"{name} is masked, and a stream has no mask; pass {name}.filled(value).")
    try:
        if torch is None or not isinstance(value, torch.Tensor):
            values = np.asarray(value)
            return values.dtype.name, values
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype not in DTYPES:
            return dtype, np.empty(0)
        return dtype, (value.detach().view(torch.int16) if dtype == "bfloat16" else value).numpy(force=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{name} is not a dense block of numbers ({error}); pass an array or a tensor.") from None
