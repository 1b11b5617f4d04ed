"""Reads the indexes that other tools write beside token files. Each says where a file's documents begin and end.

Opening an index reads a fixed amount of it. Every part is checked when it is read.
"""

import csv
import gzip
import io
import json
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.sampling.permutation import Indices
from feedline.storage import Storage, StoredObject

MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHECKED_AT_OPEN = 256  # These last documents show whether the index and its file end together.
_SMALL_FILE_BYTES = 1 << 16


def damaged(file: StoredObject, problem: str) -> ConfigError:
    return ConfigError(f"{file.url} {problem}; copy or write the data again.")


def integer_dtype(name: Any) -> np.dtype[Any] | None:
    """Return the NumPy dtype of this name, if it is one of whole numbers."""
    try:
        dtype: np.dtype[Any] = np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        return None
    return dtype if dtype.kind in "iu" and dtype.fields is None else None


@dataclass
class DocumentIndex:
    """An index of which any part can be read by itself."""

    storage: Storage
    stored: StoredObject
    data: StoredObject
    dtype: np.dtype[Any]
    count: int

    def bounds(self, start: int, stop: int) -> Indices:
        """Return the token at which each of these documents starts, and then the one at which the last ends."""
        bounds, (tokens, rest) = self._bounds(start, stop), divmod(self.data.size, self.dtype.itemsize)
        if bounds[0] < 0 or (start == 0 and bounds[0]) or (bounds[1:] < bounds[:-1]).any():
            raise self._disorder(start, stop)
        if rest or bounds[-1] > tokens or (stop == self.count and bounds[-1] != tokens):
            raise disagreement(self.data, self.stored, int(bounds[-1]), self.dtype)
        return bounds

    def check_end(self) -> None:
        self.bounds(max(0, self.count - _CHECKED_AT_OPEN), self.count)

    def _bounds(self, start: int, stop: int) -> Indices:
        raise NotImplementedError

    def _array(self, offset: int, dtype: Any, start: int, stop: int) -> Indices:
        width = np.dtype(dtype).itemsize
        data = self.storage.read(self.stored, offset + start * width, offset + stop * width)
        return np.frombuffer(data, dtype).astype(np.int64)

    def _joined(self, starts: Indices, lengths: Indices, start: int, stop: int) -> Indices:
        """Turn starts and lengths into bounds. One more start may be given, which the last length must lead to."""
        bounds = np.zeros(len(lengths) + 1, np.int64)
        bounds[:1], bounds[1:] = starts[0] if len(starts) else 0, starts[: len(lengths)] + lengths
        if (lengths < 0).any() or (bounds[: len(starts)] != starts).any():
            raise self._disorder(start, stop)
        return bounds

    def _disorder(self, start: int, stop: int) -> ConfigError:
        return damaged(
            self.stored, f"is damaged: documents {start:,} to {stop:,} do not lie end to end in {self.data.url}"
        )


def disagreement(data: StoredObject, index: StoredObject, tokens: int, dtype: np.dtype[Any]) -> ConfigError:
    size = tokens * dtype.itemsize
    verdict = "is cut short, or is not the file of" if data.size < size else "disagrees with"
    return damaged(
        data, f"{verdict} {index.url}: it has {data.size:,} bytes, and {tokens:,} {dtype.name} tokens take {size:,}"
    )


@dataclass
class MegatronIndex(DocumentIndex):
    """A document is a run of sequences. There is one sequence in each, unless sentences were split."""

    sequences: int
    has_runs: bool  # A writer that never ended a document leaves sequences alone, and each counts as a document.

    @staticmethod
    def open(storage: Storage, stored: StoredObject, data: StoredObject, head: bytes) -> "MegatronIndex":
        if len(head) < _MEGATRON_HEADER.size:
            raise damaged(stored, f"is cut short: it has {stored.size} bytes, which is less than a header")
        _, version, code, sequences, edges = _MEGATRON_HEADER.unpack_from(head)
        if version != 1:
            raise ConfigError(f"{stored.url} is a Megatron index of version {version}; only version 1 can be read.")
        if code not in _MEGATRON_DTYPES:
            raise ConfigError(f"{stored.url} has dtype code {code}, which is not whole numbers; pass files of tokens.")
        size = _MEGATRON_HEADER.size + 12 * sequences + 8 * edges
        if stored.size not in (size, size + sequences):  # A multimodal index has one more byte for each sequence.
            raise damaged(stored, f"is cut short or damaged: it has {stored.size:,} bytes, and should have {size:,}")
        count = edges - 1 if edges > 1 else sequences
        return MegatronIndex(storage, stored, data, np.dtype(_MEGATRON_DTYPES[code]), count, sequences, edges > 1)

    def _bounds(self, start: int, stop: int) -> Indices:
        lengths_at, total = _MEGATRON_HEADER.size, self.sequences
        runs = (
            self._array(lengths_at + 12 * total, "<i8", start, stop + 1)
            if self.has_runs
            else np.arange(start, stop + 1)
        )
        first, last = int(runs[0]), int(runs[-1])
        if first < 0 or last > total or (runs[1:] < runs[:-1]).any() or (stop == self.count and last != total):
            raise self._disorder(start, stop)
        first = max(first - 1, 0)  # Empty documents at the end have no sequence of their own to start at.
        lengths = self._array(lengths_at, "<i4", first, last)
        offsets = self._array(lengths_at + 4 * total, "<i8", first, min(last + 1, total))
        starts, rests = np.divmod(offsets, self.dtype.itemsize)
        if rests.any():
            raise self._disorder(start, stop)
        bounds: Indices = self._joined(starts, lengths, start, stop)[runs - first]
        return bounds


@dataclass
class ScalingIndex(DocumentIndex):
    """It holds a start and a length for each document, and a JSON file gives the dtypes."""

    index_dtype: np.dtype[Any]

    @staticmethod
    def open(storage: Storage, stored: StoredObject, data: StoredObject, meta: StoredObject) -> "ScalingIndex":
        try:
            settings = {"dtype": "int32", "index_dtype": "int64"} | json.loads(_small_file(storage, meta))
        except (ValueError, TypeError, RecursionError):
            raise damaged(meta, "is not a JSON object") from None
        names, count = (settings["dtype"], settings["index_dtype"]), settings.get("document_count")
        dtype, index_dtype = (integer_dtype(name) if isinstance(name, str) else None for name in names)
        if dtype is None or index_dtype is None or type(count) is not int:
            raise damaged(meta, "needs a whole number as document_count, and integer types as dtype and index_dtype")
        if stored.size != (size := 2 * count * index_dtype.itemsize):
            raise damaged(stored, f"disagrees with {meta.url}: it has {stored.size:,} bytes, and should have {size:,}")
        return ScalingIndex(storage, stored, data, dtype, count, index_dtype)

    def _bounds(self, start: int, stop: int) -> Indices:
        pairs = self._array(0, self.index_dtype, 2 * start, 2 * min(stop + 1, self.count))
        return self._joined(pairs[::2], pairs[1::2][: stop - start], start, stop)


@dataclass
class DatatroveIndex(DocumentIndex):
    """It holds the end of each document."""

    @staticmethod
    def open(
        storage: Storage, stored: StoredObject, data: StoredObject, known: np.dtype[Any] | None
    ) -> "DatatroveIndex":
        """Unless the dtype is `known`, it follows from the file's size and the count of tokens."""
        if stored.size % 8:
            raise damaged(stored, f"is cut short: its {stored.size:,} bytes are not a whole number of entries")
        tokens = int.from_bytes(storage.read(stored, max(stored.size - 8, 0), stored.size), "little")
        dtype = known if known is not None else np.dtype("<u4" if data.size > 2 * tokens else "<u2")
        return DatatroveIndex(storage, stored, data, dtype, stored.size // 8)

    def _bounds(self, start: int, stop: int) -> Indices:
        ends = self._array(0, "<i8", max(start - 1, 0), stop)
        return ends if start else np.concatenate([np.zeros(1, np.int64), ends])


def datatrove_dtype(storage: Storage, metadata: StoredObject, data: StoredObject) -> np.dtype[Any] | None:
    """Read a `.metadata` file, and check the size of the tokens against it. Old ones give only the count."""
    lines = [*_small_file(storage, metadata).splitlines(), b"", b""]
    _, bar, width = lines[0].strip().rpartition(b"|")
    if not (count := lines[1].strip()).isdigit() or len(count) > 19 or (bar and width not in (b"2", b"4")):
        raise damaged(metadata, "does not have a tokenizer and a width on its first line, and a count on its second")
    dtype = np.dtype("<u4" if (width == b"4" if bar else data.size > 2 * int(count)) else "<u2")
    if data.size != int(count) * dtype.itemsize:
        raise disagreement(data, metadata, int(count), dtype)
    return dtype


def table_bounds(storage: Storage, table: StoredObject, data: StoredObject, dtype: np.dtype[Any]) -> Indices:
    """Read the whole of an OLMo `.csv.gz`, whose rows begin with a document's start and end."""
    try:
        with storage.open(table) as file, gzip.open(file) as unpacked:
            rows = csv.reader(io.TextIOWrapper(unpacked, "utf-8-sig", "replace", newline=""))
            pairs: NDArray[Any] = np.fromiter(((int(row[0]), int(row[1])) for row in rows if row), (np.int64, 2))
    except (gzip.BadGzipFile, zlib.error, EOFError, csv.Error, ValueError, IndexError, OverflowError):
        raise damaged(table, "is cut short, or is not a gzipped table of starts and ends") from None
    bounds = np.concatenate([np.zeros(1, np.int64), pairs[:, 1]])
    if (pairs[:, 0] != bounds[:-1]).any() or (bounds[1:] < bounds[:-1]).any():
        raise damaged(table, f"is damaged: its documents do not lie end to end in {data.url}")
    if int(bounds[-1]) * dtype.itemsize != data.size:
        raise disagreement(data, table, int(bounds[-1]), dtype)
    return bounds


def _small_file(storage: Storage, stored: StoredObject) -> bytes:
    return bytes(storage.read(stored, 0, min(stored.size, _SMALL_FILE_BYTES)))
