"""The life of one worker process."""

import contextlib
import fcntl
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import torch
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from feedline.errors import WorkerError
from feedline.runtime.buffers import Buffers
from feedline.runtime.collate import stacker
from feedline.runtime.failures import Failure
from feedline.runtime.made import Made
from feedline.runtime.processes.channel import Channel
from feedline.runtime.processes.handles import reopen
from feedline.runtime.samplewise import Samplewise, name_batch
from feedline.runtime.seeding import seed_globals
from feedline.sampling.keys import derive
from feedline.sampling.order import Order
from feedline.sampling.plan import Step
from feedline.sources.adapters import reader_for
from feedline.sources.protocol import Reader
from feedline.storage.prefetch import PrefetchedBytes, using_prefetched

GRACE_SECONDS = 0.25  # to finish up after the loader has hung up


@dataclass(frozen=True)
class Assignment:
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None
    worker_init_fn: Callable[[int], None] | None
    stand_ins: Order | None
    progress: Any  # a shared array: the index that each worker is reading


def serve(end: socket.socket, assignment: Assignment | None, number: int, count: int, offsets: dict[int, int]) -> None:
    """Answer each step with its batch or a `Failure`. Without an `assignment`, it is the first message."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the loader's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _die_with_parent()
    gc.freeze()  # a collection would write to, and so copy, every inherited object
    torch.set_num_threads(1)
    reopen(offsets)
    channel = Channel(end)
    inbox: SimpleQueue[bytearray | None] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    source = assignment or inbox.get()
    worker: _Worker | None = None
    with contextlib.suppress(ConnectionError):
        while source is not None and (message := inbox.get()) is not None:
            step, has_supply = pickle.loads(message)
            supply = None
            if has_supply:
                if (parcel := inbox.get()) is None or (data := inbox.get()) is None:
                    break
                supply = PrefetchedBytes.unpack(pickle.loads(parcel), data)
            place = "the start of a worker"
            try:
                worker = worker or _Worker(source, number, count, step)
                place = f"sending the batch of {name_batch(step)}"
                with using_prefetched(supply):
                    channel.send(worker.batch(step))
            except Exception as error:
                channel.send(Failure.of(error, place, f"worker {number}"))
    if worker is not None:
        worker.reader.end_epoch()


def _die_with_parent() -> None:
    """On Linux, SIGIO ends this process when the loader's has gone, even if the user's code holds the GIL."""
    parent = multiprocessing.parent_process()
    if parent is not None and sys.platform == "linux":
        signal.signal(signal.SIGIO, signal.SIG_DFL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)


def _listen(channel: Channel, inbox: SimpleQueue[bytearray | None]) -> None:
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
    def __init__(self, source: Assignment | bytearray, number: int, count: int, first: Step) -> None:
        assignment = source if isinstance(source, Assignment) else _unpickle(source)
        self._number, self._count, self._progress = number, count, assignment.progress
        self._epoch: int | None = None
        seed = derive(int(first.keys[0]), "worker", number) >> 1
        seed_globals(seed)
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=count, seed=seed, dataset=assignment.dataset
        )
        buffers = Buffers()
        # So that a collate_fn that calls default_collate stays out of /dev/shm too.
        torch_collate.default_collate_fn_map[torch.Tensor] = stacker(buffers)
        if assignment.worker_init_fn is not None:
            assignment.worker_init_fn(number)
        self.reader: Reader = reader_for(assignment.dataset)
        self._samplewise = Samplewise(self.reader, assignment.collate_fn, assignment.stand_ins, buffers)

    def batch(self, step: Step) -> Made:
        if step.epoch != self._epoch:
            self._epoch = step.epoch
            self.reader.begin_epoch(step.epoch)
        batch = self._samplewise.batch(step, self._progress, self._number)
        if step.steps_left < self._count:  # this worker's last of the epoch
            self.reader.end_epoch()
        return batch


def _unpickle(data: bytearray) -> Assignment:
    try:
        assignment: Assignment = pickle.loads(data)
    except (AttributeError, ImportError) as error:
        raise WorkerError(
            f"A worker cannot rebuild the dataset ({error}); define its classes and functions in a module that can be "
            "imported, or use num_workers=0"
        ) from error
    return assignment
