"""Downloads rows of SmartRedis datasets. RedisAI gives only whole tensors, so whole datasets are fetched and cached."""

import bisect
import contextlib
import os
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from feedline.errors import warn
from feedline.sampling.order import Indices
from feedline.sources.growing import EpochRange
from feedline.stream.log import Rows
from feedline.stream.smartredis.datasets import DatasetError, Datasets
from feedline.stream.smartredis.merge_order import Chunk, MergeOrder
from feedline.stream.wire_format import FieldType

_LoadedChunk = tuple[Chunk, dict[str, NDArray[Any]]]

# One round trip downloads about this many bytes, or locates this many samples.
_TRIP_BYTES, _TRIP_SAMPLES = 8 << 20, 4096
_OBJECT_BYTES = 512  # Python needs about this much to hold one more array.


class ChunkCache:
    """Keeps the chunks that were used most recently. A forked copy keeps its contents; a pickled one starts empty."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.has_warned = max_bytes, False
        self._chunks: OrderedDict[int, _LoadedChunk] = OrderedDict()
        self._starts: list[int] = []
        self._bytes = 0
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self.max_bytes,)

    def lock(self) -> threading.Lock:
        # Each process has its own lock, because one that was held during a fork stays held in the child.
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def find(self, index: int) -> _LoadedChunk | None:
        at = bisect.bisect_right(self._starts, index)
        loaded = self._chunks.get(self._starts[at - 1]) if at else None
        if loaded is None or index >= loaded[0].stop:
            return None
        self._chunks.move_to_end(loaded[0].start)
        return loaded

    def keep(self, loaded: _LoadedChunk) -> None:
        bisect.insort(self._starts, loaded[0].start)
        self._chunks[loaded[0].start] = loaded
        self._bytes += _size(loaded)
        # The latest chunk stays even if it is too large, since the next batch probably needs it.
        while self._bytes > self.max_bytes and len(self._chunks) > 1:
            start, oldest = self._chunks.popitem(last=False)
            del self._starts[bisect.bisect_left(self._starts, start)]
            self._bytes -= _size(oldest)


class ChunkRows(Rows):
    def __init__(
        self,
        datasets: Datasets,
        order: MergeOrder,
        tensors: Sequence[tuple[str, FieldType]],
        epoch_range: EpochRange,
        cache: ChunkCache,
    ) -> None:
        self.fields, self.names = dict(tensors), tuple(name for name, _ in tensors)
        self._datasets, self._cache = datasets, cache
        self._record, self._cut = order, epoch_range  # Pickles hold these names.
        self._row_bytes = sum(kind.nbytes for kind in self.fields.values())
        self._bytes = (epoch_range.stop - epoch_range.start) * self._row_bytes
        self._rows_downloaded = 0

    def fetch(self, indices: Indices, columns: Mapping[str, NDArray[Any]], rows: Indices) -> None:
        ascending = indices.tolist()
        with self._cache.lock():
            for chunk, arrays in self._chunks_of(ascending):
                low, high = (bisect.bisect_left(ascending, bound) for bound in (chunk.start, chunk.stop))
                here = low if high - low == 1 else slice(low, high)  # A single row needs no temporary copy.
                for name, column in columns.items():
                    column[rows[here]] = arrays[name][indices[here] - chunk.start]
            self._warn_of_repeated_downloads()

    def prepare(self) -> None:
        """Download the whole range if it fits in the cache, since a rank needs nearly every dataset anyway.

        What is downloaded before the workers are forked outlasts them, and so serves the next epoch too.
        """
        if self._bytes > self._cache.max_bytes:
            return
        with self._cache.lock(), contextlib.suppress(DatasetError):  # The step that needs the dataset reports it.
            index = self._cut.start
            while index < self._cut.stop:
                some = range(index, min(index + _TRIP_SAMPLES, self._cut.stop))
                index = max(chunk.stop for chunk, _ in self._chunks_of(some))

    def _chunks_of(self, ascending: Sequence[int]) -> Iterator[_LoadedChunk]:
        """Yield each chunk that holds some of these samples once, from the cache or from the server."""
        missing, at = [], 0
        while at < len(ascending):
            if loaded := self._cache.find(ascending[at]):
                yield loaded
                at = bisect.bisect_left(ascending, loaded[0].stop, at)
            else:
                missing.append(ascending[at])
                at += 1
        chunks = self._record.locate(self._cut.origin, missing) if missing else []
        trip, size = [], 0
        for chunk in chunks:
            trip.append(chunk)
            size += (chunk.stop - chunk.start) * self._row_bytes
            if size >= _TRIP_BYTES or chunk is chunks[-1]:
                yield from self._download(trip)
                trip, size = [], 0

    def _download(self, chunks: Sequence[Chunk]) -> list[_LoadedChunk]:
        found = self._datasets.arrays([chunk.entry for chunk in chunks], list(self.fields))
        checksums, loaded = {}, []
        for chunk, arrays in zip(chunks, found, strict=True):
            checksum = 0
            for array, kind in zip(arrays, self.fields.values(), strict=True):
                if (array.dtype, array.shape) != (kind.stored_as, (chunk.stop - chunk.start, *kind.shape)):
                    raise self._overwritten(chunk.entry)
                checksum = zlib.crc32(array.data, checksum)
            checksums[chunk.entry] = f"{checksum:08x}"
            loaded.append((chunk, dict(zip(self.fields, arrays, strict=True))))
        if changed := self._record.compare_checksums(self._cut.origin, checksums):
            raise self._overwritten(changed)
        for each in loaded:
            self._cache.keep(each)
            self._rows_downloaded += min(each[0].stop, self._cut.stop) - max(each[0].start, self._cut.start)
        return loaded

    def _warn_of_repeated_downloads(self) -> None:
        if self._rows_downloaded > 4 * (self._cut.stop - self._cut.start) and not self._cache.has_warned:
            self._cache.has_warned = True
            warn(
                f"An epoch of the {self._datasets} has {self._bytes:,} bytes and cache_bytes={self._cache.max_bytes:,} "
                "does not hold its datasets, so they are downloaded again and again for single rows. Raise "
                "cache_bytes, pass a window that fits, or do not shuffle."
            )

    def _overwritten(self, entry: bytes) -> DatasetError:
        return self._datasets.error_in(
            entry,
            "was overwritten after it was listed. Give each uploader a rank= of its own, also after a restart and for "
            f"another list. If the list was written anew on purpose, run DEL {self._record.key} and use no old state.",
        )


def _size(loaded: _LoadedChunk) -> int:
    return sum(array.nbytes + _OBJECT_BYTES for array in loaded[1].values())
