"""The engine that runs the user's code in worker processes, which take turns to make whole batches."""

import contextlib
import io
import itertools
import multiprocessing
import pickle
import signal
import threading
import time
from multiprocessing.reduction import ForkingPickler
from queue import SimpleQueue
from typing import Any

from feedline.errors import ConfigError, WorkerError
from feedline.runtime.batching import BETWEEN_SAMPLES, name_batch
from feedline.runtime.buffers import Buffers
from feedline.runtime.failures import Failure
from feedline.runtime.forkserver import ForkserverSetup
from feedline.runtime.processes.channel import Channel
from feedline.runtime.processes.worker import GRACE_SECONDS, Assignment, read_offsets, serve
from feedline.runtime.shared_buffers import SharedBuffers
from feedline.runtime.work import BatchFuture, BatchPromise, BatchResult, Work
from feedline.sampling.plan import Step
from feedline.storage.prefetch import PrefetchedBytes
from feedline.util.torch_internals import free_shared_memory, storage_of

_SMALLEST_SHARED = 1 << 20
_GUARD = 'put the training under `if __name__ == "__main__":`'
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}  # Real-time signals have none.


class Processes:
    reads_across_epochs = False

    def __init__(self, work: Work) -> None:
        self.depth = work.prefetch_factor * work.workers
        self.outlives_epoch = work.persistent_workers
        context: Any = work.context or multiprocessing.get_context()
        if multiprocessing.current_process().daemon:
            raise ConfigError("A daemonic process may not start workers of its own; use num_workers=0 here.")
        progress = context.RawArray("q", [BETWEEN_SAMPLES] * work.workers)
        shared = work.shared_buffers(self.depth)
        assignment = Assignment(
            work.dataset, work.collate_fn, work.worker_init_fn, work.replace_from, progress, work.facts
        )
        offsets = read_offsets(assignment.dataset) if context.get_start_method() == "fork" else {}
        buffers = Buffers(work.pinned_for)
        self._workers: list[_WorkerHandle] = []
        try:
            for number in range(work.workers):
                self._workers.append(_WorkerHandle(work, context, assignment, shared, number, offsets))
            # The threads start only now, so that the workers boot side by side and none is forked beside a thread.
            for worker in self._workers:
                worker.connect(buffers)
        except BaseException:
            self.close()
            raise
        self._turns = itertools.cycle(self._workers)

    def submit(self, step: Step, prefetched: PrefetchedBytes | None) -> BatchFuture:
        return next(self._turns).request(step, prefetched)

    def close(self) -> None:
        for worker in self._workers:
            worker.channel.hang_up()
        deadline = time.monotonic() + 2 * GRACE_SECONDS
        for worker in self._workers:
            worker.end(deadline)


class _WorkerHandle:
    """The loader's side of one worker. Threads send and receive, so that only the wait for a batch ever blocks."""

    def __init__(
        self,
        work: Work,
        context: Any,
        assignment: Assignment,
        shared: SharedBuffers,
        number: int,
        offsets: dict[int, int],
    ) -> None:
        self._work, self._number, self._progress = work, number, assignment.progress
        self._shared = shared
        self._is_up = context.get_start_method() == "fork"
        self._expected: SimpleQueue[tuple[Step, BatchPromise] | None] = SimpleQueue()
        self._outbox: SimpleQueue[bytes | PrefetchedBytes | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._pickled = _PickledAssignment(assignment, context.get_start_method())
        self.channel, theirs = Channel.open()
        inherited = assignment if context.get_start_method() == "fork" else self._pickled
        arguments = theirs, inherited, shared, number, work.workers, offsets
        self._process = context.Process(target=serve, args=arguments, name=f"feedline-{number}", daemon=True)
        with theirs:
            try:
                self._process.start()
            except BaseException as error:
                self.channel.close()
                if isinstance(error, EOFError | ConnectionError):
                    raise WorkerError(
                        f"Worker {number} could not start, since the process that imports the script for it has ended; "
                        f'{_GUARD}, or pass multiprocessing_context="fork" or num_workers=0.'
                    ) from error
                raise

    def connect(self, buffers: Buffers) -> None:
        if self._pickled.contents:
            self._outbox.put(self._pickled.contents)
            self._pickled.contents = b""
        for job in self._send, lambda: self._receive(buffers):
            self._threads.append(threading.Thread(target=job, name=self._process.name, daemon=True))
            self._threads[-1].start()

    def request(self, step: Step, prefetched: PrefetchedBytes | None) -> BatchFuture:
        promise = BatchPromise()
        self._expected.put((step, promise))
        self._outbox.put(pickle.dumps((step, prefetched is not None), pickle.HIGHEST_PROTOCOL))
        if prefetched is not None:
            self._outbox.put(prefetched)
        return promise.future(self._work, lambda: self._busy_with(step, prefetched), self._is_starting)

    def end(self, deadline: float) -> None:
        self._expected.put(None)
        self._outbox.put(None)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():  # Any thread may collect garbage.
                thread.join(2 * GRACE_SECONDS)
        self._process.join(max(0.0, deadline - time.monotonic()))
        if self._process.is_alive():
            self._process.kill()
            self._process.join(2 * GRACE_SECONDS)
        self.channel.close()
        with contextlib.suppress(ValueError):  # The process is stuck in the kernel, and will end when it can.
            self._process.close()

    def _send(self) -> None:
        with contextlib.suppress(OSError):  # The receiver reports a dead worker when that worker's batch is due.
            while (data := self._outbox.get()) is not None:
                if isinstance(data, PrefetchedBytes):
                    self._send_prefetched(data)
                else:
                    self.channel.send_bytes(data)
                del data  # Otherwise an idle thread would hold on to what was fetched.

    def _send_prefetched(self, prefetched: PrefetchedBytes) -> None:
        parcel, pieces = prefetched.pack()
        self.channel.send_bytes(pickle.dumps(parcel, pickle.HIGHEST_PROTOCOL))
        self.channel.send_pieces(pieces)

    def _receive(self, buffers: Buffers) -> None:
        while (expected := self._expected.get()) is not None:
            step, promise = expected
            promise.settle(*self._answer(step, buffers))
            self._is_up = True
            del expected, promise  # Otherwise an idle thread would hold on to a batch.

    def _answer(self, step: Step, buffers: Buffers) -> tuple[BatchResult | None, BaseException | None]:
        try:
            self.channel.wait_unless_gone(self._process.is_alive)
            answer = self.channel.receive(self._shared, buffers)
        except (EOFError, OSError):
            return None, self._death(step)
        except BaseException as error:
            return None, error
        return (None, answer.error()) if isinstance(answer, Failure) else (answer, None)

    def _death(self, step: Step) -> WorkerError:
        code = None
        if not self.channel.is_hung_up:
            self._process.join(GRACE_SECONDS)
            code = self._process.exitcode
        if code is not None and code < 0:
            how = f"was killed by {_SIGNAL_NAMES.get(-code, f'signal {-code}')}"
        else:
            how = "stopped" if code is None else f"exited with status {code}"
        remedy = "see what it printed, or use num_workers=0 to debug it"
        if code == -signal.SIGKILL:
            remedy = "that is often the system running out of memory: use fewer workers or a lower prefetch_factor"
        elif code == 1 and self._is_starting():
            remedy += f". If it failed while importing the script, {_GUARD}"
        return WorkerError(f"Worker {self._number} {how} while working on {self._busy_with(step)}; {remedy}.")

    def _is_starting(self) -> bool:
        return not self._is_up and self._progress[self._number] == BETWEEN_SAMPLES

    def _busy_with(self, step: Step, prefetched: PrefetchedBytes | None = None) -> str:
        stalled = None if prefetched is None else prefetched.stalled_sample()
        index = self._progress[self._number] if stalled is None else stalled
        return name_batch(step) if index == BETWEEN_SAMPLES else self._work.reader.name(index)


class _PickledAssignment:
    """Pickles the assignment while a process starts, as locks and shared values require, but keeps the result.

    multiprocessing would write it to a pipe, and wait for ever if the new process died before reading it.
    """

    def __init__(self, assignment: Assignment, start_method: str) -> None:
        self._assignment, self._start_method = assignment, start_method
        self.contents = b""

    def __reduce__(self) -> tuple[Any, ...]:
        stream = io.BytesIO()
        try:
            _FrugalPickler(stream, pickle.HIGHEST_PROTOCOL).dump(self._assignment)
        except Exception as error:
            raise ConfigError(
                f"Workers started by {self._start_method!r} need the dataset, collate_fn and worker_init_fn pickled, "
                f"which failed: {error}. Define functions and classes at a module's top level and open files on first "
                'use, or pass multiprocessing_context="fork" or num_workers=0.'
            ) from error
        self.contents = stream.getvalue()
        return ForkserverSetup().__reduce__()


class _FrugalPickler(ForkingPickler):
    """torch moves every tensor to /dev/shm, with a descriptor each. This moves only large ones that fit."""

    def reducer_override(self, value: Any) -> Any:
        if (storage := storage_of(value)) is None:
            return NotImplemented
        if storage.is_shared() or _SMALLEST_SHARED <= storage.nbytes() < free_shared_memory() // 2:
            return NotImplemented
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
