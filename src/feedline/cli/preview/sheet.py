"""Lays out pictures and their captions, in whatever script the machine has a font for."""

import contextlib
import functools
import math

from PIL import Image, ImageDraw, ImageFont

from feedline.cli.output import plain
from feedline.cli.preview.tiles import Tile

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_PAPER, _INK = (32, 33, 36), (232, 234, 237)
_GAP, _LINE, _TEXT_SIZE = 8, 18, 13
_NARROWEST = 160  # leaves room for a caption
_MOST_LINES = 3
_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "DroidSansFallbackFull.ttf"),
    *("Arial Unicode.ttf", "FreeSerif.ttf", "unifont.otf"),
)
_NO_CHARACTER = "\uffff"


def draw(tiles: list[Tile], title: list[str]) -> Image.Image:
    width, height = (max(tile.picture.size[axis] for tile in tiles) for axis in (0, 1))
    zoom = max(1, _NARROWEST // max(width, height))  # a whole number, so that small images keep their sharp pixels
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
        text, font = legible(plain(line[:400]))
        if font.getlength(text) > width:
            while text and font.getlength(text + "...") > width:
                text = text[:-1]
            text += "..."
        pen.text((left, top + number * _LINE), text, _INK, font)


def legible(text: str) -> tuple[str, Font]:
    """The font with the most of its characters. The others become escapes, since empty boxes would all look alike."""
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
