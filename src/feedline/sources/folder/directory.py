"""Lists one folder, and tells whether an earlier listing of it still holds."""

import contextlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from feedline.errors import ConfigError
from feedline.util.threads import in_order

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")

# What macOS, Linux, Windows and Synology's file servers add without a leading dot.
_SYSTEM_NAMES = frozenset({"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "#recycle"})
_THREADS = 32
_THREAD_NAME = "feedline-scan"
_PATIENCE_SECONDS = 0.005

Item = TypeVar("Item")
Result = TypeVar("Result")
Stamp = tuple[int, ...]


class Directory(NamedTuple):
    """A folder's entries, sorted. Each name in `images` and `others` is followed by a zero byte."""

    stamp: Stamp | None  # changes whenever the entries do; None where that cannot be relied on
    folders: list[str]
    images: bytes
    others: bytes  # hidden images too
    links: dict[str, str]  # what a link leads to can change without a trace in its folder: "folder", "file", "nothing"


def read_directory(path: str, stamp: Stamp | None = None) -> Directory:
    folders: list[str] = []
    files: list[str] = []
    linked: list[str] = []
    try:
        with os.scandir(path) as entries:
            for entry in entries:
                (linked if entry.is_symlink() else folders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise _unlistable(path, error) from error
    links = {}
    for name, target in zip(linked, _targets(path, linked), strict=True):
        (folders if target == "folder" else files).append(name)
        if target != "file" or not has_image_ending(name):  # a linked image is checked when it is read
            links[name] = target
    images: list[str] = []
    others: list[str] = []
    for name in sorted(files):
        (images if has_image_ending(name) and not is_hidden(name) else others).append(name)
    return Directory(stamp, sorted(folders), _packed(images), _packed(others), links)


def links_hold(path: str, directory: Directory) -> bool:
    return _targets(path, list(directory.links)) == list(directory.links.values())


def status_of(path: str) -> os.stat_result:
    """Opening the folder, unlike `stat`, makes an NFS client ask its server, and shows that it may be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return os.fstat(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _unlistable(path, error) from error


def unpacked(names: bytes) -> list[str]:
    return os.fsdecode(names).split("\0")[:-1]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_NAMES


def has_image_ending(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def overlapped(call: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, on threads from when the calls turn out to wait. Calls that do not wait would only fight for the GIL."""
    if threading.current_thread().name.startswith(_THREAD_NAME):  # else each of the threads would start as many again
        return list(map(call, items))
    results: list[Result] = []
    started, cpu_started = time.perf_counter(), time.thread_time()
    for item in items:
        worked = time.thread_time() - cpu_started
        if time.perf_counter() - started > 2 * worked + _PATIENCE_SECONDS:
            break
        results.append(call(item))
    if rest := items[len(results) :]:
        size = 1 + len(rest) // (64 * _THREADS)
        shares = [rest[start : start + size] for start in range(0, len(rest), size)]
        for share in in_order(lambda share: [call(item) for item in share], shares, _THREADS, _THREAD_NAME):
            results += share
    return results


def _targets(path: str, links: Sequence[str]) -> list[str]:
    def target(name: str) -> str:
        with contextlib.suppress(OSError):
            return "folder" if stat.S_ISDIR(os.stat(os.path.join(path, name)).st_mode) else "file"
        return "nothing"

    return overlapped(target, links) if links else []


def _packed(names: Iterable[str]) -> bytes:
    return os.fsencode("\0".join([*names, ""]))


def _unlistable(path: str, error: OSError) -> ConfigError:
    kind = _MissingFolder if isinstance(error, FileNotFoundError) else ConfigError
    return kind(f"Cannot list {path!r}: {error.strerror}; it must be a folder that this process may read.")


class _MissingFolder(ConfigError, FileNotFoundError):
    """Also what torchvision raises, so that a script that catches it keeps working."""
