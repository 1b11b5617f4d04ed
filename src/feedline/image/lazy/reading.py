"""Turns lazy images on for the reading of one batch."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from feedline.image.extension import native_missing

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

FAST = "fast"


def why_off() -> str | None:
    """Return the reason why images are not lazy, or None if they are."""
    if os.environ.get("FEEDLINE_LAZY_IMAGES") == "0":
        return "FEEDLINE_LAZY_IMAGES=0 turns it off"
    if reason := native_missing():
        return f"the native extension is not in use: {reason}"
    return None


class LazyImages:
    """Makes the images of one dataset lazy, in one process. `allocate` gives a sample's tensor its memory."""

    def __init__(self, dataset: object, allocate: Allocate | None = None) -> None:
        self._counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Surround the reading and collating of one batch on this thread."""
        yield

    def end_epoch(self) -> None:
        """Publish the seek points that were recorded."""

    def take_counts(self) -> Counter[str]:
        """Return and reset the number of `FAST` images, and of those that fell back for each reason."""
        counts, self._counts = self._counts, Counter()
        return counts
