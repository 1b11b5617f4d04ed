"""Memory for batches and samples. Fresh pages cost about a quarter of the throughput, so blocks are used again."""

import contextlib
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.sources.protocol import as_array

_SMALLEST_POOLED = 1 << 17  # malloc already reuses anything smaller.
_ALIGNMENT = 64
_MOST_IDLE = 8
_SMALLEST_POOLED_SAMPLE = 1 << 14  # malloc gives the memory of a whole batch of samples back when they are freed.
_SLAB_BYTES = 1 << 23  # NumPy asks for huge pages for an array of this size, which makes the first use cheap too.
_SAMPLES_BETWEEN_TRIMS = 1 << 14


class Buffers:
    """A pool that any thread may use. When it is empty it allocates and never waits, so batches may be kept."""

    def __init__(self, pinned_for: torch.device | None = None) -> None:
        self._pinned_for, self.is_pinned = pinned_for, pinned_for is not None
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_IDLE)
        self._leases: dict[int, weakref.ref[Any]] = {}  # A weak reference calls back only while it is kept.

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self.tensor_and_array(shape, dtype)[0]

    def tensor_and_array(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, NDArray[Any]]:
        """Return the same memory as a tensor and as an array. The array is valid while the tensor is held."""
        if self._pinned_for is not None:
            # torch's pinned allocator is a pool too, and the only one that knows which copies are still in flight.
            with torch.cuda.device(self._pinned_for):
                tensor = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
            return tensor, as_array(tensor)
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED:
            array = np.empty(shape, _array_dtype(dtype))
        else:
            block = self._take(size)
            # The storage holds `array`, so the block comes back only once no tensor or view can reach it.
            array = np.ndarray(shape, _array_dtype(dtype), block)
            self._leases[id(block)] = weakref.ref(array, _returning(self._idle, block))
        tensor = torch.from_numpy(array)
        return tensor if tensor.dtype == dtype else tensor.view(dtype), array

    def _take(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._idle)):
            try:
                block = self._idle.popleft()
            except IndexError:  # Another thread was quicker.
                break
            if size <= len(block) <= 2 * size:
                return block
            self._idle.append(block)
        return _aligned(size)


class SampleBuffers:
    """A pool for the tensors of samples, of which a whole batch is alive at once. It never waits either."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, deque[NDArray[np.uint8]]] = defaultdict(deque)
        self._leases: dict[int, weakref.ref[Any]] = {}
        self._fewest_idle: dict[int, int] = {}  # So many blocks of each size have been idle ever since the last trim.
        self._taken = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED_SAMPLE:
            return torch.empty(shape, dtype=dtype, device="cpu")
        size += -size % (1 << size.bit_length() - 3)  # With four sizes to each doubling, similar samples share blocks.
        idle = self._idle[size]
        try:
            block = idle.pop()
        except IndexError:
            block, *spare = _aligned(max(1, _SLAB_BYTES // size) * size).reshape(-1, size)
            idle.extend(spare)
        if len(idle) < self._fewest_idle.get(size, 0):
            self._fewest_idle[size] = len(idle)
        self._taken += 1
        if self._taken % _SAMPLES_BETWEEN_TRIMS == 0:
            self._trim()
        array = np.ndarray(shape, _array_dtype(dtype), block)
        self._leases[id(block)] = weakref.ref(array, _returning(idle, block))
        tensor = torch.from_numpy(array)
        return tensor if tensor.dtype == dtype else tensor.view(dtype)

    def _trim(self) -> None:
        for size, idle in list(self._idle.items()):
            with contextlib.suppress(IndexError):  # Another thread has taken some.
                for _ in range(self._fewest_idle.get(size, 0)):
                    self._leases.pop(id(idle.popleft()), None)
            self._fewest_idle[size] = len(idle)


def storage_over(memory: NDArray[np.uint8]) -> torch.UntypedStorage:
    """Return a storage that keeps `memory` for as long as it exists."""
    storage = torch.from_numpy(memory).untyped_storage()
    # Putting a tensor on a queue moves its data elsewhere, while arrays from an earlier .numpy() still point here.
    vars(storage)["feedline_memory"] = memory
    return storage


def tensor_over(memory: NDArray[np.uint8], shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage_over(memory), 0, shape, strides)


def _returning(idle: deque[NDArray[np.uint8]], block: NDArray[np.uint8]) -> Callable[[object], object]:
    """Make a callback that runs no Python code, in which a Ctrl-C would be raised and then lost."""
    return partial(next, map(idle.append, [block]))


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


@cache
def _array_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return as_array(torch.empty(1, dtype=dtype, device="cpu")).dtype
    except TypeError:  # NumPy has nothing like complex32.
        return np.dtype(f"i{dtype.itemsize}")
