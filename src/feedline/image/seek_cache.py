"""Keeps the seek indexes of a data set's JPEGs on disk, for later epochs, later runs and other ranks.

A JPEG's entry lists the points at which decoding can begin, so that a crop skips the rest. New entries wait in the
native `Catalogue` until they are published together as a pack, which is a file that never changes afterwards.
"""

import atexit
import contextlib
import hashlib
import multiprocessing.util
import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from feedline.errors import ConfigError
from feedline.image.extension import native_missing
from feedline.util.cache import ABANDONED_AFTER_SECONDS, SEEK_CACHE, cache_directory, cache_limit
from feedline.util.files import atomic_write, remove

if TYPE_CHECKING:
    from feedline._native import Catalogue

_DISK_RESERVE_BYTES = 2**30
_PUBLISH_AT_BYTES = 4 * 2**20
_PACK_HEADER_BYTES = 24
_SECONDS_BETWEEN_REFRESHES = 2.0
_SECONDS_BETWEEN_RETRIES = 60.0
_SECONDS_TO_WAIT_AT_EXIT = 5.0

# A forked child gets stores of its own. It never touches its parent's, which a thread may have been using at the fork.
_stores: dict[tuple[int, str, str, bool], "SeekStore"] = {}


class SeekStore:
    """Holds the seek indexes of one namespace, which is usually a data set's folder.

    Whatever goes wrong here costs speed and nothing else, so no method raises.
    """

    def __init__(self, cache: str, namespace: str) -> None:
        self._catalogue: Catalogue | None = None
        if native_missing() is None:
            from feedline import _native

            self._catalogue = _native.Catalogue()
        self._process = os.getpid()
        self._folder = _PackFolder(cache, namespace)
        self._forbidden = "the cache is inside the data folder" if _is_inside(cache, namespace) else None
        self.obstacle = self._forbidden  # This says why some entries are not being kept, if that is so.
        self._lock = threading.Lock()
        self._seen: set[str] = set()
        self._misses_at_refresh = 0
        self._refresh_after = 0.0
        self._retry_after = 0.0

    @staticmethod
    def of(namespace: str) -> "SeekStore":
        """Return this process's store for `namespace` in the current cache directory."""
        try:
            cache = cache_directory()
        except OSError:  # The path is relative, and the working directory is gone.
            cache = os.devnull
        key = (os.getpid(), cache, namespace, native_missing() is None)
        if key not in _stores:
            _stores.setdefault(key, SeekStore(cache, namespace))
            # A forked worker runs multiprocessing's finalizers when it ends, but not atexit's handlers.
            multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)
        return _stores[key]

    @property
    def hits(self) -> int:
        """Count the decodes in this process that found their file's entry."""
        return self._catalogue.hits if self._catalogue else 0

    @property
    def misses(self) -> int:
        """Count the decodes in this process that had to build their file's entry."""
        return self._catalogue.misses if self._catalogue else 0

    def refresh(self) -> None:
        """Pick up packs that other ranks or runs published."""
        if catalogue := self._own_catalogue():
            with self._lock:
                self._load_new_packs(catalogue)

    def flush(self, timeout: float = -1) -> None:
        """Publish what is pending, unless another thread keeps the store busy for `timeout` seconds."""
        catalogue = self._own_catalogue()
        if catalogue and catalogue.pending_bytes and self._lock.acquire(timeout=timeout):
            try:
                self._publish(catalogue)
            finally:
                self._lock.release()

    def describe(self) -> str:
        catalogue = self._own_catalogue()
        if catalogue is None:
            return "not kept without the native extension"
        self.catalogue()
        text = f"{catalogue.published_count:,} entries in {self._folder.path}"
        if catalogue.pending_bytes:
            text += f", {catalogue.pending_count:,} in memory"
        return f"{text}; not recording: {self.obstacle}" if self.obstacle else text

    def catalogue(self) -> "Catalogue | None":
        """Return the catalogue that the decoder reads from and records into. The first call loads the packs."""
        if not self._refresh_after:
            self.refresh()
        return self._own_catalogue()

    def record(self, data: bytes) -> bytes:
        """Record a file's entry ahead of time, and return it. It is empty for a file that gets none."""
        catalogue = self.catalogue()
        entry = catalogue.entry_for(data) if catalogue else b""
        if catalogue and catalogue.pending_bytes >= _PUBLISH_AT_BYTES and time.monotonic() >= self._retry_after:
            self.flush()  # This waits for the lock, because new entries are dropped while too many are pending.
        return entry

    def sync_if_due(self) -> None:
        """Publish or refresh if that is due. Decoding threads call this, so it never waits for another thread."""
        catalogue = self._own_catalogue()
        if catalogue is None or catalogue.misses == self._misses_at_refresh:
            return
        now = time.monotonic()
        if catalogue.pending_bytes >= _PUBLISH_AT_BYTES and now >= self._retry_after:
            self.flush(timeout=0)
        elif now >= self._refresh_after and self._lock.acquire(blocking=False):
            try:
                self._load_new_packs(catalogue)
            finally:
                self._lock.release()

    def _own_catalogue(self) -> "Catalogue | None":
        return self._catalogue if self._process == os.getpid() else None

    def _load_new_packs(self, catalogue: "Catalogue") -> None:
        from feedline._native import PackState

        started = time.monotonic()
        self._misses_at_refresh = catalogue.misses
        for path in self._folder.packs():
            if path in self._seen:
                continue
            state = catalogue.add_pack(os.fsencode(path))
            if state is not PackState.UNREADABLE:
                self._seen.add(path)
            if state is PackState.DAMAGED and not self._forbidden:
                remove(path)
        if not self._forbidden:
            self._folder.mark_used()
        # On a slow file system, look less often.
        now = time.monotonic()
        self._refresh_after = now + max(_SECONDS_BETWEEN_REFRESHES, 20 * (now - started))

    def _publish(self, catalogue: "Catalogue") -> None:
        self._load_new_packs(catalogue)  # This drops pending entries that another process has published meanwhile.
        try:
            if catalogue.pending_bytes and not self._forbidden:
                self._folder.publish(catalogue)
            self.obstacle = self._forbidden
        except (OSError, ConfigError) as error:
            self.obstacle = str(error)
        self._load_new_packs(catalogue)
        self._retry_after = time.monotonic() + _SECONDS_BETWEEN_RETRIES if self.obstacle else 0.0


@dataclass(frozen=True, order=True)
class _PackFile:
    folder_used_at: float
    path: str
    size: int


class _PackFolder:
    """Manages the packs of one namespace. Any process may add or delete a pack at any time, without a lock."""

    def __init__(self, cache: str, namespace: str) -> None:
        self._root = os.path.join(cache, SEEK_CACHE.name)
        digest = hashlib.blake2b(namespace.encode(errors="surrogatepass"), digest_size=16)
        self.path = os.path.join(self._root, digest.hexdigest())
        self._opened_at = time.time()

    def packs(self) -> list[str]:
        """Return the paths of the packs, oldest first."""
        return sorted(entry.path for entry in _entries(self.path) if SEEK_CACHE.is_file(entry.name))

    def mark_used(self) -> None:
        now = time.time()
        with contextlib.suppress(OSError):
            os.utime(self.path, (now, now))

    def publish(self, catalogue: "Catalogue") -> None:
        """Write as many pending entries as fit into a new pack, and raise `OSError` unless that was all of them."""
        limit, wanted = cache_limit(), _PACK_HEADER_BYTES + catalogue.pending_bytes
        full = f"the disk is nearly full, or the cache has reached FEEDLINE_CACHE_BYTES={limit}"
        room = self._make_room(wanted, limit)
        if pack := catalogue.pack_pending(room):
            # Later packs overrule earlier ones, so the name must sort last even if this machine's clock is behind.
            newest = max((int(os.path.basename(path)[:16], 16) for path in self.packs()), default=0)
            stamp = min(max(time.time_ns(), newest + 1), 2**64 - 1)
            # The file is not synced, because a pack that a crash tears fails its checksums.
            with atomic_write(os.path.join(self.path, f"{stamp:016x}-{secrets.token_hex(8)}.pack")) as draft:
                draft.write(pack)
                draft.flush()
                # Other processes may have taken the room meanwhile. The sum includes this draft and theirs.
                if sum(file.size for file in self._all_files()) > limit:
                    raise OSError(full)
        if not pack or room < wanted:
            raise OSError(full)

    def _make_room(self, wanted: int, limit: int) -> int:
        """Evict the least recently used packs until `wanted` bytes fit or none may go. Return the bytes that fit."""
        if limit == 0:
            return 0
        os.makedirs(self.path, exist_ok=True)
        stored = sorted(self._all_files())
        disk = shutil.disk_usage(self.path)
        room = min(limit - sum(file.size for file in stored), disk.free - min(_DISK_RESERVE_BYTES, disk.total // 10))
        # Packs that were used since this store was opened stay. Otherwise two data sets in use at the same time would
        # evict each other in every epoch.
        idle = [
            file
            for file in stored
            if file.folder_used_at < self._opened_at
            and os.path.dirname(file.path) != self.path
            and file.path.endswith(".pack")
        ]
        for file in idle if room + sum(file.size for file in idle) > 0 else ():
            if room >= wanted:
                break
            if remove(file.path):
                room += file.size
                folder = os.path.dirname(file.path)
                with contextlib.suppress(OSError):
                    os.utime(folder, (file.folder_used_at, file.folder_used_at))  # Eviction does not count as use.
                    os.rmdir(folder)
        return max(room, 0)

    def _all_files(self) -> Iterator[_PackFile]:
        """Yield the packs and drafts of every namespace. Drafts that a killed writer left are deleted instead."""
        for folder in _entries(self._root):
            if not SEEK_CACHE.is_subfolder(folder.name) or folder.is_symlink():
                continue
            for entry in _entries(folder.path):
                is_draft = not SEEK_CACHE.is_file(entry.name)
                if is_draft and not SEEK_CACHE.is_draft(entry.name):
                    continue
                try:
                    used_at, status = folder.stat().st_mtime, entry.stat(follow_symlinks=False)
                except OSError:
                    continue
                if not (is_draft and status.st_mtime < time.time() - ABANDONED_AFTER_SECONDS and remove(entry.path)):
                    yield _PackFile(used_at, entry.path, status.st_size)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _is_inside(cache: str, namespace: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isabs(namespace):
            data = os.path.realpath(namespace)
            return os.path.commonpath([data, os.path.realpath(cache)]) == data
    return False


@atexit.register
def _flush_all() -> None:
    for store in list(_stores.values()):
        store.flush(_SECONDS_TO_WAIT_AT_EXIT)
