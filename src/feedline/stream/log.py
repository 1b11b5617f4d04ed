"""What a kind of stream supplies: how far it has got, and its rows. Cuts, modes and batches are made from these."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from feedline.sampling.order import Indices
from feedline.sources.growing import EpochRange
from feedline.stream.server import Server
from feedline.stream.wire import FieldType


class Status(NamedTuple):
    origin: str  # as in a `EpochRange`
    first: int  # the oldest sample that is held
    stop: int
    ended: bool
    capacity: int | None = None  # the most samples held at a time
    waits: bool = False  # writers wait for readers, rather than drop the oldest
    waiting: int = 0  # the samples in a chunk that is waiting for room


class Claim(NamedTuple):
    """What a reader needs kept. A log that never trims can ignore it."""

    cuts: tuple[EpochRange, ...] = ()
    reach: int = 0  # also the newest so many samples, from which a cut is about to be made
    wants: int = 0  # the reader is idle until the log has this many samples


class Rows:
    """The samples of one cut. Picklable, and safe on any thread and after a fork."""

    fields: Mapping[str, FieldType]

    def fetch(self, indices: Indices, columns: Mapping[str, NDArray[Any]], rows: Indices) -> None:
        """Copy each named field of the log's sample `indices[k]` to `columns[name][rows[k]]`.

        `indices` count from the start of the log, not of the cut, and may repeat. A column may have any strides.
        """
        raise NotImplementedError

    def prepare(self) -> None:
        """An epoch is about to read these, perhaps in processes that are yet to be forked."""


class Log:
    """One reader's view of an append-only log. `str` names it in messages, as in "stream 'heat' at redis://..."."""

    server: Server
    key: str  # what the keys that record its cuts begin with
    advice = "Check the name, that the writers are running and that each calls finish()"  # after a timeout

    def look(self, claim: Claim) -> Status | None:
        """The log as it is now; None if it does not exist."""
        raise NotImplementedError

    def wait(self, seconds: float) -> None:
        """Return once the log may have changed since the last look, and at the latest after `seconds`."""
        raise NotImplementedError

    def rows(self, cut: EpochRange) -> Rows:
        """Called after a look that showed the cut's origin and at least its `stop` samples."""
        raise NotImplementedError

    def has(self, cut: EpochRange) -> bool:
        """Whether nothing of this cut, the last of the latest claim, had been trimmed at that look."""
        return True

    def close(self) -> None:
        """Give up the claim and hang up. A later call takes them up again."""
        self.server.close()
