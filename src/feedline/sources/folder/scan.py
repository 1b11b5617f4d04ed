"""Walks a tree of folders, and lists only those that have changed since they were last seen."""

import contextlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from feedline.errors import ConfigError
from feedline.sources.images import IMAGE_ENDINGS
from feedline.storage.objects import is_url, shown
from feedline.util.threads import in_order

# macOS, Linux, Windows and Synology's file servers add these folders, whose names lack a leading dot.
_SYSTEM_NAMES = frozenset({"__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "#recycle"})
_THREADS = 32
_THREAD_NAME = "feedline-scan"
_PATIENCE_SECONDS = 0.005  # Calls go to threads once their waiting exceeds their work by this much.
# This is longer than a step of the clock that stamps files, which is 10 ms on Linux and 16 ms on Windows.
_TICK_SECONDS = 0.025
# A stamp in whole seconds is trusted at this age, which leaves room for a file server whose clock is behind.
_SETTLED_SECONDS = 60
_MOUNTS = "/proc/self/mountinfo"
# These file systems may change a folder's entries and leave its times alone. Object stores are mounted with FUSE.
_UNSTAMPED = ("fuse", "vfat", "exfat", "msdos")

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Stamp = tuple[int, ...]
_Identity = tuple[int, int]  # A folder is identified by its device and inode.


class Directory(NamedTuple):
    """A folder's entries, sorted. Each name in `images` and `others` is followed by a zero byte."""

    stamp: Stamp | None  # The stamp changes whenever the entries do. It is None where that cannot be relied on.
    folders: list[str]
    images: bytes
    others: bytes  # Hidden images are among these.
    # Each link leads to a "folder", a "file" or "nothing". That can change without a trace in the link's folder.
    links: dict[str, str]


class Tree(NamedTuple):
    directories: dict[str, Directory]  # The keys are paths below the root, whose own is "", in torchvision's order.
    loops: list[str]  # These links lead back to a folder above.
    listed: int  # This many of the folders had to be listed.


class Outdated(Exception):
    """Some folder must be listed, and the result is worth sharing."""


def class_folders(root: str) -> tuple[list[str], list[str]]:
    """Return the sorted names of the class folders, and those of the hidden folders beside them."""
    names = read_directory(root).folders
    return [name for name in names if not is_hidden(name)], [name for name in names if is_hidden(name)]


def walk(root: str, known: Mapping[str, Directory], *, only_check: bool = False) -> Tree:
    """Find every folder that is not hidden. With `only_check`, raise `Outdated` rather than add to `known`."""
    found: dict[str, Directory] = {}
    loops, listed, unstamped = [], 0, _unstamped_devices()
    # This maps each folder of one depth to the folders above it.
    level: dict[str, tuple[_Identity, ...]] = {"": _above(root)}

    def located(path: str) -> str:
        return os.path.join(root, path) if path else root

    def look(path: str) -> tuple[_Identity, Stamp | None, bool]:
        status = status_of(located(path))
        stamp = None if status.st_dev in unstamped else _stamp(status)
        is_unchanged = stamp is not None and path in known and known[path].stamp == stamp
        return (status.st_dev, status.st_ino), stamp, is_unchanged and _links_are_unchanged(located(path), known[path])

    while level:
        ancestries, changed = {}, []
        for path, (identity, stamp, is_unchanged) in zip(level, _overlapped(look, list(level)), strict=True):
            if path and identity in level[path]:
                loops.append(path)
                continue
            ancestries[path] = (*level[path], identity)
            if is_unchanged:
                found[path] = known[path]
            else:
                changed.append((path, stamp))
        if any(stamp for _, stamp in changed):
            if only_check:
                raise Outdated
            # Once the clock has moved on, a change that the listing misses cannot get the stamp that was just read.
            time.sleep(_TICK_SECONDS)
        found.update(_overlapped(lambda each: (each[0], read_directory(located(each[0]), each[1])), changed))
        listed += len(changed)
        level = {
            os.path.join(path, name): ancestry
            for path, ancestry in ancestries.items()
            for name in found[path].folders
            if not is_hidden(name)
        }
    paths = sorted(found, key=lambda path: (path.partition(os.sep)[0], path))
    return Tree({path: found[path] for path in paths}, loops, listed)


def _above(root: str) -> tuple[_Identity, ...]:
    """Identify the folders above the root. A link to one is a loop too, and would bring in the other splits."""
    identities = []
    for folder in Path(os.path.realpath(root)).parents:
        with contextlib.suppress(OSError):
            status = folder.stat()
            identities.append((status.st_dev, status.st_ino))
    return tuple(identities)


def _stamp(status: os.stat_result) -> Stamp | None:
    """Make a folder's stamp. It has the change time, since rsync and tar set the modification time back."""
    latest = max(status.st_mtime_ns, status.st_ctime_ns)
    if status.st_ctime_ns % 10**9 == 0 and not 0 < latest / 1e9 < time.time() - _SETTLED_SECONDS:
        return None  # The clock's next step is too far off to wait for, or the file system keeps no times.
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_nlink


def _unstamped_devices() -> set[int]:
    devices = set()
    with contextlib.suppress(OSError), open(_MOUNTS, errors="replace") as mounts:
        for line in mounts:
            if line.partition(" - ")[2].startswith(_UNSTAMPED):
                major, minor = line.split()[2].split(":")
                devices.add(os.makedev(int(major), int(minor)))
    return devices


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
        if target != "file" or not has_image_ending(name):  # A linked image is checked when it is read.
            links[name] = target
    images: list[str] = []
    others: list[str] = []
    for name in sorted(files):
        (images if has_image_ending(name) and not is_hidden(name) else others).append(name)
    return Directory(stamp, sorted(folders), _packed(images), _packed(others), links)


def _links_are_unchanged(path: str, directory: Directory) -> bool:
    return _targets(path, list(directory.links)) == list(directory.links.values())


def status_of(path: str) -> os.stat_result:
    """Open a folder for its status. Unlike `stat`, that makes an NFS client ask its server, and tests access."""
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


def _overlapped(call: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """Map `call` over the items, and move to threads once the calls turn out to wait for storage.

    Calls that do not wait would only fight for the GIL on threads.
    """
    # Otherwise each of the threads would start as many again.
    if threading.current_thread().name.startswith(_THREAD_NAME):
        return list(map(call, items))
    results: list[_Result] = []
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

    return _overlapped(target, links) if links else []


def _packed(names: Iterable[str]) -> bytes:
    return os.fsencode("\0".join([*names, ""]))


def _unlistable(path: str, error: OSError) -> ConfigError:
    kind = _MissingFolder if isinstance(error, FileNotFoundError) else ConfigError
    if is_url(path):
        return kind(f"{shown(path)!r} is a URL, not a folder; copy or mount it, or read shards with feedline.Tars.")
    return kind(f"Cannot list {path!r}: {error.strerror}; it must be a folder that this process may read.")


class _MissingFolder(ConfigError, FileNotFoundError):
    """This is also what torchvision raises, so that a script that catches it keeps working."""
