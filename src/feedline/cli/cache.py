"""`feedline cache` counts the cached files, and deletes them in a way that is safe while jobs are using them."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.filesize import decimal

from feedline.cli.output import counted, say, titled
from feedline.util import cache
from feedline.util.files import locked

KINDS = {
    "seek": cache.SEEK_CACHE,
    "listings": cache.LISTING_CACHE,
    "shards": cache.SHARD_CACHE,
    "parquet": cache.PARQUET_CACHE,
    "decoded": cache.DECODED_CACHE,
    "packing": cache.PACKING_CACHE,
    "remote": cache.REMOTE_CACHE,
}
_LOCK_SECONDS = 5.0


@dataclass
class _CacheUsage:
    files: int = 0  # These files are still there.
    bytes: int = 0
    deleted_files: int = 0
    deleted_bytes: int = 0
    problems: list[str] = field(default_factory=list)  # Only the first is kept, since the others are much the same.

    @contextlib.contextmanager
    def noting_failure(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self.problems = self.problems or [f"Cannot {verb} {path}: {error.strerror}; check its owner and mode."]


def cache_report(names: Collection[str], clear: bool) -> dict[str, Any]:
    """Count or clear the named kinds, and return the report that `--json` prints."""
    kinds = {name: vars(_usage_of(kind, clear)) for name, kind in KINDS.items() if name in names}
    return {"version": 1, "path": cache.cache_directory(), "kinds": kinds}


def show_cache(report: dict[str, Any], cleared: bool) -> None:
    say(report["path"], "bold")
    for name, usage in report["kinds"].items():
        files, size = (usage["deleted_files"], usage["deleted_bytes"]) if cleared else (usage["files"], usage["bytes"])
        titled(name, [f"{decimal(size):>10} {counted(files, 'file'):>13}  {KINDS[name].meaning}"])
    usages = report["kinds"].values()
    files, size, deleted = (sum(usage[key] for usage in usages) for key in ("files", "bytes", "deleted_bytes"))
    if cleared:
        left = f" {counted(files, 'file')} ({decimal(size)}) in use or protected, and kept." if files else ""
        say(f"Deleted {decimal(deleted)}.{left}")
    else:
        say(f"{decimal(size)} in all." + (" --clear deletes them." if files else ""))


def _usage_of(kind: cache.CacheFolder, clear: bool) -> _CacheUsage:
    usage = _CacheUsage()
    for entry in _files_of(kind, usage):
        is_draft = kind.is_draft(entry.name)
        if entry.is_file(follow_symlinks=False) and (is_draft or kind.is_file(entry.name)):
            with usage.noting_failure("look at", entry.path):
                status, is_gone = entry.stat(follow_symlinks=False), False
                # A draft's writer would fail if it went, so it goes only once it has been abandoned.
                if clear and (not is_draft or status.st_mtime < time.time() - cache.ABANDONED_AFTER_SECONDS):
                    with usage.noting_failure("delete", entry.path):
                        is_gone = _delete(entry.path)
                if is_gone:
                    usage.deleted_files += 1
                    usage.deleted_bytes += status.st_size
                else:
                    usage.files += 1
                    usage.bytes += status.st_size
    if usage.deleted_files and kind is cache.REMOTE_CACHE:
        _forget_usage(os.path.join(kind.path(), cache.REMOTE_USAGE_FILE))
    return usage


def _files_of(kind: cache.CacheFolder, usage: _CacheUsage) -> Iterator[os.DirEntry[str]]:
    """Yield what lies where this kind keeps its files. Links are never followed."""
    for entry in _entries(kind.path(), usage):
        if kind.subfolders is None:
            yield entry
        elif kind.is_subfolder(entry.name) and entry.is_dir(follow_symlinks=False):
            deleted = usage.deleted_files
            yield from _entries(entry.path, usage)
            if usage.deleted_files > deleted:
                with contextlib.suppress(OSError):  # The folder may not be empty.
                    os.rmdir(entry.path)


def _entries(folder: str, usage: _CacheUsage) -> list[os.DirEntry[str]]:
    """Put the locks last, so that they are deleted after the files that they guard."""
    with usage.noting_failure("list", folder), os.scandir(folder) as listed:
        return sorted(listed, key=lambda entry: entry.name.endswith(cache.LOCK_SUFFIX))
    return []


def _delete(path: str) -> bool:
    """Delete a file unless a job has it locked. A reader that has it open or mapped keeps it until it lets go."""
    with contextlib.ExitStack() as stack:
        # A job that is rebuilding a shard's pages expects to find them for as long as it holds the shard's lock.
        with contextlib.suppress(OSError):
            descriptor = os.open(cache.lock_for(path), os.O_RDWR | os.O_NOFOLLOW)  # NFS locks only writable files.
            stack.callback(os.close, descriptor)
            if not stack.enter_context(locked(descriptor, 0)):
                return False
        os.unlink(path)
    return True


def _forget_usage(path: str) -> None:
    """Make running jobs count the pages again. Otherwise they would take the cache for full, for up to an hour."""
    with (
        contextlib.suppress(OSError),
        open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file,
        locked(file.fileno(), _LOCK_SECONDS) as is_held,
    ):
        if is_held:
            file.truncate()
