"""Reads bytes from local files and object stores. Nothing here imports torch, and the first URL imports obstore.

    storage = Storage(storage_options, cache_bytes)
    objects = storage.expand("s3://bucket/train-{0000..0999}.tar")
    data = storage.read(objects[0], start, stop)

A reader whose samples lie in remote objects describes them as `ByteRanges`, and `runtime/read_ahead.py` fetches those
ahead of time. The reader itself just calls `Storage.read`, on the thread that it was called on, for a range or any part
of one. It gets the bytes that were prefetched for the batch, in a worker process too. Other bytes are read directly.
"""

import io
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from numbers import Real
from typing import Any, BinaryIO, NamedTuple

from feedline.errors import ConfigError
from feedline.sampling.permutation import Indices
from feedline.storage.disk_cache import DiskCache
from feedline.storage.finding import find_objects
from feedline.storage.local import find_files, open_file, read_file, read_range, write_file
from feedline.storage.objects import (
    StorageError,
    StoredObject,
    check_path,
    collapse_slashes,
    expand_braces,
    is_url,
    shown,
)
from feedline.storage.prefetch import current
from feedline.storage.remote import Remote

__all__ = ["ByteRanges", "Storage", "StorageError", "StoredObject", "check_path", "is_url", "shown"]


Pattern = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SCAN_BYTES = 1 << 23


class Storage:
    """The one way to reach stored bytes. It can be pickled, and it is safe on any thread and after a fork."""

    def __init__(self, storage_options: Mapping[str, Any] | None = None, cache_bytes: float = 0) -> None:
        if isinstance(cache_bytes, bool) or not isinstance(cache_bytes, Real) or not 0 <= float(cache_bytes) < 2**63:
            raise ConfigError(f"cache_bytes={cache_bytes!r} is not a number of bytes; write it like 200e9, or use 0.")
        self._remote: Remote = Remote(storage_options)
        self._pages: DiskCache | None = DiskCache(int(cache_bytes)) if cache_bytes else None

    def expand(self, pattern: Pattern, inside: str = "*.tar") -> list[StoredObject]:
        """Return the objects that a pattern names. A name or glob that matches nothing is an error.

        Lists and braces keep their order, and a glob's matches are sorted. A folder stands for the glob `inside` in it.
        """
        names = [collapse_slashes(name) for each in _as_names(pattern) for name in expand_braces(each)]
        remote = find_objects(self._remote, [name for name in names if is_url(name)], inside)
        objects = []
        for name in names:
            if not (found := remote[name] if is_url(name) else _find_local(name, inside)):
                raise ConfigError(
                    f"Nothing was found at {shown(name)}; check the name, and the ends of any range. A folder stands "
                    f"for the {inside} directly in it."
                )
            objects += found
        self._adopt(objects)
        return objects

    def find(self, address: str) -> StoredObject | None:
        """Return the object with exactly this name, if there is one."""
        if is_url(address):
            found = self._remote.head(address)
            self._adopt([found] if found else [])
            return found
        return find_files(address, "")[0] if os.path.isfile(address) else None

    def read(self, stored: StoredObject, start: int, stop: int) -> bytes | memoryview:
        """Return these bytes of this version of the object, or raise StorageError. A memoryview is read-only."""
        if not 0 <= start <= stop <= stored.size:
            raise ValueError(f"bytes {start} to {stop} are not within the {stored.size} of {stored.url}")
        if not stored.is_remote:
            return read_range(stored, start, stop)
        if start == stop:
            return b""
        if (prefetched := current.prefetched) is None:
            return self.fetch(stored, start, stop)
        return prefetched.read(stored, start, stop) or self.fetch(stored, start, stop, prefetched.quit)

    def fetch(
        self, stored: StoredObject, start: int, stop: int, quit: threading.Event | None = None
    ) -> bytes | memoryview:
        """Return a remote object's bytes from the disk cache or the server. Setting `quit` ends the retries."""
        if self._pages is None or not stored.version:
            return self._remote.read(stored, start, stop, quit)
        return self._pages.read(stored, start, stop, partial(self._remote.read, stored, quit=quit), quit)

    def open(self, stored: StoredObject) -> AbstractContextManager[BinaryIO]:
        """Open this version as a seekable file. A remote object is read in large pieces, which suits a scan."""
        if not stored.is_remote:
            return open_file(stored)
        return io.BufferedReader(_RemoteFile(self, stored), _SCAN_BYTES)

    def get(self, address: str) -> bytes | None:
        """Return the whole of a small file, or None if it does not exist."""
        return self._remote.get(address) if is_url(address) else read_file(address)

    def put(self, address: str, data: bytes) -> None:
        """Write a small file. Other readers see either all of it or none of it."""
        if is_url(address):
            self._remote.put(address, data)
        else:
            write_file(address, data)

    def _adopt(self, objects: list[StoredObject]) -> None:
        if self._pages is not None and (remote := [each for each in objects if each.is_remote]):
            self._pages.adopt(remote)


class ByteRanges(NamedTuple):
    """Where some samples are stored. Range k is the bytes from `starts[k]` to `stops[k]` of `objects[numbers[k]]`.

    It belongs to the sample at `rows[k]` among those that were asked about. A sample may have several ranges, or none.
    If samples must be decoded to the disk before they can be read, `prepare(quit)` does so, and each takes about
    `prepared_bytes` there.
    """

    storage: Storage
    objects: Sequence[StoredObject]
    rows: Indices
    numbers: Indices
    starts: Indices
    stops: Indices
    prepare: Callable[[threading.Event], None] | None = None
    prepared_bytes: int = 0


class _RemoteFile(io.RawIOBase):
    def __init__(self, storage: Storage, stored: StoredObject) -> None:
        self._storage, self._stored, self._offset = storage, stored, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._stored.size)[whence]
        return self._offset

    def readinto(self, target: Any) -> int:
        count = min(len(target), self._stored.size - self._offset)
        if count <= 0:
            return 0
        target[:count] = self._storage.read(self._stored, self._offset, self._offset + count)
        self._offset += count
        return count


def _find_local(name: str, inside: str) -> list[StoredObject]:
    if not os.path.isdir(os.path.expanduser(name)):
        return find_files(name, inside)
    return sorted(
        (file for each in expand_braces(inside) for file in find_files(name, each)), key=lambda file: file.url
    )


def _as_names(pattern: Any) -> list[str]:
    several = isinstance(pattern, Iterable) and not isinstance(pattern, str | bytes | Mapping)
    patterns = list(pattern) if several else [pattern]
    if not patterns or not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in patterns):
        raise ConfigError(f"This {type(pattern).__name__} names no data; pass a path or URL, or a list of them.")
    names = [os.fsdecode(each).removeprefix("file://") for each in patterns]
    for name in names:
        check_path(name)
    return sorted(names) if isinstance(pattern, set | frozenset) else names  # A set's order differs between ranks.
