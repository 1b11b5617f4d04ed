"""Parses the headers of ustar, GNU and PAX archives. `tarfile` takes a damaged header for the end of the archive."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

BLOCK = 512
END = bytes(BLOCK)

_FILES = b"0\x007S"
_LINKS = b"12"
_WITHOUT_DATA = b"123456"
_LONGEST_EXTENSION = 1 << 24


class Malformed(Exception):
    """Says what is wrong; whoever catches it knows the shard."""


class Header(NamedTuple):
    name: str
    size: int  # of the data that follows, without its padding
    raw: bytes  # every block that describes the member
    is_file: bool
    is_link: bool
    is_sparse: bool


def padded(size: int) -> int:
    return size + -size % BLOCK


def read_header(read: Callable[[int], bytes]) -> Header | None:
    """The next member's, or None at the end marker. `read(count)` gives just that many bytes, or raises."""
    raw = bytearray()
    overrides: dict[bytes, bytes] = {}
    while True:
        block = read(BLOCK)
        if block == END and not overrides:
            return None
        if not is_header(block):
            raise Malformed(f"the header of {_decoded(_text(block[:100]))!r} has a wrong checksum")
        raw += block
        kind, size = block[156:157], _number(block[124:136])
        if kind not in b"xXgLK":
            break
        if len(raw) + size > _LONGEST_EXTENSION:
            raise Malformed(f"an extended header claims {size:,} bytes")
        data = read(padded(size))
        raw += data
        if kind == b"L":
            overrides[b"path"] = _text(data[:size])
        elif kind in b"xX":
            overrides.update(_records(data[:size]))

    name = _text(block[:100])
    if block[257:263] == b"ustar\0" and block[345]:
        name = _text(block[345:500]) + b"/" + name
    name = overrides.get(b"GNU.sparse.name") or overrides.get(b"path") or name
    if b"size" in overrides:
        if not overrides[b"size"].isdigit() or len(overrides[b"size"]) > 20:
            raise Malformed(f"the size of {_decoded(name)!r} is not a number")
        size = int(overrides[b"size"])
    has_more = kind == b"S" and block[482]
    while has_more:
        if len(raw) > _LONGEST_EXTENSION:
            raise Malformed(f"the map of the sparse file {_decoded(name)!r} does not end")
        raw += read(BLOCK)
        has_more = raw[-8]
    is_sparse = kind == b"S" or any(key.startswith(b"GNU.sparse.") for key in overrides)
    is_file = kind in _FILES and not name.endswith(b"/")
    size = 0 if kind in _WITHOUT_DATA else size
    return Header(_decoded(name), size, bytes(raw), is_file, kind in _LINKS, is_sparse)


def is_header(block: bytes) -> bool:
    stored = block[148:156]
    try:
        wanted = _number(stored)
    except Malformed:
        return False
    total = _byte_sum(block[:256]) + _byte_sum(block[256:]) - sum(stored) + 8 * ord(" ")
    # Some old writers add the bytes up as signed.
    return wanted == total or wanted == total - 256 * sum(byte >> 7 for byte in block)


def _byte_sum(data: bytes) -> int:
    """Of up to 256 bytes, for which the low half of Adler-32 does not wrap. Ten times quicker than `sum`."""
    return zlib.adler32(data, 0) & 0xFFFF


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = _text(field).strip() or b"0"
    if digits.strip(b"01234567"):
        raise Malformed(f"a header has {digits!r} in place of a number")
    return int(digits, 8)


def _records(data: bytes) -> dict[bytes, bytes]:
    """PAX's `<length> <key>=<value>` lines."""
    records, start = {}, 0
    while start < len(data) and data[start]:
        length = data[start : start + 9].partition(b" ")[0]
        stop = start + int(length) if length.isdigit() else start
        key, equals, value = data[start + len(length) + 1 : stop].partition(b"=")
        if not equals or stop > len(data) or not value.endswith(b"\n"):
            raise Malformed("a PAX header cannot be parsed")
        records[key], start = value[:-1], stop
    return records


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _decoded(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
