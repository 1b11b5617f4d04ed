"""All that Feedline knows of how SmartRedis lays out datasets in Redis, and of what RedisAI answers.

This is no public interface, so tests/stream/smartredis/ checks it against the real client and captured replies.
A producer's keys are only ever read.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from feedline.errors import StreamError
from feedline.stream.server import Refusal, Server
from feedline.stream.wire_format import FieldType

_Decoded = TypeVar("_Decoded")

# A list's entry is the key prefix of a dataset, with its producer's prefix included. The dataset's tensors are at
# "<entry>.<name>", and its metadata is a hash at "<entry>.meta" in which these two fields are SmartRedis's own.
_COMPLETE = b".COMPLETE"
_TENSOR_NAMES = b".tensor_names"

# The first byte of a metadata field gives its type.
_STRINGS = 7
_SCALARS = {1: "<f8", 2: "<f4", 3: "<i4", 4: "<i8", 5: "<u4", 6: "<u8"}
_DTYPES = {b"FLOAT": "float32", b"DOUBLE": "float64", b"BOOL": "bool"} | {
    name.upper().encode(): name for name in ("int8", "int16", "int32", "int64", "uint8", "uint16")
}


class TensorHeader(NamedTuple):
    length: int  # Axis 0 counts the samples.
    kind: FieldType


class TensorChoice(NamedTuple):
    """Says which tensors make a sample. None stands for what the user has left open."""

    sample_name: str | None
    target_name: str | None  # An empty name means that there are no targets.
    fields: tuple[str, ...] | None  # An empty tuple means all tensors.


class DatasetError(StreamError):
    """One of a list's datasets cannot be used."""


class Datasets:
    """Reads the datasets on one list of each producer, and explains what is wrong with those that are unusable."""

    def __init__(self, server: Server, name: str, prefixes: Sequence[str]) -> None:
        self.server, self._name = server, name
        self.lists = [prefix + name for prefix in prefixes]
        self.infos = [f"{prefix}{{{name}_info}}.meta" for prefix in dict.fromkeys([*prefixes, ""])]

    def __str__(self) -> str:
        keys = ", ".join(self.lists[:3]) + (", ..." if len(self.lists) > 3 else "")
        return f"SmartRedis list {self._name!r}{'' if keys == self._name else f' ({keys})'} at {self.server}"

    def lengths(self) -> list[int]:
        try:
            return self.server.pipeline([(key, ("LLEN", key)) for key in self.lists])
        except Refusal as refusal:
            if not refusal.reply.startswith("WRONGTYPE"):
                raise
        raise StreamError(f"The {self} is a key of another type; pass the name that was given to append_to_list.")

    def entries(self, ranges: Sequence[tuple[int, int]]) -> list[list[bytes]]:
        """Read a range of entries from each list. A range includes its end."""
        return self.server.pipeline([(key, ("LRANGE", key, *at)) for key, at in zip(self.lists, ranges, strict=True)])

    def info(self) -> dict[str, Any] | None:
        """Return what `publish_info` stored, from the first producer that called it."""
        for key, flat in zip(self.infos, self.server.pipeline([(k, ("HGETALL", k)) for k in self.infos]), strict=True):
            if flat:
                fields = dict(zip(flat[::2], flat[1::2], strict=True))
                return self._decode(key.encode().removesuffix(b".meta"), "metadata", metadata_of, fields)
        return None

    def _tensor_names(self, entry: bytes) -> list[str]:
        key = entry + b".meta"
        names, complete = self.server.call(key, "HMGET", key, _TENSOR_NAMES, _COMPLETE)
        if complete is None:
            raise self._missing(entry)
        return self._decode(entry, "metadata", values_of, names) if names else []

    def headers(self, entries: Sequence[bytes], tensors: Sequence[str]) -> list[list[TensorHeader]]:
        """Return the types and shapes of each entry's tensors, without downloading their data."""
        return self._get(entries, tensors, header_of, "META")

    def arrays(self, entries: Sequence[bytes], tensors: Sequence[str]) -> list[list[Any]]:
        return self._get(entries, tensors, array_of, "META", "BLOB")

    def sample_tensors(self, entry: bytes, choice: TensorChoice) -> list[tuple[str, FieldType]]:
        """Name the tensors that make a sample. What the user left open follows SmartSim's uploader."""
        held, (sample, target, fields) = self._tensor_names(entry), choice
        info = (self.info() if not fields and None in (sample, target) else None) or {}
        sample = sample or str(info.get("sample_name", "samples"))
        if fields is None:
            if target is None:
                target = str(info.get("target_name", "targets"))
                if target == "targets" and target not in held:  # An uploader publishes this name even if it has none.
                    target = ""
            fields = (sample, target) if target else (sample,)
        # The sample comes first, because the transform is applied to the first tensor.
        names = fields or sorted(held, key=lambda name: name != sample) or [sample]
        return [(name, header.kind) for name, header in zip(names, self.headers([entry], names)[0], strict=True)]

    def error_in(self, entry: bytes, problem: str) -> DatasetError:
        return DatasetError(f"Dataset {_text(entry)!r} of the {self} {problem}")

    def _get(
        self, entries: Sequence[bytes], tensors: Sequence[str], decode: Callable[[Any], _Decoded], *parts: str
    ) -> list[list[_Decoded]]:
        commands: list[tuple[bytes, tuple[Any, ...]]] = []
        for entry in entries:
            commands += [(key := _tensor_key(entry, name), ("AI.TENSORGET", key, *parts)) for name in tensors]
            # This flag is read last, because a client that overwrites a dataset removes it first.
            commands.append((key := entry + b".meta", ("HEXISTS", key, _COMPLETE)))
        try:
            replies = iter(self.server.pipeline(commands))
        except Refusal as refusal:
            raise self._diagnose(entries, tensors) or refusal from None
        found = []
        for entry in entries:
            found.append([self._decode(entry, f"tensor {name!r}", decode, next(replies)) for name in tensors])
            if not next(replies):
                raise self._missing(entry)
        return found

    def _diagnose(self, entries: Sequence[bytes], tensors: Sequence[str]) -> DatasetError | None:
        """Find the tensor at fault by asking for one at a time, since RedisAI's errors name no key."""
        for entry in entries:
            held = self._tensor_names(entry)
            for name in tensors:
                if name not in held:
                    return self.error_in(
                        entry,
                        f"has no tensor {name!r}; it has {', '.join(map(repr, held)) or 'none'}. Put the same tensors "
                        "in every dataset, and name them with sample_name= and target_name=, or with publish_info().",
                    )
                try:
                    self.server.call(key := _tensor_key(entry, name), "AI.TENSORGET", key, "META")
                except Refusal as refusal:
                    if "unknown command" in refusal.reply:
                        return self.error_in(
                            entry,
                            "has no tensors, since the server lacks the RedisAI module, which SmartRedis needs. Use "
                            "SmartSim's database, or write with feedline.StreamWriter, which needs only Redis.",
                        )
                    return self.error_in(
                        entry,
                        f"is marked complete, but its tensor {name!r} cannot be read ({refusal.reply}). It was deleted "
                        "or evicted, or put_dataset failed; see the producer's log, and write the list anew.",
                    )
        return None

    def _missing(self, entry: bytes) -> DatasetError:
        return self.error_in(
            entry,
            "was deleted, is being overwritten, or was appended before it was put. Call put_dataset before "
            "append_to_list, and leave a dataset alone while it may be read.",
        )

    def _decode(self, entry: bytes, part: str, decode: Callable[[Any], _Decoded], raw: Any) -> _Decoded:
        try:
            return decode(raw)
        except ValueError as error:
            raise self.error_in(entry, f"has {part} that cannot be used: {error}. Write it with SmartRedis.") from None


def _tensor_key(entry: bytes, tensor: str) -> bytes:
    return entry + b"." + tensor.encode()


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


def values_of(field: bytes) -> list[Any]:
    """Decode a metadata field. After its type byte come packed numbers, or strings each led by an 8-byte length."""
    kind, payload = field[0] if field else None, field[1:]
    if kind in _SCALARS and len(payload) % np.dtype(_SCALARS[kind]).itemsize == 0:
        return list(np.frombuffer(payload, _SCALARS[kind]).tolist())
    strings, end = [], 0
    while kind == _STRINGS and end < len(payload):
        start = end + 8
        end = start + int.from_bytes(payload[end:start], "little")
        strings.append(_text(payload[start:end]))
    if kind != _STRINGS or end != len(payload):
        raise ValueError(f"{field[:40]!r} is not SmartRedis metadata")
    return strings


def metadata_of(fields: Mapping[bytes, bytes]) -> dict[str, Any]:
    """Decode the user's metadata. A field that holds a single value gives that value, and any other gives a list."""
    reserved = _COMPLETE, _TENSOR_NAMES
    decoded = {_text(name): values_of(field) for name, field in fields.items() if name not in reserved}
    return {name: values[0] if len(values) == 1 else values for name, values in decoded.items()}


def header_of(reply: list[Any]) -> TensorHeader:
    """Decode the reply to `AI.TENSORGET key META`, with or without `BLOB`."""
    dtype, shape = reply[1], tuple(reply[3])
    if dtype not in _DTYPES:
        raise ValueError(f"its type is {_text(dtype)}, which is not numeric")
    if not shape:
        raise ValueError("it is a scalar, with no sample axis")
    return TensorHeader(shape[0], FieldType(_DTYPES[dtype], shape[1:]))


def array_of(reply: list[Any]) -> NDArray[Any]:
    """Decode the reply to `AI.TENSORGET key META BLOB` into a read-only view of its bytes."""
    dtype, shape, blob = header_of(reply).kind.dtype, tuple(reply[3]), reply[5]
    if len(blob) != math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError(f"it has {len(blob)} bytes for {dtype} of shape {shape}")
    return np.frombuffer(blob, dtype).reshape(shape)
