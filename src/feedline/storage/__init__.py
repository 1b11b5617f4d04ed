"""Bytes from local files and object stores. Nothing here imports torch, and obstore is imported for the first URL.

    storage = Storage(storage_options, cache_bytes)     # picklable; safe on any thread and after a fork
    objects = storage.expand("s3://bucket/train-{0000..0999}.tar")
    data = storage.read(objects[0], start, stop)        # of that version, or a StorageError
    with storage.open(objects[0]) as file: ...          # seekable and buffered, for scanning
    storage.put(url, data); storage.get(url)            # small files, whole or not at all

Read-ahead. A `Reader` whose samples lie in remote objects sets `is_remote` and answers `spans(indices)` with where
their bytes lie. The loader fetches those ahead of time. `fill`, `shape_of` and `sample` just call `storage.read`, on
the thread that they were called on, for a span or any part of one: it returns what was fetched ahead for the batch,
in a worker process too, and otherwise reads directly. `spans` is called on a background thread, and may be slow.
"""

import io
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from numbers import Real
from typing import Any, BinaryIO, NamedTuple

import feedline.storage.local as local
from feedline.errors import ConfigError
from feedline.sampling.permutation import Indices
from feedline.storage.disk_cache import DiskCache
from feedline.storage.objects import StorageError, StoredObject, check_path, expand_braces, is_url, shown, tidied
from feedline.storage.prefetch import current
from feedline.storage.remote import Remote, find

__all__ = ["ByteRanges", "Storage", "StorageError", "StoredObject", "check_path", "is_url", "shown"]


Pattern = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SCAN_BYTES = 1 << 23


class Storage:
    def __init__(self, storage_options: Mapping[str, Any] | None = None, cache_bytes: float = 0) -> None:
        if isinstance(cache_bytes, bool) or not isinstance(cache_bytes, Real) or not 0 <= float(cache_bytes) < 2**63:
            raise ConfigError(f"cache_bytes={cache_bytes!r} is not a number of bytes; write it like 200e9, or use 0.")
        self._remote: Remote = Remote(storage_options)
        self._pages: DiskCache | None = DiskCache(int(cache_bytes)) if cache_bytes else None

    def expand(self, pattern: Pattern, inside: str = "*.tar") -> list[StoredObject]:
        """Lists and braces keep the order written; a glob is sorted; a folder stands for the `inside` in it.

        A name or glob that matches nothing is an error.
        """
        names = [tidied(name) for each in _listed(pattern) for name in expand_braces(each)]
        remote = find(self._remote, [name for name in names if is_url(name)], inside)
        objects = []
        for name in names:
            if not (found := remote[name] if is_url(name) else local.find(name, inside)):
                raise ConfigError(
                    f"Nothing was found at {shown(name)}; check the name, and the ends of any range. A folder stands "
                    f"for the {inside} directly in it."
                )
            objects += found
        self._adopt(objects)
        return objects

    def find(self, address: str) -> StoredObject | None:
        """The object with just this name, if there is one."""
        if is_url(address):
            found = self._remote.head(address)
            self._adopt([found] if found else [])
            return found
        return local.find(address, "")[0] if os.path.isfile(address) else None

    def read(self, source: StoredObject, start: int, stop: int) -> bytes | memoryview:
        """Exactly these bytes of this version. A memoryview is read-only."""
        if not 0 <= start <= stop <= source.size:
            raise ValueError(f"bytes {start} to {stop} are not within the {source.size} of {source.url}")
        if not source.is_remote:
            return local.read(source, start, stop)
        if start == stop:
            return b""
        if (supply := current.supply) is None:
            return self.fetch(source, start, stop)
        return supply.read(source, start, stop) or self.fetch(source, start, stop, supply.quit)

    def fetch(
        self, source: StoredObject, start: int, stop: int, quit: threading.Event | None = None
    ) -> bytes | memoryview:
        """A remote object's bytes, from the disk cache or the server. `quit` ends the retries."""
        if self._pages is None or not source.version:
            return self._remote.read(source, start, stop, quit)
        return self._pages.read(source, start, stop, partial(self._remote.read, source, quit=quit), quit)

    def open(self, source: StoredObject) -> AbstractContextManager[BinaryIO]:
        """A seekable file of this version, which reads a remote object in large pieces."""
        if not source.is_remote:
            return local.opened(source)
        return io.BufferedReader(_RemoteFile(self, source), _SCAN_BYTES)

    def get(self, address: str) -> bytes | None:
        """A small file, or None if there is none."""
        return self._remote.get(address) if is_url(address) else local.get(address)

    def put(self, address: str, data: bytes) -> None:
        """Write a small file. Others see all of it or none."""
        if is_url(address):
            self._remote.put(address, data)
        else:
            local.put(address, data)

    def _adopt(self, objects: list[StoredObject]) -> None:
        if self._pages is not None and (remote := [each for each in objects if each.is_remote]):
            self._pages.adopt(remote)


class ByteRanges(NamedTuple):
    """Where samples lie: the k-th is bytes `starts[k]` to `stops[k]` of `objects[numbers[k]]`.

    `rows[k]` is its place among the indices that were asked about. A sample may have several spans, or none.
    """

    storage: "Storage"
    objects: Sequence[StoredObject]
    rows: Indices
    numbers: Indices
    starts: Indices
    stops: Indices


class _RemoteFile(io.RawIOBase):
    def __init__(self, storage: Storage, source: StoredObject) -> None:
        self._storage, self._source, self._place = storage, source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._source.size)[whence]
        return self._place

    def readinto(self, target: Any) -> int:
        count = min(len(target), self._source.size - self._place)
        if count <= 0:
            return 0
        target[:count] = self._storage.read(self._source, self._place, self._place + count)
        self._place += count
        return count


def _listed(pattern: Any) -> list[str]:
    several = isinstance(pattern, Iterable) and not isinstance(pattern, str | bytes | Mapping)
    patterns = list(pattern) if several else [pattern]
    if not patterns or not all(isinstance(each, str | os.PathLike) and os.fspath(each) for each in patterns):
        raise ConfigError(f"This {type(pattern).__name__} names no data; pass a path or URL, or a list of them.")
    names = [os.fsdecode(each).removeprefix("file://") for each in patterns]
    for name in names:
        check_path(name)
    return sorted(names) if isinstance(pattern, set | frozenset) else names  # a set's order differs between ranks
