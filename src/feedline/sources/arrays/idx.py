"""The IDX files of MNIST and its kin, plain or gzipped."""

import gzip
import io
import math
import os
import struct
import zlib

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError

_UNSIGNED_BYTES = 0x08
_LARGEST = 1 << 30  # twice the largest of the family, EMNIST by class
_BEST_DEFLATE_RATIO = 1032
_CHUNK = 1 << 20


def read_idx(path: str, dimensions: int, count: int | None = None) -> NDArray[np.uint8]:
    """The bytes of an IDX file that must have this many dimensions and, if given, this many items."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if file.peek(2)[:2] != b"\x1f\x8b":
                return _read(file, dimensions, count, size)
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _read(unpacked, dimensions, count, size * _BEST_DEFLATE_RATIO)
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"{path!r} is not a sound IDX file: {error}; delete it and fetch it again.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path!r}: {error.strerror}; this process must be allowed to.") from error


def _read(file: io.BufferedIOBase, dimensions: int, count: int | None, most_bytes: int) -> NDArray[np.uint8]:
    magic, header = bytes([0, 0, _UNSIGNED_BYTES, dimensions]), file.read(4 + 4 * dimensions)
    if len(header) < 4 + 4 * dimensions:
        raise ValueError("it ends within its header")
    if header[:4] != magic:
        raise ValueError(f"it begins with {header[:4].hex()} instead of {magic.hex()}")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    size, claim = math.prod(shape), f"its header gives the shape {shape}"
    if not 0 < size <= _LARGEST:
        raise ValueError(f"{claim}, which is not from 1 byte to 1 GiB")
    if len(header) + size > most_bytes:
        raise ValueError(f"{claim}, and the file is too short for that")
    if count not in (None, shape[0]):
        raise ValueError(f"{claim}, and there are {count} labels")
    values = np.empty(size, np.uint8)
    for start in range(0, size, _CHUNK):
        chunk = values[start : start + _CHUNK]
        if file.readinto(chunk.data) != len(chunk):
            raise ValueError(f"{claim}, and the file is too short for that")
    if file.read(1):  # which also makes gzip check its checksum
        raise ValueError(f"{claim}, and the file goes on after that")
    return values.reshape(shape)
