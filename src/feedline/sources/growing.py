"""What the loader needs of a source that grows: for each epoch, a finite range of it that all ranks agree on."""

from typing import Any, NamedTuple, Protocol

from feedline.ranks.topology import Topology
from feedline.sources.protocol import Source


class EpochRange(NamedTuple):
    """The samples `start` to `stop` of an append-only log, which one epoch reads."""

    origin: str  # This tells the log from an earlier one of the same name. It is short and has no colon.
    start: int
    stop: int
    is_last: bool  # The log had ended, so no later epoch can hold anything new.
    extra: int = 0  # This many samples at the end were added on a resume. They are read last, whatever the shuffle.


Cut = EpochRange  # Pickles from a release ask for the class by this name.


class Subscription(Protocol):
    """One loader's connection to a log, which also keeps the samples in use from being trimmed."""

    def epoch_range(self, epoch: int, previous: EpochRange | None, global_batch_size: int) -> EpochRange:
        """Wait for a global batch or the log's end, and return the epoch's range.

        All ranks get the same range, whenever they ask. `previous` is this job's latest range of an earlier epoch,
        and may come from a loaded state.
        """

    def top_up(self, epoch_range: EpochRange, count: int) -> EpochRange:
        """Wait for the log's next `count` samples, or for its end, and return the range with those added."""

    def dataset(self, epoch_range: EpochRange, is_needed: bool = True) -> Any:
        """Return the range, which may come from a state, as a picklable source, and keep it from being trimmed.

        A range that was already trimmed is an error only if it `is_needed`, since an epoch that is resumed at its
        very end reads nothing.
        """

    def close(self) -> None:
        """Close the connections and let the samples be trimmed. Any later call connects again."""


class GrowingSource(Source):
    """A source without a fixed length. Users hold these, so the loader goes through the functions below."""

    _reads_once = False

    def _subscribe(self, topology: Topology, loader_name: str) -> Subscription:
        raise NotImplementedError

    def _identity(self) -> str:
        raise NotImplementedError


def subscribe(source: GrowingSource, topology: Topology, loader_name: str) -> Subscription:
    """Subscribe one loader. Its name must be the same on all ranks, and differ between the loaders of a process."""
    return source._subscribe(topology, loader_name)


def identity_of(source: GrowingSource) -> str:
    """Return what a state must match, without asking the server. The text holds no address and no password."""
    return source._identity()


def reads_once(source: GrowingSource) -> bool:
    """Return whether each epoch's range begins where the one before it stopped."""
    return source._reads_once
