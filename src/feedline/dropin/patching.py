"""All that Feedline changes in torch's data loading. tests/dropin/test_patching.py guards it.

A fast loader is one whose `timeout` is marked. Trainers rebuild a loader from its attributes, so the mark has to ride
on one of them. It is on `timeout` because scripts inspect and replace the others: Lightning seeds workers only if
`worker_init_fn` is None, and timm sets attributes of `collate_fn`.

An iterator copies `timeout` from its loader, and then `collate_fn`. If the first is marked, it gets the second wrapped.
torch hands the wrapper to `create_fetcher`, in this process or in a worker, and that makes a `FastFetcher`. A spawned
worker imports this module when it unpickles the wrapper. Loaders without the mark pass through unchanged.
"""

import numbers
import os
import queue
from collections.abc import Callable
from typing import Any, NoReturn

from torch.utils.data.dataloader import _BaseDataLoaderIter, _DatasetKind

from feedline.dropin.counts import ImageCounts
from feedline.dropin.fetching import FastFetcher, FetchContext, FetchSettings
from feedline.image.lazy import why_off
from feedline.runtime.forkserver import ForkserverSetup
from feedline.runtime.shared_buffers import SharedBuffers

# Another library's iterator may run its workers in a way that the patches do not suit, so it is left alone.
_KNOWN_ITERATORS = {
    "_SingleProcessDataLoaderIter",
    "_MultiProcessingDataLoaderIter",
    "_StatefulSingleProcessDataLoaderIter",
    "_StatefulMultiProcessingDataLoaderIter",
}

_stock_create_fetcher: Callable[..., Any] = _DatasetKind.create_fetcher
_stock_next_index: Callable[..., Any] = _BaseDataLoaderIter._next_index
_worker_context: FetchContext | None = None


def mark_new_loaders(loader_class: Any) -> None:
    """Mark the instances that this class and its subclasses make from now on."""
    loader_class.timeout = property(_get_timeout, _set_timeout)


def counts_of(loader: Any) -> ImageCounts | None:
    """Return the counts of a marked loader, or None for any other."""
    return loader.timeout.counts if isinstance(loader.timeout, _MarkedTimeout) else None


class _MarkedTimeout:
    """A number of seconds that also holds what Feedline keeps for a loader."""

    counts: ImageCounts
    last_buffers: SharedBuffers  # Holding them keeps their pages warm for the next epoch's workers.


class _MarkedInt(_MarkedTimeout, int):
    def __reduce__(self) -> tuple[Any, ...]:
        return _mark, (int(self),)


class _MarkedFloat(_MarkedTimeout, float):
    def __reduce__(self) -> tuple[Any, ...]:
        return _mark, (float(self),)


def _mark(seconds: Any, counts: ImageCounts | None = None) -> _MarkedTimeout:
    """Pickles of loaders name this function. They hold no counts, so a loader that is unpickled starts from zero."""
    marked = _MarkedInt(seconds) if isinstance(seconds, numbers.Integral) else _MarkedFloat(seconds)
    marked.counts = counts or ImageCounts()
    return marked


def _get_timeout(loader: Any) -> Any:
    return _stored(loader, "timeout")


def _set_timeout(loader: Any, seconds: Any) -> None:
    """Keep the counts that the loader has, or else share those of the loader that it is being rebuilt from."""
    earlier = vars(loader).get("timeout", seconds)
    if isinstance(seconds, numbers.Real):
        seconds = _mark(seconds, earlier.counts if isinstance(earlier, _MarkedTimeout) else None)
    vars(loader)["timeout"] = seconds  # Lightning rebuilds a loader from `vars(loader)`.


class _MarkedCollate:
    """Carries the mark from an iterator to `create_fetcher`. Each worker has a copy of its own."""

    def __init__(self, settings: FetchSettings) -> None:
        self.settings = settings
        self.context: FetchContext | None = None
        self.exhausted_sampler: object = None
        self.setup = ForkserverSetup("FEEDLINE_")  # Other variables stay as torch's own workers would have them.

    def __call__(self, samples: Any) -> Any:
        return self.settings.collate_fn(samples)


def _get_collate_fn(iterator: Any) -> Any:
    """Wrap the function when it is first read, because by then the iterator has all its settings."""
    collate_fn, mark = _stored(iterator, "_collate_fn"), getattr(iterator, "_timeout", None)
    if isinstance(mark, _MarkedTimeout) and not isinstance(collate_fn, _MarkedCollate) and _is_known(iterator):
        shared = None
        if workers := _stored(iterator, "_num_workers"):
            shared = mark.last_buffers = SharedBuffers(workers * iterator._prefetch_factor)
            if mark.counts.has_images():
                why_off()  # This runs the trials here, or else each new worker would repeat them in every epoch.
        settings = FetchSettings(collate_fn, mark.counts.number, mark.counts.has_images(), shared, os.getpid())
        collate_fn = _MarkedCollate(settings)
        _set_collate_fn(iterator, collate_fn)
    return collate_fn


def _is_known(iterator: Any) -> bool:
    return any(kind.__name__ in _KNOWN_ITERATORS for kind in type(iterator).__mro__)


def _set_collate_fn(iterator: Any, collate_fn: Any) -> None:
    vars(iterator)["_collate_fn"] = collate_fn


def _create_fetcher(kind: int, dataset: Any, auto_collation: bool, collate_fn: Any, drop_last: bool) -> Any:
    global _worker_context
    if not isinstance(collate_fn, _MarkedCollate):
        return _stock_create_fetcher(kind, dataset, auto_collation, collate_fn, drop_last)
    marked = collate_fn
    if marked.context is None:
        marked.context = FetchContext(dataset, marked.settings)
        if marked.context.in_worker:
            _worker_context = marked.context
    fetcher = _stock_create_fetcher(kind, dataset, auto_collation, marked.context.collate, drop_last)
    return FastFetcher(fetcher, marked.context)


def _next_index(iterator: Any) -> Any:
    try:
        return _stock_next_index(iterator)
    except StopIteration:
        if isinstance(marked := getattr(iterator, "_collate_fn", None), _MarkedCollate):
            _announce_end_of_epoch(iterator, marked)
        raise


def _announce_end_of_epoch(iterator: Any, marked: _MarkedCollate) -> None:
    """Have seek points published. A worker that is not persistent needs no telling, as it publishes when it exits."""
    if marked.exhausted_sampler is iterator._sampler_iter:
        return  # torch asks again for each batch that is still under way.
    marked.exhausted_sampler = iterator._sampler_iter
    if marked.context is not None:
        marked.context.end_epoch()
    elif iterator._persistent_workers:
        for index_queue in iterator._index_queues:
            index_queue.put(_EndOfEpoch())


class _EndOfEpoch:
    """Follows a worker's last indices. It does its work as it is unpickled, since the worker's loop has no hook."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _end_epoch_in_worker, ()


def _end_epoch_in_worker() -> NoReturn:
    if _worker_context is not None:
        _worker_context.end_epoch()
    raise queue.Empty  # The worker's loop takes this to mean that nothing came, and goes on waiting.


def _stored(instance: Any, name: str) -> Any:
    if name not in vars(instance):
        raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")
    return vars(instance)[name]


for _owner, _name, _patch in (
    (_BaseDataLoaderIter, "_collate_fn", property(_get_collate_fn, _set_collate_fn)),
    (_BaseDataLoaderIter, "_next_index", _next_index),
    (_DatasetKind, "create_fetcher", staticmethod(_create_fetcher)),
):
    setattr(_owner, _name, _patch)
