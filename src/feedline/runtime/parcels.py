"""Sends a batch through torch's own queue, with the memory of its tensors in shared buffers.

The batch is pickled as torch would pickle it, apart from the storages. So types, strides and aliasing are the same.
"""

import io
import pickle
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.errors import WorkerError
from feedline.runtime.buffers import storage_over
from feedline.runtime.shared_buffers import Sender, SharedBuffers, Shipment
from feedline.runtime.shared_memory import Bytes, is_supported
from feedline.util.torch_internals import free_shared_memory, stack_in_workers_with

_ALIGNMENT = 64
_LARGEST_SENT_WHOLE = 1 << 14
_SMALLEST_LEFT_TO_TORCH = 1 << 20
# Packing only slows down batches without tensors. After this many in a row, only one in as many is packed, as a check.
_CHECK_EVERY = 16


class BatchPacker:
    """Packs the batches of one of torch's workers. Once it exists, `default_collate` there stacks in shared memory."""

    def __init__(self, shared: SharedBuffers) -> None:
        self._name, self._sender = shared.name, Sender(shared)
        self.empty = self._sender.empty  # A tensor from here is shipped without a copy.
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._without_tensors = 0
        if is_supported():
            stack_in_workers_with(self._storage)

    def pack(self, batch: Any) -> Any:
        """Return an object that unpickles as `batch` in the trainer's process, once."""
        if not is_supported():
            return batch  # On such a system torch's own shared memory is faster than a pipe.
        if self._without_tensors > _CHECK_EVERY and self._without_tensors % _CHECK_EVERY:
            self._without_tensors += 1
            self._sender.ship([])
            return batch
        stream = io.BytesIO()
        pickler = _StoragePickler(stream)
        pickler.dump(batch)
        self._without_tensors = 0 if pickler.count else self._without_tensors + 1
        pieces: list[Bytes | torch.UntypedStorage] = []
        references: list[tuple[int, int]] = [(0, 0)] * pickler.count
        for storage, uses in pickler.uses.items():
            spans = _spans_to_send(storage.nbytes(), uses)
            if self._is_better_left_to_torch(storage, uses, spans):
                spans = [(0, storage.nbytes(), uses)]
                pieces.append(storage)
            else:
                memory = _bytes_of(storage)
                pieces += [memory[start:stop] for start, stop, _ in spans]
            for number, (start, _, within) in enumerate(spans, len(pieces) - len(spans)):
                for use in within:
                    references[use.number] = number, start
        places = self._sender.place([piece if isinstance(piece, np.ndarray) else _NOTHING for piece in pieces])
        loose = [
            None if place else bytearray(piece.data) if isinstance(piece, np.ndarray) else piece
            for piece, place in zip(pieces, places, strict=True)
        ]
        return _Parcel((self._name, stream.getvalue(), references, tuple(self._sender.ship(places)), loose))

    def _storage(self, size: int) -> torch.UntypedStorage:
        return self._sender.empty((size,), torch.uint8).untyped_storage() if size else _no_storage()

    def _is_better_left_to_torch(self, storage: torch.UntypedStorage, uses: list["_Use"], spans: list["_Span"]) -> bool:
        """torch shares a storage once and for all, which is best if batches keep taking a thin slice across it."""
        sent = sum(stop - start for start, stop, _ in spans)
        if sent < max(_SMALLEST_LEFT_TO_TORCH, 16 * sum(use.needed for use in uses)):
            return False
        was_seen = storage in self._seen
        self._seen.add(storage)
        return was_seen and storage.nbytes() < free_shared_memory() // 2


_NOTHING: Bytes = np.empty(0, np.uint8)


class _Use(NamedTuple):
    """One mention of a storage in a pickle. It can reach the bytes from `start` to `stop`, and needs some of them."""

    start: int
    stop: int
    needed: int
    number: int


_Span = tuple[int, int, list[_Use]]


def _spans_to_send(size: int, uses: list[_Use]) -> list[_Span]:
    """Send a storage whole, unless the batch has only small parts of it, such as rows of the dataset's own tensor."""
    if size <= max(_LARGEST_SENT_WHOLE, 2 * sum(use.stop - use.start for use in uses)):
        return [(0, size, uses)]
    spans: list[_Span] = []
    for use in sorted(uses):
        start, stop = use.start - use.start % _ALIGNMENT, use.stop
        within: list[_Use] = []
        if spans and start < spans[-1][1]:
            start, earlier_stop, within = spans.pop()
            stop = max(stop, earlier_stop)
        within.append(use)
        spans.append((start, stop, within))
    return spans


def _bytes_of(storage: torch.UntypedStorage) -> Bytes:
    # Tensor.numpy() would make the storage unresizable for good, and the user's code may still resize it.
    return np.asarray(_StorageView(storage)) if storage.nbytes() else _NOTHING


class _StorageView:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        data = storage.data_ptr(), True
        self.__array_interface__ = {"version": 3, "data": data, "shape": (storage.nbytes(),), "typestr": "|u1"}


def _tensor_number(*description: Any) -> None:
    """A call of this stands for a tensor in a pickle, and `_StorageUnpickler` replaces it."""
    raise NotImplementedError


def _storage_number(number: int) -> None:
    """A call of this stands for a storage in a pickle, and `_StorageUnpickler` replaces it."""
    raise NotImplementedError


class _StoragePickler(ForkingPickler):
    """Leaves out the storages in ordinary memory, and notes how each is used. Shared ones stay shared, as in torch."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.uses: dict[torch.UntypedStorage, list[_Use]] = {}
        self.count = 0
        self._needed: dict[torch.UntypedStorage, int] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.UntypedStorage and value.device.type == "cpu" and not value.is_shared():
            return _storage_number, (self._note(value, 0, value.nbytes(), self._needed.get(value, value.nbytes())),)
        if not isinstance(value, torch.Tensor) or not value.is_cpu or value.layout != torch.strided or value.is_nested:
            return NotImplemented
        storage, needed = value.untyped_storage(), value.nbytes
        if type(value) is not torch.Tensor or value.requires_grad or value.is_quantized or storage.is_shared():
            self._needed[storage] = needed  # torch's own reduction leads to the storage next.
            return NotImplemented
        shape, strides, item = tuple(value.shape), value.stride(), value.itemsize
        start = int(value.storage_offset()) * item
        reach = needed and item * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
        return _tensor_number, (self._note(storage, start, start + reach, needed), value.dtype, start, shape, strides)

    def _note(self, storage: torch.UntypedStorage, start: int, stop: int, needed: int) -> int:
        self.uses.setdefault(storage, []).append(_Use(start, stop, needed, self.count))
        self.count += 1
        return self.count - 1


class _Parcel:
    def __init__(self, contents: tuple[Any, ...]) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_parcel, self._contents


def _open_parcel(
    name: str, skeleton: bytes, references: list[tuple[int, int]], shipment: tuple[Any, ...], loose: list[Any]
) -> Any:
    shared = SharedBuffers.named(name)
    if shared is None:
        raise WorkerError("A batch arrived for a loader that is not in this process; read it where it was asked for.")
    pieces = shared.receive(Shipment(*shipment))
    storages = [_as_storage(other if piece is None else piece) for piece, other in zip(pieces, loose, strict=True)]
    return _StorageUnpickler(io.BytesIO(skeleton), [(storages[piece], start) for piece, start in references]).load()


def _as_storage(piece: Bytes | bytearray | torch.UntypedStorage) -> torch.UntypedStorage:
    if isinstance(piece, np.ndarray):
        return storage_over(piece)
    if isinstance(piece, bytearray):  # The copy is aligned as torch aligns, on which the rounding of a sum may depend.
        return torch.frombuffer(piece, dtype=torch.uint8).clone().untyped_storage() if piece else _no_storage()
    return piece


def _no_storage() -> torch.UntypedStorage:
    return torch.UntypedStorage(0, device="cpu")  # type: ignore[no-untyped-call]


class _StorageUnpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, references: Sequence[tuple[torch.UntypedStorage, int]]) -> None:
        super().__init__(stream)
        self._references = references

    def find_class(self, module: str, name: str) -> Any:
        # The unpickler remembers what this returns, so a bound method would make a cycle that holds the batch.
        references = self._references

        def tensor(number: int, dtype: torch.dtype, start: int, shape: Any, strides: Any) -> torch.Tensor:
            storage, first = references[number]
            offset = (start - first) // dtype.itemsize
            return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)

        if (module, name) == (__name__, _tensor_number.__name__):
            return tensor
        if (module, name) == (__name__, _storage_number.__name__):
            return lambda number: references[number][0]
        return super().find_class(module, name)
