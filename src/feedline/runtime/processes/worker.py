"""The life of one worker process."""

import contextlib
import fcntl
import gc
import io
import itertools
import multiprocessing
import os
import pickle
import signal
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from queue import Queue
from typing import Any

import torch

from feedline.errors import WorkerError
from feedline.runtime.batching import SampleBatcher, name_batch, seed_globals
from feedline.runtime.collation import attributes, stacker
from feedline.runtime.failures import Failure
from feedline.runtime.local_read_ahead import LocalReadAhead
from feedline.runtime.processes.channel import Channel
from feedline.runtime.shared_buffers import Sender, SharedBuffers
from feedline.runtime.work import BatchResult, LoaderFacts
from feedline.sampling.keys import derive
from feedline.sampling.order import Order
from feedline.sampling.plan import Step
from feedline.sources.adapters import reader_for
from feedline.sources.protocol import local_finder_of
from feedline.storage.local_prefetch import LocalBytes, using_local
from feedline.storage.prefetch import PrefetchedBytes, using_prefetched
from feedline.util.torch_internals import pose_as_worker

GRACE_SECONDS = 0.25  # A worker has this long to finish after the loader has hung up.
_EXIT_SECONDS = 2
_DESCRIPTORS = "/proc/self/fd"
_SEARCH_DEPTH, _SEARCH_WIDTH = 5, 64


@dataclass(frozen=True)
class Assignment:
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None
    worker_init_fn: Callable[[int], None] | None
    replace_from: Order | None
    progress: Any  # This shared array holds the index that each worker is reading.
    facts: LoaderFacts


def serve(
    end: socket.socket,
    assignment: Assignment | None,
    shared: SharedBuffers,
    number: int,
    count: int,
    offsets: dict[int, int],
) -> None:
    """Answer each step with its batch or a `Failure`. If `assignment` is None, it comes as the first message."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The loader handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _die_with_parent()
    gc.freeze()  # A collection would write to every inherited object, and so copy its page.
    torch.set_num_threads(1)
    _reopen(offsets)
    channel, sender = Channel(end), Sender(shared)
    inbox: Queue[bytearray | None] = Queue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    source = assignment or inbox.get()
    worker: _Worker | None = None
    with contextlib.suppress(ConnectionError):
        while source is not None and (message := inbox.get()) is not None:
            step, has_prefetched = pickle.loads(message)
            prefetched = None
            if has_prefetched:
                if (parcel := inbox.get()) is None or (data := inbox.get()) is None:
                    break
                prefetched = PrefetchedBytes.unpack(pickle.loads(parcel), data)
            place = "the start of a worker"
            try:
                worker = worker or _Worker(source, sender, number, count, step)
                place = f"sending the batch of {name_batch(step)}"
                with using_prefetched(prefetched):
                    channel.send(partial(worker.batch, step, _waiting_step(inbox)), sender)
            except Exception as error:
                channel.send(partial(Failure.of, error, place, f"worker {number}"), sender)
            except BaseException:
                # After sys.exit, a thread of the user's could keep the process alive, and the loader waiting.
                last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [1])
                last_resort.daemon = True
                last_resort.start()
                raise
    if worker is not None:
        worker.end_epoch()


def _waiting_step(inbox: Queue[bytearray | None]) -> Step | None:
    """Return the step that comes next, if it has arrived. It stays in the inbox."""
    message = None if inbox.empty() else inbox.queue[0]
    return None if message is None else pickle.loads(message)[0]


def _die_with_parent() -> None:
    """On Linux, SIGIO ends this process when the loader's has gone, even if the user's code holds the GIL."""
    parent = multiprocessing.parent_process()
    if parent is not None and sys.platform == "linux":
        signal.signal(signal.SIGIO, signal.SIG_DFL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)


def _listen(channel: Channel, inbox: Queue[bytearray | None]) -> None:
    """Take in requests, and end the process once the loader has gone, even if the user's code is stuck."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(channel.receive_bytes())
    inbox.put(None)
    time.sleep(GRACE_SECONDS)
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(0)


class _Worker:
    def __init__(self, source: Assignment | bytearray, sender: Sender, number: int, count: int, first: Step) -> None:
        assignment = source if isinstance(source, Assignment) else _unpickle(source)
        self._count = count
        self._epoch: int | None = None
        seed = derive(int(first.keys[0]), "worker", number) >> 1
        seed_globals(seed)
        # With this stacker, a collate_fn that calls default_collate stays out of /dev/shm too.
        pose_as_worker(number, count, seed, assignment.dataset, stacker(sender.empty))
        if assignment.worker_init_fn is not None:
            assignment.worker_init_fn(number)
        self._reader = reader_for(assignment.dataset)
        self._read_ahead = LocalReadAhead.if_possible(local_finder_of(self._reader))
        self._next_bytes: LocalBytes | None = None
        self._batcher = SampleBatcher(
            self._reader,
            assignment.collate_fn,
            assignment.replace_from,
            sender.empty,
            assignment.progress,
            number,
            assignment.facts,
            # The worker whose first batch is needed last has time for the check.
            watches=number == count - 1 or not first.steps_left,
            workers=count,
        )

    def batch(self, step: Step, following: Step | None) -> BatchResult:
        local, self._next_bytes = self._next_bytes, None
        if step.epoch != self._epoch:
            self._epoch = step.epoch
            self._reader.begin_epoch(step.epoch)
        if self._read_ahead is not None:
            local = local or self._read_ahead.start(step.indices)
            if following is not None and following.epoch == step.epoch:
                self._next_bytes = self._read_ahead.start(following.indices)
        with using_local(local):
            batch = self._batcher.batch(step)
        if step.steps_left < self._count:  # This was the worker's last batch of the epoch.
            self.end_epoch()
        return batch

    def end_epoch(self) -> None:
        self._reader.end_epoch()
        self._batcher.end_epoch()


def _unpickle(data: bytearray) -> Assignment:
    try:
        assignment: Assignment = pickle.loads(data)
    except (AttributeError, ImportError) as error:
        raise WorkerError(
            f"A worker cannot rebuild the dataset ({error}); define its classes and functions in a module that can be "
            "imported, or use num_workers=0"
        ) from error
    return assignment


def read_offsets(dataset: Any) -> dict[int, int]:
    """Note the offset in each open file that a worker may read. Other files, such as logs, go on sharing theirs."""
    held = set(_held_descriptors(dataset, _SEARCH_DEPTH, set()))
    offsets = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with contextlib.suppress(OSError):
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            is_for_reading = access == os.O_RDONLY or (access == os.O_RDWR and descriptor in held)
            if descriptor > 2 and is_for_reading and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def _reopen(offsets: Mapping[int, int]) -> None:
    """Give this process its own offsets. Forked ones are shared, so a dataset that seeks would read wrong bytes."""
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):
            # Another thread may have closed the file before the fork, and its number gone to something else.
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
                os.close(own)


def _held_descriptors(value: Any, depth: int, seen: set[int]) -> Iterator[int]:
    if isinstance(value, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            yield value.fileno()
    elif depth and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, list | tuple):
            parts = itertools.islice(value, _SEARCH_WIDTH)
        else:
            parts = itertools.islice((value if isinstance(value, dict) else attributes(value)).values(), _SEARCH_WIDTH)
        for part in parts:
            yield from _held_descriptors(part, depth - 1, seen)
