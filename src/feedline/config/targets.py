"""Builds `_target_` trees, in the dialects of Hydra and of objectory."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from types import ModuleType, NoneType
from typing import Any, Literal, NamedTuple

from feedline.config.arguments import Signature, coerce, is_subtype, union_members
from feedline.config.document import MISSING, Location, Verbatim, suggest

_SPECIAL = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_", "_init_")
_CONVERSIONS = Literal["none", "partial", "object", "all"]
_LIBRARIES = ("feedline", "torch", "torchvision", "timm")  # Their targets always get plain values, never configs.


class BuildOptions(NamedTuple):
    """The values of `_recursive_` and `_convert_`, which a node inherits from the nodes around it."""

    recursive: bool = True
    convert: str = "all"


class Call(NamedTuple):
    """A target and its arguments, which are checked and built."""

    target: Callable[..., Any]
    positional: list[Any]
    named: dict[str, Any]
    is_partial: bool
    location: Location

    def run(self) -> Any:
        if self.is_partial:
            return partial(self.target, *self.positional, **self.named)
        try:
            return self.target(*self.positional, **self.named)
        except Exception as error:
            # Feedline's own messages start with the argument that they are about.
            culprit = re.match(r"(\w+)[=\[]", str(error))
            location = self.location.at(culprit[1]) if culprit and culprit[1] in self.named else self.location
            is_own = type(error).__module__.startswith("feedline")
            name = getattr(self.target, "__name__", "building it")
            raise location.error(str(error) if is_own else f"{name} raised {type(error).__name__}: {error}") from error


def build(value: Any, location: Location, options: BuildOptions) -> Any:
    """Return `value` with each `_target_` in it replaced by the object that it describes."""
    if isinstance(value, dict):
        if "_target_" in value and options.recursive:
            return prepare(target_of(value, location), value, location, options).run()
        return {key: build(item, location.at(key), options) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(build(item, location.at(index), options) for index, item in enumerate(value))
    if _is_missing(value) and options.recursive:
        raise location.error(f"{MISSING} marks a value that is still to be given; fill it in.")
    if isinstance(value, str) and value.startswith("~/"):
        return os.path.expanduser(value)
    return value.value if isinstance(value, Verbatim) else value


def prepare(target: Callable[..., Any], node: dict[Any, Any], location: Location, options: BuildOptions) -> Call:
    """Check and build the arguments that `node` gives to `target`, without calling it."""

    def special(key: str, kind: Any, default: Any) -> Any:
        return coerce(node.get(key, default), kind, location.at(key))

    options = BuildOptions(
        special("_recursive_", bool, options.recursive), special("_convert_", _CONVERSIONS, options.convert)
    )
    is_partial, positional = special("_partial_", bool, False), special("_args_", list, [])
    named = {key: item for key, item in node.items() if key not in _SPECIAL and not (is_partial and _is_missing(item))}
    for key in named:
        if re.fullmatch(r"_+[a-z]+_+|_+target|target_+", str(key)):
            raise location.at(key).error(f"{key!r} is not a special key; {suggest(key, _SPECIAL)}")
    signature = Signature(target)
    signature.check(len(positional), named, is_partial, location)
    given: dict[Any, Any] = {**dict(enumerate(positional)), **named}
    built = {}
    # Plain values come first, so that a mistake in one shows before a folder is scanned or a file downloaded.
    for key in sorted(given, key=lambda key: isinstance(given[key], dict | list)):
        inner = location.at("_args_", key) if isinstance(key, int) else location.at(key)
        built[key] = _build_argument(signature, key, given[key], inner, options)
    positional = [built[index] for index in range(len(positional))]
    return Call(target, positional, {key: built[key] for key in named}, is_partial, location)


def target_of(node: dict[Any, Any], location: Location) -> Any:
    """Return the class or function that a node's `_target_` and `_init_` name."""
    target = build(node["_target_"], location.at("_target_"), BuildOptions())
    if isinstance(target, str):
        target = _locate(target.strip(), location.at("_target_"))
    if (constructor := coerce(node.get("_init_", "__init__"), str, location.at("_init_"))) != "__init__":
        method = _attribute(target, constructor, location.at("_init_"))
        target = partial(method, target) if constructor == "__new__" else method
    if not callable(target):
        raise location.at("_target_").error(f"{target!r:.80} cannot be called; name a class or a function.")
    return target


def _build_argument(signature: Signature, key: int | str, value: Any, location: Location, options: BuildOptions) -> Any:
    is_users = signature.module.partition(".")[0] not in _LIBRARIES
    kinds = [kind for kind in union_members(signature.parameter(key).annotation) if kind is not NoneType]
    if (
        is_users
        and isinstance(value, dict)
        and "_target_" in value
        and all(is_subtype(kind, Mapping) for kind in kinds)
    ):
        options = options._replace(recursive=False)  # As in objectory, a target that asks for a dict builds it.
    built = build(value, location, options)
    if not isinstance(value, Verbatim) and not (isinstance(value, dict) and "_target_" in value and options.recursive):
        built = signature.coerce(key, built, location)
        if is_users and options.convert == "none" and isinstance(built, dict):
            try:
                from omegaconf import OmegaConf
            except ImportError:
                raise location.error("_convert_: none asks for a DictConfig; pip install omegaconf.") from None
            return OmegaConf.create(built, flags={"allow_objects": True})
    return built


def _is_missing(value: Any) -> bool:
    return isinstance(value, str) and value == MISSING


def _locate(name: str, location: Location) -> Any:
    """Import a dotted name. `pkgutil.resolve_name` would hide a submodule's failed import, and suggest no name."""
    parts = name.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise location.error(f"{name!r} is not a full name; write one like feedline.ImageFolder.")
    found = _module(parts[0], location)
    if found is None:
        raise location.error(f"there is no module {parts[0]!r}; correct the name, or install it.")
    for part in parts[1:]:
        is_package = isinstance(found, ModuleType) and hasattr(found, "__path__")
        inner = _module(f"{found.__name__}.{part}", location) if is_package and not hasattr(found, part) else None
        found = inner or _attribute(found, part, location)
    return found


def _module(name: str, location: Location) -> ModuleType | None:
    try:
        return import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        raise location.error(f"importing {name} raised {type(error).__name__}: {error}") from error


def _attribute(owner: Any, name: str, location: Location) -> Any:
    if not hasattr(owner, name):
        public = [each for each in dir(owner) if not each.startswith("_")]
        raise location.error(f"{getattr(owner, '__name__', owner)} has no {name!r}; {suggest(name, public)}")
    return getattr(owner, name)
