"""Messages between the loader and a worker process. They need no room in /dev/shm.

A message is split into a small pickle and its tensors. Large tensors lie in shared buffers, and the rest follows the
pickle over a socket, as plain bytes.
"""

import contextlib
import io
import math
import os
import pickle
import select
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from feedline.runtime.buffers import Buffers, tensor_over
from feedline.runtime.shared_buffers import Sender, SharedBuffers

_HEADER_BYTES = 8
_SOCKET_BUFFER_BYTES = 1 << 22
_LIVENESS_MILLISECONDS = 1000
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

TensorSpec = tuple[tuple[int, ...], torch.dtype]

# A forked process must not hold the loader's ends, or a worker would not notice that the loader has gone.
_loader_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_loader_ends() -> None:
    for end in list(_loader_ends):
        end.close()


os.register_at_fork(after_in_child=_close_loader_ends)


class Channel:
    """One thread may send while another receives. Both raise OSError or EOFError once the other side has gone."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # The user may have called socket.setdefaulttimeout.
        self._socket = end
        self.is_hung_up = False

    @staticmethod
    def open() -> tuple["Channel", socket.socket]:
        """Return the loader's end, and the socket to give to the worker."""
        ours, theirs = socket.socketpair()
        _loader_ends.add(ours)
        for end in ours, theirs:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        return Channel(ours), theirs

    def send_bytes(self, data: bytes) -> None:
        self._socket.sendall(len(data).to_bytes(_HEADER_BYTES, "little") + data, _NO_SIGNAL)

    def send_pieces(self, pieces: list[memoryview]) -> None:
        """Send the pieces as one message, without joining them first."""
        for piece in memoryview(sum(map(len, pieces)).to_bytes(_HEADER_BYTES, "little")), *pieces:
            self._socket.sendall(piece, _NO_SIGNAL)

    def receive_bytes(self) -> bytearray:
        header = bytearray(_HEADER_BYTES)
        self._receive_into(header)
        data = bytearray(int.from_bytes(header, "little"))
        self._receive_into(data)
        return data

    def send(self, make: Callable[[], Any], sender: Sender) -> None:
        """Send what `make` returns. Nothing has been sent if it fails, or if pickling does."""
        skeleton, tensors = pack(make())
        specs = [spec_of(tensor) for tensor in tensors]
        pieces = [bytes_of(tensor).numpy() for tensor in tensors]
        places = sender.place(pieces)
        loose = {number: piece for number, piece in enumerate(pieces) if places[number] is None}
        del tensors, pieces
        # A collate_fn may keep its last batch, to mix it into the next. The trainer's edits must not reach that.
        for number, piece in sender.still_reachable(places).items():
            places[number], loose[number] = sender.copy(piece), piece
        self.send_bytes(pickle.dumps((skeleton, specs, sender.ship(places))))
        for number, place in enumerate(places):
            if place is None and len(loose[number]):
                self._socket.sendall(loose[number].data, _NO_SIGNAL)

    def receive(self, shared: SharedBuffers, buffers: Buffers) -> Any:
        skeleton, specs, shipment = pickle.loads(self.receive_bytes())
        tensors = {number: buffers.empty(*specs[number]) for number, place in enumerate(shipment.places) if not place}
        for tensor in tensors.values():
            self._receive_into(bytes_of(tensor).numpy())
        for number, piece in enumerate(shared.receive(shipment)):
            if piece is not None and buffers.is_pinned:
                tensors[number] = buffers.empty(*specs[number])
                bytes_of(tensors[number]).numpy()[:] = piece
            elif piece is not None:
                tensors[number] = tensor_over(piece, *specs[number])
        return unpack(skeleton, [tensors[number] for number in range(len(specs))])

    def wait_unless_gone(self, is_alive: Callable[[], bool]) -> None:
        """Wait for a message. A dead worker's end stays open if the user's code forked, so `is_alive` is asked too."""
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        while not readable.poll(_LIVENESS_MILLISECONDS):
            if not is_alive() and not readable.poll(0):
                raise EOFError

    def hang_up(self) -> None:
        """Wake whoever waits on either end."""
        self.is_hung_up = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _receive_into(self, target: Any) -> None:
        missing = memoryview(target)
        while missing.nbytes:
            count = self._socket.recv_into(missing, 0, socket.MSG_WAITALL)
            if count == 0:
                raise EOFError
            missing = missing[count:]


def pack(value: Any, on_any_device: bool = False) -> tuple[bytes, list[torch.Tensor]]:
    stream = io.BytesIO()
    packer = _Packer(stream, on_any_device)
    packer.dump(value)
    return stream.getvalue(), packer.tensors


def unpack(skeleton: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    return _Unpacker(io.BytesIO(skeleton), tensors).load()


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return tuple(tensor.shape), tensor.dtype


def size_of(spec: TensorSpec) -> int:
    return math.prod(spec[0]) * spec[1].itemsize


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor's bytes in row-major order. They are copied only if the tensor is not contiguous."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # A single element counts as contiguous whatever its stride, but only stride 1 can change dtype.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _tensor_number(number: int) -> None:
    """A call of this stands for a tensor in a pickle, and `_Unpacker` replaces it."""
    raise NotImplementedError


def _channels_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(0, 3, 1, 2)


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, on_any_device: bool) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._on_any_device = on_any_device
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        if (
            type(value) is torch.Tensor
            and value.layout == torch.strided
            and (value.is_cpu or self._on_any_device)
            and not (value.requires_grad or value.is_quantized or value.is_nested or vars(value))
        ):
            if value.ndim == 4 and not value.is_contiguous() and value.permute(0, 2, 3, 1).is_contiguous():
                return _channels_first, (value.permute(0, 2, 3, 1),)
            self.tensors.append(value)
            return _tensor_number, (len(self.tensors) - 1,)
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(stream)
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor_number.__name__):
            return self._tensors.__getitem__
        return super().find_class(module, name)
