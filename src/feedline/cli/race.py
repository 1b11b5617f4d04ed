"""Times a `Loader`, torch's `DataLoader` and Feedline's drop-in for it on the same samples."""

import contextlib
import itertools
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torchvision
from torch.utils.data import ConcatDataset, DataLoader, Subset

from feedline import dropin
from feedline.cli import datasets
from feedline.errors import WorkerError
from feedline.loading.hooks import plan_of, setup_of, silence, stats_of
from feedline.loading.loader import Loader
from feedline.sources.adapters import reads_as
from feedline.sources.cached import Cached, cached_source, empty_cache
from feedline.sources.folder import ImageFolder

_DataLoader = TypeVar("_DataLoader", bound=DataLoader[Any])


class Timing(NamedTuple):
    samples: int
    seconds: float
    spent: dict[str, float]  # Each of the loader's `_seconds` figures grew by this much.

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


class DropInTimings(NamedTuple):
    first: Timing
    later: Timing
    stats: dict[str, Any]  # These are the later run's `DataLoader.stats()`.


class Race:
    """Each run lasts about `seconds`. A first epoch picks the samples, and the others keep to those.

    Seek points go to a scratch cache meanwhile, so that a first epoch finds none from earlier training.
    """

    def __init__(self, loader: Loader[Any], seconds: float) -> None:
        self._loader, self._seconds = loader, seconds
        self._steps = len(loader)
        self._scratch = contextlib.ExitStack()
        loader.persistent_workers = True
        silence(loader, "restart")

    def __enter__(self) -> "Race":
        return self

    def __exit__(self, *exception: object) -> None:
        self._scratch.close()

    def first_epoch(self) -> Timing:
        self._scratch.close()
        self._scratch.enter_context(_scratch_cache())
        for layer in datasets.layers_of(self._loader.dataset):
            if isinstance(layer, Cached):
                empty_cache(layer)
        before = self._loader.stats()["batches"]
        run = self._time_loader(repeat=False)
        self._steps = self._loader.stats()["batches"] - before
        return run

    def later_epoch(self) -> Timing:
        """Time the samples that the latest first epoch read."""
        return self._time_loader(repeat=self._steps >= len(self._loader))

    def stock(self, workers: int) -> Timing:
        """Time torch's DataLoader at its best, which is without a pause between epochs."""
        with failures_of("The stock DataLoader"):
            _, sizes = self._data_loader(DataLoader, itertools.cycle(self.batches()), workers)
            with contextlib.closing(sizes):
                return Timing(*pace(sizes, workers, self._seconds), {})

    def drop_in(self, workers: int) -> DropInTimings:
        """Time `feedline.DataLoader` without a seek index, and then again on the batches that it has read."""
        read: list[list[int]] = []
        first = None

        def until_timed() -> Iterator[list[int]]:
            for indices in itertools.takewhile(lambda _: first is None, self.batches()):
                read.append(indices)
                yield indices

        with _scratch_cache(), failures_of("feedline.DataLoader"):
            _, sizes = self._data_loader(dropin.DataLoader, until_timed(), workers)
            first = Timing(*pace(sizes, workers, self._seconds), {})
            for _size in sizes:  # Seek points are published when the epoch ends.
                pass
            loader, sizes = self._data_loader(dropin.DataLoader, itertools.cycle(read), workers)
            with contextlib.closing(sizes):
                return DropInTimings(first, Timing(*pace(sizes, workers, self._seconds), {}), loader.stats())

    def batches(self) -> Iterator[list[int]]:
        """Yield the indices of the picked batches. Bad samples are left out, since the stock loader would stop."""
        bad = stats_of(self._loader).bad_samples
        for step in itertools.islice(plan_of(self._loader).steps(0, 0), self._steps):
            if sound := [index for index in step.indices.tolist() if index not in bad]:
                yield sound

    def _data_loader(
        self, kind: type[_DataLoader], batches: Iterator[list[int]], workers: int
    ) -> tuple[_DataLoader, Generator[int, None, None]]:
        """Return a `kind` that does the loader's work, and a generator that runs it and yields each batch's size."""
        loader, work = self._loader, setup_of(self._loader).work
        wanted, delivered = itertools.tee(batches)
        twin = kind(
            stock_twin(work.dataset),
            batch_sampler=wanted,
            num_workers=workers,
            collate_fn=work.collate_fn,
            worker_init_fn=datasets.worker_init_for(loader.worker_init_fn, loader.dataset),
            timeout=loader.timeout if workers else 0,
            multiprocessing_context=loader.multiprocessing_context if workers else None,
        )

        def sizes() -> Generator[int, None, None]:
            for batch, indices in zip(twin, delivered, strict=False):
                if loader.batch_transform is not None:
                    loader.batch_transform(*(batch if isinstance(batch, tuple | list) else [batch]))
                yield len(indices)

        return twin, sizes()

    def _time_loader(self, repeat: bool) -> Timing:
        # The loader is closed after each run, or it would prefetch while the stock loader is being timed.
        with self._loader as loader:
            loader.set_epoch(0)
            epochs = itertools.repeat(loader) if repeat else [itertools.islice(loader, self._steps)]
            work, before, totals = setup_of(loader).work, loader.stats(), stats_of(loader)

            def sizes() -> Iterator[int]:
                so_far = totals.samples
                for _ in itertools.chain.from_iterable(epochs):
                    yield totals.samples - so_far
                    so_far = totals.samples

            samples, seconds = pace(sizes(), 0 if work.is_native else work.workers, self._seconds)
            after = loader.stats()
        timed = samples / (after["samples"] - before["samples"])
        return Timing(samples, seconds, {key: (after[key] - before[key]) * timed for key in after if "_seconds" in key})


def pace(
    sizes: Iterable[int], processes: int, seconds: float, clock: Callable[[], float] = time.perf_counter
) -> tuple[int, float]:
    """Take batch sizes from `sizes` for about `seconds`, and return the number of samples and the time they took.

    Worker processes start slowly and then deliver in bursts, so the clock runs from the first burst to a later one.
    """
    samples, started = 0, clock()
    timed = samples, 0.0
    for count, size in enumerate(sizes, 1):
        samples, now = samples + size, clock()
        if count <= processes or count % max(processes, 1) == 0:
            timed = samples, now - started
            if count == processes:
                samples, started = 0, now
            elif count > processes and now - started >= seconds:
                break
    return timed


def stock_twin(dataset: Any) -> Any:
    """Return the dataset as it would be without Feedline, as far as torchvision has an equivalent."""
    if reads_as(dataset, Cached):
        return stock_twin(cached_source(dataset))
    if reads_as(dataset, Subset):
        return Subset(stock_twin(dataset.dataset), dataset.indices)
    if reads_as(dataset, ConcatDataset):
        return ConcatDataset([stock_twin(each) for each in dataset.datasets])
    if reads_as(dataset, ImageFolder) and not getattr(dataset, "exif", False):
        twin = _UnscannedFolder(dataset.root, dataset.transform, dataset.target_transform)
        twin.samples = dataset.samples
        return twin
    return dataset


class _UnscannedFolder(torchvision.datasets.ImageFolder):  # type: ignore[misc]
    """This reads as torchvision does but skips its scan, which can take minutes and knows no label files."""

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
def failures_of(name: str) -> Iterator[None]:
    """Turn the failure of a DataLoader into an error of one line."""
    try:
        with warnings.catch_warnings():
            # More workers than cores are tried on purpose.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            yield
    except Exception as error:  # In a container the cause is often a lack of shared memory.
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1]
        raise WorkerError(f"{name} failed: {cause}") from error
