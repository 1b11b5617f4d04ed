"""What each epoch covers, and how a state names it: a whole dataset, or a cut of a stream."""

import re
from collections.abc import Mapping
from typing import Any

from feedline import state
from feedline.cursor import Cursor, Place
from feedline.errors import ConfigError, StateError
from feedline.order import Order
from feedline.plan import Plan
from feedline.samplers import Sampling
from feedline.sharding import Sharding
from feedline.sources.adopt import reader_for
from feedline.sources.drawn import pool_of
from feedline.sources.growing import Cut, GrowingSource, Subscription
from feedline.sources.protocol import Reader, digest

_CUTS_KEPT = 4
_SAVED_CUT = re.compile(r"stream:\w+:([^:]*):(\d+):(\d+):(\d+):(open|last)")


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


class Cuts:
    """A state's `source` ends in the latest cut that was begun: `<origin>:<epoch>:<start>:<stop>:<open or last>`."""

    def __init__(self, stream: GrowingSource, sampling: Sampling, sharding: Sharding) -> None:
        if sampling.has_sampler:
            raise ConfigError("A stream has no fixed length for sampler= to cover; leave it out and pass shuffle=.")
        self._stream, self._sampling, self._sharding = stream, sampling, sharding
        self._cuts: dict[int, Cut] = {}
        self._subscription: Subscription | None = None

    def dataset(self, epoch: int) -> Any:
        return self._subscribed().dataset(epoch, self._cut(epoch))

    def plan(self, epoch: int) -> Plan:
        return self._sharding.plan(self._order(self._cut(epoch)))

    def begin(self, order: Order, reader: Reader) -> None:
        pass

    def skip(self, cursor: Cursor, steps: int) -> None:
        epoch, position = (cursor.place.epoch + 1, 0) if cursor.is_at_end else cursor.place
        while steps > (plan := self.plan(epoch)).count(position) and plan.count():
            epoch, position, steps = epoch + 1, 0, steps - plan.count(position)
        position = plan.position_after(position, steps)
        cursor.jump(Place(epoch, position), at_end=position == plan.order.length)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        # Not a cut that only len() asked for: another rank may not know of it yet.
        has_begun = cursor.place.position > 0 or cursor.is_at_end
        epoch = self._latest_before(cursor.place.epoch + has_begun)
        cut = None if epoch is None else self._cuts[epoch]
        return state.save(cursor.place, self._order(cut), self._name(epoch, cut))

    def load(self, saved: Any, cursor: Cursor) -> None:
        epoch, cut = None, None
        if found := _SAVED_CUT.fullmatch(str(saved.get("source")) if isinstance(saved, Mapping) else ""):
            epoch, cut = int(found[2]), Cut(found[1], int(found[3]), int(found[4]), found[5] == "last")
        order = self._order(cut)
        place = state.restore(saved, order, self._name(epoch, cut))
        if epoch is not None and (epoch > place.epoch or (epoch < place.epoch and place.position)):
            raise StateError(f"The state is in epoch {place.epoch} and its cut is of epoch {epoch}; load it unchanged.")
        self._cuts = {} if epoch is None or cut is None else {epoch: cut}
        cursor.jump(place, at_end=epoch == place.epoch and place.position == order.length)

    def is_used_up(self, cursor: Cursor) -> bool:
        epoch = self._latest_before(cursor.place.epoch + cursor.is_at_end)
        return epoch is not None and self._cuts[epoch].is_last

    def close(self) -> None:
        if self._subscription is not None:
            self._subscription.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_subscription": None}

    def _subscribed(self) -> Subscription:
        if self._subscription is None:
            self._subscription = self._stream._subscribe(self._sharding.topology())
        return self._subscription

    def _cut(self, epoch: int) -> Cut:
        if epoch not in self._cuts:
            earlier = self._latest_before(epoch)
            previous = None if earlier is None else self._cuts[earlier]
            global_batch_size = self._sharding.plan(self._order(None)).global_batch_size
            cut = self._subscribed().cut(epoch, previous, global_batch_size)
            self._cuts = dict(list(self._cuts.items())[-_CUTS_KEPT:]) | {epoch: cut}
        return self._cuts[epoch]

    def _latest_before(self, epoch: int) -> int | None:
        return max((each for each in self._cuts if each < epoch), default=None)

    def _order(self, cut: Cut | None) -> Order:
        return self._sampling.order(range(cut.start, cut.stop) if cut else ())

    def _name(self, epoch: int | None, cut: Cut | None) -> str:
        name = f"stream:{digest(self._stream._identity())}"
        if cut is None:
            return name
        return f"{name}:{cut.origin}:{epoch}:{cut.start}:{cut.stop}:{'last' if cut.is_last else 'open'}"
