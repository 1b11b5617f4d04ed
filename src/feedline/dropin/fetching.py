"""Runs torch's fetcher, which reads and collates one batch, with lazy images and with memory that is used again."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from feedline.dropin.counts import record
from feedline.image.lazy import LazyImages
from feedline.runtime.buffers import Buffers, SampleBuffers
from feedline.runtime.collation import pooled_collate
from feedline.runtime.parcels import BatchPacker
from feedline.runtime.shared_buffers import SharedBuffers


class FetchContext:
    """What one process keeps for the fetchers of one iterator. A persistent worker has a new fetcher every epoch.

    `shared` is given in a worker, and is None in the process that iterates.
    """

    def __init__(
        self, dataset: object, collate_fn: Callable[[Any], Any], counts_number: int, shared: SharedBuffers | None
    ) -> None:
        self._images = LazyImages(dataset, SampleBuffers().empty)
        self._counts_number = counts_number
        self._packer = None if shared is None else BatchPacker(shared)
        self._collate_fn = self._pooled_collate_fn = collate_fn
        if shared is None and collate_fn is default_collate:
            self._pooled_collate_fn = pooled_collate(Buffers())

    def collate(self, samples: Any) -> Any:
        return self._collate_fn(samples)

    def fetch(self, fetcher: Any, indices: Any) -> Any:
        try:
            with self._images.reading():
                batch = fetcher.fetch(indices)
        except StopIteration:  # An iterable dataset has no sampler to say that the epoch is over.
            self.end_epoch()
            raise
        counts = self._images.take_counts()
        if counts:  # Pooling would slow down small batches, so it begins only once there have been images.
            self._collate_fn = self._pooled_collate_fn
        if self._packer is None:
            if counts:
                record(self._counts_number, counts)
            return batch
        parcel = self._packer.pack(batch)
        return _CountedBatch(parcel, self._counts_number, counts) if counts else parcel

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
