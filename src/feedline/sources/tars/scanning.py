"""Reads a shard from start to end, checks it, and notes where its samples are."""

import hashlib
import itertools
import shlex
import struct
import sys
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple

from feedline.errors import ConfigError
from feedline.sources.images import IMAGE_ENDINGS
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
    whole_number_in,
    word_sum,
)
from feedline.sources.tars.headers import END, Malformed, TarHeader, is_header, padded, read_header, split_name
from feedline.storage import Storage, StoredObject
from feedline.util.formats import format_of

PointsOf = Callable[[bytes], bytes]  # It is given a JPEG, and returns the seek points to keep for that member.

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
        _refuse_other_formats(shard, file.read(BLOCK))
        file.seek(0)
        scanner = _Scanner(file, shard, points_of, stop or threading.Event())
        try:
            return scanner.run()
        except Malformed as problem:
            raise BadShard(
                f"{shard.url} is not a sound tar: {problem} ({scanner.describe_offset()}); write or copy it again."
            ) from None


def _refuse_other_formats(shard: StoredObject, start: bytes) -> None:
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
    # A tar whose first header is damaged gets the scan's own message.
    if (found := format_of(shard.url, start)) and ".tar" not in found.endings:
        raise BadShard(f"{shard.url} is not a tar but {found}.")
    if shard.url.lower().endswith(IMAGE_ENDINGS):
        raise BadShard(f"{shard.url} is not a tar but an image; read a folder of images with feedline.ImageFolder.")
    if start and b"\0" not in start and not shard.url.endswith(".tar"):  # Every tar header has zero bytes.
        raise BadShard(f"{shard.url} is not a tar but text; leave it out of the pattern, or write its rows as shards.")


class _Scanner:
    def __init__(self, file: BinaryIO, shard: StoredObject, points_of: PointsOf | None, stop: threading.Event) -> None:
        self._file, self._shard, self._points_of, self._stop = file, shard, points_of, stop
        self._offset = self._start = 0
        self._name: str | None = None
        self._is_inside = False
        self._points = bytearray()
        self._contents = hashlib.blake2b(digest_size=16)

    def run(self) -> Scanned:
        members, extensions, sizes, links = list[bytes](), list[str](), list[int](), 0
        runs: dict[str, list[list[int]]] = {}  # Each key has its runs of neighbouring members, by their numbers.
        key, own = None, set[str]()
        while header := self._next_header():
            if (parts := split_name(header.name)) is None or not header.is_file:
                links += parts is not None and header.is_link
                self._sum(padded(header.size))
                continue
            if parts[0] != key:
                key, own = parts[0], set()
                runs.setdefault(key, []).append([])
            if parts[1] in own:
                raise Malformed(f"sample {key!r} has two .{parts[1]} members")
            own.add(parts[1])
            runs[parts[0]][-1].append(len(members))
            extensions.append(sys.intern(parts[1]))
            sizes.append(padded(header.size))
            members.append(self._member(header, parts[1]).pack())
        end = self._offset - BLOCK
        self._refuse_later_members()
        samples = [sample for each in runs.values() for sample in _joined(each, extensions)]
        # In this order, the images of consecutive samples can be fetched in one read.
        samples.sort(key=lambda sample: max(sample, key=sizes.__getitem__))
        bounds = [0, *itertools.accumulate(map(len, samples))]
        pages, page_bytes, table = pack_pages(b"".join(members[at] for each in samples for at in each), bounds)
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
            first_extensions=[extensions[at] for sample in samples[:1] for at in sample],
            extensions=list(dict.fromkeys(extensions))[:_MOST_EXTENSIONS],
            extension_sets=_extension_sets(samples, extensions),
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
            number = whole_number_in(beginning[: header.size]) if stored == BLOCK and not header.is_sparse else None
            value = NO_VALUE if number is None else number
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


def _joined(runs: list[list[int]], extensions: Sequence[str]) -> list[list[int]]:
    """Join a key's runs into one sample. If an extension repeats, the key was used again, and each run is a sample."""
    members = [at for run in runs for at in run]
    return [members] if len({extensions[at] for at in members}) == len(members) else runs


def _extension_sets(samples: list[list[int]], extensions: Sequence[str]) -> list[tuple[list[str], int]]:
    counts, orders = Counter[frozenset[str]](), dict[frozenset[str], list[str]]()
    for sample in samples:
        names = [extensions[at] for at in sample]
        orders.setdefault(each := frozenset(names), names)
        counts[each] += 1
    return [(orders[each], count) for each, count in counts.most_common(_MOST_EXTENSIONS)]
