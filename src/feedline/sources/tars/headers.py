"""Parses the headers of ustar, GNU and PAX archives, because `tarfile` takes a damaged one for the archive's end."""

import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

from feedline.sources.tars.format import BLOCK

END = bytes(BLOCK)

_METADATA = re.compile(r"__[^/]*__($|/)")
# These are the type flags of a header.
_FILES = b"0\x007S"
_LINKS = b"12"
_WITHOUT_DATA = b"123456"
_LONGEST_EXTENSION = 1 << 24


class Malformed(Exception):
    """A tar is damaged. The message says how, and whoever catches it names the shard."""


class TarHeader(NamedTuple):
    name: str
    size: int  # This counts the data that follows, without its padding.
    raw: bytes  # These are all the blocks that describe the member.
    is_file: bool
    is_link: bool
    is_sparse: bool


def split_name(name: str) -> tuple[str, str] | None:
    """Split a name at the first dot of its base into key and extension, or return None if it is in no sample."""
    folder, slash, base = name.rpartition("/")
    stem, dot, extension = base.partition(".")
    if not stem or not dot or _METADATA.match(name):
        return None
    return folder + slash + stem, extension.lower()


def padded(size: int) -> int:
    return size + -size % BLOCK


def read_header(read: Callable[[int], bytes]) -> TarHeader | None:
    """Read the next member's header, or return None at the end marker. `read` returns all it is asked, or raises."""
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
    return TarHeader(_decoded(name), size, bytes(raw), is_file, kind in _LINKS, is_sparse)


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
    """Add up at most 256 bytes, ten times faster than `sum`. The low half of Adler-32 does not wrap for so few."""
    return zlib.adler32(data, 0) & 0xFFFF


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    digits = _text(field).strip() or b"0"
    if digits.strip(b"01234567"):
        raise Malformed(f"a header has {digits!r} in place of a number")
    return int(digits, 8)


def _records(data: bytes) -> dict[bytes, bytes]:
    """Parse PAX's `<length> <key>=<value>` lines."""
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
