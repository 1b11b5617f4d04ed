"""Reads what a `StreamWriter` writes."""

import copy
import json
import secrets
import time
import weakref
from typing import Any

from feedline.errors import StreamError
from feedline.image.translate.recognize import Transform
from feedline.sources.growing import EpochRange
from feedline.stream import lease
from feedline.stream.log import Claim, Log, Rows, Status
from feedline.stream.modes import Mode
from feedline.stream.pages import Pages
from feedline.stream.selection import Fields
from feedline.stream.server import Server, check_timeout
from feedline.stream.source import Stream
from feedline.stream.wire import Home, Info


class RedisStream(Stream):
    """The samples of the stream `name`, while they are being written. docs/streams.md describes every argument.

    Each epoch of a `Loader` covers what was there at the first (`mode="snapshot"`), all that has arrived ("all") or
    what no earlier one covered ("once"). `window` keeps it to the newest so many samples.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        fields: Fields = None,
        mode: Mode = "all",
        window: int | None = None,
        reader: str | None = None,
        timeout: float | None = 600,
        transform: Transform | None = None,
    ) -> None:
        self._home = Home(Server(url, timeout=check_timeout(timeout)), name)
        super().__init__(name, fields=fields, mode=mode, window=window, reader=reader, transform=transform)

    @property
    def metadata(self) -> dict[str, Any]:
        """What the writers published. Waits for the stream to exist."""
        log, timeout = _RedisLog(self._home, "", once=False), self._home.server.timeout
        deadline = time.monotonic() + timeout
        while (info := log.peek()) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise StreamError(
                    f"Timed out after {timeout:g} s waiting for the metadata of the {self._home}: it does not exist. "
                    "Check the name and that a writer is running, or raise timeout=."
                )
            log.wait(left)
        log.close()
        return info.metadata

    @property
    def num_classes(self) -> int | None:
        count: int | None = self.metadata.get("num_classes")
        return count

    def __repr__(self) -> str:
        window = "" if self._coverage.window is None else f", window={self._coverage.window}"
        return f"RedisStream({str(self._home.server)!r}, {self._home.name!r}, mode={self._coverage.mode!r}{window})"

    def _label(self) -> str:
        return f"redis {self._home.name}"

    def _open(self, job: str) -> Log:
        return _RedisLog(self._home, job, once=self._reads_once)


class _RedisLog(Log):
    def __init__(self, home: Home, job: str, *, once: bool) -> None:
        self._home = Home(copy.copy(home.server), home.name)  # with connections of its own, to close
        self.server, self.key = self._home.server, home.key
        self._job, self._once, self._holder = job, once, secrets.token_hex(8)
        self._info: Info | None = None
        self._news, self._is_whole = b"0-0", True
        self._lease: lease.Lease | None = None

    def __str__(self) -> str:
        return str(self._home)

    def peek(self) -> Info | None:
        flat, self._news, *_ = self._home.run("look")
        return Info.parse(flat)

    def look(self, claim: Claim) -> Status | None:
        hold = {
            "reader": self._job,
            "origin": claim.cuts[0].origin if claim.cuts else "",
            "ranges": [[cut.start, cut.stop] for cut in claim.cuts],
            "once": self._once,
            "wants": claim.wants,
            "lease": round(1000 * lease.SECONDS),
        }
        flat, self._news, self._is_whole, waiting = self._home.run("look", self._holder, json.dumps(hold), claim.reach)
        seen, info = self._info, Info.parse(flat)
        if info is None:
            return None
        if seen is not None and seen.origin == info.origin and seen != info:
            self._home.check_recalled(seen, self.server.call(self.key, *self._home.recall(seen)))
        self._info = info
        if info.max_samples is not None and hold["origin"] in ("", info.origin):
            self._keep(info.origin, json.dumps(hold))
        waits = info.when_full == "wait"
        return Status(info.origin, info.first, info.stop, info.ended, info.max_samples, waits, waiting)

    def wait(self, seconds: float) -> None:
        self.server.wait_for_entry(f"{self.key}:news", self._news, seconds)

    def rows(self, cut: EpochRange) -> Rows:
        assert self._info is not None
        return Pages(self._home, self._info, cut)

    def has(self, cut: EpochRange) -> bool:
        return bool(self._is_whole)

    def close(self) -> None:
        self._end_lease()
        super().close()

    def _keep(self, origin: str, claim: str) -> None:
        if self._lease is None or self._lease.origin != origin:
            self._end_lease()
            self._lease = lease.Lease(self._home, origin, self._holder, claim)
            self._finalizer = weakref.finalize(self, self._lease.end)
        self._lease.claim = claim

    def _end_lease(self) -> None:
        if self._lease is not None:
            self._lease = None
            self._finalizer()
