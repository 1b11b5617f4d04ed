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

_HEADER = struct.Struct("4q")  # It holds the version of the image's file, and then the shape.


class PixelCache:
    """The memory holds a table of offsets, and then each image after its header. Nothing is ever removed."""

    def __init__(self, slots: int, max_bytes: int, inherited: Any = None) -> None:
        self._slots, self.max_bytes = slots, max_bytes
        self._start = 8 * (slots + 2)
        size = self._start + max_bytes + _HEADER.size * slots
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

    def get(self, slot: int, version: int | None = None) -> Pixels | None:
        """Return the pixels that were kept for this version of the file. Without a version, any will do."""
        offset = int(self._offsets[slot])
        if not offset:
            return None
        kept, *shape = _HEADER.unpack_from(self._memory, offset)
        return np.ndarray(shape, np.uint8, self._memory, offset + _HEADER.size) if version in (None, kept) else None

    def put(self, slot: int, version: int | None, pixels: Pixels) -> None:
        """Keep `pixels` if they fit. An older version's room is not used again, since it may still be being read."""
        # The file's lock keeps other processes out. Unlike a semaphore, it is given up by a process that is killed.
        with self._locks.setdefault(os.getpid(), threading.Lock()), locked(self._file, math.inf, inherited=True):
            images, used = self._totals.tolist()
            is_new = not self._offsets[slot] and images < self._slots
            size = pixels.nbytes + (0 if is_new else _HEADER.size)
            if used + size > self.max_bytes:
                self._has_refused = True
            elif self.get(slot, version) is None:
                offset = self._start + used + _HEADER.size * images
                self._totals[:] = images + is_new, used + size
                # Writing through the kernel is quicker than faulting the pages in, and ends before the offset shows.
                data = _HEADER.pack(version or 0, *pixels.shape) + pixels.tobytes()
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
