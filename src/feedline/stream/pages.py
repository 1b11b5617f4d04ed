"""Downloads rows. Each field lies in pages of a fixed number of them, so that finding one is a division."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import StreamError
from feedline.sampling.order import Indices
from feedline.sources.growing import EpochRange
from feedline.stream.log import Rows
from feedline.stream.subscription import check_still_there
from feedline.stream.wire import FieldType, Home, Info

_BRIDGED_BYTES = 128  # a gap this small costs less to download than a command of its own does
_SMALL_BYTES = 4096  # rows up to this size are joined and placed all at once


class _Spans(NamedTuple):
    """The stretches of pages that hold some sorted samples."""

    bounds: list[int]  # span k has the samples from bounds[k] to bounds[k + 1]
    firsts: Indices  # the log's first sample in each span
    lengths: Indices  # in rows, with the gaps


class Pages(Rows):
    def __init__(self, home: Home, info: Info, cut: EpochRange) -> None:
        self.fields, self._page_rows = info.fields, info.page_rows
        self._home, self._info, self._cut = home, info, cut

    def fetch(self, indices: Indices, columns: Mapping[str, NDArray[Any]], rows: Indices) -> None:
        if not len(indices):
            return
        order = np.argsort(indices, kind="stable")
        indices, rows = indices[order], rows[order]
        spans = {name: self._spans(indices, self.fields[name].nbytes) for name in columns}
        request = b"".join(command for name in columns for command in self._commands(name, spans[name]))

        home = self._home
        checks = ("HMGET", home.key, "origin", "stop"), home.recall(self._info)

        def talk(connection: Any) -> tuple[list[bool], list[bytes | None], bytes | None]:
            connection.send_packed_command([b"".join([request, *connection.pack_commands(checks)])])
            read = connection.read_response
            placed = [_place(read, self.fields[name], spans[name], indices, out, rows) for name, out in columns.items()]
            return placed, read(), read()

        placed, (origin, stop), recalled = home.server.converse(home.key, talk)
        check_still_there(home, self._cut, (origin.decode(), int(stop)) if origin and stop else None)
        home.check_recalled(self._info, recalled)
        if not all(placed):
            raise StreamError(
                f"Some of samples {indices[0]} to {indices[-1]} of the {home} were trimmed, deleted or evicted. Only a "
                "running Loader keeps its samples from being trimmed; also set the server's maxmemory-policy to "
                "noeviction."
            )

    def _spans(self, indices: Indices, size: int) -> _Spans:
        is_apart = ((np.diff(indices) - 1) * size > _BRIDGED_BYTES) | (np.diff(indices // self._page_rows) != 0)
        bounds = np.concatenate([[0], np.flatnonzero(is_apart) + 1, [len(indices)]])
        firsts = indices[bounds[:-1]]
        return _Spans(bounds.tolist(), firsts, indices[bounds[1:] - 1] - firsts + 1)

    def _commands(self, name: str, spans: _Spans) -> Iterator[bytes]:
        """GETRANGEs, spelled out here: redis-py's general packer takes longer than the server does for a small row."""
        size, before, after = self.fields[name].nbytes, f"{self._home.key}:{self._cut.origin}:".encode(), name.encode()
        pages, offsets = np.divmod(spans.firsts, self._page_rows)
        ends = (offsets + spans.lengths) * size - 1
        for page, offset, end in zip(pages.tolist(), (offsets * size).tolist(), ends.tolist(), strict=True):
            key, low, high = b"%b%d:%b" % (before, page, after), b"%d" % offset, b"%d" % end
            parts = len(key), key, len(low), low, len(high), high
            yield b"*4\r\n$8\r\nGETRANGE\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n" % parts


def _place(read: Any, kind: FieldType, spans: _Spans, indices: Indices, out: NDArray[Any], rows: Indices) -> bool:
    """Read one reply for each span into `out`. False if some came short."""
    size, dtype, shape = kind.nbytes, kind.stored_as, (-1, *kind.shape)
    counts = np.diff(spans.bounds)
    within = indices - np.repeat(spans.firsts, counts)
    if size <= _SMALL_BYTES:
        data = b"".join([read() for _ in range(len(counts))])
        if len(data) != spans.lengths.sum() * size:
            return False
        starts = np.cumsum(spans.lengths) - spans.lengths
        out[rows] = np.frombuffer(data, dtype).reshape(shape)[np.repeat(starts, counts) + within]
        return True
    is_whole, places, targets = True, within.tolist(), rows.tolist()
    for low, high, length in zip(spans.bounds, spans.bounds[1:], spans.lengths.tolist(), strict=False):
        if len(data := read()) != length * size:
            is_whole = False
            continue
        block = np.frombuffer(data, dtype).reshape(shape)
        for k in range(low, high):
            out[targets[k]] = block[places[k]]
    return is_whole
