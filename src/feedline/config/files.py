"""Reads a YAML, JSON or TOML file into plain values, with the line of each where the format gives one."""

import json
import os
import re
import sys
from collections import Counter
from contextlib import suppress
from typing import Any

import yaml

from feedline.config.document import MAX_DEPTH, TOO_DEEP, Keys, Location, Mark, check_size
from feedline.errors import ConfigError
from feedline.util.formats import format_of
from feedline.util.text import NotText, decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 16 << 20
_LEFT_BY_PASTING = {"```": "a Markdown fence; delete it", "\xa0": "a no-break space; type a plain one"}
_TAG = "tag:yaml.org,2002:"
_WHOLE = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_DECIMAL = re.compile(r"[-+]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def read_file(path: str | os.PathLike[str]) -> tuple[Any, Location]:
    """Return the file's values and the location of their root. Any ending but .json and .toml means YAML."""
    location = Location(os.fsdecode(path))
    text = _read_text(location)
    read = {".json": _read_json, ".toml": _read_toml}.get(os.path.splitext(location.file)[1].lower(), _read_yaml)
    try:
        values, marks = read(text, location)
    except RecursionError:
        raise location.error(TOO_DEEP) from None
    except ConfigError as error:
        for stray, name in _LEFT_BY_PASTING.items():
            if stray in text:
                line = text.count("\n", 0, text.index(stray)) + 1
                raise ConfigError(f"{error} Line {line} has {name}.") from None
        raise
    if values is None:
        raise location.error("the file is empty; write the loader's arguments in it.")
    return values, Location(location.file, marks)


def _read_text(location: Location) -> str:
    try:
        with open(os.path.expanduser(location.file), "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise location.error(f"cannot read it ({reason}); pass the path of a YAML, JSON or TOML file.") from None
    # A format with an ending of its own is binary, and a config's text may begin like one by chance.
    if (found := format_of(beginning=data)) and (b"\0" in data or not found.endings):
        remedy = "pass a YAML, JSON or TOML file" if found.endings else found.remedy
        raise location.error(f"this is {found.name}; {remedy}.")
    if len(data) > _MAX_BYTES:
        raise location.error(f"it is over {_MAX_BYTES >> 20} MiB; pass a config file, not data.")
    try:
        return decode(data)
    except NotText as error:
        raise location.error(str(error), error.line) from None


def _read_json(text: str, location: Location) -> tuple[Any, dict[Keys, Mark]]:
    repeated: list[str] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        return dict(pairs)

    try:
        values = json.loads(text, object_pairs_hook=mapping) if text.strip() else None
    except ValueError as error:
        problem, line = getattr(error, "msg", error), getattr(error, "lineno", None)
        fix = "JSON has double quotes, and no comments or trailing commas"
        raise location.error(f"this is not valid JSON ({problem}); {fix}.", line) from None
    # JSON is nearly always YAML too, and only the YAML parser gives the line of each key.
    as_yaml = text.replace("\t", " ")
    if repeated:
        _read_yaml(as_yaml, location)  # This usually raises the same error, with both lines.
        raise location.error(f"{repeated[0]!r} is given twice; keep one.")
    with suppress(ConfigError):
        return values, _read_yaml(as_yaml, location)[1]
    return values, {}


def _read_toml(text: str, location: Location) -> tuple[Any, dict[Keys, Mark]]:
    try:
        return tomllib.loads(text) or None, {}
    except ValueError as error:
        raise location.error(f"this is not valid TOML: {error}; correct it.") from None


def _read_yaml(text: str, location: Location) -> tuple[Any, dict[Keys, Mark]]:
    """PyYAML only parses, since `safe_load` drops the lines and lets a repeated key win. No tag builds an object."""
    try:
        _check_depth(text, location)
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if root.tag != _TAG + "null"]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        fix = "indent with spaces, not tabs" if "\\t" in str(error.problem) else "correct it"
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        raise location.error(f"this is not valid YAML ({problem}); {fix}.", mark.line + 1 if mark else None) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise location.error(f"YAML cannot hold the character {text[error.position]!r}; delete it.", line) from None
    if len(roots) > 1:
        raise location.error("a second YAML document starts here; keep one in a file.", roots[1].start_mark.line + 1)
    if not roots:
        return None, {}
    check_size(roots[0], _children, location)
    marks: dict[Keys, Mark] = {}
    return _value(roots[0], location, marks), marks


def _check_depth(text: str, location: Location) -> None:
    """Check the depth on the flat list of events, since composing them into nodes recurses."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise location.error(TOO_DEEP, event.start_mark.line + 1 if event.start_mark else None)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _value(node: yaml.Node, location: Location, marks: dict[Keys, Mark]) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, location)
    if node.tag not in (_TAG + "map", _TAG + "seq", _TAG + "python/tuple"):  # yaml.dump writes tuples so.
        raise _bad_tag(node, location)
    is_mapping = isinstance(node, yaml.MappingNode)
    entries = _entries(node, location) if is_mapping else {index: (item, item) for index, item in enumerate(node.value)}
    values = {}
    for key, (start, item) in entries.items():
        inner = location.at(key)
        text = item.value if isinstance(item, yaml.ScalarNode) else None
        marks[inner.keys] = Mark(start.start_mark.line + 1, start.value if is_mapping else None, text)
        values[key] = _value(item, inner, marks)
    return values if is_mapping else list(values.values())


def _entries(node: yaml.Node, location: Location) -> dict[Any, tuple[yaml.Node, yaml.Node]]:
    """Return a mapping's key and value nodes by key, including those that `<<` merges in."""
    merged: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
    own: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
    for key_node, value in node.value:
        line = key_node.start_mark.line + 1
        if not isinstance(key_node, yaml.ScalarNode):
            raise location.error("a list or a mapping stands as a key; use a name, and quote any braces.", line)
        if key_node.tag == _TAG + "merge":
            for other in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(other, yaml.MappingNode):
                    raise location.error("`<<` merges only mappings; give it the alias of one.", line)
                merged.update(_entries(other, location))
            continue
        key = _scalar(key_node, location)
        if key in own:
            first = own[key][0].start_mark.line + 1
            raise location.at(key).error(f"{key_node.value!r} is given twice, first on line {first}; keep one.", line)
        own[key] = key_node, value
    return merged | own


def _scalar(node: yaml.ScalarNode, location: Location) -> Any:
    kind, text = node.tag.removeprefix(_TAG), node.value
    # A node that spans more than its text has an explicit tag, such as `!!str`.
    is_bare = node.style is None and node.end_mark.index - node.start_mark.index == len(text)
    if (kind in ("int", "float") or (kind == "str" and is_bare)) and (number := parse_number(text)) is not None:
        return number
    if kind in ("str", "timestamp", "value") or (kind in ("int", "float") and ":" in text):
        return text
    if kind not in ("null", "bool", "int", "float"):
        raise _bad_tag(node, location)
    try:
        return yaml.SafeLoader("").construct_object(node)
    except (ValueError, KeyError, IndexError):
        raise location.error(f"{text!r:.60} is not a valid {kind}; correct it.", node.start_mark.line + 1) from None


def _bad_tag(node: yaml.Node, location: Location) -> Exception:
    tag = node.tag.replace(_TAG, "!!")
    return location.error(f"the YAML tag {tag} is not read; name an object with _target_.", node.start_mark.line + 1)


def parse_number(text: str) -> int | float | None:
    """Return the number that a person means by `text`, if any. PyYAML would read `1e-3` as text and `010` as 8."""
    text = text.strip()
    if len(text) > 400:  # Python refuses to convert a very long row of digits.
        return None
    return int(text) if _WHOLE.fullmatch(text) else float(text) if _DECIMAL.fullmatch(text) else None
