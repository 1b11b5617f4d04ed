"""What Feedline raises and warns with, and the checks of arguments that every package needs."""

import operator
import os
import sys
import warnings
from typing import Any

LONGEST_NUMBER = 14_000  # Python refuses to print a number of many more bits.


class FeedlineError(Exception):
    """Base of every error that Feedline raises."""


class ConfigError(FeedlineError, ValueError):
    """An argument, or a combination of them, cannot work."""


class StateError(FeedlineError, ValueError):
    """A saved state is malformed, or belongs to other data or another order."""


class SampleError(FeedlineError, RuntimeError):
    """A sample could not be read, transformed or put in a batch."""


class WorkerError(FeedlineError, RuntimeError):
    """A worker died, could not start, or did not answer in time."""


class StreamError(FeedlineError, RuntimeError):
    """A stream's server cannot be reached, its samples did not come in time, or they are gone."""


class FeedlineWarning(UserWarning):
    """The batches are right, but probably not as fast or as fresh as was meant."""


def warn(message: str) -> None:
    """Warn at the first line outside Feedline, which is the one that the user can change."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FeedlineWarning, stacklevel=level)


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    """Return `value` as an int, or raise an error that names the argument."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:  # Every array and tensor has __index__, whatever it holds.
        number = None
    if number is None:
        raise ConfigError(f"{name}={value!r} is a {type(value).__name__}; pass a whole number.")
    if number.bit_length() > LONGEST_NUMBER:
        raise ConfigError(f"{name} has {number.bit_length():,} bits; use a number of at most {LONGEST_NUMBER:,}.")
    if minimum is not None and number < minimum:
        raise ConfigError(f"{name}={number} is too small; use {minimum} or more.")
    return number


def check_callable(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise ConfigError(f"{name}={value!r} is not callable; pass a function or None.")
