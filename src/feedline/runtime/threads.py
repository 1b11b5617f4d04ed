"""Fills batches on threads, a run of samples at a time. The work itself is outside the GIL."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from feedline.runtime.assembly import Assembly
from feedline.runtime.buffers import Buffers
from feedline.runtime.engine import Pending
from feedline.runtime.made import Coming
from feedline.runtime.samplewise import name_batch
from feedline.runtime.work import Work
from feedline.sampling.plan import Step
from feedline.sources.protocol import CurrentSample
from feedline.storage.prefetch import PrefetchedBytes, using_prefetched

_SHORTEST_RUN = 8  # so that a run's turn with the GIL stays a small part of its cost
# A thread in a stalled read cannot be stopped. It is left behind, and ends when the read does.
_PATIENCE_SECONDS = 1.0


class Threads:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._buffers = Buffers(work.pinned_for)
        even_share = max(-(-work.batch_size // work.workers), _SHORTEST_RUN)
        longest = None if work.filler.in_memory else work.filler.longest_run
        self._run_length = min(even_share, longest or even_share)
        runs_per_batch = -(-work.batch_size // self._run_length)
        self.depth = max(work.prefetch_factor, -(-work.prefetch_factor * work.workers // runs_per_batch))
        self.reads_across_epochs = self.outlives_epoch = work.filler.is_constant
        self._runs: SimpleQueue[tuple[_Job, int] | None] = SimpleQueue()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name=f"feedline-{number}", daemon=True)
            for number in range(work.workers)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, step: Step, supply: PrefetchedBytes | None) -> Coming:
        starts = range(0, len(step.indices), self._run_length)
        job = _Job(step, supply, starts, lambda: Assembly(self._work, self._buffers, step))
        for start in starts:
            self._runs.put((job, start))
        return Coming(lambda: job.pending.wait(self._work.timeout, lambda: job.stuck_on(self._work)), job.pending.peek)

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._runs.put(None)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close from any thread
                thread.join(max(0.0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while (run := self._runs.get()) is not None:
            if not self._closed:
                run[0].run(run[1])
            del run  # or an idle thread would hold on to a batch


class _Job:
    """One batch. Its memory is taken when the first run starts, so batches that wait their turn cost none."""

    def __init__(
        self, step: Step, supply: PrefetchedBytes | None, starts: range, allocate: Callable[[], Assembly]
    ) -> None:
        self.pending = Pending()
        self._step, self._supply, self._starts, self._allocate = step, supply, starts, allocate
        self._assembly: Assembly | None = None
        self._lock = threading.Lock()
        self._unfinished = {start: CurrentSample() for start in starts}
        self._errors: dict[int, BaseException] = {}

    def run(self, start: int) -> None:
        try:
            with using_prefetched(self._supply):
                with self._lock:
                    assembly = self._assembly = self._assembly or self._allocate()
                assembly.fill(start, min(start + self._starts.step, self._starts.stop), self._unfinished[start])
        except BaseException as error:
            self._errors[start] = error
        with self._lock:
            del self._unfinished[start]
            if self._unfinished:
                return
        finished, self._assembly = self._assembly, None
        try:
            if self._errors or finished is None:
                raise self._errors[min(self._errors)]  # the same error, however the threads fell
            batch = finished.made()
        except BaseException as error:
            self.pending.settle(None, error)
        else:
            self.pending.settle(batch)

    def stuck_on(self, work: Work) -> str:
        if self._supply is not None and (sample := self._supply.stalled_sample()) is not None:
            return work.reader.name(sample)
        for watch in list(self._unfinished.values()):
            if watch.name is not None:
                return watch.name()
        return work.reader.name(int(self._step.indices[0])) if self._lock.locked() else name_batch(self._step)
