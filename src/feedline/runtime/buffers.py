"""Memory for batches. Fresh pages cost about a quarter of the throughput, so large blocks are used again."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

_SMALLEST_POOLED = 1 << 17  # malloc already reuses anything smaller
_ALIGNMENT = 64
_MOST_IDLE = 8


class Buffers:
    """Safe on any thread. It never waits: with nothing idle it allocates, so batches may be kept for ever."""

    def __init__(self, pinned_for: torch.device | None = None) -> None:
        self._pinned_for = pinned_for
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_IDLE)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self._pinned_for is not None:
            # torch's pinned allocator is a pool too, and the only one that knows which copies are still in flight.
            with torch.cuda.device(self._pinned_for):
                return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._take(size)
        # The storage holds `lease`, so the block comes back only once no tensor, view or array can reach it.
        lease = block[:size]
        weakref.finalize(lease, self._idle.append, block).atexit = False
        return torch.from_numpy(lease).view(dtype).view(shape).detach()  # a view would refuse detach_()

    def _take(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._idle)):
            try:
                block = self._idle.popleft()
            except IndexError:  # another thread was quicker
                break
            if size <= len(block) <= 2 * size:
                return block
            self._idle.append(block)
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + size]
