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

# The colour kernels equal Pillow bit for bit. They take planes: uint8 arrays of shape (C, H, W), with C being 1 or 3,
# sides from 1 to 2**24, and unit stride along W. Rows and channels may have any stride, even zero or a negative one.
# Inputs are never changed, and results are new contiguous arrays. Another dtype or rank raises TypeError. Any other
# broken rule raises ValueError, and so does a factor or a radius that is not finite or is beyond 1e6 either way.

def blend(first: NDArray[np.uint8], second: NDArray[np.uint8], factor: float, /) -> NDArray[np.uint8]:
    """`Image.blend` of two images of one shape."""

def adjust_brightness(planes: NDArray[np.uint8], factor: float, /) -> NDArray[np.uint8]:
    """`ImageEnhance.Brightness`, which is a blend from black."""

def adjust_contrast(planes: NDArray[np.uint8], factor: float, /) -> NDArray[np.uint8]:
    """`ImageEnhance.Contrast`, which is a blend from the rounded mean of the grey image."""

def adjust_saturation(planes: NDArray[np.uint8], factor: float, /) -> NDArray[np.uint8]:
    """`ImageEnhance.Color`, which is a blend from the grey image."""

def to_grey(planes: NDArray[np.uint8], /) -> NDArray[np.uint8]:
    """`convert("L")`, as one plane. Broadcasting that plane to three gives `convert("RGB")`."""

def rgb_to_hsv(planes: NDArray[np.uint8], /) -> NDArray[np.uint8]:
    """`convert("HSV")` of three planes."""

def hsv_to_rgb(planes: NDArray[np.uint8], /) -> NDArray[np.uint8]:
    """`convert("RGB")` of three planes of HSV."""

def shift_hue(planes: NDArray[np.uint8], shift: int, /) -> NDArray[np.uint8]:
    """Convert three planes to HSV, add `shift` to the hue modulo 256, and convert them back."""

def map_levels(planes: NDArray[np.uint8], table: bytes, /) -> NDArray[np.uint8]:
    """`Image.point`. The table has 256 bytes for each channel in turn, or 256 that serve them all."""

def histogram(planes: NDArray[np.uint8], /) -> list[int]:
    """`Image.histogram`, which has 256 counts for each channel in turn."""

def gaussian_blur(planes: NDArray[np.uint8], x_radius: float, y_radius: float, /) -> NDArray[np.uint8]:
    """`ImageFilter.GaussianBlur((x_radius, y_radius))`. Neither radius may be negative."""

def take_costs() -> tuple[float, float, int, int]:
    """This thread's seconds of reading and of decoding, and its index hits and misses, since the last call."""

def set_vectorised(wanted: bool, /) -> bool:
    """Choose between AVX2 and portable code for the whole process. Returns whether AVX2 is now in use."""
