"""Finds where the images of an uncompressed column lie in their file.

pyarrow decodes each value, and the value is then looked for among the bytes that pyarrow has read. No page is parsed
here, and any place that holds a value's bytes is a right one.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.sampling.permutation import Indices

NO_BYTES = -1  # This is the offset of a row whose image is null.
_CHECKED_BYTES = 2048
_KEPT_BYTES = 1 << 23
_LENGTH_BYTES = 4  # In the plain encoding, each value follows its length.

ReadValues = Callable[[Callable[[int, bytes], None]], Iterator[Any]]


def checksum_of(image: Any) -> int:
    """The file's version vouches for the rest, so only the beginning of an image is checked when it is read."""
    return zlib.crc32(image[:_CHECKED_BYTES])


def may_lie_whole(chunk: Any) -> bool:
    """Go by the sizes: a writer may store pages raw in spite of a codec, and pyarrow aborts on a damaged codec."""
    return bool(chunk.total_compressed_size == chunk.total_uncompressed_size)


def find_places(chunk: Any, read_values: ReadValues) -> Indices | None:
    """Return each row's offset, length and checksum, or None if some value does not lie whole in the chunk."""
    finder, places = _Finder(chunk.data_page_offset if chunk.has_dictionary_page else 0), []
    for values in read_values(finder.add):
        for value in values:
            if not value.is_valid:
                places.append((NO_BYTES, 0, 0))
                continue
            image = memoryview(value.as_buffer()).cast("B")
            if (offset := finder.find(image)) is None:
                return None
            places.append((offset, len(image), checksum_of(image)))
    return np.array(places, np.int64).reshape(-1, 3)


class _Finder:
    """Holds the bytes that were read and are not yet passed. Any dictionary page ends at `data_at`."""

    def __init__(self, data_at: int) -> None:
        self._data_at = data_at
        self._bytes, self._first, self._cursor = bytearray(), 0, 0
        self._in_dictionary: dict[bytes, int] = {}

    def add(self, offset: int, data: bytes) -> None:
        if offset != self._first + len(self._bytes):
            self._bytes, self._first, self._cursor = bytearray(), offset, 0
        elif self._cursor > _KEPT_BYTES and self._first + self._cursor > self._data_at:
            del self._bytes[: self._cursor]
            self._first, self._cursor = self._first + self._cursor, 0
        self._bytes += data

    def find(self, image: memoryview) -> int | None:
        name = hashlib.sha256(image).digest() if self._data_at else b""
        if name in self._in_dictionary:
            return self._in_dictionary[name]
        at = self._cursor + _LENGTH_BYTES
        if not self._bytes.startswith(image, at):
            at = self._bytes.find(image, self._cursor)
        if at >= 0:
            self._cursor = at + len(image)
        elif (at := self._bytes.find(image)) < 0:  # A dictionary need not be in the order of the rows.
            return None
        if self._first + at < self._data_at:
            self._in_dictionary[name] = self._first + at
        return self._first + at
