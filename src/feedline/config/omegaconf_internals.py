"""Limits the work of OmegaConf, which resolves a reference anew each time and so can take exponential time.

It has no hook for that, so two private methods are wrapped. tests/config/test_config_files.py fails when they change.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_SPARE_STEPS, _STEPS_A_VALUE, _MOST_CHARACTERS = 2000, 10, 16 << 20

_current: ContextVar["Budget | None"] = ContextVar("budget", default=None)


class OverBudget(Exception):
    """The interpolations expand too far."""


class Budget:
    """Counts the references that one config's interpolations follow, and the text that they bring in."""

    def __init__(self) -> None:
        self._steps, self._characters = _SPARE_STEPS, _MOST_CHARACTERS

    @contextlib.contextmanager
    def for_one_value(self) -> Iterator[None]:
        _wrap_methods()
        self._steps += _STEPS_A_VALUE
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self.spend(0, 0)  # OmegaConf turns any error into its own, and a resolver may swallow that.

    def spend(self, steps: int, characters: int) -> None:
        self._steps -= steps
        self._characters -= characters
        if min(self._steps, self._characters) < 0:
            raise OverBudget(
                f"its interpolations expand to more than {_SPARE_STEPS:,} further references, or "
                f"{_MOST_CHARACTERS >> 20} MiB of text; repeat less."
            )


@functools.cache
def _wrap_methods() -> None:
    """The wrappers stay in place, and do nothing outside `Budget.for_one_value`."""
    from omegaconf import Container, Node

    def counted(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def resolve(*arguments: Any, **keywords: Any) -> Any:
            if (budget := _current.get()) is None:
                return method(*arguments, **keywords)
            budget.spend(1, 0)
            result = method(*arguments, **keywords)
            value = result._value() if isinstance(result, Node) else result
            budget.spend(0, len(str(value)) if isinstance(value, str | list | dict) else 0)
            return result

        return resolve

    for name in "_resolve_node_interpolation", "_evaluate_custom_resolver":
        setattr(Container, name, counted(getattr(Container, name)))
