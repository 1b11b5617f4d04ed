"""Turns an exception in the user's code into an error that names the sample."""

from typing import Any

from feedline.errors import FeedlineError, SampleError


def describe(error: BaseException, place: str) -> str:
    if isinstance(error, FeedlineError):
        return f"{error} (in {place})"
    return f"{type(error).__name__} in {place}: {error}"


def sample_error(message: str, original: type[BaseException]) -> SampleError:
    """A `SampleError` that is also an `original`, so that a DataLoader script's `except` still catches it."""
    # A StopIteration would end the caller's loop in silence.
    if issubclass(original, Exception) and not issubclass(original, StopIteration | FeedlineError):
        try:
            error: SampleError = type("SampleError", (_AlsoOriginal, original), {"__module__": "feedline"})(message)
        except Exception:
            pass  # not every class can be mixed with another
        else:
            return error
    return SampleError(message)


class _AlsoOriginal(SampleError):
    def __init__(self, message: str) -> None:
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleError, self.args
