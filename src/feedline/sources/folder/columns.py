"""Finds a label file's header, its column of names and its column of labels, from its first rows."""

import re
from typing import NamedTuple

from feedline.errors import ConfigError
from feedline.sources.folder.file_names import FileNames, composed
from feedline.sources.folder.listing import some

Cells = tuple[int, list[str]]  # This is a line's number, and its cells up to the last that is filled.

_NAME_HEADING = re.compile(
    r"(image|img|photo|picture|file)?(file)?(name|path|id)?s?|fname|(image|img|photo|picture|file)(no|nr|num|number)"
)
_LABEL_HEADING = re.compile(
    r"(\w*label|\w*class|category|target|synset)(s|es|id|idx|index|name)?|wnid|predictionstring"
)
_SURE_HEADING = re.compile(
    r"(true|gt|groundtruth|image|img|class|target|category)?(label|class|category|target|synset)(s|es|id|idx|index|name)?"
    r"|wnid|predictionstring"
)
_OTHER_HEADING = re.compile(
    r"(text|caption|prompt|description|sentence|comment|split|subset|set|k?fold|partition|width|height|size|mask|url)s?"
    r"|is(train(ing)?|val|valid|validation|test)|(has|is|no|num|n)(label|class)(s|es)?"
    r"|(pred|predicted|pseudo)(label|class)|prediction"
)
_NAME_WORD = re.compile(r"im(a?g|$)|photo|picture|file|path|name|id$", re.IGNORECASE)
# Such a column holds a model's output, beside the true labels.
_GUESS_HEADING = re.compile(r"pred(?!ictionstring)|pseudo")
_INDEX_HEADING = re.compile(r"|unnamed0|index")
# A spreadsheet's error values also start with #, and are not comments.
COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
SPLIT = re.compile(
    r"(.*[-_ ])?(train(ing)?|val(id|idation)?|test(ing)?|eval|dev)([-_ ]?(set|data|images|[0-9]+))?", re.IGNORECASE
)
FEWEST_TO_JUDGE = 5  # Among fewer images, each may well have a class of its own.
_SYNSET_AND_BOX = re.compile(r"n\d{8}( \d+){4}")  # Tiny ImageNet's val_annotations.txt has such rows.


class Columns(NamedTuple):
    start: int  # This is the number of the last line before the data.
    header: list[str]
    name_at: int
    label_at: int
    doubt: str | None  # This says why the column of labels may be the wrong one.

    @property
    def label_heading(self) -> str:
        return self.header[self.label_at] if self.label_at < len(self.header) else ""

    @property
    def holds_boxes(self) -> bool:
        return _heading(self.label_heading) == "predictionstring"

    @property
    def is_headed_as_labels(self) -> bool:
        return bool(_SURE_HEADING.fullmatch(_heading(self.label_heading)))


def fault(file: str, line: int | None, message: str) -> ConfigError:
    return ConfigError(f"{file}{f', line {line}' if line else ''}: {message}")


def find_columns(
    file: str, above: list[Cells], body: list[Cells], files: FileNames, wanted: str | int | None, is_spaced: bool
) -> Columns:
    """`body` has the rows that name a file, and `above` those before them. `wanted` is the user's `label_column`."""
    start, header = _header(above, body, files)
    if wanted is not None:
        start, header, label_at = _wanted_column(file, above, body, wanted, start, header)
        return Columns(start, header, _name_column(file, header, body, files, label_at), label_at, None)
    name_at = _name_column(file, header, body, files, None)
    label_at, has_rivals = _label_column(file, header, body, name_at)
    word, doubt = "".join(map(_heading, header[label_at : label_at + 1])), None
    if _OTHER_HEADING.fullmatch(word):
        doubt = "its heading does not suggest classes"
    elif label_at < name_at and not _SURE_HEADING.fullmatch(word) and _counts_rows(_column(body, label_at)):
        doubt = "it only counts the rows"
    elif rival := _differing_rival(header, body, label_at):
        doubt = f"{rival!r:.80} also looks like labels, and groups the images differently"
    elif has_rivals and not _SURE_HEADING.fullmatch(word):
        doubt = "only a part of its heading suggests that"
    elif has_rivals:
        # A title or a comment splits into cells too, above all at spaces, so it must show more signs of a header.
        is_comment = any(COMMENT.match(cells[0]) and cells[1:] in (header, header[1:]) for _, cells in above)
        fits = len(header) == len(body[0][1]) and not any(map(str.isdigit, header))
        is_over_names = any(_NAME_WORD.search(each) for each in header[name_at : name_at + 1])
        if fits + is_over_names < (2 if is_spaced or is_comment else 1):
            doubt = f"the line {' '.join(header)!r:.80} may be no header"
    return Columns(start, header, name_at, label_at, doubt)


def _counts_rows(values: list[str]) -> bool:
    return len(values) >= FEWEST_TO_JUDGE and any(
        all(value == str(number) for number, value in enumerate(values, first)) for first in (0, 1)
    )


def _differing_rival(header: list[str], body: list[Cells], label_at: int) -> str | None:
    """Return another heading of labels, unless its column only spells the same classes, as names beside numbers do."""
    for at, heading in enumerate(header):
        if at != label_at and _SURE_HEADING.fullmatch(_heading(heading)):
            pairs = {(cells[at], cells[label_at]) for _, cells in body if max(at, label_at) < len(cells)}
            if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
                return heading
    return None


def _wanted_column(
    file: str, above: list[Cells], body: list[Cells], wanted: str | int, start: int, header: list[str]
) -> tuple[int, list[str], int]:
    """Find the user's column. A line that has its heading is the header, whatever else it looks like."""
    width = max(len(header), *(len(cells) for _, cells in body))
    if isinstance(wanted, str):
        lines = [(line, cells[cells[0] == "#" :]) for line, cells in reversed(above)]
        for line, cells in [(start, header), *(each for each in lines if len(each[1]) >= len(body[0][1]))]:
            for form in composed, _heading:
                found = [at for at, cell in enumerate(cells) if form(cell) == form(wanted) != ""]
                if len(found) > 1:
                    raise fault(
                        file,
                        line,
                        f"several columns are headed {wanted!r}; pass label_column={found[0]} or {found[1]}.",
                    )
                if found:
                    return max(start, line), cells, found[0]
    if re.fullmatch(r"-?[0-9]{1,9}", str(wanted)) and -width <= int(wanted) < width:
        return start, header, int(wanted) % width
    headings = f"one of {', '.join(map(repr, header)):.400}, or " if header else ""
    raise fault(
        file, None, f"it has no column {wanted!r}; as label_column=, pass {headings}a number from 0 to {width - 1}."
    )


def is_plain_header(cells: list[str], files: FileNames) -> bool:
    """Tell whether the cells head a column of names and one of labels, even if a file is called image.jpg."""
    words = [word for cell in cells if (word := _heading(cell))]
    has_both = any(map(_NAME_HEADING.fullmatch, words)) and any(map(_LABEL_HEADING.fullmatch, words))
    return has_both and not any(map(files.is_full_name, cells))


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", composed(cell).casefold())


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
        is_comment = COMMENT.match(cells[0])
        if not is_comment and (any(map(files.is_full_name, filled)) or (len(filled) == 1 and files.find(filled[0]))):
            break
        words = [_heading(cell) for cell in filled]
        has_headings = any(w and (_NAME_HEADING.fullmatch(w) or _LABEL_HEADING.fullmatch(w)) for w in words)
        has_shape = len(cells) >= width and len(filled) > 1
        if has_shape and has_headings and (is_plain_header(filled, files) or not values.intersection(filled)):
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


def _name_column(file: str, header: list[str], body: list[Cells], files: FileNames, label_at: int | None) -> int:
    """Find the column of names. Where files are named by number, a row number or a label fits too."""
    width, headings = max(len(cells) for _, cells in body), [_heading(cell) for cell in header]
    found = {at: [files.find(cell) for cell in _column(body, at)] for at in range(width) if at != label_at}
    columns = [at for at in found if any(found[at])]
    named = [at for at, word in enumerate(headings) if word and _NAME_HEADING.fullmatch(word) and at < width]
    whole = [at for at in range(width) if any(map(files.is_full_name, _column(body, at)))]
    unlike_labels = [at for at, word in enumerate(headings) if not _LABEL_HEADING.fullmatch(word)]
    is_first_likelier = width == 2 and (0 in columns or all(cell.isdigit() for cell in _column(body, 1)))
    for likelier in whole, named, unlike_labels if headings else [0] * is_first_likelier:
        likelier = [at for at in likelier if at != label_at]
        # The one likely column is taken even if none of its files exists, so that the error is about those files.
        columns = [at for at in columns if at in likelier] or likelier[:1] * (len(likelier) == 1) or columns
        if len(columns) == 1 and columns[0] in likelier:
            break
    if not columns:
        raise fault(file, body[0][0], "label_column= is the column of the files' names; pass that of their labels.")
    if any(found.get(at) != found.get(columns[0]) for at in columns):
        numbers = " and ".join(str(at + 1) for at in columns)
        raise fault(file, body[0][0], f"columns {numbers} could each name the files; head only the right one 'file'.")
    return columns[0]


def _label_column(file: str, header: list[str], body: list[Cells], name_at: int) -> tuple[int, bool]:
    """Return the column, and whether its heading had to decide between it and others."""
    headings = [_heading(cell) for cell in header]
    others = [at for at in range(max(len(header), len(body[0][1]))) if at != name_at]
    columns = [at for at in others if _column(body, at) or any(headings[at : at + 1])]
    has_rivals = False
    if header:
        headed = {at: headings[at] for at in columns if at < len(header)}
        has_rivals = sum(not _INDEX_HEADING.fullmatch(word) for word in headed.values()) > 1
        columns = (
            [at for at, word in headed.items() if word == "label"]
            or [at for at, word in headed.items() if _LABEL_HEADING.fullmatch(word) and not _GUESS_HEADING.match(word)]
            or [at for at, word in headed.items() if not _INDEX_HEADING.fullmatch(word)]
            or columns
        )
    elif name_at == 0 and _SYNSET_AND_BOX.fullmatch(" ".join(body[0][1][1:])):
        return 1, False
    if len(columns) > 1:
        choices = some([(header if at < len(header) else body[0][1])[at] for at in columns])
        example = header[columns[0]] if columns[0] < len(header) else columns[0]
        example = columns[0] if header.count(str(example)) > 1 else example
        fix = f"pass its heading or its number from 0, as in label_column={example!r:.80}"
        quotes = "" if header else ", or put quotes around a label with separators"
        raise fault(file, body[0][0], f"the label could be any of {choices}; {fix}{quotes}.")
    return columns[0], has_rivals
