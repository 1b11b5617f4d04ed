"""Reads the names and labels in a label file. The folder's own files show which separator and columns are meant."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from feedline.errors import ConfigError
from feedline.sources.folder.columns import COMMENT, Cells, Columns, fault, find_columns, is_plain_header
from feedline.sources.folder.file_names import FileNames
from feedline.sources.folder.listing import some
from feedline.util.formats import BEGINNING_BYTES, format_of
from feedline.util.text import NotText, decode

_SEPARATORS = "\t,;| :"  # If two separators fit equally well, the earlier one is taken.

_MAX_BYTES = 1 << 30
_QUOTES = ("''", '""', "“”", "‘’")
_JSON = re.compile(r'\s*(\[\s*)?[{\[]\s*"')
_WORD = re.compile(r""""[^"]*"|'[^']*'(?!\S)|\S+""")

_SAMPLE_ROWS = 200
_MOST_WORDS_IN_A_NAME = 64
_BOXES = re.compile(r"(n\d{8})(?: \d+){4}(?: \1(?: \d+){4})*")  # ImageNet's LOC_val_solution.csv has such cells.


class Row(NamedTuple):
    line: int | None
    name: str
    label: str


def read_table(file: str, files: FileNames, label_column: str | int | None) -> tuple[Columns, Iterator[Row]]:
    """Choose the separator, header and columns from the first rows. Every row is then read strictly."""
    text = _read_text(file, files.root)
    samples = {
        each: list(itertools.islice(_rows_of(file, text, each, files, strict=False), _SAMPLE_ROWS))
        for each in _SEPARATORS
    }
    fitting = {each: [row for row in rows if _names_a_file(row[1], files)] for each, rows in samples.items()}
    separator = max(_SEPARATORS, key=lambda each: len(fitting[each]))
    if not (body := fitting[separator]):
        raise _nothing_fits(file, samples, files)
    above = [row for row in samples[separator] if row[0] < body[0][0]]
    columns = find_columns(file, above, body, files, label_column, separator == " ")
    width = max(len(columns.header or body[0][1]), columns.name_at + 1, columns.label_at + 1)
    return columns, _labelled_rows(file, _rows_of(file, text, separator, files), columns, width, files)


def _labelled_rows(file: str, rows: Iterator[Cells], columns: Columns, width: int, files: FileNames) -> Iterator[Row]:
    start, header, name_at, label_at, _ = columns
    for line, cells in rows:
        if line <= start or cells == header or (COMMENT.match(cells[0]) and not files.find(cells[0])):
            continue
        if len(cells) > width:
            fix = "put quotes around a value that contains the separator"
            if not any(map(files.find, filter(files.is_full_name, cells))) and any(map(files.is_full_name, cells)):
                fix += f", and check that its file is in {files.root!r}"
            raise fault(file, line, f"{some(cells)} are {len(cells)} values, not {width}; {fix}.")
        name, label = (cells[at] if at < len(cells) else "" for at in (name_at, label_at))
        if not name or not label:
            raise fault(file, line, f"{some(cells)} lacks a {'label' if name else 'name'}; add it or delete the row.")
        if " " in label and (boxes := _BOXES.fullmatch(label)):
            label = boxes[1]
        elif " " in label and columns.holds_boxes:
            raise fault(file, line, f"{label!r:.80} is not boxes of one class; give each image one label.")
        yield Row(line, name, label)


def _read_text(file: str, root: str) -> str:
    try:
        with open(os.path.expanduser(file), "rb") as opened:
            # A pipe has the size 0, so the bytes are counted too.
            data, size = bytearray(), os.fstat(opened.fileno()).st_size
            while max(size, len(data)) <= _MAX_BYTES and (chunk := opened.read(1 << 20)):
                data += chunk
    except (OSError, ValueError) as error:
        beside = os.path.join(root, file)
        fix = f"did you mean {beside!r}?" if os.path.isfile(beside) else "pass the path of a CSV, TSV or text file."
        raise fault(file, None, f"cannot read it ({getattr(error, 'strerror', error)}); {fix}") from None
    if max(size, len(data)) > _MAX_BYTES:
        raise fault(file, None, f"it is over {_MAX_BYTES >> 30} GiB; keep only the names and the labels.")
    found = format_of(file, bytes(data[:BEGINNING_BYTES]))
    if found and (b"\0" in data or not found.endings):  # Text that only has a misleading name is read.
        tables = "labels= takes a mapping from name to label, or a table as text, such as a workbook saved as CSV"
        raise fault(file, 1, f"this is {found}. {tables}.")
    try:
        text = decode(bytes(data), "surrogateescape")  # A file's name need not be UTF-8.
    except NotText as error:
        raise fault(file, error.line, str(error)) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise fault(file, line, "a zero byte is not text; delete it, or save the table as CSV.")
    if _JSON.match(text):
        raise fault(file, 1, "this is JSON, not a table; load it, and pass a mapping from name to label as labels=.")
    return text


def _rows_of(file: str, text: str, separator: str, files: FileNames, *, strict: bool = True) -> Iterator[Cells]:
    """Split the text into rows of cells. Empty rows and Markdown's fences are left out."""
    lines = io.StringIO(text)
    words = (_words(line, files) for line in lines)
    for line, cells in enumerate(words, 1) if separator == " " else _cells(file, lines, separator, strict):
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


def _words(line: str, files: FileNames) -> list[str]:
    """Split a line at white space, except within the name of a file. `csv` would not split at a tab either."""
    found = list(_WORD.finditer(line))
    words = [each[0] for each in found]
    last = next((at for at, word in enumerate(words) if files.is_full_name(word)), 0) if len(words) > 2 else 0
    first, named = last, files.find(words[last]) if last else []
    for at in reversed(range(max(0, last - _MOST_WORDS_IN_A_NAME), last)):
        longer = files.find(line[found[at].start() : found[last].end()])
        # Whatever stands before the root's name is dropped, so the same file is found even with a label in front.
        is_folder = (
            "/" in words[at] or "\\" in words[at] or (at == 0 and last < len(words) - 1 and not words[0].isdigit())
        )
        if longer and (longer != named or is_folder):
            first, named = at, longer
    if first < last:
        words[first : last + 1] = [line[found[first].start() : found[last].end()]]
    return words


def _bare(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b")  # Files that were joined keep their byte order marks.
    return cell[1:-1] if len(cell) > 1 and cell[0] + cell[-1] in _QUOTES else cell


def _names_a_file(cells: list[str], files: FileNames) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and any(map(files.find, filled)) and not is_plain_header(filled, files)


def _nothing_fits(file: str, samples: dict[str, list[Cells]], files: FileNames) -> ConfigError:
    if not (rows := max(samples.values(), key=lambda rows: sum(len(cells) > 1 for _, cells in rows))):
        return fault(file, None, "it is empty; write a file's name and its label on each line.")
    for line, cells in itertools.chain(*samples.values()):
        if is_plain_header(cells, files) and len(rows) == 1:
            return fault(file, line, "no row follows the header; write a file's name and its label on each line.")
        if len(cells) == 1 and files.find(cells[0]) and not cells[0].isdigit():
            return fault(file, line, f"{cells[0]!r:.200} lacks a label; write each file's label after its name.")
    line, cells = rows[min(1, len(rows) - 1)]
    if all(len(cells) == 1 for _, cells in rows[1:]) and len(cells) == 1:
        if any(_names_a_file(cells[0].split(each), files) for each in _SEPARATORS):
            return fault(file, line, f"the whole row {cells[0]!r:.80} is in quotes; take them off every row.")
        return fault(
            file,
            line,
            f"{cells[0]!r:.80} stands alone; give a file's name and its label on each line, with a comma, semicolon, "
            "tab or space between. Labels alone are not matched to files by their order: for ImageNet, whose "
            "ground-truth file also numbers the classes differently, use LOC_val_solution.csv.",
        )
    similar = next(filter(None, map(files.similar, cells[:3])), files.paths[0])
    return fault(
        file,
        line,
        f"no row, such as {some(cells)}, names a file in {files.root!r}, which has {similar!r}; give the names as "
        "they are there, or pass the folder that they start from.",
    )
