"""The disk cache, which keeps pages of remote objects and is shared by the processes of a node.

A page's file holds a CRC-32 for each 32 KiB of the page, and then its bytes. The checksums are seeded with the file's
name, which stands for the URL, the version and the offset. Bytes that fail their checksum count as a miss, so a page
that was only half written needs no clean-up.
"""

import contextlib
import os
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from feedline.errors import ConfigError, warn
from feedline.storage.objects import StoredObject
from feedline.util.cache import REMOTE_CACHE, REMOTE_USAGE_FILE
from feedline.util.files import locked

PAGE_BYTES = 1 << 19
_CHUNK_BYTES = 1 << 15
_HEADER_BYTES = 4 * PAGE_BYTES // _CHUNK_BYTES
_WAIT_SECONDS = 20.0  # A reader waits this long for another that is fetching the same page.
_USAGE = struct.Struct("<qd")  # The usage file holds the bytes in use, and the time when the pages were last counted.
_DISK_BLOCK, _ENTRY_BYTES, _FOLDER_BYTES = 4096, 128, 8192
_RECOUNT_SECONDS = 3600
_LOCK_SECONDS = 5.0

_Download = Callable[[int, int], bytes | memoryview]


@dataclass
class _PagePart:
    """The part of one page that a read wants. All offsets count from the start of the object."""

    name: str
    page_start: int
    page_stop: int
    start: int
    stop: int
    data: bytes | memoryview | None = None
    claim: int | None = None  # This is the descriptor of the page's file, if this read has locked it to write it.

    @property
    def to_fetch(self) -> tuple[int, int]:
        return (self.start, self.stop) if self.claim is None else (self.page_start, self.page_stop)

    def checksums(self, data: memoryview, offset: int) -> bytes:
        checksums = [
            zlib.crc32(data[start : start + _CHUNK_BYTES], zlib.crc32(f"{self.name}@{offset + start}".encode()))
            for start in range(0, len(data), _CHUNK_BYTES)
        ]
        return struct.pack(f"<{len(checksums)}I", *checksums)


class DiskCache:
    """Serves reads from cached pages, and fetches each missing page once however many processes want it."""

    def __init__(self, limit: int) -> None:
        self._folder, self._limit = REMOTE_CACHE.path(), limit
        self._ledger = DiskBudget(self._folder, limit)
        self._is_writable = True

    def adopt(self, objects: list[StoredObject]) -> None:
        """Note which pages are this dataset's own, and check that they can be cached."""
        least = _FOLDER_BYTES + _footprint(_HEADER_BYTES + min(PAGE_BYTES, max(each.size for each in objects)))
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
        self, stored: StoredObject, start: int, stop: int, fetch: _Download, quit: threading.Event | None
    ) -> bytes | memoryview:
        """Fetch a missing page whole if there is room to keep it, and otherwise only the part that is wanted."""
        key, parts = stored.key, []
        for first in range(start - start % PAGE_BYTES, stop, PAGE_BYTES):
            last = min(first + PAGE_BYTES, stored.size)
            parts.append(
                _PagePart(f"{key}-{first // PAGE_BYTES}.page", first, last, max(start, first), min(stop, last))
            )
        with contextlib.ExitStack() as claims:
            gaps: list[list[_PagePart]] = []  # Missing pages that follow each other are fetched in one request.
            for part in parts:  # All readers lock pages in this order, so they cannot deadlock.
                self._load(part)
                if part.data is None and self._is_writable:
                    self._claim(part, claims, quit)
                if part.data is None and gaps and gaps[-1][-1].page_stop == part.page_start:
                    gaps[-1].append(part)
                elif part.data is None:
                    gaps.append([part])
            for gap in gaps:
                first = gap[0].to_fetch[0]
                data = memoryview(fetch(first, gap[-1].to_fetch[1]))
                for part in gap:
                    part.data = data[part.start - first : part.stop - first]
                    if part.claim is not None:
                        self._store(part, part.claim, data[part.page_start - first : part.page_stop - first])
        return b"".join(part.data or b"" for part in parts)

    def _load(self, part: _PagePart) -> None:
        start, stop = part.start - part.page_start, part.stop - part.page_start
        first = start - start % _CHUNK_BYTES
        last = min(stop + -stop % _CHUNK_BYTES, part.page_stop - part.page_start)
        with contextlib.suppress(OSError), open(os.path.join(self._folder, part.name), "rb", 0) as file:
            data = memoryview(os.pread(file.fileno(), last - first, _HEADER_BYTES + first))
            checksums = part.checksums(data, first)
            if len(data) == last - first and checksums == os.pread(
                file.fileno(), len(checksums), 4 * first // _CHUNK_BYTES
            ):
                part.data = data[start - first : stop - first]
                os.utime(file.fileno())

    def _claim(self, part: _PagePart, claims: contextlib.ExitStack, quit: threading.Event | None) -> None:
        path, length = os.path.join(self._folder, part.name), _HEADER_BYTES + part.page_stop - part.page_start
        try:
            if not os.path.exists(path) or not os.path.getsize(path):  # Another process may be creating an empty one.
                self._ledger.create(part.name, length)
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
            claims.callback(os.close, descriptor)
            if claims.enter_context(locked(descriptor, _WAIT_SECONDS, give_up=quit.is_set if quit else None)):
                self._load(part)
                status = os.fstat(descriptor)
                is_wanted = part.data is None and status.st_nlink > 0
                if is_wanted and (status.st_size == length or self._ledger.resize(descriptor, length)):
                    part.claim = descriptor
        except FileNotFoundError:
            pass  # There was no room for the page.
        except OSError as error:
            self._give_up(error)

    def _store(self, part: _PagePart, descriptor: int, data: memoryview) -> None:
        try:
            os.pwrite(descriptor, data, _HEADER_BYTES)
            os.pwrite(descriptor, part.checksums(data, 0), 0)
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        if self._is_writable:
            self._is_writable = False
            warn(f"Nothing more is cached in {self._folder}: {error.strerror}. Lower cache_bytes, or make room.")


def _footprint(length: int) -> int:
    """Return the disk space that a file of this length takes, with its entry in the folder."""
    return -(-length // _DISK_BLOCK) * _DISK_BLOCK + _ENTRY_BYTES


class DiskBudget:
    """Keeps the cache within its limit, across processes. A page counts in full from the moment when it is created.

    The count is raised before a file appears and lowered after it has gone, so a kill can only leave it too high.

    To make room, only pages of other datasets are evicted, and only if nobody has used them since this one was opened.
    Every epoch reads every sample once, so replacing one of a dataset's pages by another would gain nothing.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._room = folder, limit - _FOLDER_BYTES
        self.own_keys: set[str] = set()
        self._opened = time.time()
        self._unused: list[str] = []  # These pages may be evicted, starting from the end.
        self._surveyed = self._full_until = 0.0

    def create(self, name: str, length: int) -> None:
        """Make an empty page of this length, if there is room and none exists."""
        if time.time() < self._full_until:
            return
        path = os.path.join(self._folder, name)
        with self._locked_usage_file() as usage_file:
            if usage_file is None or os.path.lexists(path):
                return
            used = self._make_room(usage_file, _footprint(length)) + _footprint(length)
            if used > self._room:
                self._full_until = time.time() + 1
                return
            _write_usage(usage_file, used)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", 0) as page:
                page.truncate(length)

    def trim(self) -> None:
        """Evict pages until the cache fits the limit, which may be lower than the last job's."""
        with self._locked_usage_file() as usage_file:
            if usage_file is not None:
                self._make_room(usage_file, 0)

    def resize(self, descriptor: int, length: int) -> bool:
        """Correct the length of a page's file that was left too short or too long, if there is room."""
        with self._locked_usage_file() as usage_file:
            if usage_file is None or (used := self._recount(usage_file) + _footprint(length)) > self._room:
                return False
            _write_usage(usage_file, used)
            os.ftruncate(descriptor, length)
            return True

    @contextlib.contextmanager
    def _locked_usage_file(self) -> Iterator[int | None]:
        """Give the file's descriptor, or None if its lock did not come in time."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        path = os.path.join(self._folder, REMOTE_USAGE_FILE)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(descriptor, "rb", 0), locked(descriptor, _LOCK_SECONDS) as is_held:
            yield descriptor if is_held else None

    def _make_room(self, usage_file: int, wanted: int) -> int:
        """Evict pages until `wanted` more bytes fit or none may go, and return the bytes in use."""
        data, now = os.pread(usage_file, _USAGE.size, 0), time.time()
        used, counted = _USAGE.unpack(data) if len(data) == _USAGE.size else (-1, 0)
        is_newly_full = used + wanted > self._room and now - self._surveyed > _RECOUNT_SECONDS
        if used < 0 or not 0 <= now - counted < _RECOUNT_SECONDS or is_newly_full:
            used = self._recount(usage_file)
        while used + wanted > self._room and self._unused:
            if self._unused[-1][:32] in self.own_keys and used <= self._room:
                break
            used -= self._evict(self._unused.pop())
            _write_usage(usage_file, used)
        return int(used)

    def _recount(self, usage_file: int) -> int:
        used, unused = 0, []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if REMOTE_CACHE.is_file(entry.name) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        status = entry.stat()
                        used += _footprint(status.st_size)
                        if status.st_mtime < self._opened:
                            unused.append((entry.name[:32] in self.own_keys, status.st_mtime, entry.name))
        self._unused, self._surveyed = [name for *_, name in sorted(unused, reverse=True)], time.time()
        os.pwrite(usage_file, _USAGE.pack(used, self._surveyed), 0)
        return used

    def _evict(self, name: str) -> int:
        path = os.path.join(self._folder, name)
        with contextlib.suppress(FileNotFoundError), open(path, "r+b", 0) as page, locked(page.fileno(), 0) as is_held:
            if is_held and (status := os.stat(path)).st_mtime < self._opened:
                os.unlink(path)
                return _footprint(status.st_size)
        return 0


def _write_usage(usage_file: int, used: int) -> None:
    os.pwrite(usage_file, struct.pack("<q", used), 0)
