"""Keeps the seek indexes of a data set's JPEGs on disk, for later epochs, later runs and other ranks.

A JPEG's entry lists the points at which decoding can begin, so that a crop skips the rest. New entries wait in the
native `Catalogue` until they are published together as a pack, which is a file that never changes afterwards.
Publishing and merging happen on background threads. `seek_packs.py` handles the files.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from feedline.errors import ConfigError
from feedline.image.extension import native_missing
from feedline.image.seek_packs import FEW_PACKS, MERGED, PackFolder
from feedline.util.background import Background
from feedline.util.cache import cache_directory
from feedline.util.files import remove

if TYPE_CHECKING:
    from feedline._native import Catalogue

_PUBLISH_AT_BYTES = 4 * 2**20
# A search may have to try every open pack. Any beyond these are used once they have been merged.
_MOST_OPEN_PACKS = 128
_SECONDS_TO_OPEN_PACKS = 0.5
_SECONDS_BETWEEN_REFRESHES = 2.0
_SECONDS_BETWEEN_RETRIES = 60.0
_SECONDS_TO_WAIT_AT_EPOCH_END = 0.25
_SECONDS_TO_WAIT_AT_EXIT = 5.0


class _Housekeeping:
    """The background work of one process. Merges have their own thread, since a long one must not hold up new packs."""

    def __init__(self) -> None:
        self.publishing, self.merging = Background("feedline-publish"), Background("feedline-merge")
        self.is_ending = threading.Event()


class _EpochEnd(threading.local):
    is_ending_epoch = False


# A forked child gets its own of these. It never touches its parent's, which a thread may have been using at the fork.
_stores: dict[tuple[int, str, str, bool], "SeekStore"] = {}
_housekeeping: dict[int, _Housekeeping] = {}
_this_thread = _EpochEnd()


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
        self._background = _own_housekeeping()
        self._folder = PackFolder(cache, namespace)
        self._forbidden = "the cache is inside the data folder" if _is_inside(cache, namespace) else None
        self.obstacle = self._forbidden  # This says why some entries are not being kept, if that is so.
        self._lock = threading.Lock()  # This is held while publishing.
        self._refreshing = threading.Lock()
        self._listed: dict[str, int] = {}  # This has the inode of each pack that was there at the last look.
        self._seen: dict[str, int] = {}  # These of them are open, or damaged.
        self._is_outdated = True
        self._is_sync_queued = self._is_merge_queued = False
        self._misses_at_refresh = 0
        self._refresh_after = self._retry_after = self._merge_after = 0.0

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
        return _stores[key]

    @property
    def hits(self) -> int:
        """Count the decodes in this process that found their file's entry."""
        return self._catalogue.hits if self._catalogue else 0

    @property
    def misses(self) -> int:
        """Count the decodes in this process that had to build their file's entry."""
        return self._catalogue.misses if self._catalogue else 0

    def begin_epoch(self) -> None:
        """Have the thread that next uses the catalogue pick up the packs that other ranks or runs published."""
        self._is_outdated = True

    def end_epoch(self) -> None:
        """Have what is pending published in the background."""
        if (catalogue := self._own_catalogue()) and catalogue.pending_bytes:
            with ending_epoch():
                self._background.publishing.add(self.flush)

    def refresh(self) -> None:
        """Pick up packs that other ranks or runs published."""
        if catalogue := self._own_catalogue():
            with self._refreshing:
                self._open_packs(catalogue)

    def flush(self, timeout: float = -1) -> None:
        """Publish what is pending, unless another thread keeps the store busy for `timeout` seconds."""
        catalogue = self._own_catalogue()
        if catalogue and catalogue.pending_bytes and self._lock.acquire(timeout=timeout):
            try:
                self._publish(catalogue)
            finally:
                self._lock.release()

    def finish(self) -> None:
        """Publish what is pending, and wait until the packs have been merged."""
        self.flush()
        for _ in range(2):  # A merge that was under way may not have seen the last packs.
            self.refresh()
            self._background.merging.wait(None)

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
        """Return the catalogue that the decoder reads from and records into. The first call opens the packs."""
        catalogue = self._own_catalogue()
        if self._is_outdated and catalogue:
            with self._refreshing:
                if self._is_outdated:
                    self._open_packs(catalogue)
        return catalogue

    def record(self, data: bytes) -> bytes:
        """Record a file's entry ahead of time, and return it. It is empty for a file that gets none."""
        catalogue = self.catalogue()
        entry = catalogue.entry_for(data) if catalogue else b""
        if catalogue and catalogue.pending_bytes >= _PUBLISH_AT_BYTES and time.monotonic() >= self._retry_after:
            self.flush()  # This waits for the lock, because new entries are dropped while too many are pending.
        return entry

    def sync_if_due(self) -> None:
        """Have packs published or picked up in the background, if that is due. Decoding threads call this."""
        catalogue = self._own_catalogue()
        if catalogue is None or catalogue.misses == self._misses_at_refresh or self._is_sync_queued:
            return
        if self._is_publishing_due(catalogue) or time.monotonic() >= self._refresh_after:
            self._is_sync_queued = True
            self._background.publishing.add(lambda: self._sync(catalogue))

    def _own_catalogue(self) -> "Catalogue | None":
        return self._catalogue if self._process == os.getpid() else None

    def _is_publishing_due(self, catalogue: "Catalogue") -> bool:
        return catalogue.pending_bytes >= _PUBLISH_AT_BYTES and time.monotonic() >= self._retry_after

    def _sync(self, catalogue: "Catalogue") -> None:
        if self._is_publishing_due(catalogue):
            self.flush()
        else:
            self.refresh()
        self._is_sync_queued = False

    def _open_packs(self, catalogue: "Catalogue") -> None:
        """The caller must hold `_refreshing`."""
        started = time.monotonic()
        self._misses_at_refresh = catalogue.misses
        self._listed = listed = self._folder.packs()
        wanted = sorted(listed, key=lambda path: (path.endswith(MERGED), path), reverse=True)[:_MOST_OPEN_PACKS]
        deadline = time.monotonic() + _SECONDS_TO_OPEN_PACKS
        for path in wanted:
            if self._seen.get(path) != listed[path] and time.monotonic() < deadline:
                self._open_pack(catalogue, path, listed[path])
        # These are closed last, so that their entries stay within reach until the merged pack has taken over.
        for path in self._seen.keys() - wanted:
            del self._seen[path]
            catalogue.remove_pack(os.fsencode(path))
        if listed and not self._forbidden:
            self._folder.mark_used()
        # On a slow file system, look less often.
        now = time.monotonic()
        self._refresh_after = now + max(_SECONDS_BETWEEN_REFRESHES, 20 * (now - started))
        self._is_outdated = False
        self._merge_if_due()

    def _open_pack(self, catalogue: "Catalogue", path: str, inode: int) -> None:
        from feedline._native import PackState

        if self._seen.pop(path, None) is not None:
            catalogue.remove_pack(os.fsencode(path))
        state = catalogue.add_pack(os.fsencode(path))
        if state is not PackState.UNREADABLE:
            self._seen[path] = inode
        if state is PackState.DAMAGED and not self._forbidden:
            remove(path)

    def _publish(self, catalogue: "Catalogue") -> None:
        self.refresh()  # This drops pending entries that another process has published meanwhile.
        try:
            if catalogue.pending_bytes and not self._forbidden:
                for path in self._folder.publish(catalogue, self._listed):
                    with self._refreshing, contextlib.suppress(FileNotFoundError):  # A merge may have taken it already.
                        self._listed = self._listed | {path: os.stat(path).st_ino}
                        self._open_pack(catalogue, path, self._listed[path])
                        self._merge_if_due()
            self.obstacle = self._forbidden
        except (OSError, ConfigError) as error:
            self.obstacle = str(error)
        self._retry_after = time.monotonic() + _SECONDS_BETWEEN_RETRIES if self.obstacle else 0.0

    def _merge_if_due(self) -> None:
        may_merge = not (self._forbidden or self._is_merge_queued or self._background.is_ending.is_set())
        if may_merge and len(self._listed) > FEW_PACKS and time.monotonic() >= self._merge_after:
            self._is_merge_queued = True
            self._background.merging.add(self._merge)

    def _merge(self) -> None:
        try:
            self._folder.merge(self._background.is_ending)
        except (OSError, ConfigError):
            self._merge_after = time.monotonic() + _SECONDS_BETWEEN_RETRIES
        self.refresh()
        self._is_merge_queued = False


@contextlib.contextmanager
def ending_epoch() -> Iterator[None]:
    """Wait once for the stores whose epoch ends in the block to publish.

    A trainer waits only briefly. That is enough on most disks, and so a script that goes on to copy or delete the cache
    finds it at rest. A worker has nothing else to do, and may be stopped right afterwards, so it waits longer.
    """
    is_outermost, _this_thread.is_ending_epoch = not _this_thread.is_ending_epoch, True
    try:
        yield
    finally:
        _this_thread.is_ending_epoch = not is_outermost
    if is_outermost and (own := _housekeeping.get(os.getpid())):
        is_worker = multiprocessing.current_process().daemon
        own.publishing.wait(_SECONDS_TO_WAIT_AT_EXIT if is_worker else _SECONDS_TO_WAIT_AT_EPOCH_END)


def _own_housekeeping() -> _Housekeeping:
    if os.getpid() not in _housekeeping:
        _housekeeping.setdefault(os.getpid(), _Housekeeping())
        # A forked worker runs multiprocessing's finalizers when it ends, but not atexit's handlers.
        multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)
    return _housekeeping[os.getpid()]


def _is_inside(cache: str, namespace: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isabs(namespace):
            data = os.path.realpath(namespace)
            return os.path.commonpath([data, os.path.realpath(cache)]) == data
    return False


@atexit.register
def _flush_all() -> None:
    """Publish what is pending. A merge is given up, and the next process does it."""
    if (own := _housekeeping.get(os.getpid())) is None:
        return
    own.is_ending.set()
    own.publishing.clear()
    own.merging.clear()
    for store in list(_stores.values()):
        store.flush(_SECONDS_TO_WAIT_AT_EXIT)
    own.publishing.wait(_SECONDS_TO_WAIT_AT_EXIT)
    own.merging.wait(_SECONDS_TO_WAIT_AT_EPOCH_END)
