"""The index that says where each sample lies, and `OwnIndex`, which builds one in the cache on first use."""

import contextlib
import dataclasses
import functools
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from feedline.errors import ConfigError, warn
from feedline.sources.protocol import digest
from feedline.sources.tars.format import PAGE_SAMPLES, Summary, Unreadable, is_sound, pack_manifest, unpack_manifest
from feedline.sources.tars.scanning import PointsOf, scan
from feedline.storage import Pattern, Storage, StorageError, StoredObject
from feedline.storage.prefetch import using_prefetched
from feedline.util.cache import SHARD_CACHE, lock_for
from feedline.util.files import building, remove
from feedline.util.formats import first_known
from feedline.util.threads import as_finished

Page = tuple[int, int]  # A page is known by its shard and its number within that shard.

_KEPT_BYTES = 32 << 20
_SLOW_PAGE_SECONDS, _PAGE_THREADS = 0.001, 32

Finished = Iterator[tuple[int, Summary]]
Track = Callable[[Finished], Finished]  # It passes the shards on as they are finished, and may show progress.

_LONG_SCAN_BYTES = 10**10


class Index:
    """Reads pages of offsets from local files as they are needed, and keeps a fixed amount of them in memory.

    It takes no lock within a process, so it is safe on any thread and after a fork.
    """

    summaries: list[Summary]
    has_remote_points = False

    def __init__(self, storage: Storage, shards: Sequence[StoredObject]) -> None:
        self.storage, self.shards = storage, shards
        self._pages: dict[Page, bytes] = {}
        self._kept_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pages": {}, "_kept_bytes": 0}

    def page(self, shard: int, number: int) -> bytes:
        page = self._pages.get((shard, number))
        if page is None:
            page = self._read_page(shard, number) or self._restored_page(shard, number)
            if self._kept_bytes > _KEPT_BYTES:
                self._pages, self._kept_bytes = {}, 0
            self._pages[shard, number] = page
            self._kept_bytes += len(page)
        return page

    def load(self, pages: Iterable[Page]) -> None:
        """Bring pages into memory. They are read side by side once their storage has proved slow."""
        missing, began = [page for page in set(pages) if page not in self._pages], time.monotonic()
        for count, page in enumerate(missing):
            if count > 1 and time.monotonic() - began > count * _SLOW_PAGE_SECONDS:
                list(as_finished(lambda each, _: self.page(*each), missing[count:], _PAGE_THREADS))
                return
            self.page(*page)

    def all_pages(self) -> Iterator[Page]:
        for shard, summary in enumerate(self.summaries):
            yield from ((shard, number) for number in range(-(-summary.samples // PAGE_SAMPLES)))

    def prepare(self, pages: Iterable[Page]) -> None:
        """Fetch now, side by side, whatever the first use of each of these pages would wait for."""

    def points(self, shard: int) -> StoredObject | None:
        """Return the file of the shard's seek points, if it has one."""
        return None

    def outdated(self, shard: int) -> str:
        """Take note that a shard differs from its index, and return the remedy to tell the user."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def _locate(self, shard: int, number: int) -> tuple[str, int]:
        """Return the local file that holds a page, and the page's number within that file."""
        raise NotImplementedError

    def _lock_path(self, shard: int, number: int) -> str | None:
        """Return the lock to hold while restoring a page, or None if the page cannot be restored."""
        return lock_for(self._locate(shard, number)[0])

    def _restore(self, shard: int, number: int) -> None:
        """Write the file of a page that is missing or damaged."""
        raise NotImplementedError

    def _read_page(self, shard: int, number: int) -> bytes | None:
        summary, (path, within) = self.summaries[shard], self._locate(shard, number)
        try:
            with open(path, "rb", buffering=0) as file:
                page = os.pread(file.fileno(), summary.page_bytes, within * summary.page_bytes)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:  # A plain OSError would be taken for the sample's fault.
            raise StorageError(f"Cannot read {path}: {error.strerror}; check the path and its mode.") from error
        return page if is_sound(page, summary.table, number) else None

    def _restored_page(self, shard: int, number: int) -> bytes:
        page = None
        if lock := self._lock_path(shard, number):
            # Read-ahead may be waiting for this lock, so nothing under it may wait for read-ahead.
            with building(lock), using_prefetched(None):
                page = self._read_page(shard, number)  # Another process may have restored it meanwhile.
                if page is None:
                    self._restore(shard, number)
                    page = self._read_page(shard, number)
        if page is None:
            raise StorageError(f"The index of {self.shards[shard].url} is missing or damaged; {self.outdated(shard)}")
        return page


def find_shards(storage: Storage, pattern: Pattern, inside: str = "*.tar") -> list[StoredObject]:
    """Expand a pattern. If it names a folder without shards, the error says what the folder holds."""
    try:
        return storage.expand(pattern, inside)
    except ConfigError as error:
        hint = ""
        with contextlib.suppress(ConfigError, StorageError):
            found = storage.expand(pattern, "*")
            hint = first_known(each.url for each in found if not each.url.endswith(inside[1:]))
        if hint:
            raise ConfigError(f"{error}{hint}") from None
        raise


def writable(folder: str) -> str:
    """Return `folder` if it can be written to, or else a temporary folder that ends with this process."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(
            f"Cannot write to {folder} ({error.strerror}), so each process makes its own index of the shards, at every "
            "start; set FEEDLINE_CACHE to a folder that may be written to."
        )
        return scratch_folder()
    return folder


def scratch_folder() -> str:
    """Return a temporary folder that ends with this process."""
    return _scratch().name


@functools.cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="feedline-")


def seek_namespace(shards: Sequence[StoredObject]) -> str:
    """Name the shards' seek points after their common folder, so that other choices of shards there share them."""
    shared = os.path.commonprefix([shard.url for shard in shards])  # noqa: RUF071
    return f"tars:{shared.rpartition('/')[0]}"


class OwnIndex(Index):
    """Each shard has its pages and a summary, which all patterns share; each list of shards has a manifest."""

    def __init__(
        self,
        storage: Storage,
        shards: Sequence[StoredObject],
        track: Track = iter,
        points_of: PointsOf | None = None,
        again: bool = False,
    ) -> None:
        """With `again`, every shard is scanned, whatever is known of it."""
        super().__init__(storage, shards)
        self.folder = SHARD_CACHE.path()
        # Files are named by the place alone, so that a new version's index replaces the old one's.
        self._places = [dataclasses.replace(shard, size=0, version="").key for shard in shards]
        known = None if again else self._load(self._manifest_path(), shards)
        if known is None:
            found = dict(track(self._summarise(points_of, again)))
            known = [found[shard] for shard in range(len(shards))]
            with contextlib.suppress(StorageError):  # The manifest only makes the next start quicker.
                storage.put(self._manifest_path(), pack_manifest(known))
        self.summaries = known

    def outdated(self, shard: int) -> str:
        remove(self._path(shard, "shard"))
        remove(self._manifest_path())
        return "open the dataset again, which indexes the shard anew."

    def describe(self) -> str:
        return f"in {self.folder}"

    def _summarise(self, points_of: PointsOf | None, again: bool) -> Finished:
        left = []
        for shard in range(len(self.shards)):
            if not again and (known := self._stored(shard)):
                yield shard, known
            else:
                left.append(shard)
        if left:
            self.folder = writable(self.folder)
        if not again and (size := sum(self.shards[shard].size for shard in left)) > _LONG_SCAN_BYTES:
            warn(
                f"Reading {len(left):,} shard(s), {size / 1e9:,.0f} GB, to index them in {self.folder}. To spare other "
                "machines this, run `feedline index SHARDS --publish PLACE` once, and pass index=PLACE."
            )
        # Ranks share the work: each first scans the shards that no other has locked, and then waits for the rest.
        for wait in False, True:
            turn, left = left, []
            for shard, summary in as_finished(partial(self._summary, points_of, again, wait), turn):
                if summary is None:
                    left.append(shard)
                else:
                    yield shard, summary

    def _summary(
        self, points_of: PointsOf | None, again: bool, wait: bool, shard: int, stop: threading.Event
    ) -> Summary | None:
        lock = lock_for(self._path(shard, "pages"))
        if not wait and os.path.exists(lock):
            return None
        with building(lock):
            return (None if again else self._stored(shard)) or self._scan(shard, points_of, stop)

    def _stored(self, shard: int) -> Summary | None:
        known = self._load(self._path(shard, "shard"), [self.shards[shard]])
        return known[0] if known else None

    def _scan(self, shard: int, points_of: PointsOf | None = None, stop: threading.Event | None = None) -> Summary:
        summary, pages, _ = scan(self.storage, self.shards[shard], points_of, stop)
        self.storage.put(self._path(shard, "pages"), pages)
        self.storage.put(self._path(shard, "shard"), pack_manifest([summary]))
        return summary

    def _restore(self, shard: int, number: int) -> None:
        self._scan(shard)

    def _load(self, path: str, shards: Sequence[StoredObject]) -> list[Summary] | None:
        """Return a file's summaries if it exists, is sound, and describes exactly these versions of the shards."""
        with contextlib.suppress(StorageError, Unreadable):
            summaries = unpack_manifest(self.storage.get(path) or b"")
            # If the first sample lacks an extension, version 1 may have split samples, and cannot give default fields.
            if any(each.is_version_1 and len(each.first_extensions) < len(each.extensions) for each in summaries):
                return None
            if [each.scanned for each in summaries] == [each.key for each in shards]:
                return summaries
        return None

    def _manifest_path(self) -> str:
        return os.path.join(self.folder, f"{digest(''.join(self._places))}.manifest")

    def _locate(self, shard: int, number: int) -> tuple[str, int]:
        return self._path(shard, "pages"), number

    def _path(self, shard: int, ending: str) -> str:
        return os.path.join(self.folder, f"{self._places[shard]}.{ending}")
