"""A config as a tree of values: its sections, its interpolations, and the location that an error names."""

import difflib
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from feedline.config.omegaconf_internals import Budget, OverBudget
from feedline.errors import ConfigError
from feedline.util.threads import cached_property

Keys = tuple[Any, ...]

MISSING = "???"  # OmegaConf marks a value that must be filled in with this.
MAX_DEPTH = 64
_MAX_REPEATED = 100_000  # This many values may come from aliases or interpolations.
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, or contains itself; flatten it."
_TOO_LARGE = f"its references expand to more than {_MAX_REPEATED:,} values; repeat less."


class Mark(NamedTuple):
    """The line of an entry, and its key and value as they were typed, before YAML read `007` as 7 or `no` as False."""

    line: int
    key: str | None
    text: str | None


@dataclass(frozen=True)
class Location:
    """The file and the keys that lead to a value. Every error about a config starts with them."""

    file: str = "The config"
    marks: Mapping[Keys, Mark] = field(default_factory=dict, repr=False)
    keys: Keys = ()

    def at(self, *keys: Any) -> "Location":
        return Location(self.file, self.marks, (*self.keys, *keys))

    @property
    def mark(self) -> Mark | None:
        return self.marks.get(self.keys)

    def error(self, message: str, line: int | None = None) -> ConfigError:
        """Return the error to raise. A value without a line of its own gets that of the nearest entry around it."""
        outwards = (self.keys[:length] for length in range(len(self.keys), 0, -1))
        line = line or next((self.marks[keys].line for keys in outwards if keys in self.marks), None)
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).removeprefix(".")
        where = [self.file, line and f"line {line}", path and f"at {path}"]
        return ConfigError(f"{', '.join(part for part in where if part)}: {message}")


def suggest(word: Any, choices: Iterable[Any]) -> str:
    """Return the advice that ends a message about a wrong name."""
    names = {str(choice).lower(): str(choice) for choice in choices}
    if close := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"did you mean {names[close[0]]!r}?"
    return f"use one of {', '.join(list(names.values())[:40])}." if names else "there is none to choose from."


class Verbatim:
    """Wraps a caller's own object, so that nothing looks into it, copies it or converts it."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"a {type(self.value).__name__}"

    def __str__(self) -> str:
        return str(self.value)  # This lets a Path stand in "${root}/train".

    def __deepcopy__(self, memo: Any) -> "Verbatim":
        return self


class Document:
    """A whole config. Its sections are read as plain dicts and lists, with their interpolations resolved."""

    def __init__(self, root: Any, location: Location) -> None:
        self._root, self.location = root, location
        check_size(root, _children, location)
        self._repeated, self._budget = 0, Budget()

    def section_keys(self, section: str | None) -> Keys:
        """Return the keys that lead to `section`, which is one key or several joined by dots."""
        if section is not None and not isinstance(section, str):
            raise ConfigError(f"section={section!r} is not a key; pass one such as 'data' or 'data.train'.")
        names = [] if section is None else [section] if self.has(section) else section.split(".")
        keys: Keys = ()
        for name in names:
            choices = {str(key): key for key in _keys(self._node(keys))}
            if name not in choices:
                raise self.location.at(*keys).error(f"there is no section {name!r}; {suggest(name, choices)}")
            keys = (*keys, choices[name])
        self._check_composed(keys)
        return keys

    def has(self, *keys: Any) -> bool:
        return all(key in _keys(self._node(keys[:depth])) for depth, key in enumerate(keys))

    def read(self, keys: Keys) -> Any:
        """Resolve only this part, since others may need resolvers that exist only inside a Hydra app."""
        return self._plain(self._node(keys), self.location.at(*keys))

    def _node(self, keys: Keys) -> Any:
        node = self._root
        for depth, key in enumerate(keys):
            node = self._child(node, key, self.location.at(*keys[: depth + 1]))
        return node

    def _child(self, node: Any, key: Any, location: Location) -> Any:
        """Return `node[key]`. OmegaConf is only imported for a value that has an interpolation."""
        steps: Keys = (key,)
        if not is_omegaconf(node):
            value = node[key]
            if not (isinstance(value, str) and "${" in value):
                return Verbatim(value) if _is_samples(key, value) else value
            try:
                node, steps = self._as_omegaconf, location.keys
            except ImportError:
                fix = "pip install omegaconf, or write the value"
                raise location.error(f"{value!r} is an interpolation; {fix}.") from None
        errors = sys.modules["omegaconf"].errors
        try:
            with self._budget.for_one_value():
                return reduce(operator.getitem, steps, node)
        except OverBudget as error:
            raise location.error(str(error)) from None
        except errors.MissingMandatoryValue:
            return MISSING
        except (errors.OmegaConfBaseException, RecursionError) as error:
            raise location.error(f"cannot resolve it ({_first_line(error)}); correct it, or write the value.") from None

    @cached_property
    def _as_omegaconf(self) -> Any:
        from omegaconf import OmegaConf, errors

        try:
            return OmegaConf.create(_wrap_objects(self._root), flags={"allow_objects": True})
        except errors.OmegaConfBaseException as error:
            raise self.location.at(error.full_key).error(f"OmegaConf refuses it ({_first_line(error)}).") from None

    def _plain(self, node: Any, location: Location) -> Any:
        if not _is_container(node):
            return node
        # Interpolations expand only as they are read, so check_size could not count them.
        self._repeated += len(node) * is_omegaconf(node)
        if len(location.keys) > MAX_DEPTH or self._repeated > _MAX_REPEATED:
            raise self.location.error(_TOO_LARGE if self._repeated > _MAX_REPEATED else TOO_DEEP)
        values = {key: self._plain(self._child(node, key, location.at(key)), location.at(key)) for key in _keys(node)}
        return values if isinstance(node, Mapping) else (tuple if type(node) is tuple else list)(values.values())

    def _check_composed(self, keys: Keys) -> None:
        """Refuse a Hydra `defaults` list that could add to the section, whose values would be missed in silence."""
        entries = self.read(("defaults",)) if self.has("defaults") else None
        for entry in entries if isinstance(entries, list) else []:
            # A group fills the section of its name, and a bare file name can fill any section.
            groups = [str(group) for group in entry] if isinstance(entry, dict) else None
            if entry != "_self_" and (groups is None or not keys or any(str(keys[0]) in group for group in groups)):
                raise self.location.at("defaults").error(
                    f"{entry!r} adds another file, which only Hydra can find; pass the config that Hydra composed."
                )


def check_size(root: Any, children_of: Callable[[Any], Sequence[Any]], location: Location) -> None:
    """Refuse a tree that is too deep, or whose aliases expand too far to be walked.

    Each node is measured once, so the time depends on what was written and not on what it expands to.
    """
    measured: dict[int, tuple[int, int]] = {}
    written = 1

    def measure(node: Any, depth: int) -> tuple[int, int]:
        """Return the number of values under `node` once its aliases are expanded, and its height."""
        nonlocal written
        if id(node) not in measured:
            if not (children := children_of(node)):
                return 1, 0
            if depth > MAX_DEPTH:
                raise location.error(TOO_DEEP)
            written += len(children)
            sizes, heights = zip(*(measure(child, depth + 1) for child in children), strict=True)
            measured[id(node)] = 1 + sum(sizes), 1 + max(heights)
        return measured[id(node)]

    size, height = measure(root, 0)
    if height > MAX_DEPTH:
        raise location.error(TOO_DEEP)
    if size - written > _MAX_REPEATED:
        raise location.error(_TOO_LARGE)


def is_omegaconf(value: Any) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and bool(omegaconf.OmegaConf.is_config(value))


def _is_container(value: Any) -> bool:
    return isinstance(value, dict) or type(value) in (list, tuple) or is_omegaconf(value)


def _is_samples(key: Any, value: Any) -> bool:
    """A list that is given as the dataset holds the user's samples, which are not part of the config."""
    return key == "dataset" and isinstance(value, list | tuple)


def _keys(node: Any) -> Any:
    return () if not _is_container(node) else list(node) if isinstance(node, Mapping) else range(len(node))


def _children(node: Any) -> list[Any]:
    return [] if is_omegaconf(node) else [node[key] for key in _keys(node) if not _is_samples(key, node[key])]


def _wrap_objects(node: Any, key: Any = None) -> Any:
    """Wrap the caller's own objects, since OmegaConf would take a dataclass, such as a Topology, apart."""
    if is_omegaconf(node) or node is None or type(node) in (str, int, float, bool):
        return node
    if not _is_container(node) or _is_samples(key, node):
        return Verbatim(node)
    values = {key: _wrap_objects(node[key], key) for key in _keys(node)}
    return values if isinstance(node, dict) else list(values.values())


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
