"""Files on a mounted file system."""

import contextlib
import errno
import glob
import os
import stat
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from feedline.storage.objects import StorageError, StoredObject, changed, is_glob


def find(pattern: str, inside: str) -> list[StoredObject]:
    pattern = os.path.expanduser(pattern)
    if os.path.isdir(pattern):
        pattern = os.path.join(glob.escape(pattern), inside)
    is_name = not is_glob(pattern) or os.path.exists(pattern)
    objects = []
    for path in map(os.path.abspath, [pattern] if is_name else sorted(glob.glob(pattern, recursive=True))):
        if is_name and not os.path.exists(path):
            break
        with _reported("read", path):  # a dead link among the matches must not shrink the dataset in silence
            status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            objects.append(StoredObject(path, status.st_size, str(status.st_mtime_ns), path))
    return objects


def read(file: StoredObject, start: int, stop: int) -> bytes:
    with _reported("read", file.url):
        descriptor = os.open(file.url, os.O_RDONLY)
        try:
            data = os.pread(descriptor, stop - start, start)
            while len(data) < stop - start and (more := os.pread(descriptor, stop - start, start + len(data))):
                data += more[: stop - start - len(data)]
            check(file, os.fstat(descriptor))  # afterwards, so that a write during the read is noticed too
        finally:
            os.close(descriptor)
    return data


@contextlib.contextmanager
def opened(file: StoredObject) -> Iterator[BinaryIO]:
    with contextlib.ExitStack() as stack:
        with _reported("read", file.url):
            stream = stack.enter_context(open(file.url, "rb"))
        check(file, os.fstat(stream.fileno()))
        yield stream
        check(file, os.fstat(stream.fileno()))


def check(file: StoredObject, status: os.stat_result) -> None:
    if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.version):
        raise changed(file, status.st_size, str(status.st_mtime_ns))


def get(path: str) -> bytes | None:
    with _reported("read", path), contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        return file.read()
    return None


def put(path: str, data: bytes) -> None:
    folder, name = os.path.split(os.path.abspath(path))
    draft = os.path.join(folder, f".{name}.{uuid.uuid4().hex}")
    with _reported("write", path):
        os.makedirs(folder, exist_ok=True)
        try:
            with open(draft, "xb") as file:
                file.write(data)
            os.replace(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


@contextlib.contextmanager
def _reported(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "make room, or move the cache with FEEDLINE_CACHE" if is_full else "check the path and its mode"
        raise StorageError(f"Cannot {verb} {path}: {error.strerror or error}; {fix}.") from error
