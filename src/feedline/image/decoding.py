"""Opens image files through Pillow: by their content, in well-known formats only, and within limits."""

import contextlib
import importlib
import io
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from PIL import Image, ImageOps, UnidentifiedImageError

from feedline.image.depth import is_deep, to_eight_bits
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
