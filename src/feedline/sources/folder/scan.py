"""Walks a tree of folders, listing only those that have changed since they were last seen."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from feedline.sources.folder.directory import (
    Directory,
    Stamp,
    is_hidden,
    links_hold,
    overlapped,
    read_directory,
    status_of,
)

_TICK_SECONDS = 0.025  # longer than a step of the clock that stamps files: 10 ms on Linux, 16 ms on Windows
_SETTLED_SECONDS = 60  # for stamps in whole seconds; it leaves room for a file server whose clock is behind
_MOUNTS = "/proc/self/mountinfo"
# These may change a folder's entries and leave its times alone. Object stores are mounted through FUSE.
_UNSTAMPED = ("fuse", "vfat", "exfat", "msdos")

_Identity = tuple[int, int]  # device and inode


class Tree(NamedTuple):
    directories: dict[str, Directory]  # by path below the root, which is "", in torchvision's order
    loops: list[str]  # links back to a folder above
    listed: int  # how many of the folders had to be listed


class Outdated(Exception):
    """Some folder must be listed, and the result is worth sharing."""


def class_folders(root: str) -> tuple[list[str], list[str]]:
    """The sorted names of the class folders, and of the hidden folders beside them."""
    names = read_directory(root).folders
    return [name for name in names if not is_hidden(name)], [name for name in names if is_hidden(name)]


def walk(root: str, known: Mapping[str, Directory], *, only_check: bool = False) -> Tree:
    """Every folder that is not hidden. With `only_check`, raises `Outdated` rather than add to what is known."""
    found: dict[str, Directory] = {}
    loops, listed, unstamped = [], 0, _unstamped_devices()
    level: dict[str, tuple[_Identity, ...]] = {"": _above(root)}  # each folder, and those above it

    def located(path: str) -> str:
        return os.path.join(root, path) if path else root

    def look(path: str) -> tuple[_Identity, Stamp | None, bool]:
        status = status_of(located(path))
        stamp = None if status.st_dev in unstamped else _stamp(status)
        holds = stamp is not None and path in known and known[path].stamp == stamp
        return (status.st_dev, status.st_ino), stamp, holds and links_hold(located(path), known[path])

    while level:
        lineages, changed = {}, []
        for path, (identity, stamp, holds) in zip(level, overlapped(look, list(level)), strict=True):
            if path and identity in level[path]:
                loops.append(path)
                continue
            lineages[path] = (*level[path], identity)
            if holds:
                found[path] = known[path]
            else:
                changed.append((path, stamp))
        if any(stamp for _, stamp in changed):
            if only_check:
                raise Outdated
            # Once the clock has moved on, a change that the listing misses cannot get the stamp that was just read.
            time.sleep(_TICK_SECONDS)
        found.update(overlapped(lambda each: (each[0], read_directory(located(each[0]), each[1])), changed))
        listed += len(changed)
        level = {
            os.path.join(path, name): lineage
            for path, lineage in lineages.items()
            for name in found[path].folders
            if not is_hidden(name)
        }
    in_order = sorted(found, key=lambda path: (path.partition(os.sep)[0], path))
    return Tree({path: found[path] for path in in_order}, loops, listed)


def _above(root: str) -> tuple[_Identity, ...]:
    """A link to one of these is a loop too, and would bring in the other splits on its way round."""
    identities = []
    for folder in Path(os.path.realpath(root)).parents:
        with contextlib.suppress(OSError):
            status = folder.stat()
            identities.append((status.st_dev, status.st_ino))
    return tuple(identities)


def _stamp(status: os.stat_result) -> Stamp | None:
    """The change time is part of it, since tools such as rsync and tar set the modification time back."""
    latest = max(status.st_mtime_ns, status.st_ctime_ns)
    if status.st_ctime_ns % 10**9 == 0 and not 0 < latest / 1e9 < time.time() - _SETTLED_SECONDS:
        return None  # the clock's next step is too far off to wait for, or the file system keeps no times
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_nlink


def _unstamped_devices() -> set[int]:
    devices = set()
    with contextlib.suppress(OSError), open(_MOUNTS, errors="replace") as mounts:
        for line in mounts:
            if line.partition(" - ")[2].startswith(_UNSTAMPED):
                major, minor = line.split()[2].split(":")
                devices.add(os.makedev(int(major), int(minor)))
    return devices
