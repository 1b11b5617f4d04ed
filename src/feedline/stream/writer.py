"""Writes a stream: `StreamWriter`, and the encoding of its chunks and metadata. Nothing here imports torch."""

import json
import os
import secrets
import sys
import threading
import time
from collections.abc import Mapping, MutableSequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError, StreamError, whole_number
from feedline.stream.server import Server, check_timeout
from feedline.stream.wire_format import DTYPES, LARGEST_CHUNK_BYTES, FieldType, StoredStream


class _Producer:
    """One writer, as the server knows it. The server stores each numbered chunk once, so a retry is harmless."""

    def __init__(self) -> None:
        self.pid, self.lock, self.name = os.getpid(), threading.Lock(), secrets.token_hex(8)
        self.number = 0  # The server is known to have used up the numbers up to this one.
        self.is_in_doubt = False  # The next number was sent, and its chunk may or may not have been stored.


class StreamWriter:
    """Appends samples to the stream `name`, which it creates if need be. docs/reference/streams.md has every argument.

    Leaving a `with` block only disconnects; the stream ends once `writers` writers have called `finish`. A copy in
    another process, forked or pickled, is a writer of its own.
    """

    _producer: _Producer | None = None

    def __init__(
        self,
        url: str,
        name: str,
        *,
        writers: int = 1,
        max_samples: int | None = None,
        when_full: Literal["wait", "drop"] = "wait",
        metadata: Mapping[str, Any] | None = None,
        timeout: float | None = 600,
    ) -> None:
        if when_full not in ("wait", "drop"):
            raise ConfigError(f'when_full={when_full!r} is not a way to make room; use "wait" or "drop".')
        bound = 0 if max_samples is None else whole_number("max_samples", max_samples, 1)
        settings = whole_number("writers", writers, 1), bound, when_full, _encode_metadata(metadata)
        self._home = StoredStream(Server(url, timeout=check_timeout(timeout)), name)  # Pickles hold this name.
        self._origin: bytes = self._home.run("open", *settings)
        self._producer = _Producer()

    def put(self, /, **arrays: Any) -> None:
        """Append a chunk of arrays or tensors whose axis 0 counts the samples. It appears whole, and exactly once."""
        count, parts = encode_chunk(arrays)
        producer, stream = self._own_producer(), self._home
        sender = self._origin, producer.name
        with producer.lock:
            if producer.is_in_doubt:
                # A put that failed may yet be stored. Its number is used up, or this chunk would pass for its retry.
                stream.run("pass", *sender, producer.number + 1)
                producer.number += 1
            deadline = time.monotonic() + stream.server.timeout
            producer.is_in_doubt = True
            while (reply := stream.run("put", *sender, producer.number + 1, count, *parts))[0] != b"OK":
                if (left := deadline - time.monotonic()) <= 0:
                    raise self._no_room(count, reply[2].decode())
                stream.server.wait_for_entry(f"{stream.key}:room", reply[1], left)
            producer.number += 1
            producer.is_in_doubt = False

    def finish(self) -> None:
        """Say that this writer is done. Calling it again does nothing."""
        producer = self._own_producer()
        with producer.lock:
            self._home.run("finish", self._origin, producer.name, producer.number)

    @property
    def dropped(self) -> int:
        """Return how many of the stream's samples `when_full="drop"` has discarded so far."""
        info = self._home.info()
        return 0 if info is None else info.dropped

    def close(self) -> None:
        """Disconnect, without ending the stream."""
        self._home.server.close()

    def __enter__(self) -> "StreamWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"StreamWriter({str(self._home.server)!r}, {self._home.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_producer": None}

    def _own_producer(self) -> _Producer:
        if self._producer is None or self._producer.pid != os.getpid():
            self._producer = _Producer()
        return self._producer

    def _no_room(self, count: int, reader: str) -> StreamError:
        cause = f"reader {reader!r} still needs the oldest" if reader else "no reader has used the oldest"
        return StreamError(
            f"Timed out after {self._home.server.timeout:g} s waiting for room for {count} samples in the "
            f'{self._home}: it is full, and {cause}. Read it with mode="once" or a window well below max_samples, '
            'or raise timeout=; with when_full="drop" writers wait only for mode="once".'
        )


def encode_chunk(arrays: Mapping[str, Any]) -> tuple[int, list[str | memoryview]]:
    """Return the number of samples, and a list of each field's declaration followed by its bytes."""
    if not arrays:
        raise ConfigError("put() has no arrays; name one or more, as in put(samples=x, targets=y).")
    fields = {name: _checked_field(name, value) for name, value in arrays.items()}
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
        parts += kind.declaration(name), flat.view(np.uint8).data
    return max(counts.values()), parts


def _checked_field(name: str, value: Any) -> tuple[FieldType, NDArray[Any]]:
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
    torch = sys.modules.get("torch")  # A caller who has a tensor has already imported torch.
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


def _encode_metadata(metadata: Mapping[str, Any] | None) -> str:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise ConfigError(f"metadata={metadata!r} is not a mapping; pass a dict such as {{'num_classes': 10}}.")
    try:
        return json.dumps(dict(metadata or {}), sort_keys=True, allow_nan=False, default=_as_json_value)
    except (AttributeError, TypeError, ValueError):
        raise ConfigError(
            f"metadata={metadata!r} cannot be written as JSON; use strings, finite numbers, arrays, lists and dicts."
        ) from None


def _as_json_value(value: Any) -> Any:
    """Convert a config's containers, and NumPy's and torch's values, which `json` does not know."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, MutableSequence) else value.tolist()
