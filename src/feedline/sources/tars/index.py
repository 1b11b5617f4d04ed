"""Pages of offsets, read from local files as they are needed and kept within a fixed amount of memory."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from feedline.cache import cache_directory
from feedline.errors import warn
from feedline.sources.tars.format import Summary, is_sound
from feedline.sources.tars.parallel import as_finished, locked
from feedline.storage import Object, Storage, StorageError

_KEPT_BYTES = 48 << 20


class Index:
    """Of `shards`, in their order. It takes no lock within a process, so it is safe on any thread and after a fork."""

    summaries: list[Summary]
    has_remote_points = False

    def __init__(self, storage: Storage, shards: Sequence[Object]) -> None:
        self.storage, self.shards = storage, shards
        self._files: dict[int, Object | None] = {}
        self._pages: dict[tuple[int, int], bytes] = {}
        self._kept_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": {}, "_pages": {}, "_kept_bytes": 0}

    def page(self, shard: int, number: int) -> bytes:
        page = self._pages.get((shard, number))
        if page is None:
            page = self._read_page(shard, number) or self._restored_page(shard, number)
            if self._kept_bytes > _KEPT_BYTES:
                self._pages, self._kept_bytes = {}, 0
            self._pages[shard, number] = page
            self._kept_bytes += len(page)
        return page

    def prepare(self, shards: Iterable[int]) -> None:
        """Do now, side by side, what the first use of each of these shards would wait for."""
        new = [shard for shard in shards if shard not in self._files]
        for _ in as_finished(lambda shard, _: (self.page(shard, 0), self.points(shard)), new, threads=32):
            pass

    def points(self, shard: int) -> Object | None:
        """The file of the shard's seek points, if it has one."""
        return None

    def outdated(self, shard: int) -> str:
        """The shard was found to differ from its index. Returns the remedy."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def _pages_path(self, shard: int) -> str:
        raise NotImplementedError

    def _restore(self, shard: int) -> None:
        """Write the shard's pages, which are missing or damaged; or raise."""
        raise NotImplementedError

    def _lock_path(self, shard: int) -> str | None:
        return self._pages_path(shard).removesuffix(".pages") + ".lock"

    def _read_page(self, shard: int, number: int) -> bytes | None:
        summary = self.summaries[shard]
        start, stop = number * summary.page_bytes, (number + 1) * summary.page_bytes
        with contextlib.suppress(StorageError):
            file = self._files[shard] = self._files.get(shard) or self.storage.find(self._pages_path(shard))
            if file is not None and file.size >= stop:
                page = bytes(self.storage.read(file, start, stop))
                if is_sound(page, summary.table, number):
                    return page
        self._files.pop(shard, None)
        return None

    def _restored_page(self, shard: int, number: int) -> bytes:
        lock = self._lock_path(shard)
        with contextlib.nullcontext() if lock is None else locked(lock):
            page = self._read_page(shard, number)  # another process may have seen to it
            if page is None:
                self._restore(shard)
                page = self._read_page(shard, number)
        if page is None:
            raise StorageError(f"The index of {self.shards[shard].url} is missing or damaged; {self.outdated(shard)}")
        return page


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


def common_folder(shards: Sequence[Object]) -> str:
    """With its last slash."""
    shared = os.path.commonprefix([shard.url for shard in shards])  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]
