"""Holds the local files and byte ranges that are being read ahead for one batch, where their readers find them.

`runtime/local_read_ahead.py` decides whether to read ahead. Bytes are handed over once, and only within their batch,
so nothing is ever kept for a later epoch. Whoever gets none reads the file itself, and so meets any error in its turn.
"""

import contextlib
import os
import struct
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from feedline.storage.objects import StoredObject

if TYPE_CHECKING:
    from feedline._native import Catalogue, ReadPool, Reads

_WAIT_SECONDS = 0.05  # Python looks for Ctrl-C between waits.

# These are a range's start and stop, and the size and the time that its file must have.
Part = tuple[int, int, int, int]
# In place of a range, these ask for a file's stamp: alone, or with the bytes that the file had under that stamp.
STAMP: Part = (0, 0, 2**64 - 1, 0)
STAMP_AND_FILE: Part = (0, 1, 2**64 - 1, 0)

_STAMP = struct.Struct("3q")


class LocalRead(NamedTuple):
    """A whole file, or a part of one. The extension reads the fields by their position."""

    path: str
    part: Part | None = None
    # If the bytes are a JPEG, its seek points are fetched from here too.
    catalogue: "Catalogue | None" = None
    jpeg: tuple[int, int] | None = None  # If the JPEG is only some of the bytes, these are its offset and its size.


def part_of(file: StoredObject, start: int, stop: int) -> Part:
    """Describe the bytes that `Storage.read(file, start, stop)` gives of a local file."""
    return start, stop, file.size, int(file.version)


class LocalBytes:
    """The reads of one batch. `find` lists them, in the order in which they will be wanted."""

    def __init__(self, pool: "ReadPool", find: Callable[[], list[LocalRead]], closed: threading.Event) -> None:
        self._pool, self._find, self._closed = pool, find, closed
        self._lock = threading.Lock()
        self._has_started = False
        self._reads: Reads | None = None
        self._numbers: dict[tuple[str, Part | None], list[int]] = {}
        # Each thread has its own, so that it never pairs one read's stamp with another's bytes.
        self._stamps: dict[tuple[int, str], tuple[int, ...]] = {}
        self._stamped: dict[tuple[int, str], memoryview] = {}

    def start(self) -> None:
        """Queue the reads, or wait for the thread that is doing so."""
        from feedline._native import Reads

        # Reading the sample raises any error again, in its turn and with the sample's name.
        with self._lock, contextlib.suppress(Exception):
            if not self._has_started:
                self._has_started = True
                reads = self._find()
                self._reads = Reads(self._pool, reads)
                for number in reversed(range(len(reads))):
                    self._numbers.setdefault(reads[number][:2], []).append(number)

    def take(self, path: str, part: Part | None) -> memoryview | None:
        if part is None and (path, STAMP_AND_FILE) in self._numbers:
            self.stamp(path)
            return self._stamped.pop((threading.get_ident(), path), None)
        return self._take(path, part)

    def stamp(self, path: str) -> tuple[int, ...] | None:
        key = threading.get_ident(), path
        if key not in self._stamps and (data := self._take(path, STAMP_AND_FILE) or self._take(path, STAMP)):
            self._stamps[key] = _STAMP.unpack_from(data)
            if len(data) > _STAMP.size:
                self._stamped[key] = data[_STAMP.size :]
        return self._stamps.get(key)

    def _take(self, path: str, part: Part | None) -> memoryview | None:
        try:
            number = self._numbers[path, part].pop()
        except LookupError:
            return None
        assert self._reads is not None
        while isinstance(data := self._reads.take(number, _WAIT_SECONDS), bool):
            if self._closed.is_set():
                raise ConnectionAbortedError("The loader was closed while it waited for storage.")
        return None if data is None else data.data


class _CurrentBatch(threading.local):
    local: LocalBytes | None = None


_current = _CurrentBatch()


@contextlib.contextmanager
def using_local(local: LocalBytes | None) -> Iterator[None]:
    """Let `take_local` on this thread look in these bytes."""
    if local is not None:
        local.start()
    outer, _current.local = _current.local, local
    try:
        yield
    finally:
        _current.local = outer


def is_reading_ahead() -> bool:
    return _current.local is not None


def file_version(path: str) -> int | None:
    """Return a number that changes when the file is rewritten, or None if it is gone.

    It is never newer than the bytes that were read ahead along with a stamp.
    """
    if _current.local is not None and (stamp := _current.local.stamp(path)):
        return hash(stamp)
    try:
        status = os.stat(path)
    except OSError:
        return None
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def take_local(path: str, part: Part | None = None) -> memoryview | None:
    """Wait for exactly these bytes and return them, read-only, if they are being read ahead for this thread's batch."""
    return None if _current.local is None else _current.local.take(path, part)
