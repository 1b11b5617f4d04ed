"""Runs the race within the time that was given, and gathers the figures."""

import itertools
import statistics
import sys
import time
from typing import Any

from feedline.cli import opening, output, parts
from feedline.cli.bench import inspecting
from feedline.cli.bench.figures import STAGES, Epoch, Figures
from feedline.cli.race import Race, Run
from feedline.errors import ConfigError, WorkerError
from feedline.image.mixup import Mixup
from feedline.loading.loader import Loader
from feedline.ranks.resources import fair_share
from feedline.ranks.topology import Topology
from feedline.storage.objects import is_url

_BATCH_SIZE = 64
_LARGEST_GUESSED_BATCH = 128
_ROUNDS = 3
_INSPECTED = 48


def measure(path: str, section: str | None, labels: str | None, batch_size: int | None, seconds: float) -> Figures:
    loader = _open(path, section, labels, batch_size)
    counts = worker_counts(fair_share(), loader._num_workers)
    runs = len(counts) + 3 * _ROUNDS
    stock = _Stock()
    firsts: list[Run] = []
    laters: list[Run] = []
    deadline = time.monotonic() + seconds
    # One share more, for starting and stopping workers.
    with Race(loader, seconds / (runs + 1)) as race, output.progress("Measuring", runs) as advance:
        as_stored = race.first_epoch()
        advance(1)
        for workers in counts:
            if not stock.rates or time.monotonic() < deadline - seconds / 3:
                stock.run(race, workers)
            advance(1)
        for number in range(_ROUNDS):
            if number == 0 or time.monotonic() < deadline:
                if number:
                    stock.run(race, stock.best())
                firsts.append(race.first_epoch())
                laters.append(race.later_epoch())
            advance(3 if number else 2)
        some = list(itertools.islice(itertools.chain.from_iterable(race.batches()), _INSPECTED))
    return Figures(
        _epoch([as_stored]),
        _epoch(firsts),
        _epoch(laters),
        stock.rates,
        source=type(loader.dataset).__name__,
        recipe=parts.recipe_of(loader),
        samples=len(loader.dataset),
        samples_timed=sum(map(len, race.batches())),
        bad_samples=loader.stats()["errors"],
        batch_size=loader.batch_size,
        cores=fair_share(),
        index_hit_rate=loader.stats()["index_hit_rate"],
        **inspecting.inspect(loader, some),
    )


def worker_counts(cores: int, configured: int | None) -> list[int]:
    """The likeliest first, in case time runs out. Without workers is best where samples cost next to nothing."""
    return list(dict.fromkeys([cores, 2 * cores if cores <= 8 else cores // 2, configured or 0]))


class _Stock:
    """A count of workers that fails, as for lack of shared memory, only drops out."""

    def __init__(self) -> None:
        self.rates: dict[int, list[float]] = {}

    def run(self, race: Race, workers: int | None) -> None:
        try:
            if workers is not None:
                rate = race.stock(workers).rate
                self.rates.setdefault(workers, []).append(rate)
        except WorkerError as error:
            output.complain("Warning", f"With {output.counted(workers or 0, 'worker')}: {error}")

    def best(self) -> int | None:
        return max(self.rates, key=lambda workers: statistics.median(self.rates[workers]), default=None)


def _open(path: str, section: str | None, labels: str | None, batch_size: int | None) -> Loader[Any]:
    options: dict[str, Any] = {"batch_size": _BATCH_SIZE, "on_error": "replace", "max_errors": sys.maxsize}
    order = "blocks" if is_url(path) else True
    loader = opening.open_loader(path, section, labels, opening.usual_transform(), shuffle=order, **options)
    sharding = loader._sharding
    # How many ranks will share a global batch is not known, and one rank's part is what counts.
    own = min(sharding._size, _LARGEST_GUESSED_BATCH) if sharding._is_global else sharding._size
    sharding._size, sharding._is_global, sharding._topology = batch_size or own, False, Topology()
    if not len(loader.dataset) or not len(loader):
        raise ConfigError(f"The dataset of {path!r} has no samples; check where it looks for them.")
    if loader.batch_transform is not None and type(loader.batch_transform) is not Mixup:
        loader.batch_transform = inspecting.Timed(loader.batch_transform)
    loader._warned.add("native")  # the diagnosis says more
    return loader


def _epoch(runs: list[Run]) -> Epoch:
    spent = {stage: sum(run.spent[f"{stage}_seconds"] for run in runs) for stage in STAGES}
    return Epoch([run.rate for run in runs], sum(run.seconds for run in runs), spent)
