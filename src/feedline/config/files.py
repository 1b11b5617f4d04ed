"""Reads a config file, however it was saved."""

import json
import os
import sys
from contextlib import suppress
from typing import Any

from feedline.config.limits import TOO_DEEP
from feedline.config.place import Keys, Mark, Place
from feedline.config.yaml_text import read_yaml
from feedline.errors import ConfigError
from feedline.util.text import NotText, decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_BYTES = 16 << 20
_LEFT_BY_PASTING = {"```": "a Markdown fence; delete it", "\xa0": "a no-break space; type a plain one"}


def read_file(path: str | os.PathLike[str]) -> tuple[Any, Place]:
    """Its values, and the place of their root. Any ending but .json and .toml means YAML."""
    place = Place(os.fsdecode(path))
    text = _text(place)
    read = {".json": _read_json, ".toml": _read_toml}.get(os.path.splitext(place.file)[1].lower(), read_yaml)
    try:
        values, marks = read(text, place)
    except RecursionError:
        raise place.error(TOO_DEEP) from None
    except ConfigError as error:
        for stray, name in _LEFT_BY_PASTING.items():
            if stray in text:
                line = text.count("\n", 0, text.index(stray)) + 1
                raise ConfigError(f"{error} Line {line} has {name}.") from None
        raise
    if values is None:
        raise place.error("the file is empty; write the loader's arguments in it.")
    return values, Place(place.file, marks)


def _text(place: Place) -> str:
    try:
        with open(os.path.expanduser(place.file), "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise place.error(f"cannot read it ({reason}); pass the path of a YAML, JSON or TOML file.") from None
    if len(data) > _MAX_BYTES:
        raise place.error(f"it is over {_MAX_BYTES >> 20} MiB; pass a config file, not data.")
    try:
        return decode(data)
    except NotText as error:
        raise place.error(str(error), error.line) from None


def _read_json(text: str, place: Place) -> tuple[Any, dict[Keys, Mark]]:
    repeated: list[str] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                repeated.append(key)
            values[key] = value
        return values

    try:
        values = json.loads(text, object_pairs_hook=mapping) if text.strip() else None
    except ValueError as error:
        problem, line = getattr(error, "msg", error), getattr(error, "lineno", None)
        fix = "JSON has double quotes, and no comments or trailing commas"
        raise place.error(f"this is not valid JSON ({problem}); {fix}.", line) from None
    # JSON is nearly always YAML too, whose parser knows the lines.
    as_yaml = text.replace("\t", " ")
    if repeated:
        read_yaml(as_yaml, place)
        raise place.error(f"{repeated[0]!r} is given twice; keep one.")
    with suppress(ConfigError):
        return values, read_yaml(as_yaml, place)[1]
    return values, {}


def _read_toml(text: str, place: Place) -> tuple[Any, dict[Keys, Mark]]:
    try:
        return tomllib.loads(text) or None, {}
    except ValueError as error:
        raise place.error(f"this is not valid TOML: {error}; correct it.") from None
