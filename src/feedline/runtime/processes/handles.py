"""Gives a forked worker its own position in each open file.

After a fork all processes share one position, so a dataset that seeks and reads would get other samples' bytes.
"""

import contextlib
import fcntl
import io
import itertools
import os
import stat
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.runtime.structure import attributes

_DESCRIPTORS = "/proc/self/fd"
_SEARCH_DEPTH, _SEARCH_WIDTH = 5, 64


def read_offsets(dataset: Any) -> dict[int, int]:
    """The position in each file that a worker may read. Others, such as logs, must keep sharing theirs."""
    held = set(_held_descriptors(dataset, _SEARCH_DEPTH, set()))
    offsets = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with contextlib.suppress(OSError):
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            is_for_reading = access == os.O_RDONLY or (access == os.O_RDWR and descriptor in held)
            if descriptor > 2 and is_for_reading and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def reopen(offsets: Mapping[int, int]) -> None:
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):
            # Another thread may have closed the file before the fork, and its number gone to something else.
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                own = os.open(f"{_DESCRIPTORS}/{descriptor}", flags)
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
                os.close(own)


def _held_descriptors(value: Any, depth: int, seen: set[int]) -> Iterator[int]:
    if isinstance(value, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            yield value.fileno()
    elif depth and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, list | tuple):
            parts = itertools.islice(value, _SEARCH_WIDTH)
        else:
            parts = itertools.islice((value if isinstance(value, dict) else attributes(value)).values(), _SEARCH_WIDTH)
        for part in parts:
            yield from _held_descriptors(part, depth - 1, seen)
