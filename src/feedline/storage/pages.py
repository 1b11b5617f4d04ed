"""The disk cache: pages of remote objects, shared by the processes of a node.

A page's file is a CRC-32 for each 32 KiB of it, then its bytes. The sums start from the file's name, which stands for
the URL, the version and the place. What fails its sum is a miss, so a page that is half written needs no clean-up.
"""

import contextlib
import os
import struct
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from feedline.errors import ConfigError, warn
from feedline.storage.ledger import Ledger, locked, smallest_limit
from feedline.storage.objects import Object
from feedline.util.cache import cache_directory

PAGE_BYTES = 1 << 19
_CHUNK_BYTES = 1 << 15
_HEADER_BYTES = 4 * PAGE_BYTES // _CHUNK_BYTES
_WAIT_SECONDS = 20.0  # for whoever is fetching the same page

Fetch = Callable[[int, int], bytes | memoryview]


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


class Pages:
    def __init__(self, limit: int) -> None:
        self._folder, self._limit = os.path.join(cache_directory(), "objects-v1"), limit
        self._ledger = Ledger(self._folder, limit)
        self._is_writable = True

    def adopt(self, objects: list[Object]) -> None:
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
        self, source: Object, start: int, stop: int, fetch: Fetch, quit: threading.Event | None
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
