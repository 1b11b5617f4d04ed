"""The one format of what is cached about Parquet files: pieces of bytes, each of which can be read and checked alone.

docs/internals/index-formats.md describes it. A file that is missing, damaged or of another version counts as none.
"""

import contextlib
import os
import struct
import time
import zlib
from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np

from feedline.sampling.permutation import Indices
from feedline.storage import StorageError
from feedline.util.files import atomic_write

_MAGIC = b"feedline parquet 1\n"
_END = struct.Struct(f"<QI{len(_MAGIC)}s")  # These are the number of pieces, the table's checksum and the magic line.
_ENTRY_BYTES = 24
_SUMMED_FROM, _HEAD_BYTES = 1 << 15, 1 << 11
_TOUCH_SECONDS = 0.05

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def write_pieces(path: str, pieces: Iterable[tuple[int, bytes]]) -> int:
    """Write pieces, each of which holds some number of rows, and return the file's size."""
    seed, entries = _seed(path), [0, 0, 0]
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with atomic_write(path) as file:
            for rows, piece in pieces:
                entries += entries[-3] + rows, entries[-2] + file.write(piece), _checksum(piece, seed)
            table = np.array(entries, "<i8").reshape(-1, 3).T.tobytes()
            file.write(table + _END.pack(len(entries) // 3 - 1, zlib.crc32(table, seed), _MAGIC))
            return file.tell()
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}; make room, or move the cache with FEEDLINE_CACHE."
        ) from error


class Pieces:
    """A file's table. Piece k holds the rows from `rows[k]` to `rows[k + 1]`. No descriptor is kept open."""

    def __init__(self, path: str, table: Indices) -> None:
        self.path, self.nbytes, self._seed = path, table.nbytes, _seed(path)
        self.rows, self._offsets, self._checksums = table
        self._touched = 0.0

    @staticmethod
    def load(path: str) -> "Pieces | None":
        try:
            with open(path, "rb", buffering=0) as file:
                end = file.seek(-_END.size, os.SEEK_END)
                count, checksum, magic = _END.unpack(file.read(_END.size))
                if magic != _MAGIC or (length := _ENTRY_BYTES * (count + 1)) > end:
                    return None
                data = os.pread(file.fileno(), length, end - length)
        except (OSError, struct.error):
            return None
        if zlib.crc32(data, _seed(path)) != checksum:
            return None
        table = np.frombuffer(data, "<i8").reshape(3, -1)
        is_sound = not table[:2, 0].any() and (table[:2, 1:] >= table[:2, :-1]).all() and table[1, -1] == end - length
        return Pieces(path, table) if is_sound else None

    def __len__(self) -> int:
        return len(self.rows) - 1

    def read(self, number: int) -> bytes | None:
        """Return a piece, or None if the file has been deleted, replaced or damaged."""
        start, stop = self._offsets[number : number + 2].tolist()
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                data = os.pread(descriptor, stop - start, start)
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return data if _checksum(data, self._seed) == self._checksums[number + 1] else None

    def touch(self) -> None:
        """Mark the file as used, since the least recently used one is the first to be deleted."""
        if (now := time.monotonic()) - self._touched > _TOUCH_SECONDS:
            self._touched = now
            with contextlib.suppress(OSError):
                os.utime(self.path)


def read_whole(path: str) -> list[bytes] | None:
    """Return all pieces of a small file, if all are sound."""
    if (pieces := Pieces.load(path)) is None:
        return None
    found = [piece for number in range(len(pieces)) if (piece := pieces.read(number)) is not None]
    return found if len(found) == len(pieces) else None


def _checksum(piece: bytes, seed: int) -> int:
    """A CRC of a whole photo would cost a sixth of its decoding, so the middle of a long piece is only added up."""
    data = memoryview(piece)
    if len(data) <= _SUMMED_FROM:
        return zlib.crc32(data, seed)
    words = np.frombuffer(data, "<u8", len(data) // 8)
    return zlib.crc32(b"".join([data[:_HEAD_BYTES], int(words.sum()).to_bytes(8, "little"), data[-8:]]), seed)


def _seed(path: str) -> int:
    """Checksums begin with the file's name, so that no file can pass for another."""
    return zlib.crc32(os.fsencode(os.path.basename(path)))


class Recent(Generic[_Key, _Value]):
    """Keeps values in memory until they add up to `limit` bytes, and then starts afresh. It needs no lock."""

    def __init__(self, limit: int) -> None:
        self._limit, self._bytes = limit, 0
        self._values: dict[_Key, _Value] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Recent, (self._limit,)

    def get(self, key: _Key) -> _Value | None:
        return self._values.get(key)

    def put(self, key: _Key, value: _Value, nbytes: int) -> _Value:
        if self._bytes > self._limit:
            self._values, self._bytes = {}, 0
        self._values[key] = value
        self._bytes += nbytes + 1024  # This stands for the objects around the bytes.
        return value
