"""Keeps lengths and packings for other ranks and later runs. A failure here costs time and nothing else.

A file holds the magic line, a CRC-32 of the numbers (8 bytes), and then the numbers as int64, all little-endian.
"""

import contextlib
import mmap
import os
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from feedline.sampling.order import Indices
from feedline.util.cache import LOCK_SUFFIX, PACKING_CACHE, cache_limit, make_room
from feedline.util.files import atomic_write, building, remove

_MAGIC = b"feedline ints 1\n"
_START = len(_MAGIC) + 8
_SHARE_OF_LIMIT = 4
_MOST_FILES = 4096


def cached_array(name: str, build: Callable[[], Indices]) -> Indices:
    """Return the array that is kept as `name`. If there is none, one process builds it while the others wait."""
    path = Path(PACKING_CACHE.path(), name)
    if (array := _load(path)) is not None:
        return array
    if not (limit := cache_limit()):
        return build()
    with building(str(path.with_suffix(LOCK_SUFFIX))):
        if (array := _load(path)) is not None:
            return array
        array = np.ascontiguousarray(build(), "<i8")
        if array.nbytes <= limit:
            with contextlib.suppress(OSError):
                make_room(PACKING_CACHE, str(path.parent), limit // _SHARE_OF_LIMIT - array.nbytes, _MOST_FILES)
                with atomic_write(path) as file:
                    file.writelines([_header(array), array.data])
    return array


def forget(name: str) -> None:
    remove(Path(PACKING_CACHE.path(), name))


def _header(array: Indices) -> bytes:
    return _MAGIC + zlib.crc32(array.data).to_bytes(8, "little")


def _load(path: Path) -> Indices | None:
    """Map the file, so that the ranks of a node share one copy. A damaged file counts as none."""
    try:
        with open(path, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        array: Indices = np.frombuffer(mapped, "<i8", offset=_START)
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The least recently used file is the first to be deleted.
    return array if mapped[:_START] == _header(array) else None
