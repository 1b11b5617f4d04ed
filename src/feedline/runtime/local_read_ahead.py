"""Reads the local files of upcoming samples on I/O threads, for as long as the storage is slow to answer.

On a network file system every `open` and `read` waits, even for a file whose pages are cached, so the bytes themselves
are handed over. While the storage is fast, only a few files are read ahead now and then, to notice a change.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from feedline.image.extension import native_missing
from feedline.sampling.permutation import Indices
from feedline.sampling.plan import Step
from feedline.storage.local_prefetch import LocalBytes, LocalRead, using_local
from feedline.util.background import Background

_BUDGET, _WORKER_BUDGET = 64 << 20, 24 << 20
_PROBED_SAMPLES = 4
_SECONDS_BETWEEN_PROBES = 0.2
_SECONDS_TO_WAIT_AT_CLOSE = 1.0


class LocalReadAhead:
    """Serves the batches of one process. `consumers` threads make them."""

    def __init__(self, find: Callable[[Any], list[LocalRead]], consumers: int, budget: int = _WORKER_BUDGET) -> None:
        from feedline._native import ReadPool

        self._find, self._pool = find, ReadPool(consumers, budget)
        self._closed = threading.Event()
        self._probe: LocalBytes | None = None
        self._probe_after = 0.0

    @staticmethod
    def if_possible(find: Callable[[Any], list[LocalRead]] | None) -> "LocalReadAhead | None":
        """Make one for a process that makes one batch at a time."""
        return None if find is None or native_missing() else LocalReadAhead(find, 1)

    def bytes_for(self, indices: Indices | Sequence[int], begin: Callable[[LocalBytes], object]) -> LocalBytes | None:
        """Return a batch's bytes, or None if the storage is fast. `begin` must see to it that the reads are started."""
        if self._pool.is_slow:
            begin(local := LocalBytes(self._pool, partial(self._find, indices), self._closed))
            return local
        if (now := time.monotonic()) >= self._probe_after:
            # The batch's last files are the least likely to have been brought into memory by its readers.
            self._probe = LocalBytes(self._pool, partial(self._find, indices[-_PROBED_SAMPLES:]), self._closed)
            self._probe_after = now + _SECONDS_BETWEEN_PROBES
            begin(self._probe)
        return None

    def start(self, indices: Indices | Sequence[int]) -> LocalBytes | None:
        """Start a batch's reads from this thread."""
        return self.bytes_for(indices, LocalBytes.start)

    def reading(self, indices: Indices | Sequence[int]) -> contextlib.AbstractContextManager[None]:
        """Surround the making of a batch that was not known in advance. Its files are read side by side."""
        return using_local(self.start(indices))

    def close(self) -> None:
        self._closed.set()
        self._pool.close()


class StepReadAhead(LocalReadAhead):
    """Looks further along the plan than the engine does. A thread of its own finds the files, since that may wait."""

    def __init__(self, find: Callable[[Any], list[LocalRead]], consumers: int) -> None:
        super().__init__(find, consumers, _BUDGET)
        self._planner = Background("feedline-plan")
        self._current: LocalBytes | None = None

    def follow(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Pass on the steps of one epoch. After each, `take` gives its bytes."""
        ahead: deque[tuple[Step, LocalBytes | None]] = deque()
        for step in steps:
            ahead.append((step, self.bytes_for(step.indices, lambda local: self._planner.add(local.start))))
            # Twice the reads that are under way keep the threads busy while a whole batch is taken at once.
            wanted = 2 * self._pool.concurrency if self._pool.is_slow else 0
            while ahead and (len(ahead) - 1) * len(step.indices) >= wanted:
                following, self._current = ahead.popleft()
                yield following
        while ahead:
            following, self._current = ahead.popleft()
            yield following

    def take(self) -> LocalBytes | None:
        local, self._current = self._current, None
        return local

    def close(self) -> None:
        super().close()
        self._planner.clear()
        self._planner.wait(_SECONDS_TO_WAIT_AT_CLOSE)
