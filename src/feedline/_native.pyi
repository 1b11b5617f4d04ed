import enum
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.image.augment.erasing import Eraser
from feedline.image.augment.operations import Operation
from feedline.image.decoding import InMemory
from feedline.image.mixup import Mixer
from feedline.image.recipe import Geometry

class PackState(enum.Enum):
    LOADED = 0
    UNREADABLE = 1
    DAMAGED = 2

class Catalogue:
    """Where each seek-index entry is: in a pack, or pending in memory."""

    def add_pack(self, path: bytes, /) -> PackState:
        """Pending entries that a newly written pack has too are dropped."""

    def remove_pack(self, path: bytes, /) -> None:
        """Close a pack that was added."""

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

class Merger:
    """Writes the entries of some packs to an empty file. Of two with one key, the later pack's is kept."""

    def __init__(self, paths: list[str], descriptor: int, /) -> None: ...
    @property
    def states(self) -> list[PackState]:
        """Only the loaded packs are in the result."""

    def advance(self) -> bool:
        """Write a few megabytes, and return False once the result is complete. It may raise `OSError`."""

class ReadPool:
    """I/O threads that hold about `budget` bytes ready for so many consuming threads."""

    def __init__(self, consumers: int, budget: int, /) -> None: ...
    def close(self) -> None: ...
    @property
    def is_slow(self) -> bool:
        """Whether reading ahead pays. It is true until a read has been timed."""

    @property
    def concurrency(self) -> int: ...
    @property
    def latency(self) -> float: ...

class Reads:
    """Queues some `LocalRead`s. Those that have not been taken are discarded along with this object."""

    def __init__(self, pool: ReadPool, requests: list[Any], /) -> None: ...
    def take(self, number: int, seconds: float, /) -> NDArray[np.uint8] | bool | None:
        """The bytes, once. None tells the caller to read them itself, and False that they are still on their way."""

class Shard:
    def __init__(self, path: str, size: int, changed: int, end: int, samples: int, is_original: bool, /) -> None: ...

class ShardRun:
    """Some samples of local shards. Shard `s` begins with sample `starts[s]`, and `starts[-1]` is the count of all.

    A field is the first of its codes that a sample has. Each list has an item for each of `indices`.
    """

    def __init__(
        self, starts: NDArray[np.int64], indices: NDArray[np.int64], fields: Sequence[Sequence[int]], image: int, /
    ) -> None: ...
    @property
    def shards(self) -> list[int]: ...
    @property
    def pages(self) -> list[int]: ...
    @property
    def reached(self) -> int:
        """The position in the run of the sample that is being read."""

    def read(self, files: list[Shard], pages: list[bytes], largest_member: int, longest_gap: int, /) -> bool:
        """Reads and checks the samples, or declines them all. The methods below need this to have succeeded."""

    def data(self) -> NDArray[np.uint8]: ...
    def image_place(self, sample: int, /) -> tuple[int, int, int, int]:
        """Gives the image's shard, and the offsets in `data` of its headers, its contents and its end."""

    def values(self, field: int, /) -> list[int]:
        """Gives the index's `value` of each member."""

    def point_bytes(self) -> list[int]: ...
    def texts(self, field: int, /) -> list[str | None]:
        """Gives None for a member that is not UTF-8."""

    def keys(self) -> list[str | None]:
        """Gives None where the image's name is odd, or is in an extended header."""

class Pipeline:
    """Declines a sample that it cannot render exactly, without saying why: the reference path finds that out."""

    def __init__(
        self,
        geometry: Geometry,
        table: NDArray[Any] | None,
        exif: bool = False,
        operations: Sequence[Operation] = (),
        eraser: Eraser | None = None,
    ) -> None:
        """Each sample passes through the geometry, the operations, the table and the eraser, in that order."""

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

    def in_run(
        self,
        run: ShardRun,
        indices: NDArray[np.int64],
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

# Planes are uint8 arrays of shape (C, H, W), where C is 1 or 3 and the stride along W is 1. The planes and pixels that
# are returned below are new, contiguous and writable, and their memory is used again once nothing refers to it.
#
# An edit does what Pillow's method does:
#   ("crop", left, top, right, bottom) is black wherever the box lies outside the image.
#   ("flip", vertical) swaps top and bottom if `vertical` is true, and otherwise left and right.
#   ("resize", width, height, resample, height_first) takes the number of any of Pillow's six filters. The order of the
#   two passes changes the rounding, and Pillow's releases choose it differently. Nearest has no passes.
# A function that takes edits returns None if a side would be empty, a side or number is beyond 2**24, or memory
# runs out.
_Edit: TypeAlias = (
    tuple[Literal["crop"], int, int, int, int]
    | tuple[Literal["flip"], bool]
    | tuple[Literal["resize"], int, int, int, bool]
)

class Jpeg:
    """A file that is parsed, hashed and checked once, and then gives any number of views. Threads may share it."""

    def __init__(self, data: bytes, catalogue: Catalogue | None, most_pixels: int) -> None:
        """Fetches the file's seek points from the catalogue, or checks the whole scan and records them."""

    @property
    def sound(self) -> bool:
        """Whether the native decoder takes this file and its scan is whole, so that Pillow would raise nothing."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """The channels (1 for mode L, 3 for RGB), height and width. They are zero unless the file is sound."""

    def edit(self, edits: Sequence[_Edit], /) -> NDArray[np.uint8] | None:
        """Decodes only what the edits need, and returns planes. No edits give the whole image, and a crop gives a box.

        Even a sound file is declined with None if a block that is needed overflows the inverse DCT.

        For one or two random crops, call this for each. For more, or once the crops add up to about 1.4 times the
        image, it is cheaper to decode the whole image first and to call `edit_pixels` for each: DINO's ten views then
        take 0.6 of the time. Changing over after the second view loses half of that gain, so it pays to expect as many
        views as the previous image had.
        """

def edit_pixels(planes: NDArray[np.uint8], edits: Sequence[_Edit], /) -> NDArray[np.uint8] | None:
    """Edits planes, which are read in place, and returns planes."""

def edit_interleaved(pixels: NDArray[np.uint8], edits: Sequence[_Edit], /) -> NDArray[np.uint8] | None:
    """Edits contiguous (H, W, depth) pixels, and returns planes. The depth is 1 for L, 3 for RGB or 4 for RGBX."""

def interleave(planes: NDArray[np.uint8], depth: int, /) -> NDArray[np.uint8]:
    """Returns (H, W, depth) pixels. One plane may stand for all three colours, and a fourth byte is 255."""

def look_up(
    planes: NDArray[np.uint8], table: NDArray[Any] | None, out: NDArray[Any], bypass_cache: bool = False
) -> None:
    """Writes `table[channel][pixel]` to `out`, or the pixel itself if there is no table.

    `out` has the shape (C, H, W) and is contiguous or channels-last. `table` has the shape (C, 256) and the dtype of
    `out`, with items of 1, 2, 4 or 8 bytes. One plane may stand for three channels. `bypass_cache` suits memory that
    this process will not read soon.
    """

def draw_blends(mixer: Mixer, keys: NDArray[np.uint64], height: int, width: int, out: NDArray[np.float64]) -> None:
    """Draws a `Blend` from each key, into the rows of `out`."""

def mix_rows(images: NDArray[Any], dtype: str, blends: NDArray[np.float64]) -> None:
    """Mixes in place, with a `Blend` for each sample.

    `images` is contiguous, has the shape (count, planes, height, width, depth), and holds the bits of the floating type
    that torch prints as `dtype`.
    """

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

def equalize(planes: NDArray[np.uint8], /) -> NDArray[np.uint8]:
    """`ImageOps.equalize`."""

def smooth(planes: NDArray[np.uint8], /) -> NDArray[np.uint8]:
    """`ImageFilter.SMOOTH`."""

def warp(
    planes: NDArray[np.uint8], matrix: tuple[float, ...], resample: int, fill: tuple[int, ...], /
) -> NDArray[np.uint8] | None:
    """`Image.transform` with an affine matrix, to the same size. Declines a matrix with absurd numbers.

    `resample` is Pillow's number for nearest, bilinear or bicubic, and `fill` has three values.
    """

def gaussian_blur(planes: NDArray[np.uint8], x_radius: float, y_radius: float, /) -> NDArray[np.uint8]:
    """`ImageFilter.GaussianBlur((x_radius, y_radius))`. Neither radius may be negative."""

def take_costs() -> tuple[float, float, int, int]:
    """This thread's seconds of reading and of decoding, and its index hits and misses, since the last call."""

def set_vectorised(wanted: bool, avx512: bool = True) -> bool:
    """Choose between vector and portable code for the whole process. Returns whether vector code is now in use."""
