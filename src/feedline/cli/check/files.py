"""What a check notes of an image file: its real format, its size, and which decoder takes it."""

import contextlib
import functools
import os

from PIL import ExifTags, Image

from feedline.cli.check.findings import UNFUSED_START, Findings
from feedline.errors import SampleError
from feedline.image.decoding import open_header
from feedline.image.rendering import decodes_natively
from feedline.sources.folder.dataset import ImageFileReader
from feedline.sources.images import EncodedImageReader
from feedline.sources.protocol import Reader

_SAME_FORMAT = {"MPO": "JPEG"}  # a camera's JPEG with further pictures after it


def name_of(reader: Reader, index: int) -> str | None:
    """None if the sample is not known to be a file."""
    return str(reader.file_name(index)) if isinstance(reader, EncodedImageReader) else None


def refuse_special(reader: Reader, index: int) -> None:
    """Reading a pipe or a device might never end."""
    path = name_of(reader, index) if isinstance(reader, ImageFileReader) else None
    if path is not None and os.path.exists(path) and not os.path.isfile(path):
        raise SampleError("not a regular file")


def note_file(reader: Reader, index: int, findings: Findings) -> None:
    """For a sample that has just been read."""
    if not isinstance(reader, EncodedImageReader):
        return
    file, name = reader.file(index), str(reader.file_name(index))
    with open_header(file) as image:
        found = _SAME_FORMAT.get(str(image.format), str(image.format))
        kind = f"progressive {found}" if image.info.get("progressive") else found
        findings.formats[kind] += 1
        findings.modes[image.mode] += 1
        findings.widths[image.width] += 1
        findings.heights[image.height] += 1
        if not reader.exif and _is_stored_turned(image):
            findings.note("EXIF orientation, which only ImageFolder(exif=True) applies", name)
    findings.stored_bytes += os.path.getsize(file) if isinstance(file, str) else len(file.data)
    if not decodes_natively(file, reader.store, reader.exif):
        findings.slow_formats[f"{image.mode} {kind}" if image.mode == "CMYK" else kind] += 1
    elif not reader.translation.known:
        findings.slow_formats[UNFUSED_START] += 1
    ending = os.path.splitext(name)[1].lower()
    if _formats_by_ending().get(ending, found) != found:
        findings.note(f"{found} named {ending}", name)


def _is_stored_turned(image: Image.Image) -> bool:
    with contextlib.suppress(Exception):  # training never reads this
        return "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
    return False


@functools.cache
def _formats_by_ending() -> dict[str, str]:
    return {ending: _SAME_FORMAT.get(name, name) for ending, name in Image.registered_extensions().items()}
