"""What `on_error="replace"` puts in a bad sample's place. A released seed keeps these choices."""

import errno
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from feedline.errors import FeedlineError, SampleError
from feedline.sampling.keys import derive
from feedline.sampling.order import Order
from feedline.sampling.plan import Step

_Result = TypeVar("_Result")
_ATTEMPTS = 32


class Fault(NamedTuple):
    row: int
    sample: int
    message: str


def is_the_samples_fault(error: Exception) -> bool:
    """Not so for a lost connection or a lack of memory: a stand-in for those would differ from run to run."""
    cause = (error.__cause__ or error) if isinstance(error, SampleError) else error
    if isinstance(cause, MemoryError | ConnectionError | TimeoutError):
        return False
    if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
        return False
    return isinstance(error, SampleError) or not isinstance(error, FeedlineError)


def read_or_replace(
    read: Callable[[int], _Result], step: Step, row: int, order: Order | None, faults: list[Fault]
) -> _Result:
    """`read` the row's sample; if that fails and there is an `order`, one from elsewhere in the same epoch."""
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
            faults.append(Fault(row, index, str(cause)))
            return result
    raise SampleError(f"{cause}. {_ATTEMPTS} stand-ins failed too; check the data and the transform.") from cause
