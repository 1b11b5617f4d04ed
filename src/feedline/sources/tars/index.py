"""Pages of offsets, read from local files as they are needed and kept within a fixed amount of memory."""

import functools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from feedline.errors import warn
from feedline.sources.tars.format import PAGE_SAMPLES, Summary, is_sound
from feedline.storage import Storage, StorageError, StoredObject
from feedline.storage.prefetch import using_prefetched
from feedline.util.cache import cache_directory
from feedline.util.files import building

Page = tuple[int, int]  # a shard, and a page's number within it

_KEPT_BYTES = 32 << 20


class Index:
    """Of `shards`, in their order. It takes no lock within a process, so it is safe on any thread and after a fork."""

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

    def all_pages(self) -> Iterator[Page]:
        for shard, summary in enumerate(self.summaries):
            yield from ((shard, number) for number in range(-(-summary.samples // PAGE_SAMPLES)))

    def prepare(self, pages: Iterable[Page]) -> None:
        """Do now, side by side, what the first use of each of these would wait for."""

    def points(self, shard: int) -> StoredObject | None:
        """The file of the shard's seek points, if it has one."""
        return None

    def outdated(self, shard: int) -> str:
        """The shard was found to differ from its index. Returns the remedy."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def _locate(self, shard: int, number: int) -> tuple[str, int]:
        """The local file that holds a page, and the page's number within it."""
        raise NotImplementedError

    def _lock_path(self, shard: int, number: int) -> str | None:
        """None if there is no way to restore the page."""
        return lock_for(self._locate(shard, number)[0])

    def _restore(self, shard: int, number: int) -> None:
        """Write the file of a page that is missing or damaged; or raise."""
        raise NotImplementedError

    def _read_page(self, shard: int, number: int) -> bytes | None:
        summary, (path, within) = self.summaries[shard], self._locate(shard, number)
        try:
            with open(path, "rb", buffering=0) as file:
                page = os.pread(file.fileno(), summary.page_bytes, within * summary.page_bytes)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:  # as itself, it would pass for the sample's fault
            raise StorageError(f"Cannot read {path}: {error.strerror}; check the path and its mode.") from error
        return page if is_sound(page, summary.table, number) else None

    def _restored_page(self, shard: int, number: int) -> bytes:
        page = None
        if lock := self._lock_path(shard, number):
            # Read-ahead may be waiting for this lock, so nothing under it may wait for read-ahead.
            with building(lock), using_prefetched(None):
                page = self._read_page(shard, number)  # another process may have seen to it
                if page is None:
                    self._restore(shard, number)
                    page = self._read_page(shard, number)
        if page is None:
            raise StorageError(f"The index of {self.shards[shard].url} is missing or damaged; {self.outdated(shard)}")
        return page


def lock_for(pages_path: str) -> str:
    return pages_path.removesuffix(".pages") + ".lock"


def index_folder() -> str:
    return os.path.join(cache_directory(), "tars-v1")


def writable(folder: str) -> str:
    """`folder`, or else one that goes with this process."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn(
            f"Cannot write to {folder} ({error.strerror}), so each process makes its own index of the shards, at every "
            "start; set FEEDLINE_CACHE to a folder that may be written to."
        )
        return _scratch().name
    return folder


@functools.cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="feedline-")


def seek_namespace(shards: Sequence[StoredObject]) -> str:
    """Named after their common folder, so that other choices of its shards find the same seek points."""
    shared = os.path.commonprefix([shard.url for shard in shards])  # noqa: RUF071
    return f"tars:{shared.rpartition('/')[0]}"
