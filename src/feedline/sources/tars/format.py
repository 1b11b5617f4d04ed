"""The files of an index, as docs/tars.md describes them. Whatever a release wrote must stay readable."""

import hashlib
import json
import re
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK = 512
PAGE_SAMPLES = 64
CHECKED_BYTES = 1024  # of a member's data, which are covered by `Member.checksum` along with its headers
NO_VALUE = -(2**63)

_LARGEST_MANIFEST = 1 << 30  # unpacked: some three million shards
_MAGIC = b"FLTARS01"
_MEMBER = struct.Struct("<QQqIIIII?")
_BOUNDS = struct.Struct(f"<{PAGE_SAMPLES + 1}I")
_TWO_BOUNDS = struct.Struct("<2I")
_MEMBERS_START = 4 + _BOUNDS.size
_SUMMARY_TYPES = (str, int, int, int, str, str, str, int, bool, int, list, list)
_TABLE = re.compile("[0-9a-f]{32}")
_CODE_AND_VALUE = np.dtype(
    {"names": ["value", "code"], "formats": ["<i8", "<u4"], "offsets": [16, 28], "itemsize": _MEMBER.size}
)

WHOLE_NUMBERS = ("cls", "cls2", "index", "inx", "id")


class Member(NamedTuple):
    start: int  # of its first header
    size: int
    value: int  # the whole number that it holds; else where its seek points are; else NO_VALUE
    header_bytes: int
    code: int  # of its extension
    checksum: int
    rest_sum: int  # of the data after CHECKED_BYTES
    point_bytes: int
    is_sparse: bool

    def pack(self) -> bytes:
        return _MEMBER.pack(*self)


class Summary(NamedTuple):
    """What a manifest says of one shard."""

    name: str  # its path or URL when it was scanned
    size: int
    samples: int
    end: int  # where the end marker is
    scanned: str  # the place and version that were read
    contents: str  # a digest of the members' names and data
    table: str  # a digest of the pages, which names their file
    page_bytes: int
    has_points: bool
    links: int
    first_extensions: list[str]  # of the first sample
    extensions: list[str]  # of any, up to a limit


class Unreadable(Exception):
    """Says what is wrong with a manifest."""


class TooNew(Unreadable):
    """It is sound, for all that this release can tell."""


def word_sum(data: bytes | memoryview) -> int:
    """Adds up across pieces. Many times quicker than a CRC, and outside the GIL."""
    return int(np.add.reduce(np.frombuffer(data, "<u8"))) if len(data) else 0


def folded(total: int) -> int:
    return (total ^ total >> 32) & 0xFFFFFFFF


def pack_pages(members: bytes | bytearray, bounds: Sequence[int]) -> tuple[bytes, int, str]:
    """The file, the size of a page and the digest. Sample i has the packed members `bounds[i]` to `bounds[i + 1]`."""
    bodies = []
    for first in range(0, len(bounds) - 1, PAGE_SAMPLES):
        own = list(bounds[first : first + PAGE_SAMPLES + 1])
        own += own[-1:] * (PAGE_SAMPLES + 1 - len(own))
        packed = members[own[0] * _MEMBER.size : own[-1] * _MEMBER.size]
        bodies.append(_BOUNDS.pack(*(bound - own[0] for bound in own)) + packed)
    longest = max(map(len, bodies), default=0)
    bodies = [body.ljust(longest, b"\0") for body in bodies]
    table = hashlib.blake2b(b"".join(bodies), digest_size=16).hexdigest()
    pages = b"".join(_page_checksum(body, table, number) + body for number, body in enumerate(bodies))
    return pages, 4 + longest, table


def is_sound(page: bytes, table: str, number: int) -> bool:
    if len(page) < _MEMBERS_START or page[:4] != _page_checksum(memoryview(page)[4:], table, number):
        return False
    members: int = max(_BOUNDS.unpack_from(page, 4))
    return _MEMBERS_START + members * _MEMBER.size <= len(page)


def members_in(page: bytes, sample: int) -> list[Member]:
    first, stop = _TWO_BOUNDS.unpack_from(page, 4 + 4 * sample)
    packed = page[_MEMBERS_START + first * _MEMBER.size : _MEMBERS_START + stop * _MEMBER.size]
    return [tuple.__new__(Member, each) for each in _MEMBER.iter_unpack(packed)]


def values_in(page: bytes, code: int) -> NDArray[np.int64]:
    """Of the page's members with this extension."""
    members = np.frombuffer(page, _CODE_AND_VALUE, _BOUNDS.unpack_from(page, 4)[-1], _MEMBERS_START)
    values: NDArray[np.int64] = members["value"][members["code"] == code]
    return values


def pack_manifest(summaries: Sequence[Summary]) -> bytes:
    return _MAGIC + zlib.compress(json.dumps(summaries, separators=(",", ":")).encode())


def unpack_manifest(data: bytes) -> list[Summary]:
    if not data.startswith(_MAGIC):
        if len(data) > len(_MAGIC) and data.startswith(_MAGIC[:6]):
            raise TooNew("was written by a later release of Feedline")
        raise Unreadable("is damaged")
    try:
        return [_checked(Summary(*each)) for each in json.loads(_unpacked(data[len(_MAGIC) :]))]
    except (zlib.error, ValueError, TypeError, RecursionError):
        raise Unreadable("is damaged") from None


def _checked(summary: Summary) -> Summary:
    """A checksum says nothing of a file that another program wrote."""
    if not (
        tuple(map(type, summary)) == _SUMMARY_TYPES
        and all(type(each) is str for each in summary.first_extensions + summary.extensions)
        and _TABLE.fullmatch(summary.table)
        and 0 <= summary.samples * BLOCK <= summary.end <= summary.size - BLOCK
        and (not summary.samples or _MEMBERS_START <= summary.page_bytes <= _MEMBERS_START + summary.size)
    ):
        raise ValueError("no scan gives such a summary")
    return summary


def _unpacked(data: bytes) -> bytes:
    unpacker = zlib.decompressobj()
    text = unpacker.decompress(data, _LARGEST_MANIFEST)
    if not unpacker.eof:
        raise ValueError("it is cut short, or too large")
    return text


def _page_checksum(body: bytes | memoryview, table: str, number: int) -> bytes:
    """Seeded, so that a sound page of another shard, or from another place in the file, fails too."""
    return zlib.crc32(body, (int(table[:8], 16) + number) & 0xFFFFFFFF).to_bytes(4, "little")


def kind_of(extension: str) -> str:
    """What decides the decoding: `png` for `mask.png`."""
    return extension.rpartition(".")[2]


def code_of(extension: str) -> int:
    """Stands for the extension in an index."""
    return zlib.crc32(extension.encode(errors="surrogateescape"))
