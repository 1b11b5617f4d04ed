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
from feedline.dropin.fetching import FastFetcher, FetchContext

_stock_create_fetcher: Callable[..., Any] = _DatasetKind.create_fetcher
_stock_next_index: Callable[..., Any] = _BaseDataLoaderIter._next_index
_worker_context: FetchContext | None = None


def mark_new_loaders(loader_class: type) -> None:
    """Mark the instances that this class and its subclasses make from now on."""
    _intercept(loader_class, "timeout", _marked_timeout)


def counts_of(loader: Any) -> ImageCounts | None:
    """Return the counts of a marked loader, or None for any other."""
    return loader.timeout.counts if isinstance(loader.timeout, _MarkedTimeout) else None


class _MarkedTimeout:
    counts: ImageCounts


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


def _marked_timeout(loader: Any, seconds: Any) -> _MarkedTimeout:
    """Keep the counts that the loader has, or else share those of the loader that it is being rebuilt from."""
    earlier = vars(loader).get("timeout", seconds)
    return _mark(seconds, earlier.counts if isinstance(earlier, _MarkedTimeout) else None)


class _MarkedCollate:
    """Carries the mark from an iterator to `create_fetcher`. Each worker has a copy of its own."""

    def __init__(self, collate_fn: Callable[[Any], Any], counts_number: int) -> None:
        self.collate_fn = collate_fn
        self.counts_number = counts_number
        self.home_process = os.getpid()
        self.context: FetchContext | None = None

    def __call__(self, samples: Any) -> Any:
        return self.collate_fn(samples)


def _marked_collate(iterator: Any, collate_fn: Any) -> Any:
    timeout = getattr(iterator, "_timeout", None)
    return _MarkedCollate(collate_fn, timeout.counts.number) if isinstance(timeout, _MarkedTimeout) else collate_fn


def _create_fetcher(kind: int, dataset: Any, auto_collation: bool, collate_fn: Any, drop_last: bool) -> Any:
    global _worker_context
    if not isinstance(collate_fn, _MarkedCollate):
        return _stock_create_fetcher(kind, dataset, auto_collation, collate_fn, drop_last)
    if collate_fn.context is None:
        in_worker = os.getpid() != collate_fn.home_process
        collate_fn.context = FetchContext(dataset, collate_fn.counts_number, in_worker)
        if in_worker:
            _worker_context = collate_fn.context
    fetcher = _stock_create_fetcher(kind, dataset, auto_collation, collate_fn.collate_fn, drop_last)
    return FastFetcher(fetcher, collate_fn.context)


def _next_index(iterator: Any) -> Any:
    try:
        return _stock_next_index(iterator)
    except StopIteration:
        if isinstance(marked := getattr(iterator, "_collate_fn", None), _MarkedCollate):
            _announce_end_of_epoch(iterator, marked)
        raise


def _announce_end_of_epoch(iterator: Any, marked: _MarkedCollate) -> None:
    """Have seek points published. A worker that is not persistent needs no telling, as it publishes when it exits."""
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


def _intercept(owner: type, name: str, convert: Callable[[Any, Any], Any]) -> None:
    """Convert what is assigned to an attribute. The result stays in `vars(instance)`, where Lightning looks for it."""

    def read(instance: Any) -> Any:
        if name not in vars(instance):
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")
        return vars(instance)[name]

    def write(instance: Any, value: Any) -> None:
        vars(instance)[name] = convert(instance, value)

    setattr(owner, name, property(read, write))


_intercept(_BaseDataLoaderIter, "_collate_fn", _marked_collate)
_BaseDataLoaderIter._next_index = _next_index  # type: ignore[method-assign, assignment]
_DatasetKind.create_fetcher = staticmethod(_create_fetcher)  # type: ignore[method-assign]
