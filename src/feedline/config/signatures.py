"""What a target accepts, read from the target itself."""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from enum import Enum
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, Literal, get_type_hints

from feedline.config.place import Place, suggest
from feedline.config.values import fit
from feedline.config.yaml_text import number_in
from feedline.loading.loader import Loader

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_ANYTHING = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
# These take more than their annotation or default says.
_WIDER: dict[tuple[str, str], Any] = {
    ("torchvision.transforms", "value"): float | list[float] | Literal["random"],
    ("torchvision.transforms", "fill"): float | list[float] | dict[Any, Any] | None,
    ("timm.data", "color_jitter"): float | tuple[float, ...] | None,
}


class Signature:
    def __init__(self, target: Callable[..., Any]) -> None:
        self.name = getattr(target, "__name__", type(target).__name__)
        self.module = getattr(target, "__module__", None) or ""
        self._parameters = _parameters(target)

    def check(self, positional: int, keys: Collection[Any], is_partial: bool, place: Place) -> None:
        """Before anything is built, which may take long."""
        slots = self._of(*_POSITIONAL)
        if positional > len(slots) and not self._of(Parameter.VAR_POSITIONAL):
            raise place.at("_args_").error(f"{self.name} takes {len(slots)} of them, not {positional}; name the rest.")
        filled = [parameter.name for parameter in slots[:positional]]
        names = [parameter.name for parameter in self._of(*_NAMED)]
        for key in keys:
            if key in filled and key in names:
                raise place.at(key).error(f"{key!r} is also given by _args_; keep one.")
            if key not in names and not (isinstance(key, str) and self._of(Parameter.VAR_KEYWORD)):
                choices = names + ["_args_"] * bool(self._of(Parameter.VAR_POSITIONAL))
                raise place.at(key).error(f"{self.name} has no argument {key!r}; {suggest(key, choices)}")
        for parameter in [] if is_partial else self._of(*_POSITIONAL, *_NAMED):
            if parameter.default is Parameter.empty and parameter.name not in (*filled, *keys):
                raise place.error(f"{self.name} needs {parameter.name!r}; add it.")

    def parameter(self, key: int | str) -> Parameter:
        """The one that takes the argument at this position, or of this name."""
        if isinstance(key, int):
            return [*self._of(*_POSITIONAL)[key:], *self._of(Parameter.VAR_POSITIONAL)][0]
        return [*(each for each in self._of(*_NAMED) if each.name == key), *self._of(Parameter.VAR_KEYWORD)][0]

    def fit(self, key: int | str, value: Any, place: Place) -> Any:
        parameter = self.parameter(key)
        default = parameter.default
        if value is None and default is None:
            return None
        if wider := _WIDER.get((".".join(self.module.split(".")[:2]), parameter.name)):
            return fit(value, wider, place)
        if parameter.annotation is not Parameter.empty:
            return fit(value, parameter.annotation, place)
        if self.module.startswith("torchvision.transforms") and not isinstance(default, str | bool | Enum):
            if value is None and isinstance(default, float | tuple):
                return fit(value, type(default), place)
            return _numbers(value, place, may_be_text=default is None)
        if isinstance(value, str | None) and isinstance(default, Enum):
            return fit(value, type(default), place)
        if isinstance(value, str) and isinstance(default, bool):
            return fit(value, type(default), place)
        return _numbers(value, place, may_be_text=True) if _is_numeric(default) else value

    def _of(self, *kinds: Any) -> list[Parameter]:
        return [parameter for parameter in self._parameters if parameter.kind in kinds]


def _parameters(target: Callable[..., Any]) -> list[Parameter]:
    try:
        found = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # some built-in functions
        return _ANYTHING
    function = inspect.getattr_static(target, "__init__") if isinstance(target, type) else target
    names = getattr(inspect.unwrap(function), "__globals__", {})
    parameters = [each.replace(annotation=_evaluated(each.annotation, names)) for each in found]
    if names.get("__name__", "").startswith("feedline.") and found and found[-1].name == "loader_options":
        taken = {"dataset", *(each.name for each in found)}
        passed_on = [each for each in _parameters(Loader) if each.name not in taken]
        parameters[-1:] = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in passed_on]
    return parameters


def _evaluated(annotation: Any, names: dict[str, Any]) -> Any:
    """One at a time, since some name types that are imported only for a type checker."""
    try:
        return get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), names)["it"]
    except Exception:
        return Parameter.empty


def _is_numeric(default: Any) -> bool:
    parts: Sequence[Any] = default if type(default) in (list, tuple) else [default]
    return bool(parts) and all(type(part) in (int, float) for part in parts)


def _numbers(value: Any, place: Place, may_be_text: bool) -> Any:
    """For a parameter that has no annotation, but is known to take numbers."""
    if type(value) in (list, tuple):
        return type(value)(_numbers(item, place.at(index), may_be_text) for index, item in enumerate(value))
    if isinstance(value, str) and not (may_be_text and number_in(value) is None):
        return fit(value, float, place)
    if isinstance(value, float) and not (may_be_text or math.isfinite(value)):
        raise place.error(f"{value} is not a finite number; correct it.")
    if isinstance(value, dict) and not may_be_text:
        raise place.error(f"{value!r:.80} has no '_target_'; add it, to name what to build.")
    return value
