"""The seek cache."""

import atexit
import contextlib
import hashlib
import multiprocessing.util
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from feedline.errors import ConfigError
from feedline.image.extension import native_missing
from feedline.util.cache import cache_directory, cache_limit
from feedline.util.files import remove

if TYPE_CHECKING:
    from feedline._native import Catalogue

_PUBLISH_AT_BYTES = 4 * 2**20
_PACK_HEADER_BYTES = 24
_SECONDS_BETWEEN_REFRESHES = 2.0
_SECONDS_BETWEEN_RETRIES = 60.0
_SECONDS_TO_WAIT_AT_EXIT = 5.0

# A forked child gets stores of its own. The parent's stay here untouched, since a thread may have been inside one.
_stores: dict[tuple[int, str, str, bool], "SeekStore"] = {}


class SeekStore:
    """Whatever goes wrong here costs speed and nothing else, so no method raises."""

    def __init__(self, cache: str, namespace: str) -> None:
        self._catalogue: Catalogue | None = None
        if native_missing() is None:
            from feedline import _native

            self._catalogue = _native.Catalogue()
        self._process = os.getpid()
        self._folder = PackFolder(cache, namespace)
        self._forbidden = "the cache is inside the data folder" if _is_inside(cache, namespace) else None
        self._obstacle = self._forbidden
        self._lock = threading.Lock()
        self._seen: set[str] = set()
        self._misses_at_refresh = 0
        self._refresh_after = 0.0
        self._retry_after = 0.0

    @staticmethod
    def of(namespace: str) -> "SeekStore":
        """This process's store for `namespace` in the current cache directory."""
        try:
            cache = cache_directory()
        except OSError:  # a relative path, from a working directory that is gone
            cache = os.devnull
        key = (os.getpid(), cache, namespace, native_missing() is None)
        if key not in _stores:
            _stores.setdefault(key, SeekStore(cache, namespace))
            # A forked worker process runs these when it ends, but not atexit's.
            multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)
        return _stores[key]

    @property
    def hits(self) -> int:
        """Decodes in this process that found their file's index."""
        return self._catalogue.hits if self._catalogue else 0

    @property
    def misses(self) -> int:
        """Decodes in this process that had to build it."""
        return self._catalogue.misses if self._catalogue else 0

    @property
    def obstacle(self) -> str | None:
        """Why not everything is being kept, if that is so."""
        return self._obstacle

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
        return f"{text}; not recording: {self._obstacle}" if self._obstacle else text

    def catalogue(self) -> "Catalogue | None":
        """What the decoder reads from and records into. The first call loads the packs."""
        if not self._refresh_after:
            self.refresh()
        return self._own_catalogue()

    def record(self, data: bytes) -> bytes:
        """Note a file's seek points ahead of time. Returns them; nothing for a file that gets none."""
        catalogue = self.catalogue()
        entry = catalogue.entry_for(data) if catalogue else b""
        if catalogue and catalogue.pending_bytes >= _PUBLISH_AT_BYTES and time.monotonic() >= self._retry_after:
            self.flush()  # waits its turn, since entries are dropped while too many are pending
        return entry

    def tidy(self) -> None:
        """After some decoding: publish or refresh if that is due, and never wait for another thread."""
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
        self._load_new_packs(catalogue)  # drops what another process has published meanwhile
        try:
            self._obstacle = self._forbidden or self._write_pack(catalogue)
        except (OSError, ConfigError) as error:
            self._obstacle = str(error)
        self._load_new_packs(catalogue)
        self._retry_after = time.monotonic() + _SECONDS_BETWEEN_RETRIES if self._obstacle else 0.0

    def _write_pack(self, catalogue: "Catalogue") -> str | None:
        """Returns the obstacle, if not all of the pending entries could be written."""
        if not catalogue.pending_bytes:
            return None
        limit, wanted = cache_limit(), _PACK_HEADER_BYTES + catalogue.pending_bytes
        room = self._folder.make_room(wanted, limit)
        pack = catalogue.pack_pending(room)
        if pack and self._folder.publish(pack, limit) and room >= wanted:
            return None
        return f"the disk is nearly full, or the cache has reached FEEDLINE_CACHE_BYTES={limit}"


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


# Nothing is counted or deleted unless its name has one of these forms.
_FOLDER = re.compile(r"[0-9a-f]{32}")
_PACK = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}\.pack")
_UNFINISHED = re.compile(_PACK.pattern + r"\.tmp")

_ABANDONED_AFTER_SECONDS = 600
_DISK_RESERVE_BYTES = 2**30


@dataclass(frozen=True, order=True)
class _Stored:
    folder_used_at: float
    path: str
    size: int


class PackFolder:
    """The packs of one namespace. Any process may add or delete one at any time, and none takes a lock."""

    def __init__(self, cache: str, namespace: str) -> None:
        self._root = os.path.join(cache, "seek-v1")
        digest = hashlib.blake2b(namespace.encode(errors="surrogatepass"), digest_size=16)
        self.path = os.path.join(self._root, digest.hexdigest())
        self._opened_at = time.time()

    def packs(self) -> list[str]:
        """Oldest first."""
        return sorted(entry.path for entry in _entries(self.path) if _PACK.fullmatch(entry.name))

    def mark_used(self) -> None:
        now = time.time()
        with contextlib.suppress(OSError):
            os.utime(self.path, (now, now))

    def make_room(self, wanted: int, limit: int) -> int:
        """Evict packs until `wanted` bytes fit, or none may go. Returns the bytes that fit."""
        if limit == 0:
            return 0
        os.makedirs(self.path, exist_ok=True)
        stored = sorted(self._stored())
        disk = shutil.disk_usage(self.path)
        room = min(limit - sum(file.size for file in stored), disk.free - min(_DISK_RESERVE_BYTES, disk.total // 10))
        # Data sets that are in use at the same time would evict each other in every epoch.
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
                    os.utime(folder, (file.folder_used_at, file.folder_used_at))  # eviction is not use
                    os.rmdir(folder)
        return max(room, 0)

    def publish(self, pack: bytes, limit: int) -> bool:
        """False if other processes took the room meanwhile."""
        # Later packs overrule earlier ones, so the name must sort last even if this machine's clock is behind.
        newest = max((int(os.path.basename(path)[:16], 16) for path in self.packs()), default=0)
        stamp = min(max(time.time_ns(), newest + 1), 2**64 - 1)
        path = os.path.join(self.path, f"{stamp:016x}-{secrets.token_hex(8)}.pack")
        try:
            # No fsync: a pack that a crash tears fails its checksums.
            with open(path + ".tmp", "xb") as file:
                file.write(pack)
            if sum(file.size for file in self._stored()) > limit:
                return False
            os.rename(path + ".tmp", path)
            return True
        finally:
            remove(path + ".tmp")

    def _stored(self) -> Iterator[_Stored]:
        """The files of every namespace, apart from those that a killed writer left, which are deleted."""
        for folder in _entries(self._root):
            if not _FOLDER.fullmatch(folder.name) or folder.is_symlink():
                continue
            for entry in _entries(folder.path):
                unfinished = _UNFINISHED.fullmatch(entry.name)
                if not unfinished and not _PACK.fullmatch(entry.name):
                    continue
                try:
                    used_at, status = folder.stat().st_mtime, entry.stat(follow_symlinks=False)
                except OSError:
                    continue
                if not (unfinished and status.st_mtime < time.time() - _ABANDONED_AFTER_SECONDS and remove(entry.path)):
                    yield _Stored(used_at, entry.path, status.st_size)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
