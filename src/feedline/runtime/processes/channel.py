"""Messages between the loader and a worker process, over a socket: no shared memory, and no descriptor per tensor."""

import contextlib
import os
import pickle
import select
import socket
import weakref
from collections.abc import Callable
from typing import Any

from feedline.runtime.buffers import Buffers
from feedline.runtime.processes.packing import bytes_of, pack, spec_of, unpack

_HEADER_BYTES = 8
_SOCKET_BUFFER_BYTES = 1 << 22
_LIVENESS_MILLISECONDS = 1000
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

# A forked process must not hold the loader's ends, or a worker would not notice that the loader has gone.
_loader_ends: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_loader_ends() -> None:
    for end in list(_loader_ends):
        end.close()


os.register_at_fork(after_in_child=_close_loader_ends)


class Channel:
    """One thread may send while another receives. Both raise OSError or EOFError once the other side has gone."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._socket = end
        self.is_hung_up = False

    @staticmethod
    def open() -> tuple["Channel", socket.socket]:
        """The loader's end, and the socket to give to the worker."""
        ours, theirs = socket.socketpair()
        _loader_ends.add(ours)
        for end in ours, theirs:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        return Channel(ours), theirs

    def send_bytes(self, data: bytes) -> None:
        self._socket.sendall(len(data).to_bytes(_HEADER_BYTES, "little") + data, _NO_SIGNAL)

    def send_pieces(self, pieces: list[memoryview]) -> None:
        """One message, without joining it first."""
        for piece in memoryview(sum(map(len, pieces)).to_bytes(_HEADER_BYTES, "little")), *pieces:
            self._socket.sendall(piece, _NO_SIGNAL)

    def receive_bytes(self) -> bytearray:
        header = bytearray(_HEADER_BYTES)
        self._receive_into(header)
        data = bytearray(int.from_bytes(header, "little"))
        self._receive_into(data)
        return data

    def send(self, value: Any) -> None:
        """Nothing has been sent if pickling fails."""
        skeleton, tensors = pack(value)
        blocks = [bytes_of(tensor).numpy().data for tensor in tensors]
        self.send_bytes(pickle.dumps((skeleton, [spec_of(tensor) for tensor in tensors])))
        for block in blocks:
            if block.nbytes:
                self._socket.sendall(block, _NO_SIGNAL)

    def receive(self, buffers: Buffers) -> Any:
        skeleton, specs = pickle.loads(self.receive_bytes())
        tensors = [buffers.empty(*spec) for spec in specs]
        for tensor in tensors:
            self._receive_into(bytes_of(tensor).numpy())
        return unpack(skeleton, tensors)

    def wait_unless_gone(self, is_alive: Callable[[], bool]) -> None:
        """Wait for a message. A dead worker's end stays open if the user's code forked, so ask after it too."""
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
