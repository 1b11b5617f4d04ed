"""Builds `_target_` trees, in the dialects of Hydra and of objectory."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from types import ModuleType, NoneType
from typing import Any, Literal, NamedTuple

from feedline.config.document import MISSING, Held
from feedline.config.place import Place, suggest
from feedline.config.signatures import Signature
from feedline.config.values import alternatives, fit, is_a

_SPECIAL = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_", "_init_")
_CONVERSIONS = Literal["none", "partial", "object", "all"]
_LIBRARIES = ("feedline", "torch", "torchvision", "timm")  # known to want plain values


class Mode(NamedTuple):
    """What a node inherits from those around it."""

    recursive: bool = True
    convert: str = "all"


class Call(NamedTuple):
    """A target's arguments, checked and built."""

    positional: list[Any]
    named: dict[str, Any]
    is_partial: bool
    place: Place

    def run(self, target: Callable[..., Any]) -> Any:
        if self.is_partial:
            return partial(target, *self.positional, **self.named)
        try:
            return target(*self.positional, **self.named)
        except Exception as error:
            # Feedline's own messages start with the argument that they are about.
            culprit = re.match(r"(\w+)[=\[]", str(error))
            place = self.place.at(culprit[1]) if culprit and culprit[1] in self.named else self.place
            is_own = type(error).__module__.startswith("feedline")
            name = getattr(target, "__name__", "building it")
            raise place.error(str(error) if is_own else f"{name} raised {type(error).__name__}: {error}") from error


def build(value: Any, place: Place, mode: Mode) -> Any:
    if isinstance(value, dict):
        if "_target_" in value and mode.recursive:
            target = target_of(value, place)
            return prepare(Signature(target), value, place, mode).run(target)
        return {key: build(item, place.at(key), mode) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(build(item, place.at(index), mode) for index, item in enumerate(value))
    if _is_missing(value) and mode.recursive:
        raise place.error(f"{MISSING} marks a value that is still to be given; fill it in.")
    if isinstance(value, str) and value.startswith("~/"):
        return os.path.expanduser(value)
    return value.value if isinstance(value, Held) else value


def prepare(signature: Signature, node: dict[Any, Any], place: Place, mode: Mode) -> Call:
    def special(key: str, kind: Any, default: Any) -> Any:
        return fit(node.get(key, default), kind, place.at(key))

    mode = Mode(special("_recursive_", bool, mode.recursive), special("_convert_", _CONVERSIONS, mode.convert))
    is_partial, positional = special("_partial_", bool, False), special("_args_", list, [])
    named = {key: item for key, item in node.items() if key not in _SPECIAL and not (is_partial and _is_missing(item))}
    for key in named:
        if re.fullmatch(r"_+[a-z]+_+|_+target|target_+", str(key)):
            raise place.at(key).error(f"{key!r} is not a special key; {suggest(key, _SPECIAL)}")
    signature.check(len(positional), named, is_partial, place)
    given: dict[Any, Any] = {**dict(enumerate(positional)), **named}
    built = {}
    # Plain values first, so that a slip in one shows before a folder is scanned or a file downloaded.
    for key in sorted(given, key=lambda key: isinstance(given[key], dict | list)):
        inner = place.at("_args_", key) if isinstance(key, int) else place.at(key)
        built[key] = _argument(signature, key, given[key], inner, mode)
    return Call([built[index] for index in range(len(positional))], {k: built[k] for k in named}, is_partial, place)


def target_of(node: dict[Any, Any], place: Place) -> Callable[..., Any]:
    target = build(node["_target_"], place.at("_target_"), Mode())
    if isinstance(target, str):
        target = _locate(target.strip(), place.at("_target_"))
    if (constructor := fit(node.get("_init_", "__init__"), str, place.at("_init_"))) != "__init__":
        method = _attribute(target, constructor, place.at("_init_"))
        target = partial(method, target) if constructor == "__new__" else method
    if not callable(target):
        raise place.at("_target_").error(f"{target!r:.80} cannot be called; name a class or a function.")
    found: Callable[..., Any] = target
    return found


def _argument(signature: Signature, key: int | str, value: Any, place: Place, mode: Mode) -> Any:
    is_users = signature.module.partition(".")[0] not in _LIBRARIES
    kinds = [kind for kind in alternatives(signature.parameter(key).annotation) if kind is not NoneType]
    if is_users and isinstance(value, dict) and "_target_" in value and all(is_a(kind, Mapping) for kind in kinds):
        mode = mode._replace(recursive=False)  # objectory's way: the callee builds it
    built = build(value, place, mode)
    if not isinstance(value, Held) and not (isinstance(value, dict) and "_target_" in value and mode.recursive):
        built = signature.fit(key, built, place)
        if is_users and mode.convert == "none" and isinstance(built, dict):
            try:
                from omegaconf import OmegaConf
            except ImportError:
                raise place.error("_convert_: none asks for a DictConfig; pip install omegaconf.") from None
            return OmegaConf.create(built, flags={"allow_objects": True})
    return built


def _is_missing(value: Any) -> bool:
    return isinstance(value, str) and value == MISSING


def _locate(name: str, place: Place) -> Any:
    parts = name.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise place.error(f"{name!r} is not a full name; write one like feedline.ImageFolder.")
    found = _module(parts[0], place)
    if found is None:
        raise place.error(f"there is no module {parts[0]!r}; correct the name, or install it.")
    for part in parts[1:]:
        is_package = isinstance(found, ModuleType) and hasattr(found, "__path__")
        inner = _module(f"{found.__name__}.{part}", place) if is_package and not hasattr(found, part) else None
        found = inner or _attribute(found, part, place)
    return found


def _module(name: str, place: Place) -> ModuleType | None:
    try:
        return import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        raise place.error(f"importing {name} raised {type(error).__name__}: {error}") from error


def _attribute(owner: Any, name: str, place: Place) -> Any:
    if not hasattr(owner, name):
        public = [each for each in dir(owner) if not each.startswith("_")]
        raise place.error(f"{getattr(owner, '__name__', owner)} has no {name!r}; {suggest(name, public)}")
    return getattr(owner, name)
