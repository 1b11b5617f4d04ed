"""Opens image files."""

import contextlib
import importlib
import io
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from feedline.util.timing import DECODE, spent_on

MOST_FILE_BYTES = 1 << 30
_NO_PIXEL_LIMIT = 2**63
_TIFF_WIDTH, _TIFF_HEIGHT = 256, 257

# Pillow knows dozens more, among them EPS, for which it runs Ghostscript. HEIF and JXL need a plugin from the user.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF", "JXL")

# Now, because a fork while another thread is importing would leave the child waiting for ever.
for _plugin in ("Jpeg", "Mpo", "Png", "WebP", "Bmp", "Tiff", "Gif", "Ppm", "Avif", "Jpeg2K"):
    with contextlib.suppress(ImportError):  # an older Pillow has no AVIF
        importlib.import_module(f"PIL.{_plugin}ImagePlugin")


@dataclass(slots=True)
class InMemory:
    """An image file that has been read already. `name` prints as what errors should call it."""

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


Files = Paths | list[InMemory]


Pixels = NDArray[np.uint8]  # (height, width, channels), with 1 or 3 channels


def to_pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1)


def to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def most_pixels() -> int:
    """The size above which Pillow refuses an image. It warns from half of that, and Feedline does not."""
    setting = Image.MAX_IMAGE_PIXELS
    return _NO_PIXEL_LIMIT if setting is None else int(min(max(2 * setting, 0), _NO_PIXEL_LIMIT))


@spent_on(DECODE)
def open_image(file: File) -> Image.Image:
    """The first frame, read in full, in the file's own mode."""
    with open_header(file) as image:
        if image.format == "TIFF" and 2 * image.width * image.height > most_pixels():
            tags = image.tag_v2  # type: ignore[attr-defined]
            image.im = Image.new(image.mode, (tags[_TIFF_WIDTH], tags[_TIFF_HEIGHT])).im  # it warns as it allocates
        image.load()
        return image


@spent_on(DECODE)
def open_rgb(file: File, exif: bool = False) -> Image.Image:
    """Pillow's `convert("RGB")`, except that deep grey is scaled. With `exif`, the image is turned upright."""
    image = open_image(file)
    if isinstance(image.info.get("transparency"), bytes):
        del image.info["transparency"]  # Pillow would warn as it drops it
    image = (to_eight_bits(image) if is_deep(image) else image).convert("RGB")
    if exif:
        _turn_upright(image)
    return image


def read_info(file: File, exif: bool = False) -> dict[Any, Any]:
    """The `info` in the file's header. With `exif` it has no orientation, so that nobody turns the image again."""
    bearer = Image.new("L", (1, 1))
    with open_header(file) as image:
        bearer.info = image.info
        if image.mode != "RGB":
            bearer.info.pop("transparency", None)  # which names a colour in the file's own mode
    if exif:
        _turn_upright(bearer)
    return bearer.info


@contextlib.contextmanager
def open_header(file: File) -> Iterator[Image.Image]:
    """The image with its format, size, mode and `info`. No pixel has been read yet."""
    with open(file, "rb") if isinstance(file, str) else io.BytesIO(file.data) as opened:
        image = _identified(opened if opened.seekable() else io.BytesIO(opened.read(MOST_FILE_BYTES + 1)))
        if image.width * image.height > most_pixels():
            raise Image.DecompressionBombError(
                f"it has {image.width:,}x{image.height:,} pixels, and the limit is {most_pixels():,}; if it is no "
                "decompression bomb, raise PIL.Image.MAX_IMAGE_PIXELS, which is half of the limit"
            )
        yield image


def _identified(opened: IO[bytes]) -> Image.Image:
    """`Image.open` would warn of a large photo, and no warning can be silenced for just one thread."""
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
            if isinstance(verdict, str):  # Pillow was built without this format
                reason = verdict
            elif factory and verdict:
                opened.seek(0)
                return factory(opened, "")  # given a name it would map the file, and crash if that then shrank
        except (SyntaxError, IndexError, TypeError, struct.error) as error:
            reason = f"it begins like a {name}, but its header is truncated, damaged or unsupported ({error})"
    raise UnidentifiedImageError(f"cannot identify image file: {reason}")


def _turn_upright(image: Image.Image) -> None:
    """Metadata that cannot be read leaves the image as it is, as in a viewer."""
    with contextlib.suppress(SyntaxError, ValueError, TypeError, LookupError, AttributeError, struct.error):
        ImageOps.exif_transpose(image, in_place=True)


_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_WHITE_IS_ZERO, _UNSIGNED = 0, (1,)
_VALUES_AT_ONCE = 1 << 20


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def to_eight_bits(image: Image.Image) -> Image.Image:
    """The usual range of the values, widened to hold those outside it, becomes 0 to 255. The result is in mode L."""
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    bits, unsigned = tags.get(_BITS_PER_SAMPLE, (16,))[0], tags.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED
    if values.dtype.kind == "f":
        grey = _scaled(values, 1)
    elif unsigned and bits <= 16:
        grey = (values >> (bits - 8)).astype(np.uint8)  # the high byte, which is what Pillow keeps of 16-bit colour
    else:
        grey = _scaled(values.view(np.uint32) if unsigned else values, 2**15 - 1 if bits == 16 else 2**16 - 1)
    result = Image.fromarray(255 - grey if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else grey)
    result.info = {name: value for name, value in image.info.items() if name != "transparency"}
    return result


def _scaled(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    finite = np.isfinite(values)
    low, high = float(values.min(initial=0, where=finite)), float(values.max(initial=white, where=finite))
    flat, grey = values.reshape(-1), np.empty(values.size, np.uint8)
    for start in range(0, len(flat), _VALUES_AT_ONCE):
        part = slice(start, start + _VALUES_AT_ONCE)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            shares = (flat[part].astype(np.float64) - low) / (high - low)
        grey[part] = np.rint(255 * np.nan_to_num(shares, nan=0, posinf=1, neginf=0))
    return grey.reshape(values.shape)
