"""Turns an exception in the user's code into an error that names the sample, and carries it between processes."""

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any

from feedline.errors import FeedlineError, SampleError


def named(error: Exception, place: str) -> Exception:
    """`error`, saying where it happened."""
    return _like(_original_type(error), _describe(error, place))


@dataclass(frozen=True)
class Failure:
    """An exception in a form that always crosses to another process, which the exception itself may not."""

    message: str
    pickled_type: bytes

    @staticmethod
    def of(error: Exception, place: str, process: str) -> "Failure":
        pickled_type = pickle.dumps(SampleError)
        with contextlib.suppress(Exception):
            pickled_type = pickle.dumps(_original_type(error))
        is_named = isinstance(error, FeedlineError)
        summary = str(error) if is_named else _describe(error, place)
        trace = "".join(traceback.format_exception((is_named and error.__cause__) or error))
        return Failure(f"{summary}\n\nIn {process}:\n{trace}", pickled_type)

    def error(self) -> Exception:
        original = SampleError
        with contextlib.suppress(Exception):
            original = pickle.loads(self.pickled_type)
        return _like(original, self.message)


class _AlsoOriginal(SampleError):
    """Mixed with the type that the user's code raised, so that a DataLoader script's `except` still catches it."""

    def __init__(self, message: str) -> None:
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleError, self.args


def _original_type(error: Exception) -> type[Exception]:
    return type(error).__bases__[1] if isinstance(error, _AlsoOriginal) else type(error)


def _like(original: type[Exception], message: str) -> Exception:
    with contextlib.suppress(Exception):  # not every class can be mixed with another
        if issubclass(original, FeedlineError):
            return original(message)
        if not issubclass(original, StopIteration):  # which would end the caller's loop in silence
            error: Exception = type("SampleError", (_AlsoOriginal, original), {"__module__": "feedline"})(message)
            return error
    return SampleError(message)


def _describe(error: Exception, place: str) -> str:
    if isinstance(error, FeedlineError):
        return f"{error} (in {place})"
    return f"{type(error).__name__} in {place}: {error}"
