"""Carries the bytes of batches from workers to the trainer, in shared memory that is used again.

A worker's `Sender` puts each batch in one slot and describes it in a small `Shipment`. The trainer's `SharedBuffers`
turns that into arrays over the same memory. Neither side ever waits: what finds no room is sent as bytes.
"""

import contextlib
import os
import threading
import uuid
import weakref
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.errors import WorkerError
from feedline.runtime.buffers import Buffers, tensor_over
from feedline.runtime.shared_memory import Bytes, SlotClaims, SlotFile

_ALIGNMENT = 64
# Small tensors travel in the message, up to a total. So labels that the trainer keeps do not hold on to a slot.
_SMALLEST_SHARED, _MOST_IN_MESSAGE = 1 << 16, 1 << 18
_MOST_HELD = 8  # The trainer may hold this many batches beyond those under way. It gets copies of any more.
_MOST_KEPT_BY_WORKER = 4  # Once the worker's own code keeps tensors in this many slots, it gets private memory.
_PATIENCE = 32  # Memory that this many batches have not needed goes back to the system.

# All the loaders of a process share one file, so that an idle loader's pages serve the one that is running.
_files: weakref.WeakValueDictionary[int, SlotFile] = weakref.WeakValueDictionary()
_by_name: "weakref.WeakValueDictionary[str, SharedBuffers]" = weakref.WeakValueDictionary()


Place = tuple[int, int] | None  # A piece has a start and a stop in the slot, or must be sent as bytes.


class Shipment(NamedTuple):
    """Says where the pieces of one batch are."""

    slot: int
    ticket: int  # This is 0 if no piece is in a slot.
    places: list[Place]


class SharedBuffers:
    """A loader's side of the transport. Workers inherit it, or get it among the pickled arguments of their process."""

    def __init__(self, batches_under_way: int) -> None:
        self._open(batches_under_way, uuid.uuid4().hex, _own_file())

    def _open(self, batches_under_way: int, name: str, file: SlotFile | None) -> None:
        self._batches_under_way, self.name, self.file = batches_under_way, name, file
        self._leases: list[weakref.ref[Any]] = []
        self._copies = Buffers()
        _by_name.setdefault(name, self)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return SharedBuffers, (self._batches_under_way,)
        return _inherit, (self._batches_under_way, self.name, self.file and DupFd(self.file.descriptor))

    @staticmethod
    def named(name: str) -> "SharedBuffers | None":
        return _by_name.get(name)

    def receive(self, shipment: Shipment) -> list[Bytes | None]:
        """Return the pieces that are in the slot. They stay as they are for as long as anything can reach them."""
        if not shipment.ticket:
            return [None] * len(shipment.places)
        assert self.file is not None
        slot, places = shipment.slot, shipment.places
        memory = self.file.memory(slot, max(place[1] for place in places if place))
        pieces = [place and memory[place[0] : place[1]] for place in places]
        lease = self._lease(self.file, slot)
        pieces = [None if piece is None else self._keep(piece, lease) for piece in pieces]
        if self.file.tickets[slot] != shipment.ticket:
            raise WorkerError("A worker ended before its batch was received; see what it printed.")
        self.file.tickets[slot] = 0
        return pieces

    def _lease(self, file: SlotFile, slot: int) -> Bytes | None:
        self._leases = [lease for lease in self._leases if lease() is not None]
        if len(self._leases) < self._batches_under_way + _MOST_HELD:
            with contextlib.suppress(OSError):  # The process may have no descriptor to spare.
                lease = file.lease(slot)
                self._leases.append(weakref.ref(lease))
                return lease
        return None

    def _keep(self, piece: Bytes, lease: Bytes | None) -> Bytes:
        if lease is not None:
            return np.asarray(_Piece(piece, lease))
        copy: Bytes = self._copies.empty(piece.shape, torch.uint8).numpy()
        copy[:] = piece
        return copy


class _Piece:
    """NumPy keeps this object, and so the lease, for as long as any array or tensor can reach the piece."""

    def __init__(self, memory: Bytes, lease: Bytes | None = None) -> None:
        self.__array_interface__, self._kept = memory.__array_interface__, (memory, lease)


def _own_file() -> SlotFile | None:
    file = _files.get(os.getpid())
    if file is None:
        with contextlib.suppress(OSError):
            file = _files[os.getpid()] = SlotFile.create()
    return file


def _inherit(batches_under_way: int, name: str, descriptor: Any) -> SharedBuffers:
    shared, file = SharedBuffers.__new__(SharedBuffers), None
    if descriptor is not None:
        with contextlib.suppress(OSError):
            file = SlotFile(descriptor.detach())
            os.set_inheritable(file.descriptor, False)
    shared._open(batches_under_way, name, file)
    return shared


class _Lent(NamedTuple):
    """A part of a slot in which the worker has made a tensor."""

    address: int
    start: int
    stop: int
    piece: weakref.ref[_Piece]


class _Slot:
    def __init__(self, number: int, now: int) -> None:
        self.number = number
        self.lent: list[_Lent] = []
        self.used = self.mapped = 0
        self.last_used = self.last_filled = now

    def is_kept(self) -> bool:
        """Tell whether the worker's own code can still reach the slot."""
        return any(each.piece() is not None for each in self.lent)


class Sender:
    """A worker's side of the transport. It belongs to the thread that makes it, though any may call `empty`."""

    def __init__(self, shared: SharedBuffers) -> None:
        self._file, self._claims = shared.file, None
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._claims = SlotClaims(self._file)
        self._slots: list[_Slot] = []
        self._current: _Slot | None = None
        self._sent = 0
        self._private = Buffers()
        self._owner = os.getpid(), threading.get_ident()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Make a tensor for the next batch, where it can be shipped without a copy if there is room."""
        size = torch.Size(shape).numel() * dtype.itemsize
        if size >= _SMALLEST_SHARED and self._may_lend(size):
            with contextlib.suppress(OSError):
                slot, start, memory = self._extend(size)
                piece = _Piece(memory)
                slot.lent.append(_Lent(memory.ctypes.data, start, start + size, weakref.ref(piece)))
                return tensor_over(np.asarray(piece), shape, dtype)
        return self._private.empty(shape, dtype)

    def place(self, pieces: Sequence[Bytes]) -> list[Place]:
        """Put the pieces of a batch in a slot. Those that `empty` made are there already."""
        lent = self._current.lent if self._current else []
        in_slot = {(each.address, each.stop - each.start): each for each in lent if each.piece() is not None}
        places: list[Place] = []
        room_in_message = _MOST_IN_MESSAGE
        for piece in pieces:
            if len(piece) < _SMALLEST_SHARED and len(piece) <= room_in_message:
                room_in_message -= len(piece)
                places.append(None)
            elif found := in_slot.pop((piece.ctypes.data, len(piece)), None):
                places.append((found.start, found.stop))
            else:
                places.append(self.copy(piece))
        return places

    def copy(self, piece: Bytes) -> Place:
        """Copy a piece into the batch's slot, if there is room."""
        try:
            _, start, memory = self._extend(len(piece))
        except OSError:
            return None
        memory[:] = piece
        return start, start + len(piece)

    def still_reachable(self, places: list[Place]) -> dict[int, Bytes]:
        """Find, by their numbers, the pieces in the slot that the worker's code has kept and might read or edit."""
        lent = {(each.start, each.stop): each.piece() for each in (self._current.lent if self._current else ())}
        found = {number: lent.get(place) for number, place in enumerate(places) if place}
        return {number: np.asarray(piece) for number, piece in found.items() if piece is not None}

    def ship(self, places: list[Place]) -> Shipment:
        """Hand the slot over to the trainer."""
        slot, self._current = self._current, None
        self._sent += 1
        if slot is None or not any(places):
            return Shipment(0, 0, places)
        assert self._file is not None
        ticket = self._file.tickets[slot.number] = int.from_bytes(os.urandom(7), "little") + 1
        self._release_spare(self._file, slot)
        return Shipment(slot.number, ticket, places)

    def _may_lend(self, size: int) -> bool:
        if self._owner != (os.getpid(), threading.get_ident()):  # The user's code has started a thread or a process.
            return False
        if (current := self._current) is None:
            return sum(slot.is_kept() for slot in self._slots) < _MOST_KEPT_BY_WORKER
        while current.lent and current.lent[-1].piece() is None:  # That tensor was only a step on the way.
            current.used = current.lent.pop().start
        # Gaps between live tensors are not filled, so a loop that keeps replacing a tensor must not go on here.
        alive = sum(each.stop - each.start for each in current.lent if each.piece() is not None)
        return current.used <= 2 * alive + size

    def _extend(self, size: int) -> tuple[_Slot, int, Bytes]:
        """Take the next `size` bytes of the batch's slot, or raise OSError."""
        if self._file is None or self._claims is None:
            raise OSError("There is no shared memory.")
        slot = self._current = self._current or self._free_slot(self._file, self._claims)
        start = slot.used + -slot.used % _ALIGNMENT
        if start + size > slot.mapped:
            self._file.reserve(slot.number, slot.mapped, start + size)
            slot.mapped = start + size
        slot.used = start + size
        return slot, start, self._file.memory(slot.number, slot.used)[start : slot.used]

    def _free_slot(self, file: SlotFile, claims: SlotClaims) -> _Slot:
        slot = next((slot for slot in self._slots if _is_free(file, slot)), None)
        if slot is None:
            slot = _Slot(claims.claim(), self._sent)
            self._slots.append(slot)
        slot.lent, slot.used, slot.last_used = [], 0, self._sent
        return slot

    def _release_spare(self, file: SlotFile, filled: _Slot) -> None:
        """Free the end of a slot that one large batch stretched, and the slots that were needed only for a while."""
        assert self._claims is not None
        if 2 * filled.used >= file.size(filled.number):
            filled.last_filled = self._sent
        elif self._sent - filled.last_filled > _PATIENCE:
            file.shrink(filled.number, filled.used)
            filled.mapped = filled.used
        for slot in [slot for slot in self._slots if self._sent - slot.last_used > _PATIENCE and _is_free(file, slot)]:
            self._slots.remove(slot)
            self._claims.give_up(slot.number)
        if self._sent % (8 * _PATIENCE) == 0:
            self._claims.free_unclaimed()


def _is_free(file: SlotFile, slot: _Slot) -> bool:
    # The trainer takes its lease before it clears the ticket, so the ticket is read first.
    return not file.tickets[slot.number] and not slot.is_kept() and not file.is_leased(slot.number)
