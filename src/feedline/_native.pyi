import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.image.decoding import InMemory
from feedline.image.recipe import Geometry

class PackState(enum.Enum):
    LOADED = 0
    UNREADABLE = 1
    DAMAGED = 2

class Catalogue:
    """Where each seek-index entry is: in a pack, or pending in memory."""

    def add_pack(self, path: bytes, /) -> PackState:
        """The pack's entries replace those known so far, pending ones included."""

    def pack_pending(self, largest: int, /) -> bytes:
        """As many pending entries as fit a pack of `largest` bytes; empty if none does."""

    def entry_for(self, data: bytes | memoryview, /) -> bytes:
        """The entry of this JPEG, recorded if it is new; empty for a file that gets none."""

    @property
    def published_count(self) -> int: ...
    @property
    def pending_count(self) -> int: ...
    @property
    def pending_bytes(self) -> int: ...
    @property
    def hits(self) -> int: ...
    @property
    def misses(self) -> int: ...

class Pipeline:
    """Declines a sample that it cannot render exactly, without saying why: the reference path finds that out."""

    def __init__(self, geometry: Geometry, table: NDArray[Any] | None, exif: bool = False) -> None: ...
    def files(
        self,
        prefix: bytes,
        names: bytes,
        offsets: NDArray[np.int64],
        indices: NDArray[np.int64],
        keys: NDArray[np.uint64],
        out: NDArray[Any],
        rows: NDArray[np.int64],
        done: NDArray[np.uint8],
        start: int,
        catalogue: Catalogue | None,
        most_pixels: int,
    ) -> int:
        """Render samples from `start` on. Returns the first that is declined, or their count."""

    def in_memory(
        self,
        files: list[InMemory],
        keys: NDArray[np.uint64],
        out: NDArray[Any],
        rows: NDArray[np.int64],
        done: NDArray[np.uint8],
        start: int,
        catalogue: Catalogue | None,
        most_pixels: int,
    ) -> int:
        """Like `files`."""

    def arrays(
        self,
        images: NDArray[np.uint8],
        indices: NDArray[np.int64],
        keys: NDArray[np.uint64],
        out: NDArray[Any],
        rows: NDArray[np.int64],
        start: int,
    ) -> int:
        """Like `files`."""

    def file(self, path: bytes, key: int, catalogue: Catalogue | None, most_pixels: int) -> NDArray[Any] | None: ...
    def one_in_memory(
        self, file: InMemory, key: int, catalogue: Catalogue | None, most_pixels: int
    ) -> NDArray[Any] | None: ...
    def array(self, image: NDArray[np.uint8], key: int) -> NDArray[Any] | None: ...

def warp(
    image: NDArray[np.uint8], matrix: tuple[float, ...], bicubic: bool, fill: tuple[int, ...], out: NDArray[np.uint8]
) -> bool:
    """Pillow's bilinear or bicubic affine transform of (H, W, C) pixels. Declines a matrix with absurd numbers."""

def take_costs() -> tuple[float, float, int, int]:
    """This thread's seconds of reading and of decoding, and its index hits and misses, since the last call."""

def set_vectorised(wanted: bool, /) -> bool:
    """Choose between AVX2 and portable code for the whole process. Returns whether AVX2 is now in use."""
