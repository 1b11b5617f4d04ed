"""The engines that work in the trainer's own process: on the caller's thread, or on threads that release the GIL."""

import threading
from collections.abc import Iterator
from queue import SimpleQueue

from feedline.image.extension import native_missing
from feedline.runtime.batching import NativeBatch, SampleBatcher, globals_restored, name_batch
from feedline.runtime.buffers import Buffers
from feedline.runtime.local_read_ahead import StepReadAhead
from feedline.runtime.work import BatchFuture, BatchPromise, BatchResult, Work
from feedline.sampling.plan import Step
from feedline.sources.protocol import CurrentSample, local_finder_of
from feedline.storage.local_prefetch import LocalBytes, using_local
from feedline.storage.prefetch import PrefetchedBytes, using_prefetched
from feedline.util.threads import join_briefly

_SHORTEST_RUN = 8  # In a shorter run, the turn with the GIL would be a large part of the cost.


class InProcess:
    """What both engines do to have local files read ahead."""

    def __init__(self, work: Work) -> None:
        self._work = work
        find = local_finder_of(work.reader) if work.reads and not native_missing() else None
        self._read_ahead = None if find is None else StepReadAhead(find, max(work.workers, 1))

    def look_ahead(self, steps: Iterator[Step]) -> Iterator[Step]:
        return steps if self._read_ahead is None else self._read_ahead.follow(steps)

    def close(self) -> None:
        if self._read_ahead is not None:
            self._read_ahead.close()

    def _local_bytes(self) -> LocalBytes | None:
        return None if self._read_ahead is None else self._read_ahead.take()


class Inline(InProcess):
    """Makes each batch on the caller's thread, at the moment when it is asked for."""

    depth = 0
    reads_across_epochs = outlives_epoch = False

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._buffers = Buffers(work.pinned_for)
        self._batcher = None
        if not work.is_native:
            self._batcher = SampleBatcher(
                work.reader, work.collate_fn, work.replace_from, self._buffers.empty, [0], 0, work.facts
            )

    def submit(self, step: Step, prefetched: PrefetchedBytes | None) -> BatchFuture:
        local = self._local_bytes()

        def make() -> BatchResult:
            with using_prefetched(prefetched), using_local(local):
                return self._batch(step)

        return BatchFuture(make if prefetched or local else lambda: self._batch(step))

    def close(self) -> None:
        super().close()
        if self._batcher is not None:
            self._batcher.end_epoch()

    def _batch(self, step: Step) -> BatchResult:
        if not self._work.reads:
            return BatchResult(None, [], [])
        if self._batcher is not None:
            with globals_restored():
                return self._batcher.batch(step)
        batch = NativeBatch(self._work, self._buffers, step)
        batch.fill(0, len(step.indices), CurrentSample())
        return batch.result()


class Threads(InProcess):
    """Splits each batch into runs of samples, which the threads fill side by side."""

    def __init__(self, work: Work) -> None:
        assert work.filler is not None
        super().__init__(work)
        self._buffers = Buffers(work.pinned_for)
        even_share = max(-(-work.batch_size // work.workers), _SHORTEST_RUN)
        self._run_length = even_share if work.filler.in_memory else min(even_share, work.filler.longest_run)
        runs_per_batch = -(-work.batch_size // self._run_length)
        self.depth = max(work.prefetch_factor, -(-work.prefetch_factor * work.workers // runs_per_batch))
        self.outlives_epoch = work.filler.is_constant
        # A file may be rewritten between epochs, so it is never read before its epoch is asked for.
        self.reads_across_epochs = work.filler.is_constant and work.filler.in_memory
        self._runs: SimpleQueue[tuple[_BatchJob, int] | None] = SimpleQueue()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, name=f"feedline-{number}", daemon=True)
            for number in range(work.workers)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, step: Step, prefetched: PrefetchedBytes | None) -> BatchFuture:
        starts = range(0, len(step.indices), self._run_length)
        job = _BatchJob(self._work, self._buffers, step, prefetched, self._local_bytes(), starts)
        for start in starts:
            self._runs.put((job, start))
        return job.promise.future(self._work, job.stuck_on)

    def close(self) -> None:
        self._closed = True
        super().close()
        for _ in self._threads:
            self._runs.put(None)
        join_briefly(self._threads)  # A thread in a stalled read cannot be stopped, and ends when the read does.

    def _serve(self) -> None:
        while (run := self._runs.get()) is not None:
            if not self._closed:
                run[0].run(run[1])
            del run  # Otherwise an idle thread would hold on to a batch.


class _BatchJob:
    """One batch. Its memory is taken when the first run starts, so batches that wait their turn cost none."""

    def __init__(
        self,
        work: Work,
        buffers: Buffers,
        step: Step,
        prefetched: PrefetchedBytes | None,
        local: LocalBytes | None,
        starts: range,
    ) -> None:
        self.promise = BatchPromise()
        self._work, self._buffers, self._step, self._prefetched, self._starts = work, buffers, step, prefetched, starts
        self._local = local
        self._batch: NativeBatch | None = None
        self._lock = threading.Lock()
        self._unfinished = {start: CurrentSample() for start in starts}
        self._errors: dict[int, BaseException] = {}

    def run(self, start: int) -> None:
        try:
            with using_prefetched(self._prefetched), using_local(self._local):
                with self._lock:
                    batch = self._batch = self._batch or NativeBatch(self._work, self._buffers, self._step)
                batch.fill(start, min(start + self._starts.step, self._starts.stop), self._unfinished[start])
        except BaseException as error:
            self._errors[start] = error
        with self._lock:
            del self._unfinished[start]
            if self._unfinished:
                return
        finished, self._batch, self._local = self._batch, None, None
        try:
            if self._errors or finished is None:
                raise self._errors[min(self._errors)]  # The earliest row's error wins, whichever thread came first.
            result = finished.result()
        except BaseException as error:
            self.promise.settle(None, error)
        else:
            self.promise.settle(result)

    def stuck_on(self) -> str:
        reader = self._work.reader
        if self._prefetched is not None and (sample := self._prefetched.stalled_sample()) is not None:
            return reader.name(sample)
        for current in list(self._unfinished.values()):
            if current.name is not None:
                return current.name()
        return reader.name(int(self._step.indices[0])) if self._lock.locked() else name_batch(self._step)
