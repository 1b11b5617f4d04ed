"""What each epoch of a stream covers, and how a state names it."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from feedline.errors import ConfigError, StateError
from feedline.loading import state
from feedline.loading.cursor import Cursor, Place
from feedline.loading.samplers import Sampling
from feedline.loading.sharding import Sharding
from feedline.ranks.topology import Topology
from feedline.sampling.order import Indices, Order
from feedline.sampling.plan import Plan
from feedline.sources.growing import EpochRange, GrowingSource, Subscription, identity_of, reads_once, subscribe
from feedline.sources.protocol import Reader, digest

_CUTS_KEPT = 4
_SAVED_CUT = re.compile(r"stream:\w+:([^:]*):(\d+):(\d+):(\d+):(open|last)(?:\+(\d+))?")

# How many loaders of each kind this process has built. All ranks build theirs in one order, whichever they use first.
_built: Counter[str] = Counter()


@dataclasses.dataclass(frozen=True)
class _ToppedUp(Order):
    """The order that an epoch began with, and then the samples that were added to it on a resume."""

    original: Order | None = None

    def indices(self, epoch: int, positions: Indices) -> Indices:
        assert self.original is not None
        indices, is_original = positions.copy(), positions < self.original.length
        if is_original.any():
            indices[is_original] = self.original.indices(epoch, positions[is_original])
        return indices


class Cuts:
    """A state's `source` ends in the latest cut that was begun: `<origin>:<epoch>:<start>:<stop>:<open or last>`.

    `+<extra>` follows if the cut was topped up.
    """

    def __init__(self, stream: GrowingSource, sampling: Sampling, sharding: Sharding) -> None:
        if sampling.has_sampler:
            raise ConfigError("A stream has no fixed length for sampler= to cover; leave it out and pass shuffle=.")
        self._stream, self._sampling, self._sharding = stream, sampling, sharding
        if reads_once(stream) and self._order(None).repeats != 1:
            raise ConfigError('repeats= reads some samples again in place of others, and mode="once" each; choose one.')
        self._begun: dict[int, EpochRange] = {}
        # A cut that only len() asked for counts for nothing: it is unread, and other ranks may not know of it.
        self._asked: tuple[int, EpochRange] | None = None
        self._loaded: Place | None = None
        self._subscription: tuple[Topology, Subscription] | None = None
        is_alone = sharding.is_settled and sharding.topology().world_size == 1
        self._kind = digest(identity_of(stream), str((sampling.shuffled, sampling.seed, is_alone)))
        self._number = _built[self._kind]
        _built[self._kind] += 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_subscription": None, "_asked": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        _built[self._kind] = max(_built[self._kind], self._number + 1)

    def dataset(self, epoch: int) -> Any:
        cut = self._cut(epoch)
        return self._subscribed().dataset(cut, self._loaded != (epoch, cut.stop - cut.start))

    def plan(self, epoch: int) -> Plan:
        return self._sharding.plan(self._order(self._cut(epoch)))

    def begin(self, order: Order, reader: Reader) -> None:
        self._begin()

    def skip(self, cursor: Cursor, steps: int) -> None:
        epoch, position = (cursor.place.epoch + 1, 0) if cursor.is_at_end else cursor.place
        while True:
            plan = self.plan(epoch)
            self._begin()
            if steps <= plan.count(position) or not plan.count():
                break
            epoch, position, steps = epoch + 1, 0, steps - plan.count(position)
        position = plan.position_after(position, steps)
        cursor.jump(Place(epoch, position), at_end=position == plan.order.length)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        has_begun = cursor.place.position > 0 or cursor.is_at_end  # a peek on one rank must not show
        epoch = self._latest_before(cursor.place.epoch + has_begun)
        cut = None if epoch is None else self._begun[epoch]
        return state.save(cursor.place, self._order(cut), self._name(epoch, cut))

    def load(self, saved: Any, cursor: Cursor) -> None:
        epoch, cut = None, None
        if found := _SAVED_CUT.fullmatch(str(saved.get("source")) if isinstance(saved, Mapping) else ""):
            epoch = int(found[2])
            cut = EpochRange(found[1], int(found[3]), int(found[4]), found[5] == "last", int(found[6] or 0))
        order = self._order(cut)
        place = state.restore(saved, order, self._name(epoch, cut))
        if epoch is not None and (epoch > place.epoch or (epoch < place.epoch and place.position)):
            raise StateError(f"The state is in epoch {place.epoch} and its cut is of epoch {epoch}; load it unchanged.")
        self._begun = {} if epoch is None or cut is None else {epoch: cut}
        self._asked, self._loaded = None, place
        cursor.jump(place, at_end=epoch == place.epoch and place.position == order.length)

    def is_used_up(self, cursor: Cursor) -> bool:
        epoch = self._latest_before(cursor.place.epoch + cursor.is_at_end)
        return epoch is not None and self._begun[epoch].is_last

    def close(self) -> None:
        if self._subscription is not None:
            self._subscription[1].close()

    def _subscribed(self) -> Subscription:
        topology = self._sharding.topology()
        # What a process found on its own, before its job had started, holds for no other rank.
        if self._subscription is None or self._subscription[0] != topology:
            self.close()
            self._asked = None
            self._subscription = topology, subscribe(self._stream, topology, f"{self._kind}/{self._number}")
        return self._subscription[1]

    def _cut(self, epoch: int) -> EpochRange:
        subscription = self._subscribed()
        if self._asked is None or self._asked[0] != epoch:
            if epoch in self._begun:
                cut = self._filled_up(epoch, self._begun[epoch], subscription)
            else:
                earlier, batch = self._latest_before(epoch), self._sharding.plan(self._order(None)).global_batch_size
                cut = subscription.epoch_range(epoch, None if earlier is None else self._begun[earlier], batch)
            self._asked = epoch, cut
        return self._asked[1]

    def _filled_up(self, epoch: int, cut: EpochRange, subscription: Subscription) -> EpochRange:
        """After a resume at another batch size, the rest of a cut may no longer make whole steps."""
        if self._loaded is None or self._loaded.epoch != epoch or cut.is_last or not reads_once(self._stream):
            return cut
        plan, position = self._sharding.plan(self._order(cut)), self._loaded.position
        missing = (position - plan.order.length) % plan.global_batch_size
        is_exact = plan.tail == "mask" or (plan.tail == "exact" and not plan.forces_filler(position))
        return cut if is_exact or not missing else subscription.top_up(cut, missing)

    def _begin(self) -> None:
        if self._asked is not None:
            epoch, cut = self._asked
            if self._begun.get(epoch, cut) != cut:
                self._loaded = None  # topped up
            self._begun = dict(list(self._begun.items())[-_CUTS_KEPT:]) | {epoch: cut}

    def _latest_before(self, epoch: int) -> int | None:
        return max((each for each in self._begun if each < epoch), default=None)

    def _order(self, cut: EpochRange | None) -> Order:
        order = self._sampling.order(range(cut.start, cut.stop - cut.extra) if cut else ())
        if cut is None or not cut.extra:
            return order
        size = cut.stop - cut.start
        return _ToppedUp(size, size, order.kind, order.seed, order.repeats, order.picker, original=order)

    def _name(self, epoch: int | None, cut: EpochRange | None) -> str:
        name = f"stream:{digest(identity_of(self._stream))}"
        if cut is None:
            return name
        ending = ("last" if cut.is_last else "open") + (f"+{cut.extra}" if cut.extra else "")
        return f"{name}:{cut.origin}:{epoch}:{cut.start}:{cut.stop}:{ending}"
