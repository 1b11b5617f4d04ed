"""Keeps the disk cache within its limit, across processes. A page counts in full from the moment that it is created.

The count is raised before a file appears and lowered after it has gone, so a kill can only leave it too high.
"""

import contextlib
import fcntl
import os
import re
import struct
import threading
import time
from collections.abc import Iterator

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


class Ledger:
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
