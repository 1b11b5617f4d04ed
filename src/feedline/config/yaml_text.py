"""YAML to plain values, with the line of each. No tag ever builds an object."""

import re
from typing import Any

import yaml

from feedline.config.limits import MAX_DEPTH, TOO_DEEP, check_size
from feedline.config.place import Keys, Mark, Place

_TAG = "tag:yaml.org,2002:"
_WHOLE = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_DECIMAL = re.compile(r"[-+]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def number_in(text: str) -> int | float | None:
    """As people mean it. YAML 1.1 takes `1e-3` for text and `010` for 8."""
    text = text.strip()
    if len(text) > 400:
        return None
    return int(text) if _WHOLE.fullmatch(text) else float(text) if _DECIMAL.fullmatch(text) else None


def read_yaml(text: str, place: Place) -> tuple[Any, dict[Keys, Mark]]:
    try:
        _check_depth(text, place)
        roots = [root for root in yaml.compose_all(text, yaml.SafeLoader) if root.tag != _TAG + "null"]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        fix = "indent with spaces, not tabs" if "\\t" in str(error.problem) else "correct it"
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        raise place.error(f"this is not valid YAML ({problem}); {fix}.", mark.line + 1 if mark else None) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise place.error(f"YAML cannot hold the character {text[error.position]!r}; delete it.", line) from None
    if len(roots) > 1:
        raise place.error("a second YAML document starts here; keep one in a file.", roots[1].start_mark.line + 1)
    if not roots:
        return None, {}
    check_size(roots[0], _children, place)
    marks: dict[Keys, Mark] = {}
    return _value(roots[0], place, marks), marks


def _check_depth(text: str, place: Place) -> None:
    """Before composing, which recurses."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise place.error(TOO_DEEP, event.start_mark.line + 1 if event.start_mark else None)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _value(node: yaml.Node, place: Place, marks: dict[Keys, Mark]) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return _scalar(node, place)
    if node.tag not in (_TAG + "map", _TAG + "seq", _TAG + "python/tuple"):  # yaml.dump writes the last
        raise _bad_tag(node, place)
    is_mapping = isinstance(node, yaml.MappingNode)
    entries = _entries(node, place) if is_mapping else {index: (item, item) for index, item in enumerate(node.value)}
    values = {}
    for key, (start, item) in entries.items():
        inner = place.at(key)
        text = item.value if isinstance(item, yaml.ScalarNode) else None
        marks[inner.keys] = Mark(start.start_mark.line + 1, start.value if is_mapping else None, text)
        values[key] = _value(item, inner, marks)
    return values if is_mapping else list(values.values())


def _entries(node: yaml.Node, place: Place) -> dict[Any, tuple[yaml.Node, yaml.Node]]:
    """The key and value nodes by key, with those merged in by `<<`."""
    merged: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
    own: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
    for key_node, value in node.value:
        line = key_node.start_mark.line + 1
        if not isinstance(key_node, yaml.ScalarNode):
            raise place.error("a list or a mapping stands as a key; use a name, and quote any braces.", line)
        if key_node.tag == _TAG + "merge":
            for other in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(other, yaml.MappingNode):
                    raise place.error("`<<` merges only mappings; give it the alias of one.", line)
                merged.update(_entries(other, place))
            continue
        key = _scalar(key_node, place)
        if key in own:
            first = own[key][0].start_mark.line + 1
            raise place.at(key).error(f"{key_node.value!r} is given twice, first on line {first}; keep one.", line)
        own[key] = key_node, value
    return merged | own


def _scalar(node: yaml.ScalarNode, place: Place) -> Any:
    kind, text = node.tag.removeprefix(_TAG), node.value
    # An explicit `!!str` is part of the node's extent.
    is_bare = node.style is None and node.end_mark.index - node.start_mark.index == len(text)
    if (kind in ("int", "float") or (kind == "str" and is_bare)) and (number := number_in(text)) is not None:
        return number
    if kind in ("str", "timestamp", "value") or (kind in ("int", "float") and ":" in text):
        return text
    if kind not in ("null", "bool", "int", "float"):
        raise _bad_tag(node, place)
    try:
        return yaml.SafeLoader("").construct_object(node)
    except (ValueError, KeyError, IndexError):
        raise place.error(f"{text!r:.60} is not a valid {kind}; correct it.", node.start_mark.line + 1) from None


def _bad_tag(node: yaml.Node, place: Place) -> Exception:
    tag = node.tag.replace(_TAG, "!!")
    return place.error(f"the YAML tag {tag} is not read; name an object with _target_.", node.start_mark.line + 1)
