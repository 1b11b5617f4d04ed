"""Finds, reads and writes files on a mounted file system."""

import contextlib
import errno
import glob
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from feedline.storage.local_prefetch import is_reading_ahead, part_of, take_local
from feedline.storage.objects import StorageError, StoredObject, changed_error, is_glob
from feedline.util.files import atomic_write


def find_files(pattern: str, inside: str) -> list[StoredObject]:
    pattern = os.path.expanduser(pattern)
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), inside)
    is_name = not is_glob(pattern) or os.path.exists(pattern)
    objects = []
    for path in map(os.path.abspath, [pattern] if is_name else sorted(glob.glob(pattern, recursive=True))):
        if is_name and not os.path.exists(path):
            break
        with _reported("read", path):  # A dead link among the matches must not silently shrink the dataset.
            status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            objects.append(StoredObject(path, status.st_size, str(status.st_mtime_ns), path))
    return objects


def read_range(file: StoredObject, start: int, stop: int) -> bytes | memoryview:
    if is_reading_ahead() and (ahead := take_local(file.url, part_of(file, start, stop))) is not None:
        return ahead
    with _reported("read", file.url):
        descriptor = os.open(file.url, os.O_RDONLY)
        try:
            data = os.pread(descriptor, stop - start, start)
            while len(data) < stop - start and (more := os.pread(descriptor, stop - start, start + len(data))):
                data += more[: stop - start - len(data)]
            _check_version(file, os.fstat(descriptor))  # Checking last also notices a write during the read.
        finally:
            os.close(descriptor)
    return data


@contextlib.contextmanager
def open_file(file: StoredObject) -> Iterator[BinaryIO]:
    with contextlib.ExitStack() as stack:
        with _reported("read", file.url):
            stream = stack.enter_context(open(file.url, "rb"))
        _check_version(file, os.fstat(stream.fileno()))
        yield stream
        _check_version(file, os.fstat(stream.fileno()))


def _check_version(file: StoredObject, status: os.stat_result) -> None:
    if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.version):
        raise changed_error(file, status.st_size, str(status.st_mtime_ns))


def read_file(path: str) -> bytes | None:
    with _reported("read", path), contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        return file.read()
    return None


def write_file(path: str, data: bytes) -> None:
    with _reported("write", path):
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        with atomic_write(path) as file:
            file.write(data)


@contextlib.contextmanager
def _reported(verb: str, path: str) -> Iterator[None]:
    """Turn an OSError into a StorageError that names the path and the fix."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "make room, or move the cache with FEEDLINE_CACHE" if is_full else "check the path and its mode"
        raise StorageError(f"Cannot {verb} {path}: {error.strerror or error}; {fix}.") from error
