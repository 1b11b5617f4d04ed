"""Counts how a loader's images were decoded, in the process that iterates over it."""

import itertools
import os
import threading
import weakref
from collections import Counter
from typing import Any

from feedline.image.lazy import FAST, why_off

_numbers = itertools.count()
_by_number: "weakref.WeakValueDictionary[int, ImageCounts]" = weakref.WeakValueDictionary()
# Counts may arrive on torch's thread for pinning memory.
_lock = threading.Lock()


class ImageCounts:
    """The totals of one loader, and of the loaders that were rebuilt from it. Workers refer to them by `number`."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self._totals: Counter[str] = Counter()
        _by_number[self.number] = self

    def has_images(self) -> bool:
        return bool(self._totals)

    def stats(self) -> dict[str, Any]:
        with _lock:
            fallbacks = dict(self._totals.most_common())
        fast = fallbacks.pop(FAST, 0)
        return {"images": fast + sum(fallbacks.values()), "fast": fast, "fallbacks": fallbacks, "off": why_off()}

    def explain(self) -> str:
        stats = self.stats()
        if stats["off"]:
            return f"Images: all are left to Pillow, because {stats['off']}."
        if not stats["images"]:
            return "Images: none has been opened with Pillow so far."
        lines = [f"Images: {stats['fast']:,} of {stats['images']:,} went the fast way."]
        lines += [f"Fell back: {count:,} ({reason})." for reason, count in stats["fallbacks"].items()]
        return "\n".join(lines)


def record(number: int, counts: Counter[str]) -> None:
    """Add to the totals that have this number."""
    if (found := _by_number.get(number)) is not None:
        with _lock:
            found._totals.update(counts)


def _renew_lock() -> None:
    """Give a forked child a free lock, because another thread may have held the old one at the fork."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
