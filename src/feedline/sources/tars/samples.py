"""Finds a sample's members through the index, reads them, and checks that they are still what was indexed."""

import bisect
import contextlib
import io
import itertools
import tarfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import SampleError
from feedline.image.decoding import MOST_FILE_BYTES, InMemory
from feedline.image.rendering import blaming
from feedline.sampling.permutation import Indices
from feedline.sources.protocol import digest
from feedline.sources.tars.fields import URL, Choice, Fields, decode
from feedline.sources.tars.format import (
    BLOCK,
    CHECKED_BYTES,
    NO_VALUE,
    PAGE_SAMPLES,
    Member,
    folded,
    members_in,
    word_sum,
)
from feedline.sources.tars.headers import END, Malformed, padded, read_header, split_name
from feedline.sources.tars.index import Index, seek_namespace
from feedline.storage import StorageError, StoredObject
from feedline.util.threads import cached_property

LONGEST_GAP = 1 << 14  # Members that are further apart than this are read separately.


class Span(NamedTuple):
    """The bytes of a shard that hold the chosen members of one sample."""

    shard: int
    members: list[Member]  # There is one member for each choice.
    ranges: list[tuple[int, int]]  # These hold the members, in the shard's order. Neighbours share one.
    is_last: bool  # The span of a shard's last sample includes the end marker, which appending would have overwritten.


class MemberName(NamedTuple):
    """Prints as a member's name. The headers are parsed only if someone asks for it."""

    shard: StoredObject
    headers: bytes | memoryview

    @property
    def text(self) -> str:
        with contextlib.suppress(Malformed, IndexError):
            if header := read_header(io.BytesIO(self.headers).read):
                return header.name
        return "?"

    def __str__(self) -> str:
        return f"{self.text} in {self.shard.url}"


class Samples:
    """The samples of all shards, numbered in order."""

    def __init__(self, index: Index) -> None:
        self.index, self.shards = index, index.shards
        self._starts = [0, *itertools.accumulate(summary.samples for summary in index.summaries)]
        self.is_remote = index.has_remote_points or any(shard.is_remote for shard in self.shards)
        self.namespace = seek_namespace(self.shards)
        self._originals: dict[int, bool] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def fingerprint(self) -> str:
        return "tars:" + digest("".join(summary.contents for summary in self.index.summaries))

    def locate(self, sample: int) -> tuple[int, int]:
        """Return a sample's shard, and its number within that shard."""
        shard = bisect.bisect_right(self._starts, sample) - 1
        return shard, sample - self._starts[shard]

    @cached_property
    def starts(self) -> Indices:
        """The first sample of each shard, and then the count of all."""
        return np.array(self._starts, np.int64)

    def prepare(self, samples: Iterable[int]) -> None:
        self.index.prepare((shard, number // PAGE_SAMPLES) for shard, number in map(self.locate, samples))

    def load_pages(self, samples: Iterable[int]) -> None:
        self.index.load((shard, number // PAGE_SAMPLES) for shard, number in map(self.locate, samples))

    def describe(self, sample: int) -> str:
        """Say where a sample is without reading anything, since the storage may be what has stalled."""
        shard, number = self.locate(sample)
        return f"number {number} in {self.shards[shard].url}"

    def span(self, sample: int, choices: Sequence[Choice]) -> Span:
        shard, number = self.locate(sample)
        present = members_in(self.index.page(shard, number // PAGE_SAMPLES), number % PAGE_SAMPLES)
        if not present:
            raise self._changed(shard, f"its index has nothing for sample {number}")
        summary, by_code = self.index.summaries[shard], {}
        for member in present:
            if member.start + member.header_bytes + padded(member.size) > summary.end:
                raise self._changed(shard, f"its index has a member at byte {member.start:,} that ends past its end")
            by_code[member.code] = member
        members = []
        for choice in choices:
            for code in choice.codes:
                if code in by_code:
                    members.append(by_code[code])
                    break
            else:
                if choice.codes:
                    raise self._lacking(shard, present, choice)
        for member in members:
            if member.size > MOST_FILE_BYTES:
                raise SampleError(
                    f"Sample {self.describe(sample)} has a member of {member.size:,} bytes, and the limit is "
                    f"{MOST_FILE_BYTES:,}; split it, or leave it out of fields=."
                )
        if len(members) != len(choices):  # The key and the URL can be had from any member that is read anyway.
            stored, anyone = iter(members), max(members or present[:1], key=lambda member: member.size)
            members = [next(stored) if choice.codes else anyone for choice in choices]
        wanted = {(each.start, each.start + each.header_bytes + padded(each.size)) for each in members}
        if is_last := number == summary.samples - 1:
            wanted.add((summary.end, summary.end + BLOCK))
        ranges = _merged(wanted)
        if len(ranges) > 1 and self.shards[shard].is_remote and self.is_original(shard):
            # A label that lies apart would cost a request of its own, and the server vouches for the index's copy.
            ranges = _without_numbers(ranges, members, choices, summary.end)
        return Span(shard, members, ranges, is_last)

    def read(self, span: Span) -> list[InMemory]:
        """Return the members. One that the ranges leave out is a whole number, and is taken from the index."""
        shard, read = self.shards[span.shard], self.index.storage.read
        pieces = [(start, stop, memoryview(read(shard, start, stop))) for start, stop in span.ranges]
        if span.is_last and pieces[-1][2][-BLOCK:] != END:
            raise self._changed(span.shard, "members were added at its end")
        files = []
        for member in span.members:
            for first, end, piece in pieces:
                if first <= member.start < end:
                    start, stored = member.start - first, piece
                    break
            else:
                files.append(InMemory(MemberName(shard, b""), b"%d" % member.value))
                continue
            data = start + member.header_bytes
            stop = data + padded(member.size)
            split = min(stop, data + CHECKED_BYTES)
            name = MemberName(shard, stored[start:data])
            if zlib.crc32(stored[start:split]) != member.checksum or not (
                self.is_original(span.shard) or folded(word_sum(stored[split:stop])) == member.rest_sum
            ):
                raise self._changed(span.shard, f"the member at byte {member.start:,}, now {name.text!r}, differs")
            contents = _expanded(name, stored[start:stop]) if member.is_sparse else stored[data : data + member.size]
            files.append(InMemory(name, contents))
        return files

    def values(self, span: Span, fields: Fields, read_image: Callable[[InMemory], Any]) -> list[Any]:
        """Read and decode each field. The main image goes to `read_image`."""
        parts = zip(fields.choices, span.members, self.read(span), strict=True)
        return [
            read_image(file) if field == fields.image else _value_of(choice, member, file)
            for field, (choice, member, file) in enumerate(parts)
        ]

    def number(self, span: Span, field: int, choice: Choice) -> int:
        """Return a whole-number field from the index. Its copy is checked whenever the sample is read."""
        member = span.members[field]
        return member.value if member.value != NO_VALUE else int(_value_of(choice, member, self.read(span)[field]))

    def with_points(self, span: Span, field: int, image: InMemory) -> InMemory:
        """Attach the image's seek points, if the index has any."""
        member = span.members[field]
        self.attach_points(image, span.shard, member.value, member.point_bytes)
        return image

    def attach_points(self, image: InMemory, shard: int, offset: int, size: int) -> None:
        if file := self._points_holding(shard, offset, size):
            with contextlib.suppress(StorageError):  # Without seek points, decoding is only slower.
                image.seek_entry = self.index.storage.read(file, offset, offset + size)

    def points_file(self, shard: int, member: Member) -> StoredObject | None:
        return self._points_holding(shard, member.value, member.point_bytes)

    def _points_holding(self, shard: int, offset: int, size: int) -> StoredObject | None:
        file = self.index.points(shard) if size else None
        return file if file and 0 <= offset <= file.size - size else None

    def is_original(self, shard: int) -> bool:
        """Tell whether the shard is the very version that was scanned. A copy has all of its bytes checked."""
        if shard not in self._originals:
            source = self.shards[shard]
            self._originals[shard] = bool(source.version) and source.key == self.index.summaries[shard].scanned
        return self._originals[shard]

    def _lacking(self, shard: int, present: list[Member], choice: Choice) -> Exception:
        source, found = self.shards[shard], []
        for member in present:
            start = member.start + member.header_bytes
            beginning = self.index.storage.read(source, member.start, start + min(padded(member.size), CHECKED_BYTES))
            if zlib.crc32(beginning) != member.checksum:
                return self._changed(shard, f"the member at byte {member.start:,} differs")
            found.append(MemberName(source, beginning).text)
        summary, hint = self.index.summaries[shard], "."
        if summary.links:
            hint = ". If that member is a link, write the shard with tar --dereference --hard-dereference."
        elif summary.is_version_1:
            hint = f". An earlier release's index joins only neighbouring members; {self.index.outdated(shard)}"
        return SampleError(
            f"The sample with {', '.join(found)} in {source.url} has no {choice} member; pass fields= to read other "
            f"members, or give the loader on_error='replace'{hint}"
        )

    def _changed(self, shard: int, how: str) -> StorageError:
        url = self.shards[shard].url
        return StorageError(f"{url} has changed since it was indexed: {how}; {self.index.outdated(shard)}")


def _merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start - merged[-1][1] <= LONGEST_GAP:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


def _without_numbers(
    ranges: list[tuple[int, int]], members: list[Member], choices: Sequence[Choice], end: int
) -> list[tuple[int, int]]:
    """Leave out the ranges that hold only whole numbers which the index has."""
    pairs = zip(members, choices, strict=True)
    needed = [end, *(member.start for member, choice in pairs if not choice.is_number or member.value == NO_VALUE)]
    return [(start, stop) for start, stop in ranges if any(start <= each < stop for each in needed)]


def _value_of(choice: Choice, member: Member, file: InMemory) -> Any:
    """Decode any field but the sample's main image."""
    assert isinstance(file.name, MemberName)
    if not choice.codes:
        return file.name.shard.url if choice.extensions == (URL,) else (split_name(file.name.text) or "?")[0]
    with blaming(file):
        if choice.decoder is not None:
            return choice.decoder(bytes(file.data))
        return decode(choice.extensions[choice.codes.index(member.code)], file)


def _expanded(name: MemberName, stored: memoryview) -> bytes:
    """Return a sparse member's contents, with the zeros that were left out."""
    with blaming(name), tarfile.open(fileobj=io.BytesIO(stored), mode="r:") as archive:
        member = archive.next()
        file = archive.extractfile(member) if member and member.size <= MOST_FILE_BYTES else None
        if file is None:
            raise ValueError(f"it is a sparse file that is over the limit of {MOST_FILE_BYTES:,} bytes; split it")
        return file.read()
