"""What the loader needs of a source that grows: for each epoch, a finite range of it that all ranks agree on."""

from typing import Any, NamedTuple, Protocol

from feedline.ranks.topology import Topology
from feedline.sources.protocol import Source


class Cut(NamedTuple):
    """Samples `start` to `stop` of an append-only log."""

    origin: str  # tells the log from an earlier one of the same name; short, and without a colon
    start: int
    stop: int
    is_last: bool  # the log had ended, so no later epoch can hold anything new
    extra: int = 0  # the last so many were added on a resume, and come after the others in any order


class Subscription(Protocol):
    """One loader's hold on a log."""

    def cut(self, epoch: int, previous: Cut | None, global_batch_size: int) -> Cut:
        """The epoch's range, the same on all ranks whenever they ask. Waits for a global batch, or the log's end.

        `previous` is this job's latest cut for an earlier epoch. It may come from a loaded state.
        """

    def top_up(self, cut: Cut, count: int) -> Cut:
        """`cut` with the log's next `count` samples added, or with all that it ends with. Waits for them."""

    def dataset(self, cut: Cut, is_needed: bool = True) -> Any:
        """The range as a picklable source of fixed length, held against trimming. `cut` may come from a state.

        A cut that was trimmed is an error only if it `is_needed`: its epoch may have been resumed at the very end.
        """

    def close(self) -> None:
        """Let go of connections and holds. A later call takes them up again."""


class GrowingSource(Source):
    _reads_once = False  # each cut begins where the one before it stopped

    def _subscribe(self, topology: Topology, loader: str) -> Subscription:
        """`loader` is the same on all ranks, and differs between the loaders of one process."""
        raise NotImplementedError

    def _identity(self) -> str:
        """What a state must match, known without asking the server. It holds no address and no password."""
        raise NotImplementedError
