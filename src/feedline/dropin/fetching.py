"""Runs torch's fetcher, which reads and collates one batch, with lazy images turned on."""

from collections import Counter
from typing import Any

from feedline.dropin.counts import record
from feedline.image.lazy import LazyImages
from feedline.runtime.buffers import Buffers


class FetchContext:
    """What one process keeps for the fetchers of one iterator. A persistent worker has a new fetcher every epoch."""

    def __init__(self, dataset: object, counts_number: int, in_worker: bool) -> None:
        self._images = LazyImages(dataset, Buffers().empty)
        self._counts_number = counts_number
        self._in_worker = in_worker

    def fetch(self, fetcher: Any, indices: Any) -> Any:
        with self._images.reading():
            batch = fetcher.fetch(indices)
        counts = self._images.take_counts()
        if not counts:
            return batch
        if self._in_worker:
            return _CountedBatch(batch, self._counts_number, counts)
        record(self._counts_number, counts)
        return batch

    def end_epoch(self) -> None:
        self._images.end_epoch()


class FastFetcher:
    """Stands in for torch's fetcher. torchdata reads and sets a fetcher's attributes, so they are passed through."""

    _fetcher: Any
    _context: FetchContext

    def __init__(self, fetcher: Any, context: FetchContext) -> None:
        vars(self).update(_fetcher=fetcher, _context=context)

    def fetch(self, indices: Any) -> Any:
        return self._context.fetch(self._fetcher, indices)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher, name, value)


class _CountedBatch:
    """Takes counts along with a batch. Unpickling records them and gives the bare batch, so torch never sees this."""

    def __init__(self, batch: Any, counts_number: int, counts: Counter[str]) -> None:
        self._parts = batch, counts_number, counts

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._parts


def _unpack(batch: Any, counts_number: int, counts: Counter[str]) -> Any:
    record(counts_number, counts)
    return batch
