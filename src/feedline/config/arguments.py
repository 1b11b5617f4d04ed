"""Checks a config's keys against a target's signature, and converts each value to the type of its parameter."""

import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from configparser import ConfigParser
from contextlib import suppress
from enum import Enum
from inspect import Parameter
from pathlib import PurePath
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import torch

from feedline.config.document import Location, suggest
from feedline.config.files import parse_number
from feedline.loading.loader import Loader

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_ANYTHING = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
# These parameters accept more than their annotation or default says.
_WIDER: dict[tuple[str, str], Any] = {
    ("torchvision.transforms", "value"): float | list[float] | Literal["random"],
    ("torchvision.transforms", "fill"): float | list[float] | dict[Any, Any] | None,
    ("timm.data", "color_jitter"): float | tuple[float, ...] | None,
}
_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "null",
    torch.dtype: "a dtype such as float16",
    Callable: "a callable (one _target_, with _partial_: true if it is a function)",
}


class Signature:
    """The parameters of a target, with their annotations evaluated."""

    def __init__(self, target: Callable[..., Any]) -> None:
        self.name = getattr(target, "__name__", type(target).__name__)
        self.module = getattr(target, "__module__", None) or ""
        self._parameters = _parameters(target)

    def check(self, positional: int, keys: Collection[Any], is_partial: bool, location: Location) -> None:
        """Refuse unknown, repeated and missing arguments before anything is built, which may take long."""
        slots = self._of(*_POSITIONAL)
        if positional > len(slots) and not self._of(Parameter.VAR_POSITIONAL):
            raise location.at("_args_").error(
                f"{self.name} takes {len(slots)} of them, not {positional}; name the rest."
            )
        filled = [parameter.name for parameter in slots[:positional]]
        names = [parameter.name for parameter in self._of(*_NAMED)]
        for key in keys:
            if key in filled and key in names:
                raise location.at(key).error(f"{key!r} is also given by _args_; keep one.")
            if key not in names and not (isinstance(key, str) and self._of(Parameter.VAR_KEYWORD)):
                choices = names + ["_args_"] * bool(self._of(Parameter.VAR_POSITIONAL))
                raise location.at(key).error(f"{self.name} has no argument {key!r}; {suggest(key, choices)}")
        for parameter in [] if is_partial else self._of(*_POSITIONAL, *_NAMED):
            if parameter.default is Parameter.empty and parameter.name not in (*filled, *keys):
                raise location.error(f"{self.name} needs {parameter.name!r}; add it.")

    def parameter(self, key: int | str) -> Parameter:
        """Return the parameter that takes the argument at this position, or of this name."""
        if isinstance(key, int):
            return [*self._of(*_POSITIONAL)[key:], *self._of(Parameter.VAR_POSITIONAL)][0]
        return [*(each for each in self._of(*_NAMED) if each.name == key), *self._of(Parameter.VAR_KEYWORD)][0]

    def coerce(self, key: int | str, value: Any, location: Location) -> Any:
        """Convert an argument by its parameter's annotation or, where there is none, by its default."""
        parameter = self.parameter(key)
        default = parameter.default
        if value is None and default is None:
            return None
        if wider := _WIDER.get((".".join(self.module.split(".")[:2]), parameter.name)):
            return coerce(value, wider, location)
        if parameter.annotation is not Parameter.empty:
            return coerce(value, parameter.annotation, location)
        if self.module.startswith("torchvision.transforms") and not isinstance(default, str | bool | Enum):
            if value is None and isinstance(default, float | tuple):
                return coerce(value, type(default), location)
            return _convert_numbers(value, location, may_be_text=default is None)
        if (isinstance(value, str) and isinstance(default, Enum | bool)) or (
            value is None and isinstance(default, Enum)
        ):
            return coerce(value, type(default), location)
        return _convert_numbers(value, location, may_be_text=True) if _is_numeric(default) else value

    def _of(self, *kinds: Any) -> list[Parameter]:
        return [parameter for parameter in self._parameters if parameter.kind in kinds]


def _parameters(target: Callable[..., Any]) -> list[Parameter]:
    try:
        found = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return _ANYTHING
    function = inspect.getattr_static(target, "__init__") if isinstance(target, type) else target
    names = getattr(inspect.unwrap(function), "__globals__", {})
    parameters = [each.replace(annotation=_evaluated(each.annotation, names)) for each in found]
    # A data module passes its **loader_options on, so they are checked as the arguments of Loader.
    if names.get("__name__", "").startswith("feedline.") and found and found[-1].name == "loader_options":
        taken = {"dataset", *(each.name for each in found)}
        passed_on = [each for each in _parameters(Loader) if each.name not in taken]
        parameters[-1:] = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in passed_on]
    return parameters


def _evaluated(annotation: Any, names: dict[str, Any]) -> Any:
    """Evaluate one annotation alone, since another may name a type that is imported only for a type checker."""
    try:
        return get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), names)["it"]
    except Exception:
        return Parameter.empty


def _is_numeric(default: Any) -> bool:
    parts: Sequence[Any] = default if type(default) in (list, tuple) else [default]
    return bool(parts) and all(type(part) in (int, float) for part in parts)


def _convert_numbers(value: Any, location: Location, may_be_text: bool) -> Any:
    """Convert the argument of a parameter that has no annotation, but is known to take numbers."""
    if type(value) in (list, tuple):
        return type(value)(_convert_numbers(item, location.at(index), may_be_text) for index, item in enumerate(value))
    if isinstance(value, str) and not (may_be_text and parse_number(value) is None):
        return coerce(value, float, location)
    if isinstance(value, float) and not (may_be_text or math.isfinite(value)):
        raise location.error(f"{value} is not a finite number; correct it.")
    if isinstance(value, dict) and not may_be_text:
        raise location.error(f"{value!r:.80} has no '_target_'; add it, to name what to build.")
    return value


class _WrongType(Exception):
    """The value cannot be converted to this type, so the next type of a union is tried."""


def coerce(value: Any, annotation: Any, location: Location) -> Any:
    """Convert a plain value to the annotated type, or raise. Other objects are left for the target to check."""
    if type(value) not in (NoneType, bool, int, float, str, list, tuple, dict):
        return value
    kinds = union_members(annotation)
    if any(kind in (Any, object) or not (isinstance(kind, type) or get_origin(kind)) for kind in kinds):
        return value
    if type(value) in kinds and not isinstance(value, dict | list | tuple):
        return value
    for kind in kinds:
        with suppress(_WrongType):
            return _convert(value, kind, location)
    choices = [choice for kind in kinds for choice in _choices(kind)]
    wanted = " or ".join(dict.fromkeys(map(_describe, kinds)))
    hint = suggest(value, choices) if choices and isinstance(value, str) else "correct it."
    if isinstance(value, dict) and (near := [key for key in value if "target" in str(key).lower()]):
        hint = f"did you mean '_target_' for {near[0]!r}?"
    shown = "an empty value (null, or an unquoted ~)" if value is None else f"{value!r:.80}"
    raise location.error(f"{shown} is not {wanted}; {hint}")


def union_members(annotation: Any) -> list[Any]:
    """Return the types of a union, or else the one type."""
    if get_origin(annotation) in (Union, UnionType):
        return list(get_args(annotation))
    return [NoneType if annotation is None else annotation]


def is_subtype(kind: Any, base: Any) -> bool:
    origin = get_origin(kind) or kind
    return isinstance(origin, type) and issubclass(origin, base)


def _convert(value: Any, kind: Any, location: Location) -> Any:
    if isinstance(value, dict | list | tuple):
        return _convert_container(value, kind, location)
    word = str(value).strip().lower()
    number = parse_number(value) if isinstance(value, str) else None if isinstance(value, bool) else value
    if kind is bool and word in ConfigParser.BOOLEAN_STATES:
        return ConfigParser.BOOLEAN_STATES[word]
    if kind is NoneType and word in ("none", "null"):
        return None
    if kind is int and number is not None and number % 1 == 0:
        return int(number)
    if kind is float and number is not None:
        return number
    # Text is taken as it was typed, so that a class named `007` does not become "7".
    if kind is str and value is not None and location.mark and location.mark.text is not None:
        return str(value) if "${" in location.mark.text else location.mark.text
    if kind is str and type(value) is int:
        return str(value)
    if isinstance(value, str):
        if is_subtype(kind, os.PathLike):
            return kind(value) if is_subtype(kind, PurePath) else value
        if kind is torch.dtype and isinstance(dtype := getattr(torch, word.removeprefix("torch."), None), torch.dtype):
            return dtype
        if kind is torch.device:
            return value
    if is_subtype(kind, Enum):
        for member in kind:
            if word.rpartition(".")[2] == member.name.lower() or value == member.value:
                return member
    if get_origin(kind) is Literal:
        for choice in get_args(kind):
            if choice == value or str(choice).lower() == word:
                return choice
    elif _accepts(kind, value) and not isinstance(value, bool | str):
        return value
    raise _WrongType


def _convert_container(value: Any, kind: Any, location: Location) -> Any:
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if isinstance(value, dict):
        if not (is_subtype(kind, Mapping) or _accepts(kind, value)):
            raise _WrongType
        key_kind, item_kind = inner if len(inner) == 2 else (Any, Any)
        return {
            _convert_key(key, key_kind, location.at(key)): coerce(item, item_kind, location.at(key))
            for key, item in value.items()
        }
    if origin not in (list, tuple, set, frozenset) and not _accepts(kind, value):
        raise _WrongType
    if origin is tuple and inner and inner[-1] is not ...:
        if len(inner) != len(value):
            raise _WrongType
        kinds: Iterable[Any] = inner
    else:
        kinds = [inner[0] if inner else Any] * len(value)
    items = [
        coerce(item, each, location.at(index)) for index, (item, each) in enumerate(zip(value, kinds, strict=True))
    ]
    return (origin if origin in (list, tuple, set, frozenset) else type(value))(items)


def _convert_key(key: Any, kind: Any, location: Location) -> Any:
    if kind is str and location.mark and location.mark.key is not None:
        return location.mark.key
    return coerce(key, kind, Location(location.file, {}, location.keys))


def _accepts(kind: Any, value: Any) -> bool:
    try:
        return isinstance(value, get_origin(kind) or kind)
    except TypeError:  # Some protocols cannot be checked at run time.
        return True


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return [str(choice) for choice in get_args(kind)]
    return [member.name.lower() for member in kind] if is_subtype(kind, Enum) else []


def _describe(kind: Any) -> str:
    origin = get_origin(kind) or kind
    if origin in _TYPE_NAMES:
        return _TYPE_NAMES[origin]
    if is_subtype(kind, Enum):
        return f"a member of {kind.__name__}"
    if choices := _choices(kind):
        return " or ".join(map(repr, choices))
    if origin is tuple and get_args(kind) and ... not in get_args(kind):
        return f"a list of {len(get_args(kind))}"
    for base, name in (os.PathLike, "a path"), (Mapping, "a mapping"):
        if is_subtype(kind, base):
            return name
    if origin in (list, tuple, set) or origin.__module__ == "collections.abc":
        return "a list"
    return f"a _target_ that builds a {origin.__name__}"
