"""Splits a label file into rows of cells, however it was saved."""

import csv
import io
import os
import re
from collections.abc import Iterator

from feedline.errors import ConfigError
from feedline.sources.folder.label_names import ENDINGS
from feedline.util.text import NotText, decode

SEPARATORS = "\t,;| :"  # of two that fit as well, the first is taken
Cells = tuple[int, list[str]]  # a line's number, and its cells up to the last that is filled

_MAX_BYTES = 1 << 30
_QUOTES = ("''", '""', "“”", "‘’")
_JSON = re.compile(r'\s*(\[\s*)?[{\[]\s*"')
_WORD = re.compile(r""""[^"]*"|'[^']*'(?!\S)|\S+""")
_NAME_WITH_SPACES = re.compile(rf"""[^"']{{1,1000}}?(?:{"|".join(map(re.escape, ENDINGS))})(?=\s)""", re.IGNORECASE)


def fault(file: str, line: int | None, message: str) -> ConfigError:
    return ConfigError(f"{file}{f', line {line}' if line else ''}: {message}")


def read_text(file: str, root: str) -> str:
    try:
        with open(os.path.expanduser(file), "rb") as opened:
            data, size = bytearray(), os.fstat(opened.fileno()).st_size  # a pipe's is 0
            while max(size, len(data)) <= _MAX_BYTES and (chunk := opened.read(1 << 20)):
                data += chunk
    except (OSError, ValueError) as error:
        beside = os.path.join(root, file)
        fix = f"did you mean {beside!r}?" if os.path.isfile(beside) else "pass the path of a CSV, TSV or text file."
        raise fault(file, None, f"cannot read it ({getattr(error, 'strerror', error)}); {fix}") from None
    if max(size, len(data)) > _MAX_BYTES:
        raise fault(file, None, f"it is over {_MAX_BYTES >> 30} GiB; keep only the names and the labels.")
    try:
        text = decode(bytes(data), "surrogateescape")  # a file's name need not be UTF-8
    except NotText as error:
        raise fault(file, error.line, str(error)) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise fault(file, line, "a zero byte is not text; delete it, or if this is a workbook, save the table as CSV.")
    if _JSON.match(text):
        raise fault(file, 1, "this is JSON, not a table; load it, and pass a mapping from name to label as labels=.")
    return text


def rows_of(file: str, text: str, separator: str, *, strict: bool = True) -> Iterator[Cells]:
    """Empty rows and Markdown's fences are left out."""
    lines = io.StringIO(text)
    for line, cells in enumerate(map(_words, lines), 1) if separator == " " else _cells(file, lines, separator, strict):
        cells = [_bare(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith("```"):
            yield line, cells


def _cells(file: str, lines: Iterator[str], separator: str, strict: bool) -> Iterator[Cells]:
    reader, line = csv.reader(map(_trimmed, lines), delimiter=separator, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise fault(file, line, f"a quote is misplaced or not closed ({error}); correct it.") from None


def _trimmed(line: str) -> str:
    return line.rstrip() + "\n"


def _words(line: str) -> list[str]:
    words = _WORD.findall(line)
    if len(words) > 2 and (name := _NAME_WITH_SPACES.match(line)):
        return [name[0], *_WORD.findall(line, name.end())]
    return words


def _bare(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b")  # files that were joined keep their byte order marks
    return cell[1:-1] if len(cell) > 1 and cell[0] + cell[-1] in _QUOTES else cell
