"""What happens to a sample that fails: its error names it and crosses processes, or another sample replaces it."""

import contextlib
import errno
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.errors import FeedlineError, SampleError
from feedline.sampling.keys import derive
from feedline.sampling.order import Order
from feedline.sampling.plan import Step

_Result = TypeVar("_Result")
_ATTEMPTS = 32


def named(error: Exception, place: str) -> Exception:
    """Return an error like `error` that says where it happened."""
    return _like(_original_type(error), _describe(error, place))


@dataclass(frozen=True)
class Failure:
    """An exception in a form that can always be pickled, which the exception itself may not be."""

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
    """This is mixed with the type that the user's code raised, so that the script's own `except` still catches it."""

    def __init__(self, message: str) -> None:
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleError, self.args


def _original_type(error: Exception) -> type[Exception]:
    return type(error).__bases__[1] if isinstance(error, _AlsoOriginal) else type(error)


def _like(original: type[Exception], message: str) -> Exception:
    with contextlib.suppress(Exception):  # Not every class can be mixed with another.
        if issubclass(original, FeedlineError):
            return original(message)
        if not issubclass(original, StopIteration):  # That would end the caller's loop in silence.
            error: Exception = type("SampleError", (_AlsoOriginal, original), {"__module__": "feedline"})(message)
            return error
    return SampleError(message)


def _describe(error: Exception, place: str) -> str:
    if isinstance(error, FeedlineError):
        return f"{error} (in {place})"
    return f"{type(error).__name__} in {place}: {error}"


class Replacement(NamedTuple):
    """A row of a batch that holds another sample, because `sample` failed."""

    row: int
    sample: int
    message: str


def is_the_samples_fault(error: Exception) -> bool:
    """A lost connection or a lack of memory is not, and replacing for those would differ from run to run."""
    cause = (error.__cause__ or error) if isinstance(error, SampleError) else error
    if isinstance(cause, MemoryError | ConnectionError | TimeoutError):
        return False
    if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        return False
    return isinstance(error, SampleError) or not isinstance(error, FeedlineError)


def read_or_replace(
    read: Callable[[int], _Result], step: Step, row: int, order: Order | None, replacements: list[Replacement]
) -> _Result:
    """Read the row's sample. If that fails and there is an `order`, read one from elsewhere in the same epoch.

    A released seed keeps its choice of replacements, so the keys must not change.
    """
    index = int(step.indices[row])
    try:
        return read(index)
    except Exception as error:
        if order is None or not is_the_samples_fault(error):
            raise
        cause = error
    for attempt in range(_ATTEMPTS):
        position = derive(int(step.keys[row]), "stand-in", attempt) % order.length
        try:
            result = read(int(order.indices(step.epoch, np.array([position]))[0]))
        except Exception as error:
            if not is_the_samples_fault(error):
                raise
        else:
            replacements.append(Replacement(row, index, str(cause)))
            return result
    raise SampleError(f"{cause}. {_ATTEMPTS} stand-ins failed too; check the data and the transform.") from cause
