"""The sheet of `feedline preview`: it lays out pictures and captions, and saves them where no data can be harmed."""

import contextlib
import functools
import math
import os
from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from feedline.cli.output import plain
from feedline.errors import ConfigError
from feedline.util.files import atomic_write

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_PAPER, _INK = (32, 33, 36), (232, 234, 237)
_GAP, _LINE, _TEXT_SIZE = 8, 18, 13
_NARROWEST = 160  # This leaves room for a caption.
_MOST_LINES = 3
_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "DroidSansFallbackFull.ttf"),
    *("Arial Unicode.ttf", "FreeSerif.ttf", "unifont.otf"),
)
_NO_CHARACTER = "\uffff"
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_MARK = "feedline preview"  # Only a picture with this comment is ever overwritten.


class Tile(NamedTuple):
    picture: Image.Image
    caption: list[str]  # There is a line for each class.


def draw(tiles: list[Tile], title: list[str]) -> Image.Image:
    width, height = (max(tile.picture.size[axis] for tile in tiles) for axis in (0, 1))
    zoom = max(1, _NARROWEST // max(width, height))  # A whole number keeps the pixels of small images sharp.
    width, height = max(width * zoom, _NARROWEST * 3 // 4), height * zoom
    lines = min(max(len(tile.caption) for tile in tiles), _MOST_LINES)
    columns = min(len(tiles), math.ceil(math.sqrt(2 * len(tiles))))
    across, down, top = width + _GAP, height + lines * _LINE + _GAP, len(title) * _LINE + 2 * _GAP
    sheet = Image.new("RGB", (_GAP + columns * across, top + math.ceil(len(tiles) / columns) * down), _PAPER)
    pen = ImageDraw.Draw(sheet)
    _write(pen, title, _GAP, _GAP, sheet.width - 2 * _GAP)
    for number, (picture, caption) in enumerate(tiles):
        left, upper = _GAP + number % columns * across, top + number // columns * down
        enlarged = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)
        sheet.paste(enlarged, (left, upper + height - enlarged.height))
        if len(caption) > lines:
            caption = [*caption[: lines - 1], f"and {len(caption) - lines + 1} more"]
        _write(pen, caption, left, upper + height + 2, width)
    return sheet


def _write(pen: ImageDraw.ImageDraw, lines: list[str], left: int, top: int, width: int) -> None:
    for number, line in enumerate(lines):
        text, font = _legible(plain(line[:400]))
        if font.getlength(text) > width:
            while text and font.getlength(text + "...") > width:
                text = text[:-1]
            text += "..."
        pen.text((left, top + number * _LINE), text, _INK, font)


def _legible(text: str) -> tuple[str, Font]:
    """Choose the font that has the most of these characters, and escape the rest, since empty boxes look alike."""
    font = min(_fonts(), key=lambda font: sum(not _has(font, character) for character in set(text)))
    return "".join(each if _has(font, each) else each.encode("unicode_escape").decode() for each in text), font


@functools.cache
def _fonts() -> list[Font]:
    fonts: list[Font] = []
    for name in _FONTS:
        with contextlib.suppress(OSError, ImportError):
            fonts.append(ImageFont.truetype(name, _TEXT_SIZE))
    return [*fonts, ImageFont.load_default(_TEXT_SIZE)]


@functools.cache
def _has(font: Font, character: str) -> bool:
    if character.isascii() or not isinstance(font, ImageFont.FreeTypeFont):
        return character.isascii()
    return _drawing(font, character) != _drawing(font, _NO_CHARACTER)


def _drawing(font: Font, character: str) -> bytes:
    canvas = Image.new("L", (3 * _TEXT_SIZE, 2 * _TEXT_SIZE))
    ImageDraw.Draw(canvas).text((_TEXT_SIZE, 0), character, 255, font)
    return canvas.tobytes()


def check_destination(destination: str) -> None:
    path = _resolved(destination)
    if _format_of(destination) is None:
        raise ConfigError(f"-o {destination} does not end in .png or .jpg; name a file such as grid.png.")
    if not os.path.isdir(os.path.dirname(path)):
        raise ConfigError(f"The folder of -o {destination} does not exist; make it, or name another.")
    # Nobody can tell which files the user's own code reads, so any picture might be data.
    if os.path.exists(path) and not _may_replace(path):
        raise ConfigError(f"{destination} exists and is not an earlier preview; remove it, or name another with -o.")


def check_outside(destination: str, folders: Iterable[str]) -> None:
    path = _resolved(destination)
    for folder in folders:
        if os.path.commonpath([path, real := os.path.realpath(folder)]) == real:
            raise ConfigError(f"{destination} would be inside the data, {folder}; name a file elsewhere with -o.")


def save(sheet: Image.Image, destination: str) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", _MARK)
    try:
        with atomic_write(_resolved(destination)) as file:
            sheet.save(file, _format_of(destination), pnginfo=text, comment=_MARK, quality=92)
    except OSError as error:
        raise ConfigError(f"Cannot write {destination}: {error.strerror or error}; name another with -o.") from None


def _may_replace(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    if not os.path.getsize(path):
        return True  # mktemp leaves an empty file.
    with contextlib.suppress(Exception), Image.open(path, formats=["PNG", "JPEG"]) as existing:
        return existing.info.get("comment") in (_MARK, _MARK.encode())
    return False


def _resolved(destination: str) -> str:
    return os.path.realpath(os.path.expanduser(destination))


def _format_of(destination: str) -> str | None:
    return _FORMATS.get(os.path.splitext(destination)[1].lower())
