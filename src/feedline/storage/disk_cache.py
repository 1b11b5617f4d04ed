"""The disk cache: pages of remote objects, shared by the processes of a node.

A page's file is a CRC-32 for each 32 KiB of it, then its bytes. The sums start from the file's name, which stands for
the URL, the version and the place. What fails its sum is a miss, so a page that is half written needs no clean-up.
"""

import contextlib
import fcntl
import os
import re
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from feedline.errors import ConfigError, warn
from feedline.storage.objects import StoredObject
from feedline.util.cache import cache_directory

PAGE_BYTES = 1 << 19
_CHUNK_BYTES = 1 << 15
_HEADER_BYTES = 4 * PAGE_BYTES // _CHUNK_BYTES
_WAIT_SECONDS = 20.0  # for whoever is fetching the same page

_Download = Callable[[int, int], bytes | memoryview]


@dataclass
class _Part:
    """What one read wants of one page. All places are within the object."""

    name: str
    page_start: int
    page_stop: int
    start: int
    stop: int
    data: bytes | memoryview | None = None
    claim: int | None = None  # the page's file, locked for writing

    @property
    def to_fetch(self) -> tuple[int, int]:
        return (self.start, self.stop) if self.claim is None else (self.page_start, self.page_stop)

    def sums(self, data: memoryview, offset: int) -> bytes:
        sums = [
            zlib.crc32(data[place : place + _CHUNK_BYTES], zlib.crc32(f"{self.name}@{offset + place}".encode()))
            for place in range(0, len(data), _CHUNK_BYTES)
        ]
        return struct.pack(f"<{len(sums)}I", *sums)


class DiskCache:
    def __init__(self, limit: int) -> None:
        self._folder, self._limit = os.path.join(cache_directory(), "objects-v1"), limit
        self._ledger = DiskBudget(self._folder, limit)
        self._is_writable = True

    def adopt(self, objects: list[StoredObject]) -> None:
        """Note which pages are this dataset's own, and check that they can be cached."""
        least = smallest_limit(_HEADER_BYTES + min(PAGE_BYTES, max(each.size for each in objects)))
        if self._limit < least:
            raise ConfigError(
                f"cache_bytes={self._limit} cannot hold one page of the data; use at least {least}, or 0 for no cache."
            )
        if unversioned := next((each for each in objects if not each.version), None):
            warn(f"{unversioned.url} is not cached, since its server sends neither an ETag nor Last-Modified.")
        self._ledger.own_keys.update(each.key for each in objects)
        try:
            self._ledger.trim()
        except OSError as error:
            raise ConfigError(
                f"cache_bytes needs to write to {self._folder}: {error.strerror}; set FEEDLINE_CACHE to a folder on a "
                "local disk."
            ) from None

    def read(
        self, source: StoredObject, start: int, stop: int, fetch: _Download, quit: threading.Event | None
    ) -> bytes | memoryview:
        """A missing page is fetched whole if there is room to keep it; otherwise only what is wanted of it."""
        key, parts = source.key, []
        for first in range(start - start % PAGE_BYTES, stop, PAGE_BYTES):
            last = min(first + PAGE_BYTES, source.size)
            parts.append(_Part(f"{key}-{first // PAGE_BYTES}.page", first, last, max(start, first), min(stop, last)))
        with contextlib.ExitStack() as claims:
            runs: list[list[_Part]] = []
            for part in parts:  # everyone claims in this order, so nobody waits in a ring
                self._load(part)
                if part.data is None and self._is_writable:
                    self._claim(part, claims, quit)
                if part.data is None and runs and runs[-1][-1].page_stop == part.page_start:
                    runs[-1].append(part)
                elif part.data is None:
                    runs.append([part])
            for run in runs:
                first = run[0].to_fetch[0]
                data = memoryview(fetch(first, run[-1].to_fetch[1]))
                for part in run:
                    part.data = data[part.start - first : part.stop - first]
                    if part.claim is not None:
                        self._store(part, part.claim, data[part.page_start - first : part.page_stop - first])
        return b"".join(part.data or b"" for part in parts)

    def _load(self, part: _Part) -> None:
        start, stop = part.start - part.page_start, part.stop - part.page_start
        first = start - start % _CHUNK_BYTES
        last = min(stop + -stop % _CHUNK_BYTES, part.page_stop - part.page_start)
        with contextlib.suppress(OSError), open(os.path.join(self._folder, part.name), "rb", 0) as file:
            data = memoryview(os.pread(file.fileno(), last - first, _HEADER_BYTES + first))
            sums = part.sums(data, first)
            if len(data) == last - first and sums == os.pread(file.fileno(), len(sums), 4 * first // _CHUNK_BYTES):
                part.data = data[start - first : stop - first]
                os.utime(file.fileno())

    def _claim(self, part: _Part, claims: contextlib.ExitStack, quit: threading.Event | None) -> None:
        path, length = os.path.join(self._folder, part.name), _HEADER_BYTES + part.page_stop - part.page_start
        try:
            if not os.path.exists(path) or not os.path.getsize(path):  # an empty one may be about to get its length
                self._ledger.create(part.name, length)
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
            if claims.enter_context(locked(descriptor, _WAIT_SECONDS, quit)):
                self._load(part)
                status = os.fstat(descriptor)
                is_wanted = part.data is None and status.st_nlink > 0
                if is_wanted and (status.st_size == length or self._ledger.regrow(descriptor, length)):
                    part.claim = descriptor
        except FileNotFoundError:
            pass  # there was no room
        except OSError as error:
            self._give_up(error)

    def _store(self, part: _Part, descriptor: int, data: memoryview) -> None:
        try:
            os.pwrite(descriptor, data, _HEADER_BYTES)
            os.pwrite(descriptor, part.sums(data, 0), 0)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        if self._is_writable:
            self._is_writable = False
            warn(f"Nothing more is cached in {self._folder}: {error.strerror}. Lower cache_bytes, or make room.")


_PAGE_NAME = re.compile(r"[0-9a-f]{32}-\d+\.page")  # nothing else in the folder is counted or deleted
_RECORD = struct.Struct("<qd")  # the bytes in use, and when the files were last counted
_DISK_BLOCK, _ENTRY_BYTES, _FOLDER_BYTES = 4096, 128, 8192
_RECOUNT_SECONDS = 3600
_LOCK_SECONDS = 5.0
_POLL_SECONDS = 0.003


def footprint(length: int) -> int:
    return -(-length // _DISK_BLOCK) * _DISK_BLOCK + _ENTRY_BYTES


def smallest_limit(length: int) -> int:
    return footprint(length) + _FOLDER_BYTES


@contextlib.contextmanager
def locked(descriptor: int, seconds: float, quit: threading.Event | None = None) -> Iterator[bool]:
    """Whether the lock was got in time. It closes the descriptor afterwards."""
    try:
        deadline = time.monotonic() + seconds
        while not (is_held := _try_lock(descriptor)) and time.monotonic() < deadline and not (quit and quit.is_set()):
            time.sleep(_POLL_SECONDS)
        yield is_held
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if the process has forked meanwhile
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class DiskBudget:
    """Only pages of other data make way, and only if nobody has used them since this dataset was opened.

    Every epoch reads every sample once, so replacing one of a dataset's pages by another gains nothing.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._room = folder, limit - _FOLDER_BYTES
        self.own_keys: set[str] = set()
        self._opened = time.time()
        self._unused: list[str] = []  # the next to go is last
        self._surveyed = self._full_until = 0.0

    def create(self, name: str, length: int) -> None:
        """Make an empty page of this length, if there is room and none exists."""
        if time.time() < self._full_until:
            return
        path = os.path.join(self._folder, name)
        with self._record() as record:
            if record is None or os.path.lexists(path):
                return
            used = self._make_room(record, footprint(length)) + footprint(length)
            if used > self._room:
                self._full_until = time.time() + 1
                return
            _write(record, used)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0) as page:
                page.truncate(length)

    def trim(self) -> None:
        """Come down to the limit, which may be lower than the last job's."""
        with self._record() as record:
            if record is not None:
                self._make_room(record, 0)

    def regrow(self, descriptor: int, length: int) -> bool:
        """Give a page that was left too short, or too long, its length, if there is room."""
        with self._record() as record:
            if record is None or (used := self._survey(record) + footprint(length)) > self._room:
                return False
            _write(record, used)
            os.ftruncate(descriptor, length)
            return True

    @contextlib.contextmanager
    def _record(self) -> Iterator[int | None]:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        record = os.open(os.path.join(self._folder, "ledger"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with locked(record, _LOCK_SECONDS) as is_held:
            yield record if is_held else None

    def _make_room(self, record: int, wanted: int) -> int:
        """The bytes in use afterwards."""
        data, now = os.pread(record, _RECORD.size, 0), time.time()
        used, counted = _RECORD.unpack(data) if len(data) == _RECORD.size else (-1, 0)
        is_first_squeeze = used + wanted > self._room and now - self._surveyed > _RECOUNT_SECONDS
        if used < 0 or not 0 <= now - counted < _RECOUNT_SECONDS or is_first_squeeze:
            used = self._survey(record)
        while used + wanted > self._room and self._unused:
            if self._unused[-1][:32] in self.own_keys and used <= self._room:
                break
            used -= self._evict(self._unused.pop())
            _write(record, used)
        return int(used)

    def _survey(self, record: int) -> int:
        used, unused = 0, []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if _PAGE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        used += footprint(status.st_size)
                        if status.st_mtime < self._opened:
                            unused.append((entry.name[:32] in self.own_keys, status.st_mtime, entry.name))
        self._unused, self._surveyed = [name for *_, name in sorted(unused, reverse=True)], time.time()
        os.pwrite(record, _RECORD.pack(used, self._surveyed), 0)
        return used

    def _evict(self, name: str) -> int:
        path = os.path.join(self._folder, name)
        with contextlib.suppress(FileNotFoundError), locked(os.open(path, os.O_RDWR), 0) as is_held:
            if is_held and (status := os.stat(path)).st_mtime < self._opened:
                os.unlink(path)
                return footprint(status.st_size)
        return 0


def _write(record: int, used: int) -> None:
    os.pwrite(record, struct.pack("<q", used), 0)
