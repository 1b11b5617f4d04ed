"""How a stream is stored in Redis: its keys, its fields, and the calls to stream.lua, which makes every change."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ConfigError, StreamError
from feedline.stream.redis_internals import Command
from feedline.stream.server import Refusal, Server

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
# Redis hangs up on a longer argument. That would look like a transient failure, and be retried in vain.
LARGEST_CHUNK_BYTES = 512 << 20

_MOST_AXES = 63  # NumPy allows 64, and one of them counts the samples.
# The script begins each error with one of these words.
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
    """The dtype, which is one of `DTYPES`, and the shape of one sample of a field."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def stored_as(self) -> np.dtype[Any]:
        """Return the little-endian NumPy dtype. NumPy has no bfloat16, so its bits are held as integers."""
        return np.dtype("int16" if self.dtype == "bfloat16" else self.dtype).newbyteorder("<")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored_as.itemsize

    def declaration(self, name: str) -> str:
        return f"{name}:{self.dtype}:{'x'.join(map(str, self.shape))}"


@dataclass(frozen=True)
class StreamInfo:
    """The contents of the hash that describes a stream."""

    origin: str  # This tells the stream from an earlier one of the same name.
    fields: dict[str, FieldType]  # There are none until the first chunk.
    page_rows: int
    first: int  # The server keeps the samples from `first` up to `stop`.
    stop: int
    chunks: int
    dropped: int
    ended: bool
    writers: int
    finished: int  # This many of the writers have finished.
    max_samples: int | None
    when_full: str
    metadata: dict[str, Any]
    created: float  # Times are in seconds, by the server's clock.
    updated: float  # These three give the time, the writer and the number of the latest chunk.
    last_writer: bytes
    last_number: int


def parse_info(reply: list[bytes]) -> StreamInfo | None:
    """Parse the hash as HGETALL gives it. Return None if it is empty, which means that there is no such stream."""
    if not reply:
        return None
    stored = dict(zip(reply[::2], reply[1::2], strict=True))
    last_writer = stored.pop(b"last_writer", b"")  # A writer's name need not be text.
    counts = "page_rows", "first", "stop", "chunks", "dropped", "writers", "finished", "last_number"
    try:
        entries = {name.decode(): value.decode() for name, value in stored.items()}
        parts = [field.split(":") for field in entries.get("fields", "").split(",") if field]
        info = StreamInfo(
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
        _check_info(info)
    except (KeyError, ValueError, OverflowError, RecursionError) as error:
        raise StreamError(
            f"The stream's description on the server cannot be read ({type(error).__name__}: {error!s:.80}); write "
            "its text as UTF-8, and change its keys only through the documented script."
        ) from None
    return info


def _check_info(info: StreamInfo) -> None:
    counts = info.page_rows, info.first, info.stop, info.chunks
    if not all(0 <= count < 2**53 for count in counts) or (info.fields and not info.page_rows):
        raise ValueError("a count is out of range")
    if not isinstance(info.metadata, dict):
        raise ValueError("its metadata is no JSON object")
    for name, kind in info.fields.items():
        if kind.dtype not in DTYPES or len(kind.shape) > _MOST_AXES or min(kind.shape, default=1) < 1:
            raise ValueError(f"{kind.declaration(name)!r} is no field")
        if kind.nbytes > LARGEST_CHUNK_BYTES:
            raise ValueError(f"a sample of {name!r} is over the limit of {LARGEST_CHUNK_BYTES:,} bytes")


class StoredStream:
    """One stream on one server. The braces in its key keep all its keys on one node of a cluster."""

    def __init__(self, server: Server, name: str) -> None:
        if not isinstance(name, str) or not name or not name.isprintable() or "{" in name or "}" in name:
            raise ConfigError(f"name={name!r} cannot name a stream; use some printable text without braces.")
        self.server, self.name, self.key = server, name, f"feedline:{{{name}}}"

    def __str__(self) -> str:
        return f"stream {self.name!r} at {self.server}"

    def run(self, action: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Run one action of stream.lua."""
        try:
            return self._evaluate((1, self.key, action, *arguments), timeout)
        except Refusal as refusal:
            code, _, reason = refusal.reply.partition(" ")
            if code not in _REMEDIES:
                raise
        kind, remedy = _REMEDIES[code]
        raise kind(f"Cannot {'read' if action == 'look' else 'write to'} the {self}: {reason}; {remedy}.")

    def info(self) -> StreamInfo | None:
        return parse_info(self.run("look")[0])

    def last_put_query(self, seen: StreamInfo) -> Command:
        """Return a command that asks how many chunks the writer of the latest chunk in `seen` has put by now."""
        return "HGET", f"{self.key}:{seen.origin}:puts", seen.last_writer

    def check_last_put(self, seen: StreamInfo, reply: bytes | None) -> None:
        """Raise if the reply to `last_put_query` shows that the server has lost that chunk.

        The length would not show it, since other writers may have filled the stream up again. The writer's count does,
        because the script lets no writer go on past a lost chunk.
        """
        if int(reply or 0) < seen.last_number:
            raise StreamError(
                f"The {self} no longer ends its first {seen.stop} samples as it did, so the server has lost data. "
                "Start with a new loader and no state, and run a server that may restart with appendonly yes."
            )

    def _evaluate(self, arguments: tuple[Any, ...], timeout: float | None) -> Any:
        text, sha = script()
        try:
            return self.server.call(self.key, "EVALSHA", sha, *arguments, timeout=timeout)
        except Refusal as refusal:
            if "No matching script" not in refusal.reply:
                raise
        return self.server.call(self.key, "EVAL", text, *arguments, timeout=timeout)


def stream_names(server: Server) -> list[str]:
    # A stream's other keys can match the pattern too, but only if they have a second closing brace.
    keys = [key for key in server.keys("feedline:{*}", "hash") if key.count(b"}") == 1]
    return sorted(key.decode(errors="surrogateescape")[len("feedline:{") : -1] for key in keys)


@cache
def script() -> tuple[bytes, str]:
    """Return the text of stream.lua, and the hash by which Redis knows it."""
    text = files("feedline.stream").joinpath("stream.lua").read_bytes()
    return text, hashlib.sha1(text, usedforsecurity=False).hexdigest()
