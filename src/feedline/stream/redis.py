"""Reads what a `StreamWriter` writes: `RedisStream`, its log, its lease and the download of its rows."""

import contextlib
import copy
import json
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import FeedlineError, StreamError
from feedline.image.translate.recognize import Transform
from feedline.sampling.order import Indices
from feedline.sources.growing import EpochRange
from feedline.stream.log import Hold, Log, LogStatus, Mode, Rows, check_still_there
from feedline.stream.redis_internals import Connection
from feedline.stream.server import Server, check_timeout
from feedline.stream.source import Fields, Stream
from feedline.stream.wire_format import FieldType, StoredStream, StreamInfo, parse_info

_LEASE_SECONDS = 30.0  # A hold lasts for this long after its latest renewal.
_RENEWAL_TIMEOUT_SECONDS = 1.0
_BRIDGED_BYTES = 128  # Downloading a gap of this size between two rows costs less than a second command does.
_SMALL_ROW_BYTES = 4096  # Rows up to this size are joined, and copied into the batch all at once.


class RedisStream(Stream):
    """The samples of the stream `name`, while they are being written. docs/reference/streams.md has every argument.

    Each epoch of a `Loader` covers what was there at the first epoch (`mode="snapshot"`), all that has arrived ("all")
    or what no earlier epoch covered ("once"). `window` limits an epoch to that many of the newest samples.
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
        self._home = StoredStream(Server(url, timeout=check_timeout(timeout)), name)  # Pickles hold this name.
        super().__init__(name, fields, mode, window, reader, transform)

    @property
    def metadata(self) -> dict[str, Any]:
        """Wait for the stream to exist, and return what its writers published."""
        log, timeout = self._open(""), self._home.server.timeout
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
        return f"RedisStream({str(self._home.server)!r}, {self._home.name!r}, {self._coverage})"

    def _label(self) -> str:
        return f"redis {self._home.name}"

    def _open(self, job: str) -> "_RedisLog":
        # Each log gets a copy of the server, so that closing it closes only its own connections.
        return _RedisLog(StoredStream(copy.copy(self._home.server), self._home.name), job, self._reads_once)


class _RedisLog(Log):
    def __init__(self, stream: StoredStream, job: str, reads_once: bool) -> None:
        self._stream, self.server, self.key = stream, stream.server, stream.key
        self._job, self._reads_once, self._holder = job, reads_once, secrets.token_hex(8)
        self._info: StreamInfo | None = None
        self._news = b"0-0"  # This is the ID of the latest announcement that this reader has seen.
        self._lease: _Lease | None = None

    def __str__(self) -> str:
        return str(self._stream)

    def peek(self) -> StreamInfo | None:
        """Describe the stream without holding any of it."""
        stored, self._news, *_ = self._stream.run("look")
        return parse_info(stored)

    def status(self, hold: Hold) -> LogStatus | None:
        origin = hold.ranges[0].origin if hold.ranges else ""
        encoded = json.dumps(
            {
                "reader": self._job,
                "origin": origin,
                "ranges": [[each.start, each.stop] for each in hold.ranges],
                "once": self._reads_once,
                "wants": hold.wants,
                "lease": round(1000 * _LEASE_SECONDS),
            }
        )
        stored, self._news, intact, waiting = self._stream.run("look", self._holder, encoded, hold.newest)
        seen, info = self._info, parse_info(stored)
        if info is None:
            return None
        if seen is not None and seen.origin == info.origin and seen != info:
            self._stream.check_last_put(seen, self.server.call(self.key, *self._stream.last_put_query(seen)))
        self._info = info
        if info.max_samples is not None and origin in ("", info.origin):
            if self._lease is None or self._lease.origin != info.origin:
                self._end_lease()
                self._lease = _Lease(self._stream, info.origin, self._holder, encoded)
                self._finalizer = weakref.finalize(self, self._lease.end)
            self._lease.hold = encoded
        waits = info.when_full == "wait"
        return LogStatus(info.origin, info.first, info.stop, info.ended, info.max_samples, waits, waiting, bool(intact))

    def wait(self, seconds: float) -> None:
        self.server.wait_for_entry(f"{self.key}:news", self._news, seconds)

    def rows(self, epoch_range: EpochRange) -> Rows:
        assert self._info is not None
        return PageRows(self._stream, self._info, epoch_range)

    def close(self) -> None:
        self._end_lease()
        self.server.close()

    def _end_lease(self) -> None:
        if self._lease is not None:
            self._lease = None
            self._finalizer()


class _Lease:
    """Renews a reader's hold on a bounded stream from a thread, however long a training step takes.

    The thread refers to nothing of the loader's, so that a loader that is dropped is collected, which ends the lease.
    """

    def __init__(self, stream: StoredStream, origin: str, holder: str, hold: str) -> None:
        self.origin, self.hold = origin, hold
        self._stream, self._holder, self._pid = stream, holder, os.getpid()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="feedline-lease", daemon=True)
        self._thread.start()

    def end(self) -> None:
        if self._pid == os.getpid():  # A forked copy must leave the original's hold alone.
            self._is_over.set()
            if self._thread is not threading.current_thread():  # The garbage collector may call this on any thread.
                self._thread.join(2 * _RENEWAL_TIMEOUT_SECONDS)

    def _renew(self) -> None:
        # Failures are ignored here, because the reader finds and reports them when it next needs the server.
        while not self._is_over.wait(_LEASE_SECONDS / 10):
            with contextlib.suppress(FeedlineError):
                self._stream.run("renew", self.origin, self._holder, self.hold, timeout=_RENEWAL_TIMEOUT_SECONDS)
        with contextlib.suppress(FeedlineError):
            self._stream.run("release", self.origin, self._holder, timeout=_RENEWAL_TIMEOUT_SECONDS)


class _Spans(NamedTuple):
    """The ranges of rows that hold some sorted samples. Each lies within one page and is read by one command."""

    bounds: list[int]  # Span k holds the samples `indices[bounds[k] : bounds[k + 1]]`.
    firsts: Indices  # Each span begins at this sample of the log.
    lengths: Indices  # Each span has this many rows, counting those in its gaps.


class PageRows(Rows):
    """Each field is stored in pages of a fixed number of rows, so one division finds a sample."""

    def __init__(self, stream: StoredStream, info: StreamInfo, epoch_range: EpochRange) -> None:
        self.fields, self._page_rows = info.fields, info.page_rows
        self._home, self._info, self._cut = stream, info, epoch_range  # Pickles hold these names.

    def fetch(self, indices: Indices, columns: Mapping[str, NDArray[Any]], rows: Indices) -> None:
        stream = self._home
        spans = {name: self._spans(indices, self.fields[name].nbytes) for name in columns}
        request = b"".join(command for name in columns for command in self._commands(name, spans[name]))

        def exchange(connection: Connection) -> tuple[list[bool], list[bytes | None], bytes | None]:
            # The checks come after the reads, so that they vouch for what was read.
            connection.send([("HMGET", stream.key, "origin", "stop"), stream.last_put_query(self._info)], request)
            read = connection.read
            whole = [_receive(read, self.fields[name], spans[name], indices, columns[name], rows) for name in columns]
            return whole, read(), read()

        whole, (origin, stop), last_put = stream.server.with_connection(stream.key, exchange)
        found = (origin.decode(), int(stop)) if origin and stop else None
        is_behind = found is None or found[1] < self._cut.stop or int(last_put or 0) < self._info.last_number
        # After a failover the old primary still answers reads, but may not have the newest samples yet.
        if is_behind and stream.server.has_moved(stream.key):
            self.fetch(indices, columns, rows)
            return
        check_still_there(stream, self._cut, found)
        stream.check_last_put(self._info, last_put)
        if not all(whole):
            raise StreamError(
                f"Some of samples {indices[0]} to {indices[-1]} of the {stream} were trimmed, deleted or evicted. Only "
                "a running Loader keeps its samples from being trimmed; also set the server's maxmemory-policy to "
                "noeviction."
            )

    def _spans(self, indices: Indices, size: int) -> _Spans:
        is_apart = ((np.diff(indices) - 1) * size > _BRIDGED_BYTES) | (np.diff(indices // self._page_rows) != 0)
        bounds = np.concatenate([[0], np.flatnonzero(is_apart) + 1, [len(indices)]])
        firsts = indices[bounds[:-1]]
        return _Spans(bounds.tolist(), firsts, indices[bounds[1:] - 1] - firsts + 1)

    def _commands(self, name: str, spans: _Spans) -> Iterator[bytes]:
        """Pack a GETRANGE for each span. redis-py's packer would take longer than the server does for a small row."""
        size, before, after = self.fields[name].nbytes, f"{self._home.key}:{self._cut.origin}:".encode(), name.encode()
        pages, offsets = np.divmod(spans.firsts, self._page_rows)
        ends = (offsets + spans.lengths) * size - 1
        for page, offset, end in zip(pages.tolist(), (offsets * size).tolist(), ends.tolist(), strict=True):
            key, low, high = b"%b%d:%b" % (before, page, after), b"%d" % offset, b"%d" % end
            parts = len(key), key, len(low), low, len(high), high
            yield b"*4\r\n$8\r\nGETRANGE\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n" % parts


def _receive(
    read: Callable[[], bytes], kind: FieldType, spans: _Spans, indices: Indices, out: NDArray[Any], rows: Indices
) -> bool:
    """Read one reply for each span and copy its samples into `out`. Return False if any reply was too short."""
    size, dtype, shape = kind.nbytes, kind.stored_as, (-1, *kind.shape)
    counts = np.diff(spans.bounds)
    within = indices - np.repeat(spans.firsts, counts)
    if size <= _SMALL_ROW_BYTES:
        data = b"".join([read() for _ in range(len(counts))])
        if len(data) != spans.lengths.sum() * size:
            return False
        starts = np.cumsum(spans.lengths) - spans.lengths
        out[rows] = np.frombuffer(data, dtype).reshape(shape)[np.repeat(starts, counts) + within]
        return True
    is_whole, offsets, targets = True, within.tolist(), rows.tolist()
    for low, high, length in zip(spans.bounds, spans.bounds[1:], spans.lengths.tolist(), strict=False):
        if len(data := read()) != length * size:
            is_whole = False  # The remaining replies must still be read, since the connection is used again.
            continue
        block = np.frombuffer(data, dtype).reshape(shape)
        for k in range(low, high):
            out[targets[k]] = block[offsets[k]]
    return is_whole
