"""The bytes that were fetched ahead for one batch, as `Storage.read` finds them on the thread that makes it."""

import bisect
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from feedline.storage.objects import Object

Outcome = bytes | memoryview | Exception


@dataclass(eq=False, slots=True)
class Fetch:
    """One ranged read."""

    source: Object
    start: int
    stop: int
    outcome: Outcome | None = None


class Share(NamedTuple):
    """One sample's part of a fetch."""

    start: int
    stop: int
    fetch: Fetch
    sample: int


class Parcel(NamedTuple):
    """Describes a supply to another process. The bytes follow it, end to end; a span with an error has none."""

    spans: list[tuple[Object, int, int, Exception | None]]
    abandoned: bool


class AbandonedError(ConnectionAbortedError):
    """Nobody is waiting for this batch any more. As a lost connection, it is not blamed on the sample."""


class Supply:
    """`wait(condition)` blocks until it holds, or until `quit` is set."""

    def __init__(self, wait: Callable[[Callable[[], bool]], None], quit: threading.Event) -> None:
        self._wait, self.quit = wait, quit
        self.shares: dict[Object, list[Share]] = {}  # each in order, once planned
        self.is_planned = False

    def read(self, source: Object, start: int, stop: int) -> memoryview | None:
        self._until(lambda: self.is_planned)
        shares = self.shares.get(source, [])
        place = bisect.bisect_right(shares, start, key=lambda share: share.start) - 1
        if place < 0 or shares[place].fetch.stop < stop:
            return None
        fetch = shares[place].fetch
        if isinstance(outcome := self._outcome(fetch), Exception):
            raise outcome
        return outcome[start - fetch.start : stop - fetch.start]

    def stalled_sample(self) -> int | None:
        shares = [share for its in self.shares.values() for share in its] if self.is_planned else []
        return next((share.sample for share in shares if share.fetch.outcome is None), None)

    def pack(self) -> tuple[Parcel, list[memoryview]]:
        """Waits for all of the batch's bytes."""
        spans: list[tuple[Object, int, int, Exception | None]] = []
        pieces = []
        try:
            self._until(lambda: self.is_planned)
            for source, shares in self.shares.items():
                for start, stop, fetch, _ in shares:
                    outcome = self._outcome(fetch)
                    spans.append((source, start, stop, outcome if isinstance(outcome, Exception) else None))
                    if not isinstance(outcome, Exception):
                        pieces.append(outcome[start - fetch.start : stop - fetch.start])
        except AbandonedError:
            return Parcel([], abandoned=True), []
        return Parcel(spans, abandoned=False), pieces

    @staticmethod
    def unpack(parcel: Parcel, data: bytearray) -> "Supply":
        supply, place = Supply(lambda condition: None, threading.Event()), 0
        for source, start, stop, error in parcel.spans:
            fetch = Fetch(source, start, stop, error or memoryview(data)[place : place + stop - start])
            supply.shares.setdefault(source, []).append(Share(start, stop, fetch, -1))
            place += 0 if error else stop - start
        supply.is_planned = True
        if parcel.abandoned:
            supply.quit.set()
        return supply

    def _until(self, condition: Callable[[], bool]) -> None:
        if not condition():
            self._wait(condition)
        if self.quit.is_set():
            raise AbandonedError("The loader was closed while it waited for storage.")

    def _outcome(self, fetch: Fetch) -> memoryview | Exception:
        self._until(lambda: fetch.outcome is not None)
        assert fetch.outcome is not None
        if isinstance(fetch.outcome, Exception):
            # Raised again and again, one exception would gather every traceback, and the batches that they hold.
            return type(fetch.outcome)(*fetch.outcome.args)
        return memoryview(fetch.outcome).toreadonly()


class _Current(threading.local):
    supply: Supply | None = None


current = _Current()


@contextlib.contextmanager
def supplied(supply: Supply | None) -> Iterator[None]:
    outer, current.supply = current.supply, supply
    try:
        yield
    finally:
        current.supply = outer
