"""Times a loader and the stock DataLoader on the same samples."""

import contextlib
import itertools
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torchvision
from torch.utils.data import ConcatDataset, DataLoader, Subset

from feedline.cli import parts
from feedline.errors import WorkerError
from feedline.loader import Loader
from feedline.sources.adopt import _reads_as
from feedline.sources.cached import Cached
from feedline.sources.folder import ImageFolder


class Run(NamedTuple):
    samples: int
    seconds: float
    spent: dict[str, float]  # what each of the loader's `_seconds` figures grew by

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


class Race:
    """Each run lasts about `seconds`. A first epoch picks the samples, and the others keep to those.

    Seek points go to a scratch cache meanwhile, so that a first epoch is one, whatever was trained on before.
    """

    def __init__(self, loader: Loader[Any], seconds: float) -> None:
        self._loader, self._seconds = loader, seconds
        self._steps = len(loader)
        self._scratch = contextlib.ExitStack()
        loader.persistent_workers = True
        loader._warned.add("restart")

    def __enter__(self) -> "Race":
        return self

    def __exit__(self, *exception: object) -> None:
        self._scratch.close()

    def first_epoch(self) -> Run:
        self._scratch.close()
        self._scratch.enter_context(_scratch_cache())
        for layer in parts.layers_of(self._loader.dataset):
            if isinstance(layer, Cached):
                layer._kept = None
        run, self._steps = self._pass(itertools.islice(self._loader, self._steps))
        return run

    def later_epoch(self) -> Run:
        """Over what the last first epoch has read."""
        if self._steps < len(self._loader):
            return self._pass(itertools.islice(self._loader, self._steps))[0]
        return self._pass(itertools.chain.from_iterable(itertools.repeat(self._loader)))[0]

    def stock(self, workers: int) -> Run:
        """In its stride: the clock starts once every worker has delivered, and there is no pause between epochs."""
        loader, setup = self._loader, self._loader._setup()
        sizes, batches = itertools.tee(itertools.cycle(self.batches()))
        start = parts.starting(loader.worker_init_fn, loader.dataset)
        with _stock_failures():
            stock = DataLoader(
                stock_twin(setup.work.reader.dataset),
                batch_sampler=batches,
                num_workers=workers,
                collate_fn=setup.work.collate_fn,
                worker_init_fn=start,
                timeout=loader.timeout if workers else 0,
                multiprocessing_context=loader.multiprocessing_context if workers else None,
            )
            samples, started, turn = 0, time.perf_counter(), max(workers, 1)
            for count, (batch, indices) in enumerate(zip(stock, sizes, strict=False), 1):
                if loader.batch_transform is not None:
                    loader.batch_transform(*(batch if isinstance(batch, tuple | list) else [batch]))
                samples, now = samples + len(indices), time.perf_counter()
                if count == turn:
                    samples, started = 0, now
                elif count % turn == 0 and now - started >= self._seconds:  # workers deliver in bursts
                    break
        return Run(samples, now - started, {})

    def batches(self) -> Iterator[list[int]]:
        """Of the samples that were picked, without the bad ones, at which the stock loader would stop."""
        bad = self._loader._tally._bad
        for step in itertools.islice(self._loader._plan().steps(0, 0), self._steps):
            if sound := [index for index in step.indices.tolist() if index not in bad]:
                yield sound

    def _pass(self, batches: Iterator[Any]) -> tuple[Run, int]:
        # Closed each time, or it would prefetch on the other's clock.
        with self._loader as loader:
            loader.set_epoch(0)
            before, started = loader.stats(), time.perf_counter()
            for _ in batches:
                if (seconds := time.perf_counter() - started) >= self._seconds:
                    break
            after = loader.stats()
        spent = {key: after[key] - before[key] for key in after if key.endswith("_seconds")}
        return Run(after["samples"] - before["samples"], seconds, spent), after["batches"] - before["batches"]


def stock_twin(dataset: Any) -> Any:
    """The dataset as it would be without Feedline, as far as torchvision has the like."""
    if _reads_as(dataset, Cached):
        return stock_twin(dataset._source)
    if _reads_as(dataset, Subset):
        return Subset(stock_twin(dataset.dataset), dataset.indices)
    if _reads_as(dataset, ConcatDataset):
        return ConcatDataset([stock_twin(each) for each in dataset.datasets])
    if _reads_as(dataset, ImageFolder) and not getattr(dataset, "exif", False):
        twin = _Listed(dataset.root, dataset.transform, dataset.target_transform)
        twin.samples = dataset.samples
        return twin
    return dataset


class _Listed(torchvision.datasets.ImageFolder):  # type: ignore[misc]
    """torchvision's own reading, without its scan, which can take minutes and knows no label files."""

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        return [], {}

    @staticmethod
    def make_dataset(*_: Any, **__: Any) -> list[tuple[str, int]]:
        return []


@contextlib.contextmanager
def _scratch_cache() -> Iterator[None]:
    chosen = os.environ.get("FEEDLINE_CACHE")
    with tempfile.TemporaryDirectory(prefix="feedline-race-") as scratch:
        os.environ["FEEDLINE_CACHE"] = scratch
        try:
            yield
        finally:
            if chosen is None:
                del os.environ["FEEDLINE_CACHE"]
            else:
                os.environ["FEEDLINE_CACHE"] = chosen


@contextlib.contextmanager
def _stock_failures() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores, on purpose
            yield
    except Exception as error:  # in a container, often for lack of shared memory
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1]
        raise WorkerError(f"The stock DataLoader failed: {cause}") from error
