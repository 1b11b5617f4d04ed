"""What each epoch covers, and how a state names it: the whole of a dataset, or a range of a stream."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from feedline.errors import ConfigError, StateError
from feedline.loading.position import Position, read_state, save_state
from feedline.loading.samplers import Sampling
from feedline.loading.sharding import Sharding
from feedline.ranks.topology import Topology
from feedline.sampling.order import Indices, Order
from feedline.sampling.plan import Plan
from feedline.sources.adapters import fingerprint_for, reader_for
from feedline.sources.growing import EpochRange, GrowingSource, Subscription, identity_of, reads_once, subscribe
from feedline.sources.mixtures import pool_of
from feedline.sources.own_datasets import EpochSeeds
from feedline.sources.protocol import Reader, digest

_RANGES_KEPT = 4
_SAVED_RANGE = re.compile(r"stream:\w+:([^:]*):(\d+):(\d+):(\d+):(open|last)(?:\+(\d+))?")

# This counts the stream loaders of each kind in this process. All ranks build theirs in the same order, so a number
# names the same loader on every rank, whichever of them a rank uses first.
_built: Counter[str] = Counter()


def epochs_of(dataset: Any, sampling: Sampling, sharding: Sharding) -> "FixedEpochs | StreamEpochs":
    return (StreamEpochs if isinstance(dataset, GrowingSource) else FixedEpochs)(dataset, sampling, sharding)


class FixedEpochs:
    """Every epoch covers the whole dataset."""

    seeds = EpochSeeds()  # An older pickle does not have its own.

    def __init__(self, dataset: Any, sampling: Sampling, sharding: Sharding) -> None:
        self._dataset, self._sampling, self._sharding = dataset, sampling, sharding
        # A state in mid-epoch describes the data as it was when that epoch began.
        self._running: tuple[Order, Reader] | None = None
        # A Scaling-style dataset may get another length with each seed, so it is seeded before it is looked at.
        self.seeds = EpochSeeds.of(dataset, sampling.seed, sampling.shuffled)
        self.seeds.set_epoch(0)
        if sharding.is_settled:
            self.plan(0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def dataset(self, epoch: int) -> Any:
        return pool_of(self._dataset)

    def plan(self, epoch: int) -> Plan:
        self.seeds.set_epoch(epoch)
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

    def position_after(self, position: Position, steps: int) -> Position | None:
        """Return None if an epoch has no steps to take."""
        plan = self.plan(position.epoch)
        if not plan.count():
            return None
        start = plan.order.length if position.is_at_end else position.offset
        epoch = position.epoch
        while self.seeds.datasets and plan.count() and steps > plan.count(start):
            epoch, start, steps = epoch + 1, 0, steps - plan.count(start)
            plan = self.plan(epoch)
        epoch, offset = plan.epoch_and_position_after(epoch, start, steps)
        return Position(epoch, offset, offset == plan.order.length)

    def save(self, position: Position) -> dict[str, Any]:
        is_under_way = position.offset > 0 and not position.is_at_end and not self.seeds.datasets
        self.seeds.set_epoch(position.epoch)
        order, reader = self._running if is_under_way and self._running else self._look()
        return save_state(position, order, reader.fingerprint())

    def load(self, state: Any) -> Position:
        if isinstance(state, Mapping) and type(epoch := state.get("epoch")) is int and epoch >= 0:
            self.seeds.set_epoch(epoch)
        order, reader = self._look()
        position = read_state(state, order, fingerprint_for(state, reader))
        self.begin(order, reader)
        return position

    def is_used_up(self, position: Position) -> bool:
        return False

    def close(self) -> None:
        pass

    def _look(self) -> tuple[Order, Reader]:
        return self._sampling.order(self._dataset), reader_for(pool_of(self._dataset))


class StreamEpochs:
    """Each epoch covers a range of a stream, which the ranks agree on through the server.

    A state's `source` ends in the latest range that was begun, as `<origin>:<epoch>:<start>:<stop>:<open or last>`.
    `+<extra>` follows if samples were added to the range on a resume.
    """

    seeds = EpochSeeds()

    def __init__(self, stream: GrowingSource, sampling: Sampling, sharding: Sharding) -> None:
        if sampling.has_sampler:
            raise ConfigError("A stream has no fixed length for sampler= to cover; leave it out and pass shuffle=.")
        self._stream, self._sampling, self._sharding = stream, sampling, sharding
        if reads_once(stream) and self._order(None).repeats != 1:
            raise ConfigError('repeats= reads some samples again in place of others, and mode="once" each; choose one.')
        self._begun: dict[int, EpochRange] = {}
        # A range that only len() asked for is kept apart, because it is unread and other ranks may not know of it.
        self._asked: tuple[int, EpochRange] | None = None
        self._loaded: Position | None = None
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
        covered = self._range(epoch)
        was_loaded_at_end = self._loaded is not None and self._loaded[:2] == (epoch, covered.stop - covered.start)
        return self._subscribed().dataset(covered, not was_loaded_at_end)

    def plan(self, epoch: int) -> Plan:
        return self._sharding.plan(self._order(self._range(epoch)))

    def begin(self, order: Order, reader: Reader) -> None:
        self._begin_asked()

    def position_after(self, position: Position, steps: int) -> Position:
        epoch, offset = (position.epoch + 1, 0) if position.is_at_end else position[:2]
        while True:
            plan = self.plan(epoch)
            self._begin_asked()
            if steps <= plan.count(offset) or not plan.count():
                break
            epoch, offset, steps = epoch + 1, 0, steps - plan.count(offset)
        offset = plan.position_after(offset, steps)
        return Position(epoch, offset, offset == plan.order.length)

    def save(self, position: Position) -> dict[str, Any]:
        has_begun = position.offset > 0 or position.is_at_end  # A peek on one rank must not show in its state.
        epoch = self._latest_before(position.epoch + has_begun)
        covered = None if epoch is None else self._begun[epoch]
        return save_state(position._replace(is_at_end=False), self._order(covered), self._name(epoch, covered))

    def load(self, state: Any) -> Position:
        epoch, covered = None, None
        if found := _SAVED_RANGE.fullmatch(str(state.get("source")) if isinstance(state, Mapping) else ""):
            epoch = int(found[2])
            covered = EpochRange(found[1], int(found[3]), int(found[4]), found[5] == "last", int(found[6] or 0))
        position = read_state(state, self._order(covered), self._name(epoch, covered))
        if epoch is not None and (epoch > position.epoch or (epoch < position.epoch and position.offset)):
            raise StateError(
                f"The state is in epoch {position.epoch} and its cut is of epoch {epoch}; load it unchanged."
            )
        self._begun = {} if epoch is None or covered is None else {epoch: covered}
        self._asked, self._loaded = None, position
        return position._replace(is_at_end=position.is_at_end and epoch == position.epoch)

    def is_used_up(self, position: Position) -> bool:
        epoch = self._latest_before(position.epoch + position.is_at_end)
        return epoch is not None and self._begun[epoch].is_last

    def close(self) -> None:
        if self._subscription is not None:
            self._subscription[1].close()

    def _subscribed(self) -> Subscription:
        topology = self._sharding.topology()
        # A range that this process found alone, before its job had started, holds for no other rank.
        if self._subscription is None or self._subscription[0] != topology:
            self.close()
            self._asked = None
            self._subscription = topology, subscribe(self._stream, topology, f"{self._kind}/{self._number}")
        return self._subscription[1]

    def _range(self, epoch: int) -> EpochRange:
        subscription = self._subscribed()
        if self._asked is None or self._asked[0] != epoch:
            if epoch in self._begun:
                covered = self._topped_up(epoch, self._begun[epoch], subscription)
            else:
                earlier, batch = self._latest_before(epoch), self._sharding.plan(self._order(None)).global_batch_size
                covered = subscription.epoch_range(epoch, None if earlier is None else self._begun[earlier], batch)
            self._asked = epoch, covered
        return self._asked[1]

    def _topped_up(self, epoch: int, covered: EpochRange, subscription: Subscription) -> EpochRange:
        """Add samples to a range whose rest no longer makes whole steps, after a resume at another batch size."""
        if self._loaded is None or self._loaded.epoch != epoch or covered.is_last or not reads_once(self._stream):
            return covered
        plan, offset = self._sharding.plan(self._order(covered)), self._loaded.offset
        missing = (offset - plan.order.length) % plan.global_batch_size
        is_exact = plan.tail == "mask" or (plan.tail == "exact" and not plan.forces_padding(offset))
        return covered if is_exact or not missing else subscription.top_up(covered, missing)

    def _begin_asked(self) -> None:
        if self._asked is not None:
            epoch, covered = self._asked
            if self._begun.get(epoch, covered) != covered:
                self._loaded = None  # The range has been topped up, which must happen only once.
            self._begun = dict(list(self._begun.items())[-_RANGES_KEPT:]) | {epoch: covered}

    def _latest_before(self, epoch: int) -> int | None:
        return max((each for each in self._begun if each < epoch), default=None)

    def _order(self, covered: EpochRange | None) -> Order:
        order = self._sampling.order(range(covered.start, covered.stop - covered.extra) if covered else ())
        if covered is None or not covered.extra:
            return order
        size = covered.stop - covered.start
        return _ToppedUpOrder(size, size, order.kind, order.seed, order.repeats, order.picker, original=order)

    def _name(self, epoch: int | None, covered: EpochRange | None) -> str:
        name = f"stream:{digest(identity_of(self._stream))}"
        if covered is None:
            return name
        ending = ("last" if covered.is_last else "open") + (f"+{covered.extra}" if covered.extra else "")
        return f"{name}:{covered.origin}:{epoch}:{covered.start}:{covered.stop}:{ending}"


@dataclasses.dataclass(frozen=True)
class _ToppedUpOrder(Order):
    """The order that an epoch began with, and then the samples that were added to it on a resume."""

    original: Order | None = None

    def indices(self, epoch: int, positions: Indices) -> Indices:
        assert self.original is not None
        indices, is_original = positions.copy(), positions < self.original.length
        if is_original.any():
            indices[is_original] = self.original.indices(epoch, positions[is_original])
        return indices
