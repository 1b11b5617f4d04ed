"""Keeps track of the batch that a thread is reading, and of the lazy images that were made for it."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image

from feedline.image.lazy.pillow_internals import make_ordinary, new_image
from feedline.image.lazy.pixels import Demand, LazyPixels

if TYPE_CHECKING:
    from feedline._native import Catalogue


class Reading:
    """What the operations need during one batch."""

    __slots__ = ("_images", "allocate", "catalogue", "count", "demand", "draws")

    def __init__(
        self,
        allocate: Callable[[tuple[int, ...], torch.dtype], torch.Tensor] | None,
        count: Callable[[str | None], None],
        catalogue: Callable[[], "Catalogue | None"],
        demand: Demand,
    ) -> None:
        """`count` is given the reason why Pillow did some work, or None for a JPEG that went the fast way."""
        self.allocate, self.count, self.catalogue, self.demand = allocate, count, catalogue, demand
        self.draws: Any = None  # `random_steps` keeps its tensors here.
        self._images: list[weakref.ref[Image.Image]] = []

    def track(self, image: Image.Image) -> None:
        self._images.append(weakref.ref(image))

    def new_image(self, pixels: LazyPixels, like: Image.Image | None = None) -> Image.Image:
        """Return a lazy image with the `info` of `like`, or with none."""
        image = new_image(pixels, like)
        self._images.append(weakref.ref(image))
        return image

    def finish(self) -> bool:
        """Make ordinary images of the lazy ones that are still alive. Tell whether there ever were any."""
        for reference in self._images:
            if (image := reference()) is not None:
                make_ordinary(image)
        return bool(self._images)


class _ThreadState(threading.local):
    reading: Reading | None = None
    # Until there is a `reading`, this is told of each image that is loaded, and whether from a file. It may begin one.
    notice: Callable[[Image.Image, bool], Reading | None] | None = None


current = _ThreadState()


@contextlib.contextmanager
def replaced(reading: Reading | None) -> Iterator[None]:
    """Let this thread use another reading for a while. With None, every call goes to the libraries' own code."""
    before = current.reading, current.notice
    current.reading, current.notice = reading, None
    try:
        yield
    finally:
        current.reading, current.notice = before
