"""Rows of SmartRedis datasets. `AI.TENSORGET` has no ranges, so whole datasets are downloaded, and some are kept."""

import bisect
import contextlib
import os
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import warn
from feedline.sampling.order import Indices
from feedline.sources.growing import EpochRange
from feedline.stream.log import Rows
from feedline.stream.smartredis.datasets import DatasetError, Datasets
from feedline.stream.smartredis.record import Chunk, Record
from feedline.stream.wire import FieldType

Loaded = tuple[Chunk, dict[str, NDArray[Any]]]

_TRIP_BYTES, _TRIP_SAMPLES = 8 << 20, 4096  # asked for at a time
_OBJECT_BYTES = 512  # what Python needs to hold one more array


class ChunkCache:
    """Drops what was used least recently. A forked copy keeps its contents; a pickled one starts empty."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.has_warned = max_bytes, False
        self._chunks: OrderedDict[int, Loaded] = OrderedDict()
        self._starts: list[int] = []
        self._bytes = 0
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self.max_bytes,)

    def lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())  # one that was held during a fork stays held

    def find(self, index: int) -> Loaded | None:
        place = bisect.bisect_right(self._starts, index)
        loaded = self._chunks.get(self._starts[place - 1]) if place else None
        if loaded is None or index >= loaded[0].stop:
            return None
        self._chunks.move_to_end(loaded[0].start)
        return loaded

    def keep(self, loaded: Loaded) -> None:
        bisect.insort(self._starts, loaded[0].start)
        self._chunks[loaded[0].start] = loaded
        self._bytes += _size(loaded)
        while self._bytes > self.max_bytes and len(self._chunks) > 1:  # the next batch probably needs the latest
            start, oldest = self._chunks.popitem(last=False)
            del self._starts[bisect.bisect_left(self._starts, start)]
            self._bytes -= _size(oldest)


class ChunkRows(Rows):
    def __init__(
        self,
        datasets: Datasets,
        record: Record,
        tensors: Sequence[tuple[str, FieldType]],
        cut: EpochRange,
        cache: ChunkCache,
    ) -> None:
        self.fields, self.names = dict(tensors), tuple(name for name, _ in tensors)
        self._datasets, self._record, self._cut, self._cache = datasets, record, cut, cache
        self._row_bytes = sum(kind.nbytes for kind in self.fields.values())
        self._bytes = (cut.stop - cut.start) * self._row_bytes
        self._rows_downloaded = 0

    def fetch(self, indices: Indices, columns: Mapping[str, NDArray[Any]], rows: Indices) -> None:
        order = np.argsort(indices, kind="stable")
        indices, rows = indices[order], rows[order]
        ascending = indices.tolist()
        with self._cache.lock():
            for chunk, arrays in self._holding(ascending):
                low, high = (bisect.bisect_left(ascending, bound) for bound in (chunk.start, chunk.stop))
                here = low if high - low == 1 else slice(low, high)  # a single row needs no temporary copy
                for name, column in columns.items():
                    column[rows[here]] = arrays[name][indices[here] - chunk.start]
            self._warn_of_waste()

    def prepare(self) -> None:
        """A rank needs nearly every dataset anyway. Downloaded here, they outlast the epoch's worker processes."""
        if self._bytes > self._cache.max_bytes:
            return
        with self._cache.lock(), contextlib.suppress(DatasetError):  # the step that needs it will say so
            index = self._cut.start
            while index < self._cut.stop:
                some = range(index, min(index + _TRIP_SAMPLES, self._cut.stop))
                index = max(chunk.stop for chunk, _ in self._holding(some))

    def _holding(self, ascending: Sequence[int]) -> Iterator[Loaded]:
        """Each chunk that holds some of these samples, once."""
        missing, place = [], 0
        while place < len(ascending):
            if loaded := self._cache.find(ascending[place]):
                yield loaded
                place = bisect.bisect_left(ascending, loaded[0].stop, place)
            else:
                missing.append(ascending[place])
                place += 1
        chunks = self._record.locate(self._cut.origin, missing) if missing else []
        trip, size = [], 0
        for chunk in chunks:
            trip.append(chunk)
            size += (chunk.stop - chunk.start) * self._row_bytes
            if size >= _TRIP_BYTES or chunk is chunks[-1]:
                yield from self._download(trip)
                trip, size = [], 0

    def _download(self, chunks: Sequence[Chunk]) -> list[Loaded]:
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
        if changed := self._record.witness(self._cut.origin, checksums):
            raise self._overwritten(changed)
        for each in loaded:
            self._cache.keep(each)
            self._rows_downloaded += min(each[0].stop, self._cut.stop) - max(each[0].start, self._cut.start)
        return loaded

    def _warn_of_waste(self) -> None:
        if self._rows_downloaded > 4 * (self._cut.stop - self._cut.start) and not self._cache.has_warned:
            self._cache.has_warned = True
            warn(
                f"An epoch of the {self._datasets} has {self._bytes:,} bytes and cache_bytes={self._cache.max_bytes:,} "
                "does not hold its datasets, so they are downloaded again and again for single rows. Raise "
                "cache_bytes, pass a window that fits, or do not shuffle."
            )

    def _overwritten(self, entry: bytes) -> DatasetError:
        return self._datasets.fault(
            entry,
            "was overwritten after it was listed. Give each uploader a rank= of its own, also after a restart and for "
            f"another list. If the list was written anew on purpose, run DEL {self._record.key} and use no old state.",
        )


def _size(loaded: Loaded) -> int:
    return sum(array.nbytes + _OBJECT_BYTES for array in loaded[1].values())
