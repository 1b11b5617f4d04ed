"""A damaged Parquet file gives one of Feedline's errors, and a damaged cache never gives a wrong row.

The first byte chooses the file, the next two a place in it, and the rest is laid over it there by exclusive or.
"""

import io
import itertools
import os
import shutil
import struct
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from feedline import FeedlineError, Parquet
from feedline.sources.parquet import rows_of
from feedline.sources.parquet.pieces import read_whole

_IMAGES, _TEXTS = [b"first image", b"second", b"first image!"], ["a", None, "c"]
_CACHED = (".footer", ".manifest", ".places", ".rows")
_DAMAGED_DATA, _FORGED_TABLE = len(_CACHED), len(_CACHED) + 1
_MAGIC = b"feedline parquet 1\n"


def seeds():
    ways = [
        bytes([way]) + place + mask for way in range(5) for place in (b"\0\0", b"\x01\x90") for mask in (b"", b"\1")
    ]
    return [*ways, bytes([_FORGED_TABLE]) + struct.pack("<6q", 0, 1, 0, 4, 0, 0)]


def _masked(data, place, mask):
    mask = bytes(place % len(data)) + mask
    return bytes(byte ^ change for byte, change in itertools.zip_longest(data, mask[: len(data)], fillvalue=0))


def _contents(path):
    rows = rows_of(Parquet(path))
    return [row for index in range(min(len(rows), 9)) for row in rows.values(index, lambda file: bytes(file.data))]


def check(data, scratch):
    """Whether the input was accepted."""
    way, place, mask = sum(data[:1]) % 6, int.from_bytes(data[1:3], "big"), data[3:]
    if way == _FORGED_TABLE:
        table = data[1 : 1 + (len(data) - 1) // 24 * 24]
        end = struct.pack("<QI", max(len(table) // 24 - 1, 0), zlib.crc32(table, zlib.crc32(b"forged")))
        (scratch / "forged").write_bytes(b"data" + table + end + _MAGIC)
        return read_whole(str(scratch / "forged")) is not None
    cache, path, file = Path(os.environ["FEEDLINE_CACHE"]), scratch / "a.parquet", io.BytesIO()
    for folder in "parquet-v1", "decoded-v1":
        shutil.rmtree(cache / folder, ignore_errors=True)
    pq.write_table(pa.table({"image": _IMAGES, "text": _TEXTS}), file, compression="none", row_group_size=2)
    path.write_bytes(_masked(file.getvalue(), place, mask) if way == _DAMAGED_DATA else file.getvalue())
    if way == _DAMAGED_DATA:
        try:
            _contents(path)
        except FeedlineError:
            return False
        return True
    _contents(path)
    (cached,) = cache.glob(f"*/*{_CACHED[way]}")
    cached.write_bytes(_masked(cached.read_bytes(), place, mask))
    assert _contents(path) == [each for row in zip(_IMAGES, _TEXTS, strict=True) for each in row]
    return True
