"""Puts the patches in place for one batch, and takes them away once its images are ordinary again."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from feedline.image.lazy import patches, trials
from feedline.image.lazy.patches import PatchGroup
from feedline.image.lazy.pixels import Demand
from feedline.image.lazy.reading import Reading, current, replaced

if TYPE_CHECKING:
    from feedline._native import Catalogue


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
    """Opens the scope of each batch of one dataset. `sync` is called after a batch that used Pillow."""

    def __init__(
        self,
        allocate: Callable[[tuple[int, ...], torch.dtype], torch.Tensor] | None,
        count: Callable[[str | None], None],
        catalogue: Callable[[], "Catalogue | None"],
        sync: Callable[[], None],
    ) -> None:
        self._allocate, self._count, self._catalogue, self._sync = allocate, count, catalogue, sync
        self._demand = Demand()
        self._uses_pillow = False

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        outer = current.reading, current.begin
        held: list[PatchGroup] = []
        begun: list[Reading] = []

        def begin() -> Reading | None:
            current.begin = None
            if prepare() is None:
                _acquire(_groups(), held)
                if patches.guards_pixels():
                    begun.append(Reading(self._allocate, self._count, self._catalogue, self._demand))
                    current.reading, self._uses_pillow = begun[0], True
            return current.reading

        try:
            current.reading, current.begin = None, begin
            _acquire([patches.LOADS], held)
            if self._uses_pillow:
                begin()  # A call that is under way when the patches arrive would be slow.
            yield
        finally:
            current.reading, current.begin = outer
            # If this is interrupted, the patches stay, so that the remaining lazy images still work.
            for reading in begun:
                reading.finish()
            for group in held:
                group.release()
        if begun:
            self._sync()


def _groups() -> list[PatchGroup]:
    """A script that does not use torchvision should not have to wait for its import."""
    return [patches.PILLOW, patches.TORCHVISION] if "torchvision.transforms" in sys.modules else [patches.PILLOW]


def _acquire(groups: list[PatchGroup], held: list[PatchGroup]) -> None:
    for group in groups:
        group.acquire()
        held.append(group)
