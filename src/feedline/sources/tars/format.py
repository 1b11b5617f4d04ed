"""The files of an index, as docs/internals/index-formats.md describes them. What a release wrote must still open."""

import codecs
import hashlib
import json
import re
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK = 512
PAGE_SAMPLES = 64
CHECKED_BYTES = 1024  # `Member.checksum` covers a member's headers and this many bytes of its data.
NO_VALUE = -(2**63)
WHOLE_NUMBERS = ("cls", "cls2", "index", "inx", "id")  # WebDataset decodes these extensions as integers.

_LARGEST_MANIFEST = 1 << 30  # A manifest that unpacks to this size lists some three million shards.
_MAGIC = b"FLTARS01"
_SETS_MAGIC = b"FLSETS02"
_MEMBER = struct.Struct("<QQqIIIII?")
_BOUNDS = struct.Struct(f"<{PAGE_SAMPLES + 1}I")
_TWO_BOUNDS = struct.Struct("<2I")
_MEMBERS_START = 4 + _BOUNDS.size
_SUMMARY_TYPES = (str, int, int, int, str, str, str, int, bool, int, list, list, list)
_ZERO_FRACTION = re.compile(rb"(?<=\d)\.0*\s*$")
_TABLE = re.compile("[0-9a-f]{32}")
_CODE_AND_VALUE = np.dtype(
    {"names": ["value", "code"], "formats": ["<i8", "<u4"], "offsets": [16, 28], "itemsize": _MEMBER.size}
)


class Member(NamedTuple):
    """What the index holds about one file in a shard."""

    start: int  # Its first header lies at this offset.
    size: int
    value: int  # This is the whole number that it holds, or else the offset of its seek points, or else NO_VALUE.
    header_bytes: int
    code: int  # This is `code_of` its extension.
    checksum: int
    rest_sum: int  # This is the folded sum of the data after CHECKED_BYTES.
    point_bytes: int
    is_sparse: bool

    def pack(self) -> bytes:
        return _MEMBER.pack(*self)


class Summary(NamedTuple):
    """What a manifest says of one shard."""

    name: str  # This was its path or URL when it was scanned.
    size: int
    samples: int
    end: int  # The end marker lies at this offset.
    scanned: str  # This key identifies the place and the version that were read.
    contents: str  # This is a digest of the members' names and data.
    table: str  # This is a digest of the pages, and it names their file.
    page_bytes: int
    has_points: bool
    links: int
    first_extensions: list[str]  # The first sample has these extensions.
    extensions: list[str]  # These occur anywhere in the shard. Only the first few are listed.
    # These are the commonest sets of extensions, each with its number of samples. Version 1 has none.
    extension_sets: Sequence[tuple[list[str], int]] = ()

    @property
    def is_version_1(self) -> bool:
        """Such a scan took only neighbouring members for a sample."""
        return bool(self.samples) and not self.extension_sets


class Unreadable(Exception):
    """A manifest cannot be read. The message says why."""


class TooNew(Unreadable):
    """A manifest may be sound, but a later release wrote it."""


def word_sum(data: bytes | memoryview) -> int:
    """Add up 64-bit words. Unlike a CRC, this can be summed over pieces, and it is quick and releases the GIL."""
    return int(np.add.reduce(np.frombuffer(data, "<u8"))) if len(data) else 0


def folded(total: int) -> int:
    return (total ^ total >> 32) & 0xFFFFFFFF


def pack_pages(members: bytes | bytearray, bounds: Sequence[int]) -> tuple[bytes, int, str]:
    """Return the file of pages, the size of one page, and their digest.

    Sample i has the packed members from `bounds[i]` to `bounds[i + 1]`.
    """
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
    """Return the `value` of each of the page's members that has this extension."""
    members = np.frombuffer(page, _CODE_AND_VALUE, _BOUNDS.unpack_from(page, 4)[-1], _MEMBERS_START)
    values: NDArray[np.int64] = members["value"][members["code"] == code]
    return values


def pack_manifest(summaries: Sequence[Summary]) -> bytes:
    """Version 2 puts the sets of extensions after all of version 1, so that the first release still reads the rest."""
    parts = [summary[:-1] for summary in summaries], [summary.extension_sets for summary in summaries]
    first, sets = (zlib.compress(json.dumps(part, separators=(",", ":")).encode()) for part in parts)
    return _MAGIC + first + _SETS_MAGIC + sets


def unpack_manifest(data: bytes) -> list[Summary]:
    if not data.startswith(_MAGIC):
        if len(data) > len(_MAGIC) and data.startswith(_MAGIC[:6]):
            raise TooNew("was written by a later release of Feedline")
        raise Unreadable("is damaged")
    try:
        rows, rest = _unpacked(data[len(_MAGIC) :])
        sets = _unpacked(rest.removeprefix(_SETS_MAGIC))[0] if rest else [[]] * len(rows)
        return [_checked(Summary._make([*row, own])) for row, own in zip(rows, sets, strict=True)]
    except (zlib.error, ValueError, TypeError, RecursionError):
        raise Unreadable("is damaged") from None


def _checked(summary: Summary) -> Summary:
    """Check a summary's values, since a checksum says nothing about a file that another program wrote."""
    if not (
        tuple(map(type, summary)) == _SUMMARY_TYPES
        and all(type(each) is str for each in summary.first_extensions + summary.extensions)
        and all(_is_extension_set(*each) for each in summary.extension_sets)
        and _TABLE.fullmatch(summary.table)
        and 0 <= summary.samples * BLOCK <= summary.end <= summary.size - BLOCK
        and (not summary.samples or _MEMBERS_START <= summary.page_bytes <= _MEMBERS_START + summary.size)
    ):
        raise ValueError("no scan gives such a summary")
    return summary


def _is_extension_set(extensions: Any, count: Any) -> bool:
    return (
        type(extensions) is list and all(type(each) is str for each in extensions) and type(count) is int and count > 0
    )


def _unpacked(data: bytes) -> tuple[Any, bytes]:
    """Return the compressed JSON value at the start of `data`, and the bytes after it."""
    unpacker = zlib.decompressobj()
    text = unpacker.decompress(data, _LARGEST_MANIFEST)
    if not unpacker.eof:
        raise ValueError("it is cut short, or too large")
    return json.loads(text), unpacker.unused_data


def _page_checksum(body: bytes | memoryview, table: str, number: int) -> bytes:
    """Compute a seeded CRC, so that a sound page of another shard, or from elsewhere in the file, fails too."""
    return zlib.crc32(body, (int(table[:8], 16) + number) & 0xFFFFFFFF).to_bytes(4, "little")


def kind_of(extension: str) -> str:
    """Return the part of an extension that decides the decoding, such as `png` for `mask.png`."""
    return extension.rpartition(".")[2]


def whole_number_in(data: bytes) -> int | None:
    """Return the number in a member, if it is whole and fits in 64 bits. pandas writes 3 as 3.0."""
    try:
        value = int(_ZERO_FRACTION.sub(b"", data.removeprefix(codecs.BOM_UTF8)))
    except ValueError:
        return None
    return value if abs(value) < 2**63 else None


def code_of(extension: str) -> int:
    """Return the number that stands for an extension in an index."""
    return zlib.crc32(extension.encode(errors="surrogateescape"))
