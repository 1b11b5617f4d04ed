"""Where a value stands in a config, for error messages."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.errors import ConfigError

Keys = tuple[Any, ...]


class Mark(NamedTuple):
    line: int
    key: str | None  # as it was typed, before YAML made a number of `007` or a truth value of `no`
    text: str | None  # the value, likewise


@dataclass(frozen=True)
class Place:
    file: str = "The config"
    marks: Mapping[Keys, Mark] = field(default_factory=dict, repr=False)
    keys: Keys = ()

    def at(self, *keys: Any) -> "Place":
        return Place(self.file, self.marks, (*self.keys, *keys))

    @property
    def mark(self) -> Mark | None:
        return self.marks.get(self.keys)

    def error(self, message: str, line: int | None = None) -> ConfigError:
        outwards = (self.keys[:length] for length in range(len(self.keys), 0, -1))
        line = line or next((self.marks[keys].line for keys in outwards if keys in self.marks), None)
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).removeprefix(".")
        where = [self.file, line and f"line {line}", path and f"at {path}"]
        return ConfigError(f"{', '.join(part for part in where if part)}: {message}")


def suggest(word: Any, choices: Iterable[Any]) -> str:
    """The end of a sentence about a wrong name."""
    names = {str(choice).lower(): str(choice) for choice in choices}
    if close := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"did you mean {names[close[0]]!r}?"
    return f"use one of {', '.join(list(names.values())[:40])}." if names else "there is none to choose from."
