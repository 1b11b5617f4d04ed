"""The seek index's files: their names, their publication and the limit on their size."""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass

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


def remove(path: str) -> bool:
    """Whether the file is gone."""
    try:
        os.unlink(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
