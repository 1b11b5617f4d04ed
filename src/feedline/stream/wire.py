"""How a stream lies in Redis: its keys, its fields, and the script that makes every change to it."""

import hashlib
import json
import math
from collections.abc import Mapping, MutableSequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ConfigError, StreamError
from feedline.stream.server import Command, Refusal, Server

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
LARGEST_CHUNK_BYTES = 512 << 20  # Redis hangs up on a longer argument, which would look like a failure that may pass

_MOST_AXES = 63  # NumPy's limit, less the axis of the samples
_REMEDIES: dict[str, tuple[type[ConfigError | StreamError], str]] = {
    "SETTINGS": (ConfigError, "give all its writers the same arguments, or use another name"),
    "FIELDS": (ConfigError, "give every chunk the same names, dtypes and shapes after axis 0"),
    "SIZE": (ConfigError, "put smaller chunks, or raise max_samples"),
    "ENDED": (StreamError, "write to a stream of another name, or raise writers= if more are to finish it"),
    "GONE": (StreamError, "start again with a new StreamWriter, on a server with maxmemory-policy noeviction"),
    "LOST": (StreamError, "the server has lost data, so run it with appendonly yes and start a new stream"),
    "VERSION": (StreamError, "upgrade Feedline, or use another name"),
}


class FieldType(NamedTuple):
    dtype: str  # one of DTYPES
    shape: tuple[int, ...]  # of one sample

    @property
    def stored_as(self) -> np.dtype[Any]:
        """Little-endian; the bits, where NumPy lacks the dtype."""
        return np.dtype("int16" if self.dtype == "bfloat16" else self.dtype).newbyteorder("<")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored_as.itemsize

    def spelled(self, name: str) -> str:
        return f"{name}:{self.dtype}:{'x'.join(map(str, self.shape))}"


@dataclass(frozen=True)
class Info:
    """A stream's own hash."""

    origin: str
    fields: dict[str, FieldType]  # empty until the first chunk
    page_rows: int
    first: int  # the oldest sample that is held
    stop: int  # how many were ever written
    chunks: int
    dropped: int
    ended: bool
    writers: int
    finished: int  # of the writers
    max_samples: int | None
    when_full: str
    metadata: dict[str, Any]
    created: float  # in seconds, by the server's clock
    updated: float  # when the latest chunk came
    last_writer: bytes  # of that chunk
    last_number: int

    @staticmethod
    def parse(flat: list[bytes]) -> "Info | None":
        stored = dict(zip(flat[::2], flat[1::2], strict=True))
        if not stored:
            return None
        try:
            info = Info._of(stored)
            info._check()
        except (KeyError, ValueError, OverflowError, RecursionError) as error:
            raise StreamError(
                f"The stream's description on the server cannot be read ({type(error).__name__}: {error!s:.80}); write "
                "its text as UTF-8, and change its keys only through the documented script."
            ) from None
        return info

    def _check(self) -> None:
        counts = self.page_rows, self.first, self.stop, self.chunks
        if not all(0 <= count < 2**53 for count in counts) or (self.fields and not self.page_rows):
            raise ValueError("a count is out of range")
        if not isinstance(self.metadata, dict):
            raise ValueError("its metadata is no JSON object")
        for name, kind in self.fields.items():
            if kind.dtype not in DTYPES or len(kind.shape) > _MOST_AXES or min(kind.shape, default=1) < 1:
                raise ValueError(f"{kind.spelled(name)!r} is no field")
            if kind.nbytes > LARGEST_CHUNK_BYTES:
                raise ValueError(f"a sample of {name!r} is over the limit of {LARGEST_CHUNK_BYTES:,} bytes")

    @staticmethod
    def _of(stored: dict[bytes, bytes]) -> "Info":
        last_writer = stored.pop(b"last_writer", b"")  # need not be text
        entries = {name.decode(): value.decode() for name, value in stored.items()}
        parts = [field.split(":") for field in entries.get("fields", "").split(",") if field]
        counts = ("page_rows", "first", "stop", "chunks", "dropped", "writers", "finished", "last_number")
        return Info(
            origin=entries["origin"],
            fields={name: FieldType(dtype, tuple(map(int, filter(None, at.split("x"))))) for name, dtype, at in parts},
            ended="ended" in entries,
            max_samples=int(entries["max_samples"]) or None,
            when_full=entries["when_full"],
            metadata=json.loads(entries["metadata"]),
            created=int(entries["created"]) / 1000,
            updated=int(entries["updated"]) / 1000,
            last_writer=last_writer,
            **{name: int(entries.get(name, 0)) for name in counts},
        )


class Home:
    """One stream's place on a server. The braces keep all its keys on one node of a cluster."""

    def __init__(self, server: Server, name: str) -> None:
        if not isinstance(name, str) or not name or not name.isprintable() or "{" in name or "}" in name:
            raise ConfigError(f"name={name!r} cannot name a stream; use some printable text without braces.")
        self.server, self.name, self.key = server, name, f"feedline:{{{name}}}"

    def __str__(self) -> str:
        return f"stream {self.name!r} at {self.server}"

    def run(self, action: str, *arguments: Any, patience: float | None = None) -> Any:
        try:
            return self._evaluate((1, self.key, action, *arguments), patience)
        except Refusal as refusal:
            code, _, reason = refusal.reply.partition(" ")
            if code not in _REMEDIES:
                raise
        kind, remedy = _REMEDIES[code]
        raise kind(f"Cannot {'read' if action == 'look' else 'write to'} the {self}: {reason}; {remedy}.")

    def info(self) -> Info | None:
        """None if there is no such stream."""
        return Info.parse(self.run("look")[0])

    def recall(self, seen: Info) -> Command:
        """Asks for the chunk that was the latest in `seen`; `check_recalled` takes the reply."""
        return "HGET", f"{self.key}:{seen.origin}:puts", seen.last_writer

    def check_recalled(self, seen: Info, reply: bytes | None) -> None:
        """A stream that lost its end may have grown again since, but a writer cannot go on past a chunk it lost."""
        if int(reply or 0) < seen.last_number:
            raise StreamError(
                f"The {self} no longer ends its first {seen.stop} samples as it did, so the server has lost data. "
                "Start with a new loader and no state, and run a server that may restart with appendonly yes."
            )

    def _evaluate(self, arguments: tuple[Any, ...], patience: float | None) -> Any:
        text, sha = script()
        try:
            return self.server.call(self.key, "EVALSHA", sha, *arguments, patience=patience)
        except Refusal as refusal:
            if "No matching script" not in refusal.reply:
                raise
        return self.server.call(self.key, "EVAL", text, *arguments, patience=patience)


def stream_names(server: Server) -> list[str]:
    homes = filter(_is_home, server.keys("feedline:{*}", "hash"))
    return sorted(key.decode(errors="surrogateescape")[len("feedline:{") : -1] for key in homes)


def spell_metadata(metadata: Mapping[str, Any] | None) -> str:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise ConfigError(f"metadata={metadata!r} is not a mapping; pass a dict such as {{'num_classes': 10}}.")
    try:
        return json.dumps(dict(metadata or {}), sort_keys=True, allow_nan=False, default=_plain)
    except (AttributeError, TypeError, ValueError):
        raise ConfigError(
            f"metadata={metadata!r} cannot be written as JSON; use strings, finite numbers, arrays, lists and dicts."
        ) from None


@cache
def script() -> tuple[bytes, str]:
    text = files("feedline.stream").joinpath("stream.lua").read_bytes()
    return text, hashlib.sha1(text, usedforsecurity=False).hexdigest()


def _plain(value: Any) -> Any:
    """For a config's containers, and NumPy's and torch's values."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, MutableSequence) else value.tolist()


def _is_home(key: bytes) -> bool:
    return key.count(b"}") == 1
