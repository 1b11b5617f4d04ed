"""Reads the names and labels in a label file. The folder's own files show which separator and columns are meant."""

import csv
import io
import itertools
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import NamedTuple

from feedline.errors import ConfigError
from feedline.sources.folder.listing import some
from feedline.sources.folder.scan import Tree, is_hidden, unpacked
from feedline.sources.images import IMAGE_ENDINGS
from feedline.util.text import NotText, decode
from feedline.util.threads import cached_property

# A name without an ending may stand for a file with one of these. A name with an ending may be any file's.
_ENDINGS = (*IMAGE_ENDINGS, ".gif", ".jfif", ".jpe", ".avif", ".jp2", ".pbm", ".pnm", ".tga")

_SEPARATORS = "\t,;| :"  # If two separators fit equally well, the earlier one is taken.
Cells = tuple[int, list[str]]  # This is a line's number, and its cells up to the last that is filled.

_MAX_BYTES = 1 << 30
_QUOTES = ("''", '""', "“”", "‘’")
_JSON = re.compile(r'\s*(\[\s*)?[{\[]\s*"')
_WORD = re.compile(r""""[^"]*"|'[^']*'(?!\S)|\S+""")
_NAME_WITH_SPACES = re.compile(rf"""[^"']{{1,1000}}?(?:{"|".join(map(re.escape, _ENDINGS))})(?=\s)""", re.IGNORECASE)

_SAMPLE_ROWS = 200
_NAME_HEADING = re.compile(
    r"(image|img|photo|picture|file)?(file)?(name|path|id)?s?|fname|(image|img|photo|picture|file)(no|nr|num|number)"
)
_LABEL_HEADING = re.compile(
    r"(\w*label|\w*class|category|target|synset)(s|es|id|idx|index|name)?|wnid|predictionstring"
)
# Such a column holds a model's output, beside the true labels.
_GUESS_HEADING = re.compile(r"pred(?!ictionstring)|pseudo")
_INDEX_HEADING = re.compile(r"|unnamed0|index")
# A spreadsheet's error values also start with #, and are not comments.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
_SYNSET_AND_BOX = re.compile(r"n\d{8}( \d+){4}")  # Tiny ImageNet's val_annotations.txt has such rows.
_BOXES = re.compile(r"(n\d{8})(?: \d+){4}(?: \1(?: \d+){4})*")  # ImageNet's LOC_val_solution.csv has such cells.


class Row(NamedTuple):
    line: int | None
    name: str
    label: str


class FileNames:
    """Finds the files that a name in a label file stands for."""

    def __init__(self, root: str, tree: Tree) -> None:
        self.root = root
        self.paths: list[str] = []  # The paths are relative to the root, and in the order of the samples.
        for path, directory in tree.directories.items():
            others = [name for name in unpacked(directory.others) if not is_hidden(name)]
            prefix = os.path.join(path, "")
            self.paths += [prefix + name for name in sorted(unpacked(directory.images) + others)]
        self._exact = {path: number for number, path in enumerate(self.paths)}
        self._root_names = {composed(os.path.basename(each(root))) for each in (os.path.abspath, os.path.realpath)}

    def find(self, name: str) -> list[int]:
        """Return the indices in `paths` of the files that fit best: by their path, or else by their name alone."""
        if name in self._exact:
            return [self._exact[name]]
        name = posixpath.normpath(composed(name).replace("\\", "/"))
        if found := self._by_path.find(name):
            return found
        # pandas writes whole numbers like this if one in the column is missing.
        if name.endswith(".0") and name[:-2].isdigit():
            return self.find(name[:-2])
        if "/" not in name:
            return self._by_name.find(name)
        # Leading folders are dropped only up to the root's own name, because train/1.jpg must not label val/1.jpg.
        parts = name.split("/")
        tails = ["/".join(parts[at + 1 :]) for at, part in enumerate(parts) if part in self._root_names or not part]
        return sorted({number for tail in tails for number in self._by_path.find(tail)})

    def is_full_name(self, name: str) -> bool:
        """Tell whether a name has its ending, which a label or a row number could not have by chance."""
        return name.lower().endswith(_ENDINGS) or ("." in name and name in self._exact)

    def similar(self, name: str) -> str | None:
        """Find a file to suggest in an error message."""
        wanted = _loose(name.replace("\\", "/"))
        return next((path for path in self.paths if _loose(path) == wanted), None)

    @cached_property
    def _by_path(self) -> "_PathIndex":
        return _PathIndex(self.paths, lambda path: path)

    @cached_property
    def _by_name(self) -> "_PathIndex":
        return _PathIndex(self.paths, lambda path: path.rpartition("/")[2] if "/" in path else "")


class _PathIndex:
    """Finds paths by a part of them, with or without its ending. Few keys repeat, so only those get a list."""

    def __init__(self, paths: list[str], part_of: Callable[[str], str]) -> None:
        self._paths, self._part_of = paths, part_of
        self._first: dict[str, int] = {}
        self._later: dict[str, list[int]] = {}
        for number, part in enumerate(map(part_of, paths)):
            if part and self._first.setdefault(key := _stem(composed(part)), number) != number:
                self._later.setdefault(key, []).append(number)

    def find(self, name: str) -> list[int]:
        found = self._with_stem(name)
        if (stem := _stem(name)) != name:
            found += (at for at in self._with_stem(stem) if composed(self._part_of(self._paths[at])) == name)
        return found

    def _with_stem(self, stem: str) -> list[int]:
        return [self._first[stem], *self._later.get(stem, ())] if stem in self._first else []


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_ENDINGS) else name


def composed(name: str) -> str:
    """Join each accent to its letter, since macOS stores them apart."""
    return unicodedata.normalize("NFC", name)


def _loose(path: str) -> str:
    """Reduce a path to what a slip would leave alone: its name without case, ending or leading zeros."""
    return _stem(path.rpartition("/")[2].casefold()).lstrip("0")


def read_rows(file: str, files: FileNames) -> Iterator[Row]:
    """Choose the separator, header and columns from the first rows, and then read every row strictly."""
    text = _read_text(file, files.root)
    samples = {
        each: list(itertools.islice(_rows_of(file, text, each, strict=False), _SAMPLE_ROWS)) for each in _SEPARATORS
    }
    fitting = {each: [row for row in rows if _names_a_file(row[1], files)] for each, rows in samples.items()}
    separator = max(_SEPARATORS, key=lambda each: len(fitting[each]))
    if not (body := fitting[separator]):
        raise _nothing_fits(file, samples, files)
    above = [row for row in samples[separator] if row[0] < body[0][0]]
    start, header = _header(above, body, files)
    headings = [_heading(cell) for cell in header]
    name_at = _name_column(file, headings, body, files)
    label_at = _label_column(file, header, body, name_at)
    width = max(len(header or body[0][1]), name_at + 1, label_at + 1)
    for line, cells in _rows_of(file, text, separator):
        if line <= start or cells == header or (_COMMENT.match(cells[0]) and not files.find(cells[0])):
            continue
        if len(cells) > width:
            fix = "put quotes around a value that contains the separator"
            raise fault(file, line, f"{some(cells)} are {len(cells)} values, not {width}; {fix}.")
        name, label = (cells[at] if at < len(cells) else "" for at in (name_at, label_at))
        if not name or not label:
            raise fault(file, line, f"{some(cells)} lacks a {'label' if name else 'name'}; add it or delete the row.")
        if " " in label and (boxes := _BOXES.fullmatch(label)):
            label = boxes[1]
        elif headings[label_at : label_at + 1] == ["predictionstring"] and " " in label:
            raise fault(file, line, f"{label!r:.80} is not boxes of one class; give each image one label.")
        yield Row(line, name, label)


def fault(file: str, line: int | None, message: str) -> ConfigError:
    return ConfigError(f"{file}{f', line {line}' if line else ''}: {message}")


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
    try:
        text = decode(bytes(data), "surrogateescape")  # A file's name need not be UTF-8.
    except NotText as error:
        raise fault(file, error.line, str(error)) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise fault(file, line, "a zero byte is not text; delete it, or if this is a workbook, save the table as CSV.")
    if _JSON.match(text):
        raise fault(file, 1, "this is JSON, not a table; load it, and pass a mapping from name to label as labels=.")
    return text


def _rows_of(file: str, text: str, separator: str, *, strict: bool = True) -> Iterator[Cells]:
    """Split the text into rows of cells. Empty rows and Markdown's fences are left out."""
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
    """Split a line at white space. `csv` would cut a file's name at a space in it, and would not split at a tab."""
    words = _WORD.findall(line)
    if len(words) > 2 and (name := _NAME_WITH_SPACES.match(line)):
        return [name[0], *_WORD.findall(line, name.end())]
    return words


def _bare(cell: str) -> str:
    cell = cell.strip().strip("\ufeff\u200b")  # Files that were joined keep their byte order marks.
    return cell[1:-1] if len(cell) > 1 and cell[0] + cell[-1] in _QUOTES else cell


def _names_a_file(cells: list[str], files: FileNames) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and any(map(files.find, filled)) and not _is_plain_header(filled, files)


def _is_plain_header(cells: list[str], files: FileNames) -> bool:
    """Tell whether the cells head a column of names and one of labels, even if a file is called image.jpg."""
    words = [word for cell in cells if (word := _heading(cell))]
    has_both = any(map(_NAME_HEADING.fullmatch, words)) and any(map(_LABEL_HEADING.fullmatch, words))
    return has_both and not any(map(files.is_full_name, cells))


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _header(above: list[Cells], body: list[Cells], files: FileNames) -> tuple[int, list[str]]:
    """Return the number of the last line before the data, and the header.

    A row whose file is missing must not pass for a header or a title.
    """
    width = max(len(cells) for _, cells in body)
    values = {cell for _, cells in body for cell in cells if cell}
    start, header, is_named = 0, list[str](), False
    for line, cells in above:
        cells = cells[1:] if cells[0] == "#" and len(cells) > width else cells
        filled = [cell for cell in cells if cell]
        is_comment = _COMMENT.match(cells[0])
        if not is_comment and (any(map(files.is_full_name, filled)) or (len(filled) == 1 and files.find(filled[0]))):
            break
        words = [_heading(cell) for cell in filled]
        has_headings = any(w and (_NAME_HEADING.fullmatch(w) or _LABEL_HEADING.fullmatch(w)) for w in words)
        has_shape = len(cells) >= width and len(filled) > 1
        if has_shape and has_headings and (_is_plain_header(filled, files) or not values.intersection(filled)):
            header, is_named = cells, True
        elif not is_comment:
            is_like_data = len(cells) == width and (values.intersection(filled) or re.search(r"\d", filled[0]))
            if is_named or (has_shape and is_like_data and not _has_later_header(above, line)):
                break
            header = cells if has_shape and len(cells) == width else []
        start = line
    return start, header


def _has_later_header(above: list[Cells], line: int) -> bool:
    return any(at > line and any(_LABEL_HEADING.fullmatch(_heading(c)) for c in cells) for at, cells in above)


def _column(body: list[Cells], at: int) -> list[str]:
    return [cells[at] for _, cells in body if at < len(cells) and cells[at]]


def _name_column(file: str, headings: list[str], body: list[Cells], files: FileNames) -> int:
    """Find the column of names. Where files are named by number, a row number or a label fits too."""
    width = max(len(cells) for _, cells in body)
    found = {at: [files.find(cell) for cell in _column(body, at)] for at in range(width)}
    columns = [at for at in found if any(found[at])]
    named = [at for at, word in enumerate(headings) if word and _NAME_HEADING.fullmatch(word) and at < width]
    whole = [at for at in range(width) if any(map(files.is_full_name, _column(body, at)))]
    unlike_labels = [at for at, word in enumerate(headings) if not _LABEL_HEADING.fullmatch(word)]
    is_first_likelier = width == 2 and (0 in columns or all(cell.isdigit() for cell in _column(body, 1)))
    for likelier in whole, named, unlike_labels if headings else [0] * is_first_likelier:
        # The one likely column is taken even if none of its files exists, so that the error is about those files.
        columns = [at for at in columns if at in likelier] or likelier[:1] * (len(likelier) == 1) or columns
        if len(columns) == 1 and columns[0] in likelier:
            break
    if any(found.get(at) != found.get(columns[0]) for at in columns):
        numbers = " and ".join(str(at + 1) for at in columns)
        raise fault(file, body[0][0], f"columns {numbers} could each name the files; head only the right one 'file'.")
    return columns[0]


def _label_column(file: str, header: list[str], body: list[Cells], name_at: int) -> int:
    headings = [_heading(cell) for cell in header]
    others = [at for at in range(max(len(header), len(body[0][1]))) if at != name_at]
    columns = [at for at in others if _column(body, at) or any(headings[at : at + 1])]
    if header:
        headed = {at: headings[at] for at in columns if at < len(header)}
        columns = (
            [at for at, word in headed.items() if word == "label"]
            or [at for at, word in headed.items() if _LABEL_HEADING.fullmatch(word) and not _GUESS_HEADING.match(word)]
            or [at for at, word in headed.items() if not _INDEX_HEADING.fullmatch(word)]
            or columns
        )
    elif name_at == 0 and _SYNSET_AND_BOX.fullmatch(" ".join(body[0][1][1:])):
        return 1
    if len(columns) > 1:
        choices = some([(header if at < len(header) else body[0][1])[at] for at in columns])
        fix = "head the right column 'label'" + ("" if header else ", or put quotes around a label with separators")
        raise fault(file, body[0][0], f"the label could be any of {choices}; {fix}.")
    return columns[0]


def _nothing_fits(file: str, samples: dict[str, list[Cells]], files: FileNames) -> ConfigError:
    if not (rows := max(samples.values(), key=lambda rows: sum(len(cells) > 1 for _, cells in rows))):
        return fault(file, None, "it is empty; write a file's name and its label on each line.")
    for line, cells in itertools.chain(*samples.values()):
        if _is_plain_header(cells, files) and len(rows) == 1:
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
