"""Keeps track of the batch that a thread is reading, and of the lazy images that were made for it."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from PIL import Image

from feedline.image.lazy.pillow_internals import make_ordinary, new_like
from feedline.image.lazy.pixels import Demand, LazyPixels

if TYPE_CHECKING:
    from feedline._native import Catalogue

_FIRST_SWEEP_AT = 4096


class Reading:
    """What the operations need during one batch."""

    __slots__ = ("_images", "_sweep_at", "allocate", "catalogue", "count", "demand")

    def __init__(
        self,
        allocate: Callable[[tuple[int, ...], torch.dtype], torch.Tensor] | None,
        count: Callable[[str | None], None],
        catalogue: Callable[[], "Catalogue | None"],
        demand: Demand,
    ) -> None:
        """`count` is given the reason why Pillow did some work, or None for a JPEG that went the fast way."""
        self.allocate, self.count, self.catalogue, self.demand = allocate, count, catalogue, demand
        self._images: list[weakref.ref[Image.Image]] = []
        self._sweep_at = _FIRST_SWEEP_AT

    def track(self, image: Image.Image) -> Image.Image:
        if len(self._images) >= self._sweep_at:
            self._images = [reference for reference in self._images if reference() is not None]
            self._sweep_at = _FIRST_SWEEP_AT + 2 * len(self._images)
        self._images.append(weakref.ref(image))
        return image

    def new_image(self, pixels: LazyPixels, like: Image.Image | None = None) -> Image.Image:
        """Return a lazy image with the `info` of `like`, or with none."""
        return self.track(new_like(_WITHOUT_INFO if like is None else like, pixels))

    def finish(self) -> None:
        """Make ordinary images of the lazy ones that are still alive."""
        for reference in self._images:
            if (image := reference()) is not None:
                make_ordinary(image)


class _ThreadState(threading.local):
    reading: Reading | None = None
    # Until a batch first uses Pillow, there is no `reading` but only this function, which begins one.
    begin: Callable[[], Reading | None] | None = None


_WITHOUT_INFO = Image.Image()
current = _ThreadState()


@contextlib.contextmanager
def replaced(reading: Reading | None) -> Iterator[None]:
    """Let this thread use another reading for a while. With None, every call goes to the libraries' own code."""
    before = current.reading, current.begin
    current.reading, current.begin = reading, None
    try:
        yield
    finally:
        current.reading, current.begin = before
