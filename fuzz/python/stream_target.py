"""A stream's description and a chunk, as lines: one of Feedline's errors, or rows that are written back unchanged.

The lines are the names and values of the stream's hash. After an empty line come the bytes of each field's page.
"""

from types import SimpleNamespace

import numpy as np

from feedline.errors import FeedlineError
from feedline.sources.growing import EpochRange
from feedline.stream.redis import PageRows
from feedline.stream.wire_format import parse_info
from feedline.stream.writer import encode_chunk

_ROWS = np.array([2, 0])


def seeds():
    for arrays in {"x": np.arange(6.0).reshape(3, 2), "y": np.arange(3)}, {"ü": np.ones((3, 50, 90), bool)}:
        count, parts = encode_chunk(arrays)
        stored = {"origin": "o", "fields": ",".join(parts[::2]), "page_rows": 4, "first": 0, "stop": count, "chunks": 1}
        stored |= {"writers": 1, "max_samples": 0, "when_full": "wait", "metadata": '{"a": [1]}', "ended": 1}
        stored |= {"created": 1000, "updated": 2000, "last_writer": "w", "last_number": 1}
        lines = "\n".join(f"{name}\n{value}" for name, value in stored.items())
        yield lines.encode() + b"\n\n" + bytes(parts[1])


class _Server:
    """Answers every GETRANGE from the same page. It stands for the connection too."""

    def __init__(self, page, stop):
        self._page, self._closing = page, [[b"o", b"%d" % stop], None]

    def with_connection(self, key, exchange):
        return exchange(self)

    def has_moved(self, key):
        return False

    def send(self, commands, packed):
        ranges = [command.split(b"\r\n")[-4::2] for command in packed.split(b"*4\r\n$8\r\nGETRANGE")[1:]]
        self.read = iter([self._page[int(low) : int(high) + 1] for low, high in ranges] + self._closing).__next__


def check(data, scratch):
    """Whether the input was accepted."""
    text, _, page = data.partition(b"\n\n")
    lines = text.split(b"\n")
    try:
        info = parse_info(lines[: len(lines) // 2 * 2])
        if info is None or not info.fields:
            return False
        name, kind = next(iter(info.fields.items()))
        if kind.nbytes > 2**20:
            return False
        stream = SimpleNamespace(key="k", server=_Server(page, 3), last_put_query=id, check_last_put=lambda *_: None)
        out = np.empty((len(_ROWS), *kind.shape), kind.stored_as)
        PageRows(stream, info, EpochRange("o", 0, 3, is_last=True)).fetch(
            np.sort(_ROWS), {name: out}, np.argsort(_ROWS)
        )
        _, (declared, written) = encode_chunk({name: out})
    except FeedlineError:
        return False
    starts = (_ROWS % info.page_rows * kind.nbytes).tolist()
    assert bytes(written) == b"".join(page[start : start + kind.nbytes] for start in starts)
    assert kind.dtype == "bfloat16" or declared == kind.declaration(name)
    return True
