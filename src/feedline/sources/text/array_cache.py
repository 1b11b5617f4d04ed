"""Keeps lengths and packings for other ranks and later runs. A failure here costs time and nothing else.

A file holds the magic line, a CRC-32 of the numbers (8 bytes), and then the numbers as int64, all little-endian.
"""

import contextlib
import mmap
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from feedline.sampling.order import Indices
from feedline.util.cache import ABANDONED_AFTER_SECONDS, LOCK_SUFFIX, PACKING_CACHE, cache_limit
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
                _make_room(path.parent, limit // _SHARE_OF_LIMIT - array.nbytes)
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


def _make_room(folder: Path, room: int) -> None:
    """Leave at most `room` bytes of arrays, and delete what killed builders left behind."""
    kept = []
    for file in folder.iterdir():
        with contextlib.suppress(OSError):
            status = file.lstat()
            if PACKING_CACHE.is_file(file.name) and file.suffix != LOCK_SUFFIX:
                kept.append((status.st_mtime_ns, status.st_size, file))
            elif PACKING_CACHE.is_draft(file.name) and status.st_mtime < time.time() - ABANDONED_AFTER_SECONDS:
                file.unlink()
    for count, (_, size, file) in enumerate(sorted(kept, reverse=True), 1):
        room -= size
        if room < 0 or count >= _MOST_FILES:
            remove(file)
