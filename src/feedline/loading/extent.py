"""What each epoch covers, and how a state names it: a whole dataset, or a cut of a stream."""

from typing import Any

from feedline.errors import ConfigError
from feedline.loading import state
from feedline.loading.cursor import Cursor, Place
from feedline.loading.cuts import Cuts
from feedline.loading.samplers import Sampling
from feedline.loading.sharding import Sharding
from feedline.sampling.order import Order
from feedline.sampling.plan import Plan
from feedline.sources.adapters import reader_for
from feedline.sources.growing import GrowingSource
from feedline.sources.mixtures import pool_of
from feedline.sources.protocol import Reader


def extent_of(dataset: Any, sampling: Sampling, sharding: Sharding) -> "Whole | Cuts":
    return (Cuts if isinstance(dataset, GrowingSource) else Whole)(dataset, sampling, sharding)


class Whole:
    def __init__(self, dataset: Any, sampling: Sampling, sharding: Sharding) -> None:
        self._dataset, self._sampling, self._sharding = dataset, sampling, sharding
        # The data as it was when the running epoch began, which also saves looking at it for every state.
        self._running: tuple[Order, Reader] | None = None
        if sharding.is_settled:
            self.plan(0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def dataset(self, epoch: int) -> Any:
        return pool_of(self._dataset)

    def plan(self, epoch: int) -> Plan:
        plan = self._sharding.plan(self._sampling.order(self._dataset))
        if plan.tail in ("drop", "even") and plan.count() == 0:
            needed = plan.global_batch_size if plan.tail == "drop" else plan.ranks
            raise ConfigError(
                f"drop_last=True leaves nothing: a step needs {needed} samples over all ranks and an epoch has "
                f"{plan.order.length}; use a smaller batch, or drop_last=False."
            )
        return plan

    def begin(self, order: Order, reader: Reader) -> None:
        self._running = order, reader

    def skip(self, cursor: Cursor, steps: int) -> None:
        plan = self.plan(cursor.place.epoch)
        if plan.count():
            place = Place(*plan.place_after(cursor.place.epoch, cursor.position_in(plan.order.length), steps))
            cursor.jump(place, at_end=place.position == plan.order.length)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        is_under_way = cursor.place.position > 0 and not cursor.is_at_end
        order, reader = self._running if is_under_way and self._running else self._look()
        return state.save(Place(cursor.place.epoch, cursor.position_in(order.length)), order, reader.fingerprint())

    def load(self, saved: Any, cursor: Cursor) -> None:
        order, reader = self._look()
        place = state.restore(saved, order, reader.fingerprint())
        cursor.jump(place, at_end=place.position == order.length)
        self.begin(order, reader)

    def is_used_up(self, cursor: Cursor) -> bool:
        return False

    def close(self) -> None:
        pass

    def _look(self) -> tuple[Order, Reader]:
        return self._sampling.order(self._dataset), reader_for(pool_of(self._dataset))
