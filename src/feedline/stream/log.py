"""An append-only log, which each kind of stream supplies, and the `Consumer` that divides it into a loader's epochs."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from feedline.errors import ConfigError, StreamError, whole_number
from feedline.sampling.order import Indices
from feedline.sources.growing import EpochRange
from feedline.stream.server import Server
from feedline.stream.wire_format import FieldType

Mode = Literal["snapshot", "all", "once"]

_UNLIMITED = 1 << 52  # The server's scripts count in doubles, which hold this exactly.
_EPOCHS_KEPT = 1000
_SECONDS_KEPT = 30 * 86400  # A job's ranges stay on record for this long after its latest one.

# This script returns the range on record for an epoch and a question. If there is none, it records the proposal.
# The records are a sorted set of "<epoch> <question> <range>", scored by epoch, which forgets the earliest when full.
_AGREE = """
local key, epoch, proposal, kept = KEYS[1], ARGV[1], ARGV[3], tonumber(ARGV[4])
local question = epoch .. ' ' .. ARGV[2] .. ' '
for _, record in ipairs(redis.call('ZRANGEBYSCORE', key, epoch, epoch)) do
  if string.sub(record, 1, #question) == question then return string.sub(record, #question + 1) end
end
if redis.call('ZCOUNT', key, '(' .. epoch, '+inf') >= kept then return 'forgotten' end
if proposal == '' then return false end
redis.call('ZADD', key, epoch, question .. proposal)
redis.call('ZREMRANGEBYRANK', key, 0, -kept - 1)
redis.call('EXPIRE', key, ARGV[5])
return proposal
"""


class Hold(NamedTuple):
    """The samples that a reader needs the log to keep. A log that never trims can ignore this."""

    ranges: tuple[EpochRange, ...] = ()
    newest: int = 0  # This many of the newest samples are kept too, since a range is about to be chosen from them.
    wants: int = 0  # The reader cannot go on until the log has this many samples.


class LogStatus(NamedTuple):
    origin: str  # This tells the log from an earlier one of the same name.
    first: int  # The log keeps the samples from `first` up to `stop`.
    stop: int
    ended: bool
    capacity: int | None = None  # The log keeps at most this many samples at a time.
    writers_wait: bool = False  # When the log is full, writers wait for readers instead of dropping the oldest.
    waiting: int = 0  # A chunk of this many samples is waiting for room.
    is_intact: bool = True  # Nothing of the hold's last range has been trimmed.


class Rows:
    """Downloads the samples of one range. It can be pickled, and is safe on any thread and after a fork."""

    fields: Mapping[str, FieldType]

    def fetch(self, indices: Indices, columns: Mapping[str, NDArray[Any]], rows: Indices) -> None:
        """Copy each named field of sample `indices[k]` to `columns[name][rows[k]]`. A column may have any strides.

        There is at least one index. They count from the start of the log, are sorted, and may repeat.
        """
        raise NotImplementedError

    def prepare(self) -> None:
        """Get ready for an epoch, which may be read in processes that are yet to be forked."""


class Log:
    """One reader's view of an append-only log. `str` names it in messages, as in "stream 'heat' at redis://..."."""

    server: Server
    key: str  # The keys that record each job's ranges begin with this.
    timeout_advice = "Check the name, that the writers are running and that each calls finish()"

    def status(self, hold: Hold) -> LogStatus | None:
        """Replace this reader's hold, and describe the log as it is now. Return None if it does not exist."""
        raise NotImplementedError

    def wait(self, seconds: float) -> None:
        """Return once the log may have changed since the last status, and at the latest after `seconds`."""
        raise NotImplementedError

    def rows(self, epoch_range: EpochRange) -> Rows:
        """Return the rows of a range that lies within the last status."""
        raise NotImplementedError

    def close(self) -> None:
        """Release the hold and disconnect. Any later call connects again."""
        raise NotImplementedError


@dataclass(frozen=True)
class Coverage:
    """The rule for which samples an epoch covers. In its methods, `previous` is the job's latest range."""

    mode: Mode
    window: int | None

    def __post_init__(self) -> None:
        if self.mode not in ("snapshot", "all", "once"):
            raise ConfigError(f'mode={self.mode!r} is not a way to read a stream; use "snapshot", "all" or "once".')
        if self.window is not None:
            object.__setattr__(self, "window", whole_number("window", self.window, 1))
            if self.mode == "once":
                raise ConfigError(f'window={self.window} skips samples and mode="once" reads each; choose one.')

    def __str__(self) -> str:
        return f"mode={self.mode!r}" + ("" if self.window is None else f", window={self.window}")

    def hold(self, previous: EpochRange | None) -> Hold:
        """Return a hold on all that the next range may need."""
        if previous is None:
            return Hold((), self.window or _UNLIMITED)
        return Hold((previous,), (self.window or _UNLIMITED) if self.mode == "all" else 0)

    def start(self, status: LogStatus, previous: EpochRange | None) -> int:
        if previous is not None and self.mode != "all":
            return previous.stop if self.mode == "once" else previous.start
        return max(status.first, status.stop - (self.window or _UNLIMITED))

    def next_range(self, status: LogStatus, previous: EpochRange | None, batch: int) -> EpochRange | None:
        """Choose the next range, or return None if the log has not ended and lacks a global batch."""
        start, stop = self.start(status, previous), status.stop
        if previous is not None and self.mode == "snapshot":
            return previous._replace(is_last=status.ended)
        if not status.ended and stop - start < batch:
            return None
        if not status.ended and self.mode == "once":
            # Two ranges are held at a time, so one of more than half the capacity would leave the writers no room.
            count = min(stop - start, max((status.capacity or _UNLIMITED) // 2, batch))
            stop = start + count - count % batch
        return EpochRange(status.origin, start, stop, status.ended)

    def can_follow(self, recorded: EpochRange, previous: EpochRange) -> bool:
        if self.mode == "once":
            return recorded.start == previous.stop
        return self.mode == "all" or recorded[:3] == previous[:3]

    def check_batch(self, status: LogStatus, batch: int) -> None:
        for name, most in ("window", self.window), ("max_samples", None if status.ended else status.capacity):
            if most is not None and most < batch:
                raise ConfigError(
                    f"{name}={most} can never hold a global batch of {batch} samples; raise it, or use a smaller batch."
                )

    def check_writers_can_go_on(self, log: Log, status: LogStatus, repeated: EpochRange) -> None:
        """Raise if a writer waits for room that the job, which is about to read a range again, will never make."""
        if self.mode == "all" and status.writers_wait and status.waiting and status.capacity:
            room = status.capacity - status.waiting
            if repeated.stop - repeated.start > room:
                raise ConfigError(
                    f'The {log} is full at max_samples={status.capacity} and a writer waits for room, but mode="all" '
                    f"with window={self.window} never gives up enough for its {status.waiting} samples. Pass a "
                    f'window of at most {room} or mode="once", or write with when_full="drop".'
                )


class Consumer:
    """Waits for samples, agrees with the job's other ranks on each epoch's range, and keeps it from being trimmed.

    The first rank to propose a range records it on the server and the others read it, so no rank waits for another.
    The loader knows this class only by the protocol in sources/growing.py, which describes its methods.
    """

    def __init__(self, log: Log, job: str, coverage: Coverage, make_dataset: Callable[[Rows, EpochRange], Any]) -> None:
        self._log, self._job, self._coverage, self._make_dataset = log, job, coverage, make_dataset
        self._held: tuple[EpochRange, ...] = ()
        self._is_resumed = False

    def epoch_range(self, epoch: int, previous: EpochRange | None, global_batch_size: int) -> EpochRange:
        self._is_resumed |= previous is not None and previous not in self._held
        if previous is None and self._coverage.mode == "snapshot":
            # A job has one snapshot, whichever epoch asks for it first.
            previous = self._agree(0, "snapshot", None, global_batch_size)
        # A range on record serves only those who ask with the same settings.
        question = f"{self._coverage.mode},{self._coverage.window},{global_batch_size}"
        agreed = self._agree(epoch, question, previous, global_batch_size)
        if previous is not None and not self._coverage.can_follow(agreed, previous):
            if not self._is_resumed:
                raise StreamError(
                    f"Reader {self._job!r} has samples {agreed.start} to {agreed.stop} of the {self._log} on record "
                    f"for epoch {epoch}, which cannot follow this rank's {previous.start} to {previous.stop}; run the "
                    "same epochs on every rank, and give each new run another reader=."
                )
            # The record is from a run that went another way after the checkpoint.
            agreed = self._agree(epoch, f"{question},{previous.start},{previous.stop}", previous, global_batch_size)
        self._hold((agreed,) if previous is None else (previous, agreed))
        return agreed

    def top_up(self, epoch_range: EpochRange, count: int) -> EpochRange:
        wanted, deadline = epoch_range.stop + count, time.monotonic() + self._log.server.timeout
        hold = Hold((epoch_range,), wants=wanted)
        while (status := self._status(hold)) and status.stop < wanted and not status.ended:
            self._wait(deadline, f"{count} samples to fill up the resumed epoch", status, epoch_range.stop)
        stop = min(wanted, status.stop if status else wanted)
        return epoch_range._replace(stop=stop, is_last=stop < wanted, extra=epoch_range.extra + stop - epoch_range.stop)

    def dataset(self, epoch_range: EpochRange, is_needed: bool = True) -> Any:
        self._is_resumed |= epoch_range not in self._held
        status = self._hold(self._held if self._held[-1:] == (epoch_range,) else (epoch_range,))
        if is_needed and epoch_range.start < epoch_range.stop and not status.is_intact:
            raise self._trimmed(epoch_range.start, status)
        return self._make_dataset(self._log.rows(epoch_range), epoch_range)

    def close(self) -> None:
        self._log.close()

    def _agree(self, epoch: int, question: str, previous: EpochRange | None, batch: int) -> EpochRange:
        """Return the range on record, or wait until there are enough samples and propose one."""
        coverage, deadline = self._coverage, time.monotonic() + self._log.server.timeout
        hold = coverage.hold(previous)
        while True:
            status, start = self._status(hold), 0
            if status is not None:
                if recorded := self._recorded(status.origin, epoch, question):
                    return recorded
                coverage.check_batch(status, batch)
                start = coverage.start(status, previous)
                if coverage.mode == "once" and start < status.first:
                    raise self._trimmed(start, status)
                if proposal := coverage.next_range(status, previous, batch):
                    if proposal == previous:
                        coverage.check_writers_can_go_on(self._log, status, proposal)
                    return self._recorded(status.origin, epoch, question, proposal) or proposal
                if hold.wants != start + batch:
                    # The writers learn what this reader lacks before it waits, or both might wait for ever.
                    hold = hold._replace(wants=start + batch)
                    continue
            self._wait(deadline, f"a global batch of {batch} for epoch {epoch}", status, start)

    def _recorded(
        self, origin: str, epoch: int, question: str, proposal: EpochRange | None = None
    ) -> EpochRange | None:
        """Return the range on record for the epoch and question. If there was none, `proposal` is recorded first."""
        key = f"{self._log.key}:{origin}:cuts:{self._job}"
        text = "" if proposal is None else f"{proposal.start} {proposal.stop} {proposal.is_last:d}"
        reply = self._log.server.call(key, "EVAL", _AGREE, 1, key, epoch, question, text, _EPOCHS_KEPT, _SECONDS_KEPT)
        if reply == b"forgotten":
            raise StreamError(
                f"Reader {self._job!r} of the {self._log} is more than {_EPOCHS_KEPT} epochs past epoch {epoch}, whose "
                "samples are no longer on record; keep the ranks in step, and give each new run another reader=."
            )
        if reply is None:
            return None
        start, stop, is_last = map(int, reply.split())
        return EpochRange(origin, start, stop, bool(is_last))

    def _hold(self, ranges: tuple[EpochRange, ...]) -> LogStatus:
        self._held = ranges
        status = self._status(Hold(ranges))
        assert status is not None
        return status

    def _status(self, hold: Hold) -> LogStatus | None:
        status = self._log.status(hold)
        for epoch_range in hold.ranges:
            check_still_there(self._log, epoch_range, status and (status.origin, status.stop))
        return status

    def _wait(self, deadline: float, what: str, status: LogStatus | None, start: int) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            state = "it does not exist" if status is None else f"it has {status.stop - start} and has not ended"
            raise StreamError(
                f"Timed out after {self._log.server.timeout:g} s waiting for {what} from the {self._log}: {state}. "
                f"{self._log.timeout_advice}, or raise timeout=."
            )
        self._log.wait(left)

    def _trimmed(self, start: int, status: LogStatus) -> StreamError:
        return StreamError(
            f"This epoch needs the {self._log} from sample {start}, but it was trimmed and begins at {status.first}. "
            "Raise the writers' max_samples or resume from a later state; or start anew, without the state and with "
            "another reader=."
        )


def check_still_there(log: object, epoch_range: EpochRange, found: tuple[str, int] | None) -> None:
    """Raise if the server has lost the range. `found` is the log's origin and length, or None if it does not exist."""
    if found is None or found[0] != epoch_range.origin:
        raise StreamError(
            f"The {log} was flushed or deleted{'' if found is None else ' and created anew'}, so its samples "
            f"{epoch_range.start} to {epoch_range.stop} are gone. Start with a new loader and no state, and run a "
            "server that may restart with appendonly yes."
        )
    if found[1] < epoch_range.stop:
        raise StreamError(
            f"The {log} had {epoch_range.stop} samples and now has {found[1]}, so the server has lost data. Start with "
            "a new loader and no state, and run a server that may restart with appendonly yes."
        )
