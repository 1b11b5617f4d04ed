"""How SmartRedis lays out datasets in Redis, and what RedisAI answers. Nothing here talks to a server."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

COMPLETE = b".COMPLETE"
TENSOR_NAMES = b".tensor_names"

_STRINGS = 7
_SCALARS = {1: "<f8", 2: "<f4", 3: "<i4", 4: "<i8", 5: "<u4", 6: "<u8"}
_DTYPES = {b"FLOAT": "float32", b"DOUBLE": "float64", b"BOOL": "bool"} | {
    name.upper().encode(): name for name in ("int8", "int16", "int32", "int64", "uint8", "uint16")
}


class Header(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def info_key(prefix: str, list_name: str) -> str:
    return f"{prefix}{{{list_name}_info}}.meta"


def meta_key(entry: bytes) -> bytes:
    """A list entry already carries its producer's prefix."""
    return entry + b".meta"


def tensor_key(entry: bytes, tensor: str) -> bytes:
    return entry + b"." + tensor.encode()


def text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def values_of(field: bytes) -> list[Any]:
    """A metadata field: a type byte, then packed numbers, or strings that each follow an 8-byte length."""
    kind, payload = field[0] if field else None, field[1:]
    if kind in _SCALARS and len(payload) % np.dtype(_SCALARS[kind]).itemsize == 0:
        return list(np.frombuffer(payload, _SCALARS[kind]).tolist())
    strings, end = [], 0
    while kind == _STRINGS and end < len(payload):
        start = end + 8
        end = start + int.from_bytes(payload[end:start], "little")
        strings.append(text(payload[start:end]))
    if kind != _STRINGS or end != len(payload):
        raise ValueError(f"{field[:40]!r} is not SmartRedis metadata")
    return strings


def metadata_of(fields: Mapping[bytes, bytes]) -> dict[str, Any]:
    """A dataset's own fields. One that holds a single value gives that value, any other a list."""
    decoded = {text(name): values_of(field) for name, field in fields.items() if name not in (COMPLETE, TENSOR_NAMES)}
    return {name: values[0] if len(values) == 1 else values for name, values in decoded.items()}


def header_of(reply: list[Any]) -> Header:
    """From the answer to `AI.TENSORGET key META`, with or without `BLOB`."""
    dtype, shape = reply[1], tuple(reply[3])
    if dtype not in _DTYPES:
        raise ValueError(f"its type is {text(dtype)}, which is not numeric")
    if not shape:
        raise ValueError("it is a scalar, with no sample axis")
    return Header(_DTYPES[dtype], shape)


def array_of(reply: list[Any]) -> NDArray[Any]:
    """From the answer to `AI.TENSORGET key META BLOB`: a read-only view of its bytes."""
    (dtype, shape), blob = header_of(reply), reply[5]
    if len(blob) != math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError(f"it has {len(blob)} bytes for {dtype} of shape {shape}")
    return np.frombuffer(blob, dtype).reshape(shape)
