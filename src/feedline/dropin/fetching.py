"""Runs torch's fetcher, which reads and collates one batch, with lazy images and with memory that is used again."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from feedline.dropin.counts import record
from feedline.dropin.folders import file_finder
from feedline.image.lazy import LazyImages
from feedline.runtime.buffers import Buffers, SampleBuffers
from feedline.runtime.collation import pooled_collate
from feedline.runtime.local_read_ahead import LocalReadAhead
from feedline.runtime.own_collate import PooledCollateFn
from feedline.runtime.parcels import BatchPacker
from feedline.runtime.shared_buffers import SharedBuffers


class FetchSettings(NamedTuple):
    """What an iterator hands to each process that fetches for it."""

    collate_fn: Callable[[Any], Any]
    counts_number: int
    has_images: bool  # This is known from the loader's earlier epochs.
    shared: SharedBuffers | None  # This is None without workers.
    home_process: int


class FetchContext:
    """What one process keeps for the fetchers of one iterator. A persistent worker has a new fetcher every epoch."""

    def __init__(self, dataset: object, settings: FetchSettings) -> None:
        self.in_worker = os.getpid() != settings.home_process
        self._settings, self._has_images = settings, settings.has_images
        self._images = LazyImages(dataset, SampleBuffers().empty)
        self._read_ahead = LocalReadAhead.if_possible(file_finder(dataset, self._images.catalogue))
        self._packer = BatchPacker(settings.shared) if self.in_worker and settings.shared else None
        self._pooled_collate_fn = _pooled(settings.collate_fn, self._packer)

    def collate(self, samples: Any) -> Any:
        """Pooling would slow down small batches, so it begins only once there have been images."""
        return (self._pooled_collate_fn if self._has_images else self._settings.collate_fn)(samples)

    def fetch(self, fetcher: Any, indices: Any) -> Any:
        try:
            with self._reading_ahead(indices), self._images.reading():
                batch = fetcher.fetch(indices)
        except StopIteration:  # An iterable dataset has no sampler to say that the epoch is over.
            self.end_epoch()
            raise
        if self._packer is not None:
            batch = self._packer.pack(batch)
        if counts := self._images.take_counts():
            self._has_images = True
            if self._packer is not None:
                return _CountedBatch(batch, self._settings.counts_number, counts)
            record(self._settings.counts_number, counts)
        return batch

    def end_epoch(self) -> None:
        self._images.end_epoch()

    def _reading_ahead(self, indices: Any) -> contextlib.AbstractContextManager[None]:
        """A batch sampler may give an iterator, which looking at would use up."""
        if self._read_ahead is None or type(indices) is not list:
            return contextlib.nullcontext()
        return self._read_ahead.reading(indices)


def _pooled(collate_fn: Callable[[Any], Any], packer: BatchPacker | None) -> Callable[[Any], Any]:
    """Return a function that gives what `collate_fn` gives, with the large tensors in memory that is used again."""
    if collate_fn is default_collate:
        return pooled_collate(Buffers()) if packer is None else collate_fn  # A packer has seen to this one already.
    return PooledCollateFn(collate_fn, Buffers().empty if packer is None else packer.empty)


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
