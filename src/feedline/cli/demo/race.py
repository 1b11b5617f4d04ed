"""Times Feedline and the stock DataLoader on one dataset."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from feedline.errors import WorkerError
from feedline.loader import Loader
from feedline.topology import Topology

_BATCH_SIZE = 32


class Rates(NamedTuple):
    """Images a second."""

    feedline: float
    stock: float


def race(dataset: Any, workers: int, rounds: int) -> Iterator[Rates]:
    """An epoch of each in turn, so that both meet the same load on the machine."""
    stock = DataLoader(dataset, _BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=True)
    loader: Loader[Any] = Loader(dataset, _BATCH_SIZE, shuffle=True, num_workers=workers, topology=Topology())
    for _ in range(rounds):
        # Closed each time, or it would prefetch its next epoch on the other's clock.
        with loader:
            feedline_rate = _rate(loader)
        try:
            stock_rate = _rate(stock)
        except RuntimeError as error:  # in a container, often for lack of shared memory
            raise WorkerError(f"The stock DataLoader failed: {str(error).strip().splitlines()[-1]}") from error
        yield Rates(feedline_rate, stock_rate)


def _rate(batches: Iterable[Any]) -> float:
    started = time.perf_counter()
    images = sum(len(labels) for _, labels in batches)
    return images / (time.perf_counter() - started)
