"""Memory for decoded images, which a rank's threads and worker processes share. It is freed when they end."""

import math
import mmap
import os
import struct
import tempfile
import threading
import weakref
from multiprocessing import reduction
from typing import Any

import numpy as np

from feedline.image.decoding import Pixels
from feedline.util.files import locked

_SHAPE = struct.Struct("3q")


class PixelCache:
    """The memory holds a table of offsets, and then each image after its shape. Nothing is ever removed."""

    def __init__(self, slots: int, max_bytes: int, inherited: Any = None) -> None:
        self._slots, self.max_bytes = slots, max_bytes
        self._start = 8 * (slots + 2)
        size = self._start + max_bytes + _SHAPE.size * slots
        self._file = _nameless_file(size) if inherited is None else inherited.detach()
        weakref.finalize(self, os.close, self._file)
        self._memory = mmap.mmap(self._file, size)
        table = np.frombuffer(self._memory, np.int64, slots + 2)
        # The totals count the images and their bytes. An empty slot has the offset 0.
        self._totals, self._offsets = table[:2], table[2:]
        # Each process has its own lock, since a fork may copy one that is held.
        self._locks: dict[int, threading.Lock] = {}
        self._has_refused = False

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelCache, (self._slots, self.max_bytes, reduction.DupFd(self._file))

    @property
    def is_full(self) -> bool:
        return self._has_refused or int(self._totals[1]) >= self.max_bytes

    def describe(self) -> str:
        images, used = self._totals.tolist()
        return f"{images:,} images in {used / 1e6:,.1f} of {self.max_bytes / 1e6:,.1f} MB"

    def get(self, slot: int) -> Pixels | None:
        offset = int(self._offsets[slot])
        if not offset:
            return None
        return np.ndarray(_SHAPE.unpack_from(self._memory, offset), np.uint8, self._memory, offset + _SHAPE.size)

    def put(self, slot: int, pixels: Pixels) -> None:
        """Keep `pixels` if they fit."""
        # The file's lock keeps other processes out. Unlike a semaphore, it is given up by a process that is killed.
        with self._locks.setdefault(os.getpid(), threading.Lock()), locked(self._file, math.inf, inherited=True):
            images, used = self._totals.tolist()
            if used + pixels.nbytes > self.max_bytes:
                self._has_refused = True
            elif not self._offsets[slot] and images < self._slots:
                offset = self._start + used + _SHAPE.size * images
                self._totals[:] = images + 1, used + pixels.nbytes
                # Writing through the kernel is quicker than faulting the pages in, and ends before the offset shows.
                data = _SHAPE.pack(*pixels.shape) + pixels.tobytes()
                if os.pwrite(self._file, data, offset) == len(data):
                    self._offsets[slot] = offset


def _nameless_file(size: int) -> int:
    """Create a sparse file without a name. Its pages take no memory until they are written."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("feedline")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor
