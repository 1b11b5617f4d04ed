"""Where the time of making a batch goes. Each moment of a recording belongs to one stage, the innermost."""

import functools
import threading
from collections.abc import Callable
from time import perf_counter
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

STAGES = ("read", "decode", "transform", "collate", "dataset")
READ, DECODE, TRANSFORM, COLLATE, DATASET, INDEX_HITS, INDEX_MISSES = range(len(STAGES) + 2)

Costs = list[float]  # the seconds of each stage, then the two counts


def no_costs() -> Costs:
    return [0.0] * (INDEX_MISSES + 1)


class _Stopwatch:
    __slots__ = ("costs", "since", "stage")

    def __init__(self, stage: int) -> None:
        self.costs, self.stage, self.since = no_costs(), stage, perf_counter()

    def switch(self, stage: int) -> int:
        now, previous = perf_counter(), self.stage
        self.costs[previous] += now - self.since
        self.stage, self.since = stage, now
        return previous


class _Current(threading.local):
    stopwatch: _Stopwatch | None = None


_current = _Current()


class Recording:
    """Times this thread from `with` on, and gives the costs, which are complete at the end of the block."""

    __slots__ = ("_outer", "_stopwatch")

    def __init__(self, stage: int) -> None:
        self._outer, self._stopwatch = _current.stopwatch, _Stopwatch(stage)

    def __enter__(self) -> Costs:
        _current.stopwatch = self._stopwatch
        return self._stopwatch.costs

    def __exit__(self, *exception: object) -> None:
        self._stopwatch.switch(READ)
        _current.stopwatch = self._outer


def spent_on(stage: int) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Count a function's time as `stage`."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def timed(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
            if (stopwatch := _current.stopwatch) is None:
                return function(*arguments, **options)
            previous = stopwatch.switch(stage)
            try:
                return function(*arguments, **options)
            finally:
                stopwatch.switch(previous)

        return timed

    return decorate


def note_native(read: float, decode: float, hits: int, misses: int) -> None:
    """Split up a call into the extension, which the stopwatch sees as one piece of the current stage."""
    if (stopwatch := _current.stopwatch) is not None:
        costs = stopwatch.costs
        costs[stopwatch.stage] -= read + decode
        costs[READ] += read
        costs[DECODE] += decode
        costs[INDEX_HITS] += hits
        costs[INDEX_MISSES] += misses
