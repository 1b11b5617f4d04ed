"""What an engine gives back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.runtime.stand_ins import Fault
from feedline.util.timing import Costs


class Made(NamedTuple):
    batch: Any
    faults: list[Fault]  # the rows that hold stand-ins
    costs: list[Costs]


class Coming(NamedTuple):
    wait: Callable[[], Made]  # or raises the batch's error
    peek: Callable[[], Made | None] = lambda: None  # the same batch, if it is ready
