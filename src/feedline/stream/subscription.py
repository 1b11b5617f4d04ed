"""One loader's reading of a log: it waits for samples, agrees on each epoch's cut and keeps it from being trimmed."""

import time
from collections.abc import Callable
from typing import Any

from feedline.errors import ConfigError, StreamError
from feedline.sources.growing import EpochRange
from feedline.stream.ledger import Ledger
from feedline.stream.log import Claim, Log, Rows, Status
from feedline.stream.modes import Coverage

_SNAPSHOT = "snapshot"


class LogSubscription:
    def __init__(self, log: Log, job: str, coverage: Coverage, make_dataset: Callable[[Rows, EpochRange], Any]) -> None:
        self._log, self._job, self._coverage, self._make_dataset = log, job, coverage, make_dataset
        self._ledger = Ledger(log, job)
        self._held: tuple[EpochRange, ...] = ()
        self._is_resumed = False

    def epoch_range(self, epoch: int, previous: EpochRange | None, global_batch_size: int) -> EpochRange:
        self._is_resumed |= previous is not None and previous not in self._held
        if previous is None and self._coverage.mode == "snapshot":
            previous = self._agree(0, _SNAPSHOT, None, global_batch_size)  # one for the job, whichever epoch asks
        question = f"{self._coverage.mode},{self._coverage.window},{global_batch_size}"
        cut = self._agree(epoch, question, previous, global_batch_size)
        if previous is not None and not self._coverage.follows(cut, previous):
            if not self._is_resumed:
                raise StreamError(
                    f"Reader {self._job!r} has samples {cut.start} to {cut.stop} of the {self._log} on record for "
                    f"epoch {epoch}, which cannot follow this rank's {previous.start} to {previous.stop}; run the "
                    "same epochs on every rank, and give each new run another reader=."
                )
            # The record is from a run that went another way after the checkpoint.
            cut = self._agree(epoch, f"{question},{previous.start},{previous.stop}", previous, global_batch_size)
        self._hold(*filter(None, [previous]), cut)
        return cut

    def top_up(self, cut: EpochRange, count: int) -> EpochRange:
        wanted, deadline = cut.stop + count, time.monotonic() + self._log.server.timeout
        while (status := self._look(Claim((cut,), wants=wanted))) and status.stop < wanted and not status.ended:
            self._wait(deadline, f"{count} samples to fill up the resumed epoch", status, cut.stop)
        stop = min(wanted, status.stop if status else wanted)
        return cut._replace(stop=stop, is_last=stop < wanted, extra=cut.extra + stop - cut.stop)

    def dataset(self, cut: EpochRange, is_needed: bool = True) -> Any:
        self._is_resumed |= cut not in self._held
        status = self._hold(*(self._held if self._held[-1:] == (cut,) else [cut]))
        if is_needed and cut.start < cut.stop and not self._log.has(cut):
            raise self._trimmed(cut.start, status)
        return self._make_dataset(self._log.rows(cut), cut)

    def close(self) -> None:
        self._log.close()

    def _agree(self, epoch: int, question: str, previous: EpochRange | None, batch: int) -> EpochRange:
        coverage, deadline = self._coverage, time.monotonic() + self._log.server.timeout
        claim = Claim(tuple(filter(None, [previous])), coverage.reach(previous))
        while True:
            status, start = self._look(claim), 0
            if status is not None:
                if recorded := self._ledger.agree(status.origin, epoch, question, None):
                    return recorded
                coverage.check_batch(status, batch)
                start = coverage.start(status, previous)
                if coverage.mode == "once" and start < status.first:
                    raise self._trimmed(start, status)
                if proposal := coverage.next_cut(status, previous, batch):
                    if coverage.stalls(status, previous, proposal):
                        raise self._stalled(status)
                    return self._ledger.agree(status.origin, epoch, question, proposal) or proposal
                if claim.wants != start + batch:
                    claim = claim._replace(wants=start + batch)
                    continue
            self._wait(deadline, f"a global batch of {batch} for epoch {epoch}", status, start)

    def _hold(self, *cuts: EpochRange) -> Status:
        self._held = cuts
        status = self._look(Claim(cuts))
        assert status is not None
        return status

    def _look(self, claim: Claim) -> Status | None:
        status = self._log.look(claim)
        for cut in claim.cuts:
            check_still_there(self._log, cut, status and (status.origin, status.stop))
        return status

    def _wait(self, deadline: float, what: str, status: Status | None, start: int) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            state = "it does not exist" if status is None else f"it has {status.stop - start} and has not ended"
            raise StreamError(
                f"Timed out after {self._log.server.timeout:g} s waiting for {what} from the {self._log}: {state}. "
                f"{self._log.advice}, or raise timeout=."
            )
        self._log.wait(left)

    def _trimmed(self, start: int, status: Status) -> StreamError:
        return StreamError(
            f"This epoch needs the {self._log} from sample {start}, but it was trimmed and begins at {status.first}. "
            "Raise the writers' max_samples or resume from a later state; or start anew, without the state and with "
            "another reader=."
        )

    def _stalled(self, status: Status) -> ConfigError:
        room = (status.capacity or 0) - status.waiting
        return ConfigError(
            f'The {self._log} is full at max_samples={status.capacity} and a writer waits for room, but mode="all" '
            f"with window={self._coverage.window} never gives up enough for its {status.waiting} samples. Pass a "
            f'window of at most {room} or mode="once", or write with when_full="drop".'
        )


def check_still_there(log: object, cut: EpochRange, found: tuple[str, int] | None) -> None:
    """`found` is the log's origin and length, if it exists."""
    if found is None or found[0] != cut.origin:
        raise StreamError(
            f"The {log} was flushed or deleted{'' if found is None else ' and created anew'}, so its "
            f"samples {cut.start} to {cut.stop} are gone. Start with a new loader and no state, and run a server that "
            "may restart with appendonly yes."
        )
    if found[1] < cut.stop:
        raise StreamError(
            f"The {log} had {cut.stop} samples and now has {found[1]}, so the server has lost data. Start with a new "
            "loader and no state, and run a server that may restart with appendonly yes."
        )
