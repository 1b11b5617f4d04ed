"""Gives each image its label, by its class folder or by a file or a mapping that names it."""

import operator
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from feedline.errors import ConfigError, whole_number
from feedline.sources.folder.columns import FEWEST_TO_JUDGE, SPLIT, Columns, fault
from feedline.sources.folder.file_names import FileNames, composed
from feedline.sources.folder.label_file import Row, read_table
from feedline.sources.folder.listing import Listing, Skipped, some
from feedline.sources.folder.scan import Tree, has_image_ending, is_hidden, unpacked
from feedline.util.formats import OTHER_PHOTO_ENDINGS

Labels = str | os.PathLike[str] | Mapping[Any, Any]

_LARGEST_LABEL = 1_000_000
_WHOLE = re.compile(r"\+?([0-9]{1,18})(?:[.,]00?)?")  # pandas and spreadsheets write 3 as 3.0.
_NUMERIC = re.compile(r"[-+−(]?[0-9.,][0-9.,; ]*(?:[eE][-+]?[0-9]+)?\)?")
# As class names, tensor(2), [2], ="2" or "2 # checked" would be sorted as text and get other numbers.
_WRAPPED_NUMBER = re.compile(r"""(tensor|array|np\.\w+|b)?[\[({='"]+-?[0-9][^a-zA-Z]*|tensor\(.*|[0-9]+ *[,;|#\t].*""")
_MISSING = re.compile(r"NA|#?N/A|n/a|<NA>|NaN|nan|NULL|null|\\N|#[A-Z/0]+[!?]")
_PLACEHOLDERS = {"-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "-1"}
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|</?[a-z]+>|&nbsp;|^[*`]+|[*`]{2}$|[.,;]$|\s#\s.*")
_BETWEEN_LABELS = re.compile(r"[\s|;,+&]+")
_LIST_OF_LABELS = re.compile(r".*\w\s*\|\s*\w.*|[\[({]['\"].*,.*[\])}]")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Labelled(NamedTuple):
    """What a folder turned out to hold."""

    listing: Listing
    class_to_idx: dict[str, int]
    skipped: Skipped
    warnings: list[str]
    origin: str = "the class folders"  # The labels come from here.


def class_map(classes: Sequence[str] | Mapping[str, int]) -> dict[str, int]:
    """Check the `classes` argument, and return the label of each name."""
    if isinstance(classes, Mapping):
        if backwards := [key for key, name in classes.items() if str(key).isdigit() and isinstance(name, str)]:
            raise ConfigError(
                f"classes= maps {backwards[0]!r} to {classes[backwards[0]]!r:.80}; map each name to its label, which "
                "is a whole number, not the other way round."
            )
        pairs = [(_class_name(name), whole_number(f"classes[{name!r}]", label)) for name, label in classes.items()]
    elif isinstance(classes, Iterable) and not isinstance(classes, str | bytes | set | frozenset):
        pairs = [(_class_name(name), label) for label, name in enumerate(classes)]
    else:
        raise ConfigError(
            f"classes={classes!r:.80} does not give each class one label; pass a list of names, in the order of their "
            "labels, or a mapping from name to label."
        )
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ConfigError(f"classes= has {some(repeated)} more than once; give each name one label.")
    return dict(pairs)


def _class_name(name: Any) -> str:
    if not isinstance(name, str | Integral):
        raise ConfigError(f"classes= has {name!r:.80}, which is not a name; give each class as text or a whole number.")
    return str(name)


def photos_with_other_endings(tree: Tree) -> list[str]:
    """Return the images that a listing leaves out, except those that lie beside a converted copy."""
    found = []
    for path, directory in tree.directories.items():
        others = (name for name in unpacked(directory.others) if not is_hidden(name))
        if photos := [name for name in others if name.lower().endswith(OTHER_PHOTO_ENDINGS)]:
            stems = {name.rpartition(".")[0] for name in unpacked(directory.images)}
            found += [os.path.join(path, name) for name in photos if not stems & {name, name.rpartition(".")[0]}]
    return found


def label_by_name(
    root: str, tree: Tree, labels: Labels, classes: Mapping[str, int] | None, label_column: str | int | None
) -> Labelled:
    """Label images by a file or a mapping that names them."""
    files = FileNames(root, tree)
    if not files.paths:
        raise ConfigError(f"{root!r} has no files; pass the folder that holds the images.")
    source = "labels=" if isinstance(labels, Mapping) else os.fsdecode(labels)
    columns, entries = (
        (None, _entries(labels)) if isinstance(labels, Mapping) else read_table(source, files, label_column)
    )
    rows = _match(source, entries, files)
    firsts = {row.label: row for row in reversed(rows.values())}
    if classes is None:
        class_to_idx, numbers = _own_classes(source, firsts, Counter(row.label for row in rows.values()))
    else:
        class_to_idx, numbers = dict(classes), _given_classes(source, firsts, classes)
    listing = Listing.of_names(
        os.path.join(root, ""), ((files.paths[at], numbers[rows[at].label]) for at in sorted(rows))
    )
    taken = {files.paths[at] for at in rows if not has_image_ending(files.paths[at])}
    skipped, warnings = Skipped.of(tree, taken), []
    unlabelled = [path for at, path in enumerate(files.paths) if at not in rows and has_image_ending(path)]
    skipped.add_all("", unlabelled, "no label")
    if unlabelled := unlabelled + [path for path in photos_with_other_endings(tree) if path not in taken]:
        warnings.append(f"Skipped images that {source} gives no label: {some(unlabelled)}.")
    origin = source
    if columns is not None:
        heading = f" ({columns.label_heading!r:.80})" if columns.label_heading else ""
        origin = f"column {columns.label_at}{heading} of {source}"
    if classes is None:
        if (
            columns is not None
            and label_column is None
            and (doubt := columns.doubt or _doubt(columns, firsts, len(rows)))
        ):
            warnings.append(
                f"The labels are taken from {origin}, but {doubt}; pass label_column= to name the right column."
            )
        if several := _several_in_one(list(firsts)):
            warnings.append(
                f"{several!r:.80} in {source} looks like several labels, and is taken as one class; pass classes= if "
                "that is meant, or else read several labels in a dataset class of your own."
            )
    return Labelled(listing, class_to_idx, skipped, warnings, origin)


def _doubt(columns: Columns, labels: Collection[str], images: int) -> str | None:
    """Say why a column's values seem to be no classes."""
    if images < FEWEST_TO_JUDGE:
        return None
    if len(labels) == 1:
        return "it gives every image the same label"
    if all(map(SPLIT.fullmatch, labels)) and not columns.is_headed_as_labels:
        return "its values look like splits"
    is_plain = columns.is_headed_as_labels or (not columns.header and all(map(_WHOLE.fullmatch, labels)))
    return "nearly every image has a value of its own there" if len(labels) > 0.9 * images and not is_plain else None


def _several_in_one(labels: list[str]) -> str | None:
    """Return a label that seems to be a list: it is written like one, or most such labels recombine the same parts."""
    if listed := next(filter(_LIST_OF_LABELS.fullmatch, labels), None):
        return listed
    parts = {label: set(_BETWEEN_LABELS.split(label)) - {""} for label in labels}
    uses, sizes = Counter(part for each in parts.values() for part in each), Counter(map(len, parts.values()))
    mixed = [label for label, each in parts.items() if len(each) > 1 and all(uses[part] > 1 for part in each)]
    return mixed[0] if len(sizes) > 1 and 2 * len(mixed) > len(labels) - sizes[1] else None


def _entries(labels: Mapping[Any, Any]) -> Iterator[Row]:
    if not labels:
        raise ConfigError("labels={} is empty; give a label for each file's name.")
    for name, label in labels.items():
        try:
            text = label if isinstance(label, str) else str(operator.index(label))
            yield Row(None, os.fsdecode(name), text)
        except TypeError:
            raise ConfigError(
                f"labels= has {name!r}: {label!r:.80}; map each file's name to a class name or a whole number."
            ) from None


def _match(source: str, rows: Iterable[Row], files: FileNames) -> dict[int, Row]:
    """Return the row of each file, by the file's index in `files.paths`."""
    matched: dict[int, Row] = {}
    missing, count = None, 0
    for row in rows:
        found = files.find(row.name)
        if not row.label.isascii():
            row = row._replace(label=composed(row.label))
        if not found:
            missing, count = missing or row, count + 1
        elif len(found) > 1:
            choices = some([files.paths[at] for at in found])
            raise fault(source, row.line, f"{row.name!r} fits {choices}; give its folder and its ending.")
        elif (earlier := matched.setdefault(found[0], row)) is not row:
            where = f"on line {earlier.line}" if earlier.line else f"as {earlier.name!r}"
            raise fault(source, row.line, f"{row.name!r} already has the label {earlier.label!r} {where}; keep one.")
    if missing:
        similar = files.similar(missing.name)
        fix = f"did you mean {similar!r}?" if similar else "add the file or delete the row."
        if _UNDECODED.search(missing.name):
            fix = "it is not UTF-8 text, so save the label file as UTF-8."
        elif any(is_hidden(part) for part in re.split(r"[/\\]", missing.name) if part.strip(".")):
            fix = "hidden files and folders are skipped, so rename it or delete the row."
        others = f" (nor are {count - 1:,} more)" if count > 1 else ""
        raise fault(source, missing.line, f"{missing.name!r:.200} is not a file in {files.root!r}{others}; {fix}")
    return matched


def _whole(text: str) -> int | None:
    return int(match[1]) if (match := _WHOLE.fullmatch(text)) else None


def _refuse(source: str, rows: Iterable[Row], problem: str) -> None:
    """Raise an error about the first of the rows, if there is one."""
    if row := min(rows, key=lambda row: row.line or 0, default=None):
        raise fault(source, row.line, f"the label {row.label!r:.80} of {row.name!r} {problem}")


def _own_classes(source: str, firsts: dict[str, Row], counts: Counter[str]) -> tuple[dict[str, int], dict[str, int]]:
    """Work out the classes from the labels. Return the class map, and the number of each label as it was written."""
    rows = firsts.values()
    as_class = "correct it, or pass classes= if it is a class."
    _refuse(source, (r for r in rows if _UNDECODED.search(r.label)), "is not UTF-8 text; save the file as UTF-8.")
    missing = f"marks a missing value; {as_class}"
    _refuse(source, (r for r in rows if _MISSING.fullmatch(r.label) or not r.label), missing)
    _refuse(source, (r for r in rows if "\n" in r.label), "runs over several lines; close its quotes.")
    numeric = [label for label in counts if _NUMERIC.fullmatch(label) or _WRAPPED_NUMBER.fullmatch(label)]
    if 2 * sum(counts[label] for label in numeric) <= counts.total():
        # Otherwise the classes are signs, and "-" may be one of them.
        if all(any(map(str.isalnum, label)) for label in firsts.keys() - _PLACEHOLDERS):
            _refuse(source, (r for r in rows if r.label in _PLACEHOLDERS), missing)
        _refuse_respellings(source, firsts, counts)
        names = {name: number for number, name in enumerate(sorted(firsts))}
        return names, names
    numbers = {label: number for label in firsts if (number := _whole(label)) is not None}
    _refuse(source, (r for r in rows if r.label not in numbers), f"is not a whole number from 0 up; {as_class}")
    too_large = (row for row in rows if numbers[row.label] > _LARGEST_LABEL)
    _refuse(source, too_large, f"is over {_LARGEST_LABEL:,}; pass such ids as classes= to have them numbered.")
    return {str(number): number for number in range(max(numbers.values()) + 1)}, numbers


def _refuse_respellings(source: str, firsts: dict[str, Row], counts: Counter[str]) -> None:
    """Refuse two spellings of one label, since a slip that passed for a class would shift the labels after it.

    Single letters are exempt, because 'a' and 'A' may well be two classes.
    """
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], len(label))):
        bare = _DECORATION.sub("", unicodedata.normalize("NFKC", label))
        plain = " ".join(bare.replace("_", " ").casefold().split())
        if len(label) > 1 and (other := usual.setdefault(plain, label)) != label:
            fix = "spell them alike, or pass classes= if they are two classes."
            where = f" on line {firsts[other].line}" if firsts[other].line else ""
            _refuse(source, [firsts[label]], f"looks like another spelling of {other!r:.80}{where}; {fix}")


def _given_classes(source: str, firsts: dict[str, Row], classes: Mapping[str, int]) -> dict[str, int]:
    """Return the number of each label as it was written.

    A label that is a number is a class's name if any class is named by a number, and is otherwise taken as it is.
    """
    named = [(number, label) for name, label in classes.items() if (number := _whole(name)) is not None]
    repeats = Counter(number for number, _ in named)
    by_number = {number: label for number, label in named if repeats[number] == 1}
    if not named:
        by_number = {label: label for label in classes.values()}
    by_name = {composed(name): label for name, label in classes.items()}
    numbers = {}
    for label in firsts:
        if label in by_name:
            numbers[label] = by_name[label]
        elif (number := _whole(label)) is not None and number in by_number:
            numbers[label] = by_number[number]
    unknown = (row for row in firsts.values() if row.label not in numbers)
    _refuse(source, unknown, f"is not in classes= ({some(list(by_name))}); correct it, or add it there.")
    return numbers
