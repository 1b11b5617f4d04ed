"""Checks of the `Loader` arguments that concern workers."""

import multiprocessing
from multiprocessing.context import BaseContext
from numbers import Real
from typing import Any

from feedline.errors import ConfigError


def check_callable(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise ConfigError(f"{name}={value!r} is not callable; pass a function or None.")


def check_timeout(timeout: Any) -> float:
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise ConfigError(f"timeout={timeout!r} is not a time; use a number of seconds, or 0 to wait without limit.")
    return float(timeout)


def check_context(context: Any) -> BaseContext | None:
    if context is None or isinstance(context, BaseContext):
        return context
    methods = multiprocessing.get_all_start_methods()
    if context not in methods:
        raise ConfigError(f"multiprocessing_context={context!r} is not a start method; use {', '.join(methods)}.")
    return multiprocessing.get_context(str(context))
