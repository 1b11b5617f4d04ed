"""A whole config, from which parts are read as plain values with their interpolations resolved."""

import operator
import os
import sys
from collections.abc import Mapping
from functools import reduce
from typing import Any

from feedline.config.files import read_file
from feedline.config.limits import MAX_DEPTH, MAX_REPEATED, TOO_DEEP, TOO_LARGE, check_size
from feedline.config.place import Keys, Place, suggest
from feedline.errors import ConfigError
from feedline.util.threads import cached_property

MISSING = "???"  # OmegaConf's mark for a value that must be filled in


class Held:
    """A caller's own object, which nothing may look into, copy or convert."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"a {type(self.value).__name__}"

    def __str__(self) -> str:
        return str(self.value)  # for a path in "${root}/train"

    def __deepcopy__(self, memo: Any) -> "Held":
        return self


class Document:
    def __init__(self, source: Any) -> None:
        self.came_as_omegaconf = _is_omegaconf(source)
        if isinstance(source, str | os.PathLike):
            self._root, self.place = read_file(source)
        elif isinstance(source, Mapping):
            self._root, self.place = source if self.came_as_omegaconf else dict(source), Place()
        else:
            raise ConfigError(f"A {type(source).__name__} is not a config; pass a file's path, a dict or a DictConfig.")
        check_size(self._root, _children, self.place)
        self._repeated = 0

    def keys_of(self, section: str | None) -> Keys:
        if section is not None and not isinstance(section, str):
            raise ConfigError(f"section={section!r} is not a key; pass one such as 'data' or 'data.train'.")
        names = [] if section is None else [section] if self.has(section) else section.split(".")
        keys: Keys = ()
        for name in names:
            choices = {str(key): key for key in _keys(self._node(keys))}
            if name not in choices:
                raise self.place.at(*keys).error(f"there is no section {name!r}; {suggest(name, choices)}")
            keys = (*keys, choices[name])
        self._check_composed(keys)
        return keys

    def has(self, *keys: Any) -> bool:
        return all(key in _keys(self._node(keys[:depth])) for depth, key in enumerate(keys))

    def read(self, keys: Keys) -> Any:
        """Only this part is resolved: others may need resolvers that exist only inside a Hydra app."""
        return self._plain(self._node(keys), self.place.at(*keys))

    def _node(self, keys: Keys) -> Any:
        node = self._root
        for depth, key in enumerate(keys):
            node = self._child(node, key, self.place.at(*keys[: depth + 1]))
        return node

    def _child(self, node: Any, key: Any, place: Place) -> Any:
        steps: Keys = (key,)
        if not _is_omegaconf(node):
            value = node[key]
            if not (isinstance(value, str) and "${" in value):
                return Held(value) if _is_samples(key, value) else value
            node, steps = self._interpolating(value, place), place.keys
        errors = sys.modules["omegaconf"].errors
        try:
            return reduce(operator.getitem, steps, node)
        except errors.MissingMandatoryValue:
            return MISSING
        except (errors.OmegaConfBaseException, RecursionError) as error:
            raise place.error(f"cannot resolve it ({_first_line(error)}); correct it, or write the value.") from None

    def _interpolating(self, value: str, place: Place) -> Any:
        try:
            return self._as_omegaconf
        except ImportError:
            raise place.error(f"{value!r} is an interpolation; pip install omegaconf, or write the value.") from None

    @cached_property
    def _as_omegaconf(self) -> Any:
        from omegaconf import OmegaConf, errors

        try:
            return OmegaConf.create(_shielded(self._root), flags={"allow_objects": True})
        except errors.OmegaConfBaseException as error:
            raise self.place.at(error.full_key).error(f"OmegaConf refuses it ({_first_line(error)}).") from None

    def _plain(self, node: Any, place: Place) -> Any:
        if not _is_container(node):
            return node
        self._repeated += len(node) * _is_omegaconf(node)
        if len(place.keys) > MAX_DEPTH or self._repeated > MAX_REPEATED:
            raise self.place.error(TOO_LARGE if self._repeated > MAX_REPEATED else TOO_DEEP)
        values = {key: self._plain(self._child(node, key, place.at(key)), place.at(key)) for key in _keys(node)}
        return values if isinstance(node, Mapping) else (tuple if type(node) is tuple else list)(values.values())

    def _check_composed(self, keys: Keys) -> None:
        entries = self.read(("defaults",)) if self.has("defaults") else None
        for entry in entries if isinstance(entries, list) else []:
            # A group fills the section of its name, and a bare file name any section.
            groups = [str(group) for group in entry] if isinstance(entry, dict) else None
            if entry != "_self_" and (groups is None or not keys or any(str(keys[0]) in group for group in groups)):
                raise self.place.at("defaults").error(
                    f"{entry!r} adds another file, which only Hydra can find; pass the config that Hydra composed."
                )


def _is_omegaconf(value: Any) -> bool:
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and bool(omegaconf.OmegaConf.is_config(value))


def _is_container(value: Any) -> bool:
    return isinstance(value, dict) or type(value) in (list, tuple) or _is_omegaconf(value)


def _is_samples(key: Any, value: Any) -> bool:
    return key == "dataset" and isinstance(value, list | tuple)


def _keys(node: Any) -> Any:
    return () if not _is_container(node) else list(node) if isinstance(node, Mapping) else range(len(node))


def _children(node: Any) -> list[Any]:
    return [] if _is_omegaconf(node) else [node[key] for key in _keys(node) if not _is_samples(key, node[key])]


def _shielded(node: Any, key: Any = None) -> Any:
    """OmegaConf would take a dataclass, such as a Topology, apart."""
    if _is_omegaconf(node) or node is None or type(node) in (str, int, float, bool):
        return node
    if not _is_container(node) or _is_samples(key, node):
        return Held(node)
    values = {key: _shielded(node[key], key) for key in _keys(node)}
    return values if isinstance(node, dict) else list(values.values())


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
