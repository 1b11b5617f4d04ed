"""The stored form of a tree's listing.

The magic line; the length of the table and a CRC-32 of all that follows (little-endian, 8 and 4 bytes); the table, as
JSON, with a row for each folder; then each folder's packed names.
"""

import json
import os
import struct
import zlib
from collections.abc import Mapping
from typing import BinaryIO

from feedline.sources.folder.directory import Directory

_MAGIC = b"feedline listing 1\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sQI")


def encode(directories: Mapping[str, Directory]) -> list[bytes]:
    """The file, in parts."""
    rows = [[path, d.stamp, d.folders, d.links, len(d.images), len(d.others)] for path, d in directories.items()]
    parts = [json.dumps(rows, separators=(",", ":")).encode()]
    parts += (names for each in directories.values() for names in (each.images, each.others))
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return [_HEADER.pack(_MAGIC, len(parts[0]), checksum), *parts]


def decode(file: BinaryIO) -> dict[str, Directory]:
    """Nothing, if the file is damaged or of another version."""
    left, checksum = os.fstat(file.fileno()).st_size - _HEADER.size, 0

    def take(length: int) -> bytes:
        nonlocal left, checksum
        if not 0 <= length <= left:
            raise ValueError(length)
        data = file.read(length)
        left, checksum = left - len(data), zlib.crc32(data, checksum)
        return data

    try:
        magic, table_length, expected = _HEADER.unpack(file.read(_HEADER.size))
        if magic != _MAGIC:
            return {}
        directories = {
            path: Directory(tuple(stamp), folders, take(images), take(others), links)
            for path, stamp, folders, links, images, others in json.loads(take(table_length))
        }
    except (struct.error, ValueError, TypeError, RecursionError):
        return {}
    return directories if (left, checksum) == (0, expected) else {}
