"""The cache directory, in which Feedline keeps what it can always compute again, and the names of its files."""

import contextlib
import math
import os
import re
import time
from dataclasses import dataclass

import platformdirs

from feedline.errors import ConfigError
from feedline.util.files import draft_pattern, remove

DEFAULT_LIMIT = 16 * 10**9
_KEY, _SHORT_KEY = "[0-9a-f]{32}", "[0-9a-f]{16}"
LOCK_SUFFIX = ".lock"
ABANDONED_AFTER_SECONDS = 600  # A draft that is this old has lost its writer.


@dataclass(frozen=True)
class CacheFolder:
    """One kind of cached file. A file whose name does not match is never counted or deleted."""

    name: str
    meaning: str
    files: str  # This is a regular expression for the names of finished files.
    older_drafts: str = "(?!)"  # Earlier releases gave these names to unfinished files.
    subfolders: str | None = None  # If this is set, the files lie one level down, in folders whose names match it.

    def path(self) -> str:
        return os.path.join(cache_directory(), self.name)

    def is_file(self, name: str) -> bool:
        return re.fullmatch(self.files, name) is not None

    def is_subfolder(self, name: str) -> bool:
        return self.subfolders is not None and re.fullmatch(self.subfolders, name) is not None

    def is_draft(self, name: str) -> bool:
        return re.fullmatch(f"{draft_pattern(self.files)}|{self.older_drafts}", name) is not None


_PACK = rf"{_SHORT_KEY}-{_SHORT_KEY}"
SEEK_MERGE_LOCK = "merge.lock"
SEEK_USAGE_FILE = "ledger"  # This file in SEEK_CACHE estimates the bytes that the packs take, once they are many.
SEEK_CACHE = CacheFolder(
    "seek-v1",
    "where decoding can begin in each JPEG",
    rf"{_PACK}\.(?:pack|merged)|{re.escape(SEEK_MERGE_LOCK)}",
    rf"{_PACK}\.pack\.tmp",
    _KEY,
)
LISTING_CACHE = CacheFolder(
    "listings-v1", "the files of image folders", rf"{_KEY}\.(listing|lock)", rf"{_KEY}\.{_SHORT_KEY}\.tmp"
)
SHARD_CACHE = CacheFolder(
    "tars-v1", "the members of tar shards", rf"{_KEY}(-\d+)?\.(pages|lock)|{_KEY}\.shard|{_SHORT_KEY}\.manifest"
)
PARQUET_CACHE = CacheFolder(
    "parquet-v1",
    "footers of Parquet files, and where their images lie",
    rf"{_KEY}\.(footer|places|manifest|numbers|lock)",
)
DECODED_CACHE = CacheFolder("decoded-v1", "decoded row groups of Parquet files", rf"{_KEY}\.(rows|lock)")
DOCUMENT_CACHE = CacheFolder("documents-v1", "where documents begin in token files", rf"{_KEY}\.(npy|lock)")
PACKING_CACHE = CacheFolder("packing-v1", "lengths of samples, and packed rows", rf"{_KEY}\.(lengths|rows|lock)")
REMOTE_CACHE = CacheFolder("objects-v1", "pages of remote shards, up to cache_bytes", rf"{_KEY}-\d+\.page")
REMOTE_USAGE_FILE = "ledger"  # This file in REMOTE_CACHE counts the bytes that the pages take.


def lock_for(path: str) -> str:
    """Name the lock that a process holds while it builds an index's pages. Any other file is its own."""
    stem, suffix = os.path.splitext(path)
    return stem + LOCK_SUFFIX if suffix == ".pages" else path


def cache_directory() -> str:
    """Return `FEEDLINE_CACHE`, or else the platform's cache directory. It may not exist yet."""
    chosen = os.environ.get("FEEDLINE_CACHE") or platformdirs.user_cache_dir("feedline")
    return os.path.abspath(os.path.expanduser(chosen))


def cache_limit() -> int:
    """Return `FEEDLINE_CACHE_BYTES`, or else 16 GB."""
    text = os.environ.get("FEEDLINE_CACHE_BYTES") or str(DEFAULT_LIMIT)
    try:
        return max(int(float(text)), 0)
    except (ValueError, OverflowError):
        raise ConfigError(f"FEEDLINE_CACHE_BYTES={text!r} is not a number of bytes; write it like 16e9") from None


def make_room(kind: CacheFolder, folder: str, room: int, most_files: float = math.inf, seconds: float = 0) -> None:
    """Leave at most `room` bytes of the latest files, and delete what killed builders left behind.

    A file that was used within the last `seconds` stays in any case.
    """
    kept, now = [], time.time()
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                if kind.is_file(entry.name) and not entry.name.endswith(LOCK_SUFFIX):
                    kept.append((status.st_mtime_ns, status.st_size, entry.path))
                elif kind.is_draft(entry.name) and status.st_mtime < now - ABANDONED_AFTER_SECONDS:
                    os.unlink(entry.path)
    for count, (used, size, path) in enumerate(sorted(kept, reverse=True), 1):
        room -= size
        if (room < 0 or count >= most_files) and abs(now - used / 1e9) >= seconds:
            remove(path)
