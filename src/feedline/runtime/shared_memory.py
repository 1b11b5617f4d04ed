"""One nameless file of shared memory, divided into slots that each carry one batch at a time.

The file is sparse, so a slot costs only the pages that it has used, and the kernel frees it with its last process.
Two locks on each slot say who can reach it. A worker holds the *claim* for as long as it may write there. The trainer
holds the *lease* while it has the batch. A lock lasts as long as any mapping that was made through its descriptor, so a
lease needs no open descriptor, and a forked process holds its own share of it without having to know.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct
import sys
import weakref
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

SLOTS = 4096
SLOT_BYTES = 1 << 36
_SMALLEST_MAPPING = 1 << 22

# Python has these names only if it was built against recent headers, which many distributions of it were not.
_MFD_CLOEXEC, _F_OFD_GETLK, _F_OFD_SETLK, _MADV_POPULATE_READ, _PUNCH_HOLE = 1, 36, 37, 22, 3
_FLOCK = struct.Struct("hhqqi4x")

_mappings: dict[int, weakref.ref[Any]] = {}  # A weak reference calls back only while it is kept.


class SlotFile:
    """The file as one process sees it. Where it cannot be had, `create` raises OSError."""

    def __init__(self, descriptor: int, is_creator: bool = False) -> None:
        self.descriptor = descriptor
        try:
            table = _map(descriptor, 0, 16 * SLOTS).view(np.int64).reshape(2, SLOTS)
        except OSError:
            os.close(descriptor)
            raise
        # A slot's ticket names the batch that is on its way to the trainer, and is 0 when none is.
        self.tickets, self._sizes = table
        self._mapped: dict[int, Bytes] = {}
        weakref.finalize(self, _close, descriptor, table, os.getpid() if is_creator else None).atexit = False

    @staticmethod
    def create() -> "SlotFile":
        if not is_supported():
            raise OSError("This system has no memfd_create.")
        descriptor = _checked(_libc().memfd_create(b"feedline-batches", _MFD_CLOEXEC))
        try:
            os.ftruncate(descriptor, _start(SLOTS))
            os.posix_fallocate(descriptor, 0, 16 * SLOTS)
        except OSError:
            os.close(descriptor)
            raise
        file = SlotFile(descriptor, is_creator=True)
        # A kernel that only imitates Linux may end a lock with its descriptor, and then held batches would change.
        lease = file.lease(0)
        is_kept = file.is_leased(0)
        del lease
        if not is_kept:
            raise OSError("A mapping does not keep its lock on this system.")
        return file

    def memory(self, slot: int, size: int) -> Bytes:
        """Return a mapping of at least the slot's first `size` bytes. An earlier mapping lasts while it is in use."""
        mapped = self._mapped.get(slot)
        if mapped is None or len(mapped) < size:
            length = max(_SMALLEST_MAPPING, 1 << (size - 1).bit_length())
            mapped = self._mapped[slot] = _map(self.descriptor, _start(slot), length)
        return mapped

    def lease(self, slot: int) -> Bytes:
        """Keep workers out of the slot for as long as the result exists, here or in a process forked from here."""
        own = _reopen(self.descriptor)
        try:
            _lock(own, fcntl.F_RDLCK, SLOTS + slot)
            return _map(own, 0, mmap.PAGESIZE)
        finally:
            os.close(own)

    def is_leased(self, slot: int) -> bool:
        return _is_locked(self.descriptor, SLOTS + slot)

    def reserve(self, slot: int, start: int, stop: int) -> None:
        """Get pages for a part of a claimed slot. A lack of memory is then an OSError, and not a SIGBUS later."""
        if stop > SLOT_BYTES:
            raise OSError(f"A slot cannot hold {stop} bytes.")
        if stop > (size := self.size(slot)):
            os.posix_fallocate(self.descriptor, _start(slot) + size, stop - size)
            self._sizes[slot] = stop
        # One call maps the pages several times faster than a fault for each. Older kernels refuse it, harmlessly.
        start -= start % mmap.PAGESIZE
        _libc().madvise(self.memory(slot, stop).ctypes.data + start, stop - start, _MADV_POPULATE_READ)

    def size(self, slot: int) -> int:
        return int(self._sizes[slot])

    def slots_with_pages(self) -> list[int]:
        return [int(slot) for slot in np.flatnonzero(self._sizes)]

    def shrink(self, slot: int, size: int) -> None:
        """Give the system back all but the first `size` bytes of a claimed slot that nobody can reach."""
        _punch(self.descriptor, slot, size)
        self._sizes[slot] = size


class SlotClaims:
    """One worker's claims. They end with its process, and the next worker then finds the pages ready."""

    def __init__(self, file: SlotFile) -> None:
        self._file, self._descriptor = file, _reopen(file.descriptor)
        self._claimed: set[int] = set()
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def claim(self) -> int:
        """Claim the first slot that is free, or raise OSError."""
        for slot in range(SLOTS):
            if slot not in self._claimed and _try_claim(self._descriptor, slot, self._file.tickets):
                self._claimed.add(slot)
                return slot
        raise OSError("Every slot is in use.")

    def free_unclaimed(self) -> None:
        """Free the pages that workers of earlier epochs, or of other loaders, have left."""
        for slot in self._file.slots_with_pages():
            if slot not in self._claimed and _try_claim(self._descriptor, slot, self._file.tickets):
                self.give_up(slot)

    def give_up(self, slot: int) -> None:
        self._file.shrink(slot, 0)
        self._claimed.discard(slot)
        _lock(self._descriptor, fcntl.F_UNLCK, slot)


def is_supported() -> bool:
    return sys.platform == "linux" and sys.maxsize > 2**32 and hasattr(_libc(), "memfd_create")


def _try_claim(descriptor: int, slot: int, tickets: NDArray[np.int64]) -> bool:
    try:
        _lock(descriptor, fcntl.F_WRLCK, slot)
    except (BlockingIOError, PermissionError):
        return False
    # A ticket here was left by a worker that has ended. It is voided before the lease is tested, and the trainer
    # leases before it reads the ticket, so one of the two always notices the other.
    tickets[slot] = 0
    if _is_locked(descriptor, SLOTS + slot):
        _lock(descriptor, fcntl.F_UNLCK, slot)
        return False
    return True


def _close(descriptor: int, table: NDArray[np.int64], creator: int | None) -> None:
    """Free the idle slots too, since one batch that is still held would keep the whole file."""
    with contextlib.suppress(OSError):
        if creator == os.getpid():
            own = _reopen(descriptor)
            try:
                for slot in np.flatnonzero(table[1]).tolist():
                    if _try_claim(own, slot, table[0]):
                        _punch(own, slot, 0)
                        table[1, slot] = 0
            finally:
                os.close(own)
    os.close(descriptor)


def _start(slot: int) -> int:
    return (slot + 1) * SLOT_BYTES  # The table of tickets and sizes comes first.


def _punch(descriptor: int, slot: int, kept: int) -> None:
    _libc().fallocate(descriptor, _PUNCH_HOLE, _start(slot) + kept, SLOT_BYTES - kept)


def _reopen(descriptor: int) -> int:
    """Open the file anew. A duplicated or inherited descriptor would share its locks with the original."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)


def _lock(descriptor: int, kind: int, byte: int) -> None:
    fcntl.fcntl(descriptor, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))


def _is_locked(descriptor: int, byte: int) -> bool:
    answer = fcntl.fcntl(descriptor, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


class _Mapping:
    """NumPy keeps this object for as long as any array can reach the memory that it describes."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}


def _map(descriptor: int, offset: int, size: int) -> Bytes:
    """Map a part of the file. Python's mmap would keep a descriptor open for each mapping."""
    libc = _libc()
    address = _checked(libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset))
    mapping = _Mapping(address, size)
    # The callback runs no Python code, in which a Ctrl-C would be raised and then lost.
    steps = zip(map(_mappings.pop, [address]), map(libc.munmap, [address], [size]), strict=True)
    _mappings[address] = weakref.ref(mapping, partial(next, steps))
    return np.asarray(mapping)


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number, offset = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64
    libc.mmap.argtypes, libc.mmap.restype = (address, size, number, number, number, offset), ctypes.c_ssize_t
    libc.munmap.argtypes = address, size
    libc.madvise.argtypes = address, size, number
    libc.fallocate.argtypes = number, number, offset, offset
    return libc
