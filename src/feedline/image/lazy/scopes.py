"""Puts the patches in place for one batch, and takes them away once its images are ordinary again."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from PIL import Image

from feedline.image.lazy import patches, trials
from feedline.image.lazy.operations import SMALLEST_AREA, TINY
from feedline.image.lazy.patches import PatchGroup
from feedline.image.lazy.pixels import Demand
from feedline.image.lazy.reading import Reading, current, replaced

if TYPE_CHECKING:
    from feedline._native import Catalogue

# Watching for images that come from arrays would slow down tiny ones, so only some batches do it. Once many batches in
# a row have loaded no file, the others do not watch for files either.
_WATCH_ALL_EVERY, _MANY_BATCHES = 32, 64


def prepare() -> str | None:
    """Run the trials that have not been run yet. Return the reason if no image can be lazy."""
    if not trials.can_run():
        return "PIL.Image.MAX_IMAGE_PIXELS is too low to try the installed Pillow"
    with replaced(None):
        if not trials.storage_passes():
            return "the installed Pillow keeps an image's pixels in a way that Feedline does not know"
        trials.decoding_passes()
    for group in _groups():
        group.prepare()
    return None


class Scopes:
    """Opens the scope of each batch of one dataset. `sync` is called after a batch that had lazy images."""

    def __init__(
        self,
        allocate: Callable[[tuple[int, ...], torch.dtype], torch.Tensor] | None,
        count: Callable[[str | None], None],
        catalogue: Callable[[], "Catalogue | None"],
        sync: Callable[[], None],
    ) -> None:
        self.count, self.sync = count, sync
        self.new_reading = partial(Reading, allocate, count, catalogue, Demand())
        self.had_lazy_images = False
        self.batches_without_files = 0
        self._batches = 0

    def open(self) -> contextlib.AbstractContextManager[None]:
        watches_all_images = self._batches % _WATCH_ALL_EVERY == 0
        self._batches += 1
        self.batches_without_files += 1
        if watches_all_images or self.batches_without_files <= _MANY_BATCHES:
            return _Scope(self, watches_all_images)
        return contextlib.nullcontext()


class _Scope:
    """Patches cost time to put in place, so a scope only watches for a large image until it has seen one."""

    __slots__ = ("_held", "_outer", "_reading", "_scopes", "_watches_all_images")

    def __init__(self, scopes: Scopes, watches_all_images: bool) -> None:
        self._scopes, self._watches_all_images = scopes, watches_all_images
        self._held: list[PatchGroup] = []
        self._reading: Reading | None = None

    def __enter__(self) -> None:
        self._outer = current.reading, current.notice
        try:
            current.reading, current.notice = None, self._notice
            self._acquire(patches.FILE_LOAD)
            if self._scopes.had_lazy_images:
                self._begin()  # A call that is under way when the patches arrive would be slow.
            elif self._watches_all_images:
                self._acquire(patches.IMAGE_LOAD)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        current.reading, current.notice = self._outer
        # If this is interrupted, the patches stay, so that the remaining lazy images still work.
        self._scopes.had_lazy_images = self._reading is not None and self._reading.finish()
        for group in self._held:
            group.release(self)
        if self._scopes.had_lazy_images:
            self._scopes.batches_without_files = 0
            self._scopes.sync()

    def _notice(self, image: Image.Image, is_unread_file: bool) -> Reading | None:
        width, height = image.size
        if is_unread_file:
            self._scopes.batches_without_files = 0
        if width * height >= SMALLEST_AREA:
            self._begin()
        elif is_unread_file:
            self._scopes.count(TINY)
        return self._reading

    def _begin(self) -> None:
        current.notice = None
        if prepare() is None:
            for group in _groups():
                self._acquire(group)
            if patches.guards_pixels():
                current.reading = self._reading = self._scopes.new_reading()

    def _acquire(self, group: PatchGroup) -> None:
        self._held.append(group)
        group.acquire(self)


def _groups() -> list[PatchGroup]:
    groups = [patches.IMAGE_LOAD, patches.PILLOW]
    # A script that does not use torchvision should not have to wait for its import.
    has_torchvision = "torchvision.transforms" in sys.modules and patches.is_torchvision_unchanged()
    return [*groups, patches.TORCHVISION] if has_torchvision else groups
