"""Reads a shard from start to end, checks it, and notes where its samples are.

The headers of ustar, GNU and PAX archives are parsed here, because `tarfile` takes a damaged one for the archive's end.
"""

import hashlib
import re
import shlex
import struct
import threading
import zlib
from array import array
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from feedline.errors import ConfigError
from feedline.sources.tars.format import (
    BLOCK,
    CHECKED_BYTES,
    NO_VALUE,
    WHOLE_NUMBERS,
    Member,
    Summary,
    code_of,
    folded,
    kind_of,
    pack_pages,
    word_sum,
)
from feedline.storage import Storage, StoredObject

PointsOf = Callable[[bytes], bytes]  # It is given a JPEG, and returns the seek points to keep for that member.

END = bytes(BLOCK)
LARGEST_JPEG = 1 << 28

_PIECE_BYTES = 1 << 22
_MOST_EXTENSIONS = 32
_DECOMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}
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


class Scanned(NamedTuple):
    summary: Summary
    pages: bytes
    points: bytes


class BadShard(ConfigError):
    """The data is at fault, not the call."""


class _Stopped(Exception):
    """Nobody waits for the scan any more."""


def scan(
    storage: Storage, shard: StoredObject, points_of: PointsOf | None = None, stop: threading.Event | None = None
) -> Scanned:
    with storage.open(shard) as file:
        _refuse_compressed(shard, file.read(BLOCK))
        file.seek(0)
        scanner = _Scanner(file, shard, points_of, stop or threading.Event())
        try:
            return scanner.run()
        except Malformed as problem:
            raise BadShard(
                f"{shard.url} is not a sound tar: {problem} ({scanner.describe_offset()}); write or copy it again."
            ) from None


def _refuse_compressed(shard: StoredObject, start: bytes) -> None:
    if len(start) == BLOCK and is_header(start):
        return
    for magic, program in _DECOMPRESSORS.items():
        if start.startswith(magic):
            name = shard.url.rpartition("/")[2] if shard.is_remote else shard.url
            stem = name.rpartition(".tar.")[0] or name.rpartition(".tgz")[0] or f"{name.removesuffix('.tar')}-plain"
            raise BadShard(
                f"{shard.url} is compressed, so its samples cannot be read one at a time; make a plain tar of it with: "
                f"{program} -dc < {shlex.quote(name)} > {shlex.quote(stem + '.tar')}"
            )


class _Scanner:
    def __init__(self, file: BinaryIO, shard: StoredObject, points_of: PointsOf | None, stop: threading.Event) -> None:
        self._file, self._shard, self._points_of, self._stop = file, shard, points_of, stop
        self._offset = self._start = 0
        self._name: str | None = None
        self._is_inside = False
        self._points = bytearray()
        self._contents = hashlib.blake2b(digest_size=16)

    def run(self) -> Scanned:
        members, bounds, key, links = bytearray(), array("q", [0]), None, 0
        own: list[str] = []
        first, extensions = own, dict[str, None]()
        while header := self._next_header():
            if (parts := split_name(header.name)) is None or not header.is_file:
                links += parts is not None and header.is_link
                self._sum(padded(header.size))
                continue
            if parts[0] != key:
                own = own if key is None else []
                key = parts[0]
                bounds.append(bounds[-1])
            if parts[1] in own:
                raise Malformed(f"sample {key!r} has two .{parts[1]} members")
            own.append(parts[1])
            if len(extensions) < _MOST_EXTENSIONS:
                extensions[parts[1]] = None
            members += self._member(header, parts[1]).pack()
            bounds[-1] += 1
        end = self._offset - BLOCK
        self._refuse_later_members()
        pages, page_bytes, table = pack_pages(members, bounds)
        summary = Summary(
            name=self._shard.url,
            size=self._shard.size,
            samples=len(bounds) - 1,
            end=end,
            scanned=self._shard.key,
            contents=self._contents.hexdigest(),
            table=table,
            page_bytes=page_bytes,
            has_points=bool(self._points),
            links=links,
            first_extensions=first,
            extensions=list(extensions),
        )
        return Scanned(summary, pages, bytes(self._points))

    def describe_offset(self) -> str:
        member = "before any member" if self._name is None else f"{'in' if self._is_inside else 'after'} member"
        return f"at byte {self._start:,}, {member}" + ("" if self._name is None else f" {self._name!r}")

    def _next_header(self) -> TarHeader | None:
        self._start, self._is_inside = self._offset, False
        if header := read_header(self._read):
            self._name, self._is_inside = header.name, True
        return header

    def _member(self, header: TarHeader, extension: str) -> Member:
        stored = padded(header.size)
        beginning = self._read(min(stored, CHECKED_BYTES))
        value, points = NO_VALUE, b""
        is_jpeg = beginning.startswith(b"\xff\xd8") and header.size <= LARGEST_JPEG and not header.is_sparse
        if kind_of(extension) in WHOLE_NUMBERS:
            value = _whole_number(beginning[: header.size]) if stored == BLOCK and not header.is_sparse else NO_VALUE
            rest_sum = self._sum(stored - len(beginning))
        elif self._points_of and is_jpeg:
            rest = self._read(stored - len(beginning))
            rest_sum = folded(word_sum(rest))
            if points := self._points_of((beginning + rest)[: header.size]):
                value = len(self._points)
                self._points += points
        else:
            rest_sum = self._sum(stored - len(beginning))
        self._contents.update(header.name.encode(errors="surrogateescape") + b"\0")
        self._contents.update(struct.pack("<QII", header.size, zlib.crc32(beginning), rest_sum))
        checksum = zlib.crc32(beginning, zlib.crc32(header.raw))
        where = self._start, header.size, value, len(header.raw)
        return Member(*where, code_of(extension), checksum, rest_sum, len(points), header.is_sparse)

    def _sum(self, count: int) -> int:
        self._check_room(count)
        pieces = (self._read(min(count - done, _PIECE_BYTES)) for done in range(0, count, _PIECE_BYTES))
        return folded(sum(map(word_sum, pieces)))

    def _refuse_later_members(self) -> None:
        """Look past the end marker. Zeros in mid-file look like one, and would silently hide all later samples."""
        while self._shard.size - self._offset >= BLOCK:
            if (block := self._read(BLOCK)) != END and is_header(block):
                raise Malformed("more members follow an end marker, as after `cat` or damage; join tars with `tar -A`")

    def _read(self, count: int) -> bytes:
        if self._stop.is_set():
            raise _Stopped
        self._check_room(count)
        data = self._file.read(count)
        if len(data) != count:
            raise Malformed("it shrank while it was read")
        self._offset += count
        return data

    def _check_room(self, count: int) -> None:
        if count > self._shard.size - self._offset:
            raise Malformed(f"it is cut short, at {self._shard.size:,} bytes")


def _whole_number(text: bytes) -> int:
    try:
        value = int(text)
    except ValueError:
        return NO_VALUE
    return value if abs(value) < 2**63 else NO_VALUE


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
