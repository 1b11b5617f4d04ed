"""Fits a config's value to the annotation of the parameter that it is for."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import torch

from feedline.config.place import Place, suggest
from feedline.config.yaml_text import number_in

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "null",
    torch.dtype: "a dtype such as float16",
    Callable: "a callable (one _target_, with _partial_: true if it is a function)",
}


class _Misfit(Exception):
    """The value is not of this kind."""


def fit(value: Any, annotation: Any, place: Place) -> Any:
    """`value`, converted if it was only spelled another way. Objects are left for their constructor to check."""
    if type(value) not in (NoneType, bool, int, float, str, list, tuple, dict):
        return value
    kinds = alternatives(annotation)
    if any(kind in (Any, object) or not (isinstance(kind, type) or get_origin(kind)) for kind in kinds):
        return value
    if type(value) in kinds and not isinstance(value, dict | list | tuple):
        return value
    for kind in kinds:
        with suppress(_Misfit):
            return _convert(value, kind, place)
    choices = [choice for kind in kinds for choice in _choices(kind)]
    wanted = " or ".join(dict.fromkeys(map(_describe, kinds)))
    hint = suggest(value, choices) if choices and isinstance(value, str) else "correct it."
    if isinstance(value, dict) and (near := [key for key in value if "target" in str(key).lower()]):
        hint = f"did you mean '_target_' for {near[0]!r}?"
    shown = "an empty value (null, or an unquoted ~)" if value is None else f"{value!r:.80}"
    raise place.error(f"{shown} is not {wanted}; {hint}")


def alternatives(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for part in get_args(annotation) for kind in alternatives(part)]
    return [NoneType if annotation is None else annotation]


def is_a(kind: Any, base: Any) -> bool:
    origin = get_origin(kind) or kind
    return isinstance(origin, type) and issubclass(origin, base)


def _convert(value: Any, kind: Any, place: Place) -> Any:
    if isinstance(value, dict | list | tuple):
        return _container(value, kind, place)
    word = str(value).strip().lower()
    number = number_in(value) if isinstance(value, str) else None if isinstance(value, bool) else value
    if kind is bool and word in _TRUTH:
        return _TRUTH[word]
    if kind is NoneType and word in ("none", "null"):
        return None
    if kind is int and number is not None and number % 1 == 0:
        return int(number)
    if kind is float and number is not None:
        return number
    if kind is str and value is not None and place.mark and place.mark.text is not None:
        return str(value) if "${" in place.mark.text else place.mark.text
    if kind is str and type(value) is int:
        return str(value)
    if isinstance(value, str):
        if is_a(kind, os.PathLike):
            return kind(value) if is_a(kind, PurePath) else value
        if kind is torch.dtype and isinstance(dtype := getattr(torch, word.removeprefix("torch."), None), torch.dtype):
            return dtype
        if kind is torch.device:
            return value
    if is_a(kind, Enum):
        for member in kind:
            if word.rpartition(".")[2] == member.name.lower() or value == member.value:
                return member
    if get_origin(kind) is Literal:
        for choice in get_args(kind):
            if choice == value or str(choice).lower() == word:
                return choice
    elif _accepts(kind, value) and not isinstance(value, bool | str):
        return value
    raise _Misfit


def _container(value: Any, kind: Any, place: Place) -> Any:
    origin, inner = get_origin(kind) or kind, get_args(kind)
    if isinstance(value, dict):
        if not (is_a(kind, Mapping) or _accepts(kind, value)):
            raise _Misfit
        key_kind, item_kind = inner if len(inner) == 2 else (Any, Any)
        return {_key(key, key_kind, place.at(key)): fit(item, item_kind, place.at(key)) for key, item in value.items()}
    if origin not in (list, tuple, set, frozenset) and not _accepts(kind, value):
        raise _Misfit
    if origin is tuple and inner and inner[-1] is not ...:
        if len(inner) != len(value):
            raise _Misfit
        kinds: Iterable[Any] = inner
    else:
        kinds = [inner[0] if inner else Any] * len(value)
    items = [fit(item, each, place.at(index)) for index, (item, each) in enumerate(zip(value, kinds, strict=True))]
    return (origin if origin in (list, tuple, set, frozenset) else type(value))(items)


def _key(key: Any, kind: Any, place: Place) -> Any:
    if kind is str and place.mark and place.mark.key is not None:
        return place.mark.key
    return fit(key, kind, Place(place.file, {}, place.keys))


def _accepts(kind: Any, value: Any) -> bool:
    try:
        return isinstance(value, get_origin(kind) or kind)
    except TypeError:  # a protocol that cannot be checked
        return True


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return [str(choice) for choice in get_args(kind)]
    return [member.name.lower() for member in kind] if is_a(kind, Enum) else []


def _describe(kind: Any) -> str:
    origin = get_origin(kind) or kind
    if origin in _NAMES:
        return _NAMES[origin]
    if is_a(kind, Enum):
        return f"a member of {kind.__name__}"
    if choices := _choices(kind):
        return " or ".join(map(repr, choices))
    if origin is tuple and get_args(kind) and ... not in get_args(kind):
        return f"a list of {len(get_args(kind))}"
    for base, name in (os.PathLike, "a path"), (Mapping, "a mapping"):
        if is_a(kind, base):
            return name
    if origin in (list, tuple, set) or origin.__module__ == "collections.abc":
        return "a list"
    return f"a _target_ that builds a {origin.__name__}"
