"""`feedline bench` races three loaders within the time that was given, and looks at a few samples for the causes."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from feedline.cli import datasets, opening, output
from feedline.cli.bench_diagnosis import STAGES, DropInFigures, EpochFigures, Figures, ImageFigures
from feedline.cli.bench_report import summarise_bench
from feedline.cli.check_findings import Findings, note_file
from feedline.cli.check_report import spread
from feedline.cli.parquet import names_parquet
from feedline.cli.race import DropInTimings, Race, Timing
from feedline.cli.tokens import TokenOptions
from feedline.errors import ConfigError, SampleError, WorkerError
from feedline.image.extension import native_missing
from feedline.image.translate.recognize import name_of
from feedline.loading.hooks import read_as_one_rank, requested_workers, setup_of, silence
from feedline.loading.loader import Loader
from feedline.ranks.resources import fair_share
from feedline.runtime.batch_queue import engine_for
from feedline.runtime.threads import Inline
from feedline.runtime.work import is_keyed
from feedline.sources.adapters import OpaqueReader
from feedline.sources.cached import Cached
from feedline.sources.combining import leaves_of, locate
from feedline.sources.images import EncodedImageReader, ImageReader
from feedline.sources.protocol import Reader
from feedline.storage.objects import is_url

_BATCH_SIZE = 64
_LARGEST_GUESSED_BATCH = 128
_ROUNDS = 3
_RUNS_IN_A_ROUND = 5  # torch's loader runs once, and each of Feedline's runs a first epoch and a later one.
_INSPECTED_SAMPLES = 48
_INSPECTION_SECONDS = 0.5


def run_bench(
    path: str,
    section: str | None,
    labels: opening.LabelFile | None,
    tokens: TokenOptions,
    batch_size: int | None,
    seconds: float,
) -> dict[str, Any]:
    """Measure for about `seconds`, and return the report that `--json` prints."""
    try:
        return summarise_bench(path, _measure(_open(path, section, labels, tokens, batch_size), seconds))
    except SampleError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        output.fail(f"{cause}; `feedline check` lists every bad sample.", output.BAD_DATA)


def _open(
    path: str, section: str | None, labels: opening.LabelFile | None, tokens: TokenOptions, batch_size: int | None
) -> Loader[Any]:
    order = "blocks" if is_url(path) or names_parquet(path) else True
    loader = opening.open_as_for_training(path, section, labels, tokens, batch_size=_BATCH_SIZE, shuffle=order)
    # How many ranks will share a global batch is not known, and one rank's part is what counts.
    read_as_one_rank(loader, batch_size, _LARGEST_GUESSED_BATCH)
    if not len(loader.dataset) or not len(loader):
        raise ConfigError(f"The dataset of {path!r} has no samples; check where it looks for them.")
    if loader.batch_transform is not None and not is_keyed(loader.batch_transform):
        loader.batch_transform = _TimedCall(loader.batch_transform, name_of(loader.batch_transform))
    silence(loader, "native")  # The diagnosis says more than this warning.
    return loader


def _measure(loader: Loader[Any], seconds: float) -> Figures:
    counts = worker_counts(fair_share(), requested_workers(loader))
    runs = len(counts) + _RUNS_IN_A_ROUND * _ROUNDS
    stock: dict[int, list[float]] = {}
    firsts, laters, drop_ins = [], [], []

    def time_stock(workers: int) -> None:
        with _dropping_out(workers):
            rate = race.stock(workers).rate
            stock.setdefault(workers, []).append(rate)

    def best_count() -> int:
        return max(stock, key=lambda workers: statistics.median(stock[workers]), default=counts[0])

    deadline = time.monotonic() + seconds
    # Some shares of the time are left for starting and stopping workers.
    with Race(loader, seconds / (runs + _ROUNDS)) as race, output.progress("Measuring", runs) as advance:
        as_stored = race.first_epoch()
        advance(1)
        for workers in counts:
            if not stock or time.monotonic() < deadline - seconds / 3:
                time_stock(workers)
            advance(1)
        drop_in_workers = best_count()
        for number in range(_ROUNDS):
            if number == 0 or time.monotonic() < deadline:
                if number and stock:
                    time_stock(best_count())
                with _dropping_out(drop_in_workers):
                    drop_ins.append(race.drop_in(drop_in_workers))
                firsts.append(race.first_epoch())
                laters.append(race.later_epoch())
            advance(_RUNS_IN_A_ROUND if number else _RUNS_IN_A_ROUND - 1)
    epochs = _epoch([as_stored]), _epoch(firsts), _epoch(laters)
    return Figures(*epochs, stock, _drop_in(drop_ins, drop_in_workers), **_inspect(loader, race))


@contextlib.contextmanager
def _dropping_out(workers: int) -> Iterator[None]:
    """A run that fails, as for lack of shared memory, only drops out of the comparison."""
    try:
        yield
    except WorkerError as error:
        output.complain("Warning", f"With {output.counted(workers, 'worker')}: {error}")


def worker_counts(cores: int, configured: int | None) -> list[int]:
    """List the likeliest counts first, in case time runs out. 0 is best where samples cost next to nothing."""
    return list(dict.fromkeys([cores, 2 * cores if cores <= 8 else cores // 2, configured or 0]))


def _epoch(runs: list[Timing]) -> EpochFigures:
    spent = {stage: sum(run.spent[f"{stage}_seconds"] for run in runs) for stage in STAGES}
    return EpochFigures([run.rate for run in runs], sum(run.seconds for run in runs), spent)


def _drop_in(runs: list[DropInTimings], workers: int) -> DropInFigures | None:
    if not runs:
        return None
    return DropInFigures(workers, [run.first.rate for run in runs], [run.later.rate for run in runs], runs[-1].stats)


def _inspect(loader: Loader[Any], race: Race) -> dict[str, Any]:
    """Return the figures that timings cannot tell, such as names, formats and sizes."""
    work, stats = setup_of(loader).work, loader.stats()
    samples = list(itertools.islice(itertools.chain.from_iterable(race.batches()), _INSPECTED_SAMPLES))
    leaves, images = leaves_of(work.reader), _images(work.reader, samples)
    own = next((leaf for leaf in leaves if isinstance(leaf, OpaqueReader)), None)
    stores = [leaf.store for leaf in leaves if isinstance(leaf, EncodedImageReader)]
    for store in stores:
        store.flush()  # This tries to keep those images' seek points, which shows whether any can be kept.
    unfused = [leaf for leaf in leaves if isinstance(leaf, ImageReader) and leaf.obstacle]
    late = loader.batch_transform if isinstance(loader.batch_transform, _TimedCall) else None
    return {
        "source": type(loader.dataset).__name__,
        "recipe": datasets.recipe_of(loader),
        "samples": len(loader.dataset),
        "samples_timed": sum(map(len, race.batches())),
        "bad_samples": stats["errors"],
        "batch_size": loader.batch_size,
        "cores": fair_share(),
        "index_hit_rate": stats["index_hit_rate"],
        "workers": 0 if engine_for(work) is Inline else work.workers,
        "is_inline_by_choice": work.is_trivial,
        "is_remote": work.range_finder is not None,
        "is_cached": any(isinstance(layer, Cached) for layer in datasets.layers_of(loader.dataset)),
        "native_missing": native_missing(),
        "images": images,
        "index_obstacle": next((store.obstacle for store in stores if store.obstacle), None),
        "obstacle": unfused[0].obstacle if unfused else None,
        "python_steps": _python_steps(work.reader, unfused, samples),
        "own_dataset": own and type(own.dataset).__name__,
        "dataset_obstacle": own and own.warning,
        "collate_fn": None if work.collate_fn is None else name_of(work.collate_fn),
        "batch_transform": late and late.__name__,
        "batch_transform_seconds": late.seconds_a_call() if late else 0.0,
    }


def _images(reader: Reader, samples: list[int]) -> ImageFigures | None:
    findings = Findings()
    for leaf, index in _for_a_while(reader, samples):
        with contextlib.suppress(Exception):  # A bad sample is reported elsewhere.
            note_file(leaf, index, findings)
    if not (total := findings.formats.total()):
        return None
    slow = {name: count / total for name, count in findings.slow_formats.most_common()}
    return ImageFigures(slow, spread(findings.widths)["median"], spread(findings.heights)["median"])


def _python_steps(reader: Reader, unfused: list[ImageReader], samples: list[int]) -> dict[str, float]:
    """Time each step that is not fused, in order. This wraps the steps, so the reader is of no use afterwards."""
    steps: list[_TimedCall] = []

    def timed(step: Callable[..., Any], name: str) -> _TimedCall:
        steps.append(_TimedCall(step, name))
        return steps[-1]

    for leaf in unfused:
        leaf.wrap_python_steps(timed)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A worker has one thread too.
    for key, (each, index) in enumerate(_for_a_while(reader, samples)):
        if each in unfused:
            with contextlib.suppress(Exception):
                each.sample(index, key)
    torch.set_num_threads(threads)
    spent: dict[str, float] = {}
    for step in steps:
        spent[step.__name__] = spent.get(step.__name__, 0) + step.seconds_a_call()
    return spent


def _for_a_while(reader: Reader, samples: list[int]) -> Iterator[tuple[Reader, int]]:
    deadline = time.monotonic() + _INSPECTION_SECONDS
    for sample in samples:
        yield locate(reader, sample)
        if time.monotonic() > deadline:
            break


class _TimedCall:
    """Wraps a function of the user's, and notes how long its calls take."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.__name__ = function, name
        self._calls: list[float] = []

    def __call__(self, *arguments: Any) -> Any:
        started = time.perf_counter()
        result = self._function(*arguments)
        self._calls.append(time.perf_counter() - started)
        return result

    def seconds_a_call(self) -> float:
        """The first call is left out, since it may import or compile."""
        return statistics.fmean(self._calls[1:] or self._calls or [0])
