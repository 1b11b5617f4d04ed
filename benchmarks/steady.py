"""Timing a loader once it is under way, for a bounded time, in a forked process of its own.

Forking saves importing torch for every measurement. The parent must not compute with torch: its threads do not survive.
"""

import contextlib
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import harness
import psutil
import torch

Make = Callable[[], Iterable[Any]]
CORES = len(os.sched_getaffinity(0))
PATIENCE = 600  # seconds


@dataclass(frozen=True)
class Window:
    """What a batch must look like, and for how long to take batches before and while timing."""

    shape: tuple[int, ...]
    seconds: float
    warm_up: float = 0.0


def _answer(pipe: Connection, job: Callable[[], Any], scratch: str) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the standard output is for the tables
    tempfile.tempdir = scratch
    warnings.filterwarnings("ignore", "This DataLoader will create|The given .* is not writable")  # from the peers
    try:
        pipe.send((job(), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    time.sleep(PATIENCE)  # until the parent has found our workers and ends us with them


def forked(job: Callable[[], Any]) -> Any:
    """Return `job()` from a new process, and end whatever it left running."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("fork").Process(target=_answer, args=(theirs, job, scratch))
        process.start()
        theirs.close()
        try:
            result, error = ours.recv() if ours.poll(PATIENCE) else (None, f"No result in {PATIENCE} s from {job}.")
        except EOFError:
            result, error = None, f"The process died in {job}."
        finally:
            workers = psutil.Process(process.pid).children(recursive=True)
            for each in [process, *workers]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.join()
    if error:
        sys.exit(error)
    return result


def _cpu_seconds() -> float:
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))


def _epochs(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def _take(batches: Iterator[Any], group: int, seconds: float) -> int:
    """Count the images of whole groups of batches until the time is up."""
    end, count = time.perf_counter() + seconds, 0
    while time.perf_counter() < end:
        for _ in range(group):
            count += next(batches)[0].shape[0]
    return count


def check_batch(batch: Any, shape: tuple[int, ...]) -> None:
    images, labels = batch
    if (images.dtype, images.shape[1:], len(labels)) != (torch.float32, shape[1:], len(images)):
        raise ValueError(f"Got {images.dtype} {tuple(images.shape)} with {len(labels)} labels, not float32 {shape}.")
    if len(images) > shape[0]:
        raise ValueError(f"Got a batch of {len(images)}, not {shape[0]}.")
    mean, std = images[:128].mean().item(), images[:128].std().item()
    if not (abs(mean) < 1.5 and 0.5 < std < 2):
        raise ValueError(f"A batch with mean {mean:.2f} and deviation {std:.2f} does not hold normalised images.")


def _result(count: int, start: float, cpu_start: float, first_batch: float) -> harness.Result:
    seconds, cpu_seconds = time.perf_counter() - start, _cpu_seconds() - cpu_start
    return {
        "rate": count / seconds,
        "cpu_rate": count / cpu_seconds,
        "first_batch": first_batch,
        "megabytes": harness.megabytes() + psutil.Process().parent().memory_full_info().pss / 1e6,
    }


def steady(make: Make, window: Window, workers: int = 1) -> harness.Result:
    """The rate after start-up. Workers finish their batches together, so time runs from one such group to another."""
    group, made = max(workers, 1), time.perf_counter()
    batches = _epochs(make())
    next(batches)
    first_batch = time.perf_counter() - made
    for _ in islice(batches, group - 1):
        pass
    _take(batches, group, window.warm_up)
    cpu_start, start = _cpu_seconds(), time.perf_counter()
    count = _take(batches, group, window.seconds)
    result = _result(count, start, cpu_start, first_batch)
    check_batch(next(batches), window.shape)  # only now: any pause would have let the loader get ahead
    return result


def _first_epoch(make: Make, window: Window) -> harness.Result:
    made = time.perf_counter()
    with make() as loader:
        cpu_start, start = _cpu_seconds(), time.perf_counter()
        batches = iter(loader)
        count = next(batches)[0].shape[0]
        first_batch = time.perf_counter() - made
        count += sum(images.shape[0] for images, _ in batches)
        result = _result(count, start, cpu_start, first_batch)
        check_batch(next(iter(loader)), window.shape)
        if count != len(loader.dataset):
            raise ValueError(f"An epoch had {count} images, not {len(loader.dataset)}.")
    return result


def feedline_contenders(make: Make, window: Window) -> dict[str, Callable[[], harness.Result]]:
    """A whole first epoch with an empty cache, start-up included; then a new process on the index that it left."""

    def first() -> harness.Result:
        shutil.rmtree(os.environ["FEEDLINE_CACHE"], ignore_errors=True)
        return forked(partial(_first_epoch, make, window))

    return {"Feedline, first epoch": first, "Feedline, indexed": partial(forked, partial(steady, make, window))}


@contextlib.contextmanager
def own_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEEDLINE_CACHE"] = str(Path(scratch, "cache"))
        yield


def best_workers(name: str, trial: Callable[[int], harness.Result], candidates: Iterable[int]) -> int:
    tried = {workers: trial(workers)["rate"] for workers in sorted(set(candidates))}
    note(f"{name}, images/s by workers: " + ", ".join(f"{workers}: {rate:,.0f}" for workers, rate in tried.items()))
    return max(tried, key=tried.__getitem__)


def prepared(target: Path, write: Callable[[Path], Any]) -> Path:
    """Have `write` fill the folder `target`, unless an earlier run has."""
    if not target.exists():
        note(f"Preparing {target}")
        unfinished = target.with_name(target.name + ".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        forked(partial(write, unfinished))
        unfinished.rename(target)
    return target


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
