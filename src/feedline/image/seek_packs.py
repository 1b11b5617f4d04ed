"""The files of the seek index: writing packs, merging them, and keeping them all within the cache's limit.

Any process may add or delete a pack at any time, without a lock. A pack is deleted for a merge only once the merged
one is in place, so a merge that fails or runs twice loses nothing.
"""

import bisect
import contextlib
import hashlib
import itertools
import os
import secrets
import shutil
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from feedline.util.cache import (
    ABANDONED_AFTER_SECONDS,
    SEEK_CACHE,
    SEEK_MERGE_LOCK,
    SEEK_USAGE_FILE,
    cache_limit,
)
from feedline.util.files import atomic_write, building, is_being_built, remove

if TYPE_CHECKING:
    from feedline._native import Catalogue

FRESH, MERGED = ".pack", ".merged"
FEW_PACKS = 8  # No more than these are left as they are.

_PACK_HEADER_BYTES = 24
_DISK_RESERVE_BYTES = 2**30
_MOST_MERGED_AT_ONCE, _LARGEST_MERGED_BYTES = 32, 16 * 10**9
_FEW_FILES = 32  # A cache with no more files than these is counted anew for every pack.
_FILES_COUNTED_PER_PACK = 8
_LEDGER_SECONDS = 60.0
_LEDGER = struct.Struct("<qqd?")


class _PackFile(NamedTuple):
    folder_used_at: float
    path: str
    size: int


class _Ledger(NamedTuple):
    """What the last count of a large cache found, brought up to date by each writer. It is only an estimate."""

    used_bytes: int
    packs_left: int  # The files are counted again after this many more packs, which keeps the total cost linear.
    counted_at: float
    can_evict: bool


class PackFolder:
    """Manages the packs of one namespace."""

    def __init__(self, cache: str, namespace: str) -> None:
        self._root = os.path.join(cache, SEEK_CACHE.name)
        self._ledger_path = os.path.join(self._root, SEEK_USAGE_FILE)
        digest = hashlib.blake2b(namespace.encode(errors="surrogatepass"), digest_size=16)
        self.path = os.path.join(self._root, digest.hexdigest())
        self._opened_at = time.time()

    def packs(self) -> dict[str, int]:
        """Return the path and the inode of each pack."""
        entries = _entries(self.path)
        return {each.path: each.inode() for each in entries if _is_pack(each.name) and SEEK_CACHE.is_file(each.name)}

    def mark_used(self) -> None:
        now = time.time()
        with contextlib.suppress(OSError):
            os.utime(self.path, (now, now))

    def publish(self, catalogue: "Catalogue", known: Iterable[str]) -> Iterator[str]:
        """Write as many pending entries as fit, and yield the new pack. Raise `OSError` unless that was all of them."""
        limit, wanted = cache_limit(), _PACK_HEADER_BYTES + catalogue.pending_bytes
        full = f"the disk is nearly full, or the cache has reached FEEDLINE_CACHE_BYTES={limit}"
        room = self._make_room(wanted, limit)
        if pack := catalogue.pack_pending(room):
            # A merge prefers later packs, so the name must sort last even if this machine's clock is behind.
            stamp = min(max(time.time_ns(), _stamp_of(max(known, default="0")) + 1), 2**64 - 1)
            # The file is not synced, because a pack that a crash tears fails its checksums.
            with atomic_write(path := self._new_path(stamp, FRESH)) as draft:
                draft.write(pack)
                draft.flush()
                # Other processes may have taken the room meanwhile. The count includes this draft and theirs.
                if ledger := self._read_ledger():
                    self._write_ledger(ledger._replace(used_bytes=ledger.used_bytes + len(pack)))
                elif sum(file.size for file in self._all_files()) > limit:
                    raise OSError(full)
            yield path
        if not pack or room < wanted:
            raise OSError(full)

    def merge(self, stop: threading.Event) -> None:
        """Merge packs until few are left, unless another process is doing so. This may raise `OSError`."""
        lock = os.path.join(self.path, SEEK_MERGE_LOCK)
        if cache_limit() == 0 or len(self.packs()) <= FEW_PACKS or is_being_built(lock):
            return
        with building(lock):
            packs = []
            for path in itertools.takewhile(lambda _: not stop.is_set(), self.packs()):
                with contextlib.suppress(OSError):
                    packs.append((os.stat(path).st_size, path))
            packs.sort()
            while len(packs) > FEW_PACKS and (
                count := _worth_merging([size for size, _ in packs[:_MOST_MERGED_AT_ONCE]])
            ):
                if sum(size for size, _ in packs[:count]) > self._disk_room():
                    return
                merged = self._merge(sorted(path for _, path in packs[:count]), stop)
                del packs[:count]
                bisect.insort(packs, (os.stat(merged).st_size, merged))

    def _merge(self, paths: list[str], stop: threading.Event) -> str:
        from feedline._native import Merger, PackState

        # This file is synced, because it replaces the only other copy of its entries.
        with atomic_write(merged := self._new_path(_stamp_of(paths[-1]), MERGED), sync=True) as draft:
            merger = Merger(paths, draft.fileno())
            states = merger.states
            if PackState.LOADED not in states and PackState.DAMAGED not in states:
                raise OSError("the packs cannot be read")
            while not stop.is_set() and merger.advance():
                pass
            del merger  # On NFS, a file that is deleted while it is open lingers under another name.
            if stop.is_set():
                raise InterruptedError("the process is ending")
        if not all([remove(path) for path, state in zip(paths, states, strict=True) if state != PackState.UNREADABLE]):  # noqa: C419
            raise PermissionError("the merged packs cannot be deleted")
        return merged

    def _new_path(self, stamp: int, suffix: str) -> str:
        return os.path.join(self.path, f"{stamp:016x}-{secrets.token_hex(8)}{suffix}")

    def _disk_room(self) -> int:
        disk = shutil.disk_usage(self.path)
        return disk.free - min(_DISK_RESERVE_BYTES, disk.total // 10)

    def _make_room(self, wanted: int, limit: int) -> int:
        """Return the bytes that fit, after evicting other data sets' packs if `wanted` bytes would not."""
        if limit == 0:
            return 0
        os.makedirs(self.path, exist_ok=True)
        disk_room, ledger = self._disk_room(), self._read_ledger()
        if ledger and ledger.packs_left > 0 and abs(time.time() - ledger.counted_at) < _LEDGER_SECONDS:
            room = min(limit - ledger.used_bytes, disk_room)
            if room >= wanted or not ledger.can_evict:
                self._write_ledger(ledger._replace(packs_left=ledger.packs_left - 1))
                return max(room, 0)
        stored = sorted(self._all_files())
        used, is_large = sum(file.size for file in stored), len(stored) > _FEW_FILES
        room = min(limit - used, disk_room)
        # Packs that were used since this store was opened stay. Otherwise two data sets in use at the same time would
        # evict each other in every epoch.
        idle = [
            file
            for file in stored
            if file.folder_used_at < self._opened_at and os.path.dirname(file.path) != self.path and _is_pack(file.path)
        ]
        idle_bytes, freed = sum(file.size for file in idle), 0
        if room < wanted and room + idle_bytes > 0:
            # A large cache frees some more, or else it would have to be counted again for the very next pack.
            freed = _evict(idle, wanted - room + (used // _FEW_FILES if is_large else 0))
        if is_large:
            can_evict = room + freed >= wanted and freed < idle_bytes
            self._write_ledger(_Ledger(used - freed, len(stored) // _FILES_COUNTED_PER_PACK, time.time(), can_evict))
        elif ledger:
            remove(self._ledger_path)
        return max(room + freed, 0)

    def _read_ledger(self) -> _Ledger | None:
        with contextlib.suppress(OSError, struct.error), open(self._ledger_path, "rb", opener=_open_plainly) as file:
            return _Ledger(*_LEDGER.unpack(file.read(_LEDGER.size + 1) or b""))
        return None

    def _write_ledger(self, ledger: _Ledger) -> None:
        """Writers take no lock. If one overwrites another's sum, the next count puts it right."""
        flags = os.O_WRONLY | os.O_CREAT
        with contextlib.suppress(OSError, struct.error), open(_open_plainly(self._ledger_path, flags), "wb") as file:
            file.write(_LEDGER.pack(*ledger))

    def _all_files(self) -> Iterator[_PackFile]:
        """Yield the packs and new packs' drafts of every namespace. Drafts that a killed writer left are deleted."""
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
                if is_draft and status.st_mtime < time.time() - ABANDONED_AFTER_SECONDS and remove(entry.path):
                    continue
                if not (is_draft and MERGED in entry.name):  # A merge gives back what it takes.
                    yield _PackFile(used_at, entry.path, status.st_size)


def _worth_merging(sizes: list[int]) -> int:
    """Return how many of the smallest packs to merge.

    The largest of them must at least double, so that an entry is copied only a logarithmic number of times.
    """
    totals = enumerate(zip(sizes, itertools.accumulate(sizes), strict=True), start=1)
    return max(
        (count for count, (size, total) in totals if count > 1 and 2 * size <= total <= _LARGEST_MERGED_BYTES),
        default=0,
    )


def _evict(files: list[_PackFile], wanted: int) -> int:
    """Delete files in turn until `wanted` bytes are freed, and return the number that were."""
    freed = 0
    for file in files:
        if freed < wanted and remove(file.path):
            freed += file.size
            folder = os.path.dirname(file.path)
            with contextlib.suppress(OSError):
                os.utime(folder, (file.folder_used_at, file.folder_used_at))  # Eviction does not count as use.
                os.rmdir(folder)
    return freed


def _is_pack(name: str) -> bool:
    return name.endswith((FRESH, MERGED))


def _stamp_of(path: str) -> int:
    return int(os.path.basename(path)[:16], 16)


def _open_plainly(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
