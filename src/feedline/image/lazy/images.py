"""The lazy images of one dataset: whether they are on, where their seek points are kept, and how they are counted."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from feedline.image.extension import native_missing
from feedline.image.seek_cache import SeekStore

if TYPE_CHECKING:
    from feedline._native import Catalogue
    from feedline.image.lazy.scopes import Scopes

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

FAST = "fast"

_WRAPPED = ("dataset", "datasets", "reader")  # Subset, ConcatDataset and timm's ImageDataset hold their data in these.
_DEEPEST_WRAPPING = 16


def why_off() -> str | None:
    """Return the reason why images are not lazy, or None if they are.

    The first call runs the trials. Call it before workers are forked, so that they inherit the verdicts.
    """
    if reason := _why_unavailable():
        return reason
    from feedline.image.lazy.scopes import prepare  # This import needs the extension.

    return prepare()


class LazyImages:
    """Makes the images of one dataset lazy, in one process. `allocate` gives a sample's tensor its memory."""

    def __init__(self, dataset: object, allocate: Allocate | None = None) -> None:
        self._dataset = dataset
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._store: SeekStore | None = None
        self._is_new_epoch = False
        self._scopes: Scopes | None = None
        if _why_unavailable() is None:
            from feedline.image.lazy import scopes

            self._scopes = scopes.Scopes(allocate, self._count, self.catalogue, self._sync)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Surround the reading and collating of one batch on this thread. No lazy image outlives the block."""
        return contextlib.nullcontext() if self._scopes is None else self._scopes.open()

    def end_epoch(self) -> None:
        """Publish the seek points that were recorded, and pick up those of other workers at the next JPEG."""
        if self._store is not None:
            self._store.end_epoch()
        self._is_new_epoch = True

    def take_counts(self) -> Counter[str]:
        """Return and reset the number of `FAST` images, and of those that fell back for each reason."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts

    def _count(self, reason: str | None) -> None:
        with self._lock:
            self._counts[reason or FAST] += 1

    def catalogue(self) -> "Catalogue | None":
        """Return the seek index that the lazy images use, or None if they are off."""
        if self._scopes is None:
            return None
        if self._store is None:
            self._store, self._is_new_epoch = SeekStore.of(seek_namespace(self._dataset)), True
        if self._is_new_epoch:
            self._is_new_epoch = False
            self._store.refresh()
        return self._store.catalogue()

    def _sync(self) -> None:
        if self._store is not None:
            self._store.sync_if_due()


def seek_namespace(dataset: Any) -> str:
    """Name a dataset in a way that all workers and runs agree on. One with a `root` is named as `Loader` names it.

    Entries are found by a file's content, so a name that two datasets share costs some memory and nothing else.
    """
    for _ in range(_DEEPEST_WRAPPING):
        attributes = getattr(dataset, "__dict__", {})  # Properties are not read, since they may do anything.
        root = attributes.get("root")
        if isinstance(root, str | bytes | os.PathLike) and os.path.isdir(folder := os.path.expanduser(root)):
            return os.path.realpath(os.fsdecode(folder))
        inner = next((attributes[name] for name in _WRAPPED if name in attributes), None)
        if isinstance(inner, list) and inner and isinstance(dataset, torch.utils.data.ConcatDataset):
            inner = inner[0]
        if not hasattr(inner, "__dict__"):
            break
        dataset = inner
    # The dataset's own `__len__` may do anything, so its longest list stands in for its length.
    lists = [
        each for each in (dataset, *getattr(dataset, "__dict__", {}).values()) if type(each) in (list, tuple, range)
    ]
    length = max(map(len, lists), default=None)
    # The module is left out, because a script's is `__main__` but `__mp_main__` in a spawned worker.
    return f"dataset:{type(dataset).__qualname__}:{length}"


def _why_unavailable() -> str | None:
    if os.environ.get("FEEDLINE_LAZY_IMAGES") == "0":
        return "FEEDLINE_LAZY_IMAGES=0 turns it off"
    if reason := native_missing():
        return f"the native extension is not in use: {reason}"
    return None
