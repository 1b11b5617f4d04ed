"""Opens image files through Pillow: by their content, in well-known formats only, and within limits.

Apart from lazy images, only this file leans on Pillow's internals: its registry of plugins (`Image.OPEN`), and an
image's pixel storage (`Image.im`) and raw mode (`tile`). tests/image/test_library_internals.py fails when they change.
"""

import contextlib
import importlib
import io
import mmap
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from feedline.errors import warn
from feedline.util.formats import BEGINNING_BYTES, format_of
from feedline.util.timing import DECODE, spent_on

if TYPE_CHECKING:
    from feedline._native import ShardRun

MOST_FILE_BYTES = 1 << 30
_NO_PIXEL_LIMIT = 2**63
_VALUES_AT_ONCE = 1 << 20
_WHITE_IS_ZERO, _UNSIGNED = 0, (1,)  # These are values of the TIFF tags PhotometricInterpretation and SampleFormat.
_DARKEST_WHITE = 16  # Values of 12 bits or fewer, stored in 16, all come out below this.
_DEEP_RAW_MODE = re.compile(";16[BLN]")
_warned_of = mmap.mmap(-1, 1 << 16)  # These flags are shared with forked workers, so that only one of them warns.

# Pillow knows dozens more, among them EPS, for which it runs Ghostscript. HEIF and JXL need a plugin from the user.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF", "JXL")

# The plugins are imported now, because a fork while another thread imports one would leave the child waiting for ever.
for _plugin in ("Jpeg", "Mpo", "Png", "WebP", "Bmp", "Tiff", "Gif", "Ppm", "Avif", "Jpeg2K"):
    with contextlib.suppress(ImportError):  # An older Pillow has no AVIF plugin.
        importlib.import_module(f"PIL.{_plugin}ImagePlugin")


@dataclass(slots=True)
class InMemory:
    """Holds an image file that has been read already. Errors call it `str(name)`."""

    name: object
    data: bytes | memoryview
    seek_entry: bytes | memoryview = b""

    def __str__(self) -> str:
        return str(self.name)


File = str | InMemory


@dataclass(frozen=True)
class Paths:
    """File `i` is `prefix + names[offsets[i] : offsets[i + 1]]`."""

    prefix: bytes
    names: bytes
    offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(self.prefix + self.names[self.offsets[index] : self.offsets[index + 1]])


@dataclass(slots=True)
class InRun:
    """Image files that the extension has read and holds. An object is made for one only if Python needs it."""

    run: "ShardRun"
    file_of: Callable[["ShardRun", int], InMemory]

    def __getitem__(self, index: int) -> InMemory:
        return self.file_of(self.run, index)


Files = Paths | InRun | list[InMemory]


Pixels = NDArray[np.uint8]  # The shape is (height, width, channels), with 1 or 3 channels.


def to_pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1)


def to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def most_pixels() -> int:
    """Return the size above which Pillow refuses an image. Pillow warns from half of that, and Feedline does not."""
    setting = Image.MAX_IMAGE_PIXELS
    return _NO_PIXEL_LIMIT if setting is None else int(min(max(2 * setting, 0), _NO_PIXEL_LIMIT))


@spent_on(DECODE)
def open_image(file: File) -> Image.Image:
    """Read the whole first frame, in the file's own mode."""
    with open_header(file) as image:
        return _loaded(image)


def open_upright(file: File) -> Image.Image:
    """Do what `open_image` does, and turn the image as its EXIF says."""
    image = open_image(file)
    _turn_upright(image)
    return image


def _loaded(image: Image.Image) -> Image.Image:
    if image.format == "TIFF" and 2 * image.width * image.height > most_pixels():
        # Pillow would warn of a large TIFF as it allocates the pixels, so they are allocated here.
        tags = image.tag_v2  # type: ignore[attr-defined]
        image.im = Image.new(image.mode, (tags[Tag.ImageWidth], tags[Tag.ImageLength])).im
    image.load()
    return image


@spent_on(DECODE)
def open_rgb(file: File, exif: bool = False) -> Image.Image:
    """Do Pillow's `convert("RGB")`, but scale grey of more than 8 bits. With `exif`, turn the image upright."""
    with open_header(file) as image:
        is_deep_colour = any(_DEEP_RAW_MODE.search(str(tile[3])) for tile in getattr(image, "tile", ())[:1])
        _loaded(image)
    if isinstance(image.info.get("transparency"), bytes):
        del image.info["transparency"]  # Pillow would warn as it drops the transparency.
    is_deep_grey = image.mode.startswith(("I", "F"))
    rgb = (_to_eight_bits(image) if is_deep_grey else image).convert("RGB")
    # A blank image is rightly black. Of deep colour, Pillow keeps too little to tell.
    is_dark = (is_deep_grey or is_deep_colour) and to_pixels(rgb).max() < _DARKEST_WHITE
    if is_dark and (not is_deep_grey or np.asarray(image).any()):
        _warn_of_darkness(file)
    if exif:
        _turn_upright(rgb)
    return rgb


def _warn_of_darkness(file: File) -> None:
    """Warn once for all class folders of one root, or all shards of one folder."""
    name = file if isinstance(file, str) else file.name  # A file that was read ahead is named by its path.
    place = os.path.dirname(os.path.abspath(name)) if isinstance(name, str) else str(name).rpartition(" in ")[2]
    flag = zlib.crc32(os.fsencode(os.path.dirname(place))) % len(_warned_of)
    if not _warned_of[flag]:
        _warned_of[flag] = 1
        warn(
            f"{str(file)!r} has more than 8 bits a value and uses only the lowest of their range, so it comes out "
            "black or nearly so, as others beside it may; save such images scaled to the whole range or with 8 bits, "
            "or read them in a dataset class of your own."
        )


def read_info(file: File, exif: bool = False) -> dict[Any, Any]:
    """Read the header's `info`. With `exif` its orientation is removed, so that nobody turns the image again."""
    placeholder = Image.new("L", (1, 1))
    with open_header(file) as image:
        placeholder.info = image.info
        if image.mode != "RGB":
            placeholder.info.pop("transparency", None)  # It names a colour in the file's own mode.
    if exif:
        _turn_upright(placeholder)
    return placeholder.info


class _BoundedFile(io.BufferedReader):
    """A plain `read` allocates all that it is asked for, and Pillow asks for whatever length a damaged file claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > _VALUES_AT_ONCE and self.seekable():
            size = min(size, os.fstat(self.fileno()).st_size)
        return super().read(size)


@contextlib.contextmanager
def open_header(file: File) -> Iterator[Image.Image]:
    """Give the image with its format, size, mode and `info`, before any pixel is read."""
    with _BoundedFile(io.FileIO(file)) if isinstance(file, str) else io.BytesIO(file.data) as opened:
        image = _identify(opened if opened.seekable() else io.BytesIO(opened.read(MOST_FILE_BYTES + 1)))
        if image.width * image.height > most_pixels():
            raise Image.DecompressionBombError(
                f"it has {image.width:,}x{image.height:,} pixels, and the limit is {most_pixels():,}; if it is no "
                "decompression bomb, raise PIL.Image.MAX_IMAGE_PIXELS, which is half of the limit"
            )
        yield image


def _identify(opened: IO[bytes]) -> Image.Image:
    """Replace `Image.open`, which warns of a large photo. A warning cannot be silenced for just one thread."""
    size = opened.seek(0, os.SEEK_END)
    opened.seek(0)
    beginning = opened.read(16)
    if size > MOST_FILE_BYTES:
        raise OSError(f"it has {size:,} bytes, and the limit for an image is {MOST_FILE_BYTES:,}; save it smaller")
    reason = "it is no JPEG, PNG, WebP, BMP, TIFF, GIF, PNM, AVIF or JPEG 2000" if size else "it is empty"
    for name in _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        try:
            verdict = accepts and accepts(beginning)
            if isinstance(verdict, str):  # Pillow was built without this format.
                reason = verdict
            elif factory and verdict:
                opened.seek(0)
                # Given a name, Pillow would map the file into memory, and crash if the file then shrank.
                return factory(opened, "")
        except (SyntaxError, IndexError, TypeError, struct.error) as error:
            reason = f"it begins like a {name}, but its header is truncated, damaged or unsupported ({error})"
    opened.seek(0)
    if found := format_of(beginning=opened.read(BEGINNING_BYTES)):
        reason = f"{reason}, but {found}"
    raise UnidentifiedImageError(f"cannot identify image file: {reason}")


def _turn_upright(image: Image.Image) -> None:
    """Metadata that cannot be read leaves the image as it is, as in a viewer."""
    with contextlib.suppress(SyntaxError, ValueError, TypeError, LookupError, AttributeError, struct.error):
        ImageOps.exif_transpose(image, in_place=True)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of more than 8 bits to mode L, where Pillow's `convert` would clip it to white.

    The usual range of the values becomes 0 to 255. That range is first widened to hold any values outside it.
    """
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    bits, unsigned = tags.get(Tag.BitsPerSample, (16,))[0], tags.get(Tag.SampleFormat, _UNSIGNED) == _UNSIGNED
    if values.dtype.kind == "f":
        grey = _scaled(values, 1)
    elif unsigned and bits <= 16:
        grey = (values >> (bits - 8)).astype(np.uint8)  # Pillow keeps the high byte of 16-bit colour too.
    else:
        grey = _scaled(values.view(np.uint32) if unsigned else values, 2**15 - 1 if bits == 16 else 2**16 - 1)
    result = Image.fromarray(255 - grey if tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO else grey)
    result.info = {name: value for name, value in image.info.items() if name != "transparency"}
    return result


def _scaled(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    finite = np.isfinite(values)
    low, high = float(values.min(initial=0, where=finite)), float(values.max(initial=white, where=finite))
    flat, grey = values.reshape(-1), np.empty(values.size, np.uint8)
    for start in range(0, len(flat), _VALUES_AT_ONCE):
        part = slice(start, start + _VALUES_AT_ONCE)
        with np.errstate(invalid="ignore"):  # A signalling NaN would warn.
            shares = (flat[part].astype(np.float64) - low) / (high - low)
        grey[part] = np.rint(255 * np.nan_to_num(shares, nan=0, posinf=1, neginf=0))
    return grey.reshape(values.shape)
