"""Measures where the time of making a batch goes. Each moment of a recording counts for the innermost stage only."""

import functools
import threading
from collections.abc import Callable
from time import perf_counter
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

STAGES = ("read", "decode", "transform", "collate", "dataset")
READ, DECODE, TRANSFORM, COLLATE, DATASET, INDEX_HITS, INDEX_MISSES = range(len(STAGES) + 2)

Costs = list[float]  # The list holds the seconds of each stage, and then the two counts.


def no_costs() -> Costs:
    return [0.0] * (INDEX_MISSES + 1)


class Recording:
    """Times this thread during a `with` block. The costs that it gives are complete when the block ends."""

    __slots__ = ("_outer", "costs", "since", "stage")

    def __init__(self, stage: int) -> None:
        self._outer, self.costs, self.stage, self.since = _current.recording, no_costs(), stage, perf_counter()

    def __enter__(self) -> Costs:
        _current.recording = self
        return self.costs

    def __exit__(self, *exception: object) -> None:
        self.switch(READ)
        _current.recording = self._outer

    def switch(self, stage: int) -> int:
        """Count the time from now on as `stage`, and return the previous stage."""
        now, previous = perf_counter(), self.stage
        self.costs[previous] += now - self.since
        self.stage, self.since = stage, now
        return previous


class _ThreadRecording(threading.local):
    recording: Recording | None = None


_current = _ThreadRecording()


def spent_on(stage: int) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Count a function's time as `stage`."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def timed(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
            if (recording := _current.recording) is None:
                return function(*arguments, **options)
            previous = recording.switch(stage)
            try:
                return function(*arguments, **options)
            finally:
                recording.switch(previous)

        return timed

    return decorate


def note_native(read: float, decode: float, hits: int, misses: int) -> None:
    """Move the seconds that a native call spent reading and decoding from the current stage to their own."""
    if (recording := _current.recording) is not None:
        costs = recording.costs
        costs[recording.stage] -= read + decode
        costs[READ] += read
        costs[DECODE] += decode
        costs[INDEX_HITS] += hits
        costs[INDEX_MISSES] += misses
