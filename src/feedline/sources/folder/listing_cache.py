"""Keeps the listings of folders for other ranks and later runs. A failure here costs time and nothing else.

A listing's file holds the magic line; the length of the table and a CRC-32 of all that follows (little-endian, 8 and 4
bytes); the table, as JSON, with a row for each folder; and then each folder's packed names.
"""

import contextlib
import hashlib
import json
import os
import struct
import sys
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from feedline.errors import ConfigError
from feedline.sources.folder.scan import Directory, Outdated, Tree, walk
from feedline.util.cache import ABANDONED_AFTER_SECONDS, LISTING_CACHE, LOCK_SUFFIX, cache_limit
from feedline.util.files import atomic_write, building

_SHARE_OF_LIMIT = 16
_MOST_LISTINGS = 256
_MAGIC = b"feedline listing 1\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sQI")


def scan_with_cache(root: str) -> tuple[Tree, str]:
    """Return the tree as it is now, and a note of where its listing is kept or why it is not."""
    try:
        path, limit = _path_for(root), cache_limit() // _SHARE_OF_LIMIT
    except (OSError, ConfigError) as error:
        obstacle = str(error)
    else:
        return _scan_through(root, path, limit)
    return walk(root, {}), f"not kept: {obstacle}"


def _scan_through(root: str, path: Path, limit: int) -> tuple[Tree, str]:
    with contextlib.suppress(Outdated):
        tree = walk(root, _load(path), only_check=True)
        is_kept = tree.listed < len(tree.directories)
        return tree, f"kept in {path}" if is_kept else "not kept: these folders' times would not show a change"
    with building(str(path.with_suffix(LOCK_SUFFIX))) if limit else contextlib.nullcontext():
        known = _load(path)  # Another rank may have just written it.
        tree = walk(root, known)
        stamped = {name: each for name, each in tree.directories.items() if each.stamp is not None}
        try:
            if stamped != known:
                _store(path, stamped, limit)
        except OSError as error:
            return tree, f"not kept: {error}"
    return tree, f"kept in {path}"


def _path_for(root: str) -> Path:
    data, folder = os.path.realpath(root), Path(LISTING_CACHE.path())
    if Path(os.path.realpath(folder)).is_relative_to(data):
        raise OSError("the cache is inside the data folder")
    # The order of names depends on how they are decoded.
    key = hashlib.blake2b(os.fsencode(f"{sys.getfilesystemencoding()}:{data}"), digest_size=16)
    return folder / f"{key.hexdigest()}.listing"


def _load(path: Path) -> dict[str, Directory]:
    known = {}
    with contextlib.suppress(OSError), open(path, "rb") as file:
        known = _decode(file)
        os.utime(path)  # The least recently used listing is the first to be deleted.
    return known


def _store(path: Path, directories: Mapping[str, Directory], limit: int) -> None:
    parts = _encode(directories)
    if (size := sum(map(len, parts))) > limit:
        raise OSError(f"its {size:,} bytes are over 1/{_SHARE_OF_LIMIT} of FEEDLINE_CACHE_BYTES")
    _make_room(path, limit - size)
    with atomic_write(path) as file:  # A file that a crash tears fails its checksum, so it needs no sync.
        file.writelines(parts)


def _make_room(path: Path, room: int) -> None:
    """Leave at most `room` bytes of other listings, and delete what killed builders left behind."""
    others = []
    for file in path.parent.iterdir():
        if (LISTING_CACHE.is_file(file.name) or LISTING_CACHE.is_draft(file.name)) and file != path:
            with contextlib.suppress(OSError):
                status = file.lstat()
                if file.suffix == path.suffix:
                    others.append((status.st_mtime_ns, status.st_size, file))
                elif status.st_mtime < time.time() - ABANDONED_AFTER_SECONDS:
                    file.unlink()
    for count, (_, size, file) in enumerate(sorted(others, reverse=True), 1):
        room -= size
        if room < 0 or count >= _MOST_LISTINGS:
            file.unlink(missing_ok=True)


def _encode(directories: Mapping[str, Directory]) -> list[bytes]:
    """Return the contents of a listing's file, in parts."""
    rows = [[path, d.stamp, d.folders, d.links, len(d.images), len(d.others)] for path, d in directories.items()]
    parts = [json.dumps(rows, separators=(",", ":")).encode()]
    parts += (names for each in directories.values() for names in (each.images, each.others))
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return [_HEADER.pack(_MAGIC, len(parts[0]), checksum), *parts]


def _decode(file: BinaryIO) -> dict[str, Directory]:
    """Read a listing's file. One that is damaged or of another version gives no folders."""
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
