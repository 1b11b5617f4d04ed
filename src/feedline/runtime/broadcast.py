"""Carries batches from the first rank of a tensor-parallel group to its peers, in two messages each.

They go point to point in the default process group. Making a group for them would hang jobs in which only some stages
broadcast: torch names groups by how many a process has made, and NCCL may need every rank to take part.
"""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from feedline.errors import ConfigError
from feedline.ranks.topology import Topology, in_process_group, tensor_group
from feedline.runtime.failures import Failure
from feedline.runtime.processes.channel import TensorSpec, bytes_of, pack, size_of, spec_of, unpack

_ALIGNMENT = 64
_TAG = 0xFEED  # On gloo, this keeps the messages apart from the trainer's own. NCCL goes by their order alone.


class _End:
    """This is sent in place of a batch when the loader has no more."""


def broadcast(batch_or_none: Any, topology: Topology) -> Any:
    """Return the first rank's batch on every rank of the tensor-parallel group. The other ranks pass None.

    It may be any nesting of tensors and picklable objects.
    """
    if topology.tensor_parallel == 1:
        return batch_or_none
    group = _PeerGroup(topology)
    if topology.tensor_rank:
        return group.receive()
    group.send(batch_or_none)
    return batch_or_none


def broadcast_batches(loader_or_none: Iterable[Any] | None, topology: Topology) -> Iterator[Any]:
    """Yield one epoch of the first rank's loader on every rank of the group. Its end or its error reaches them all."""
    if topology.tensor_parallel == 1:
        yield from _batches(loader_or_none, topology)
        return
    group = _PeerGroup(topology)
    if topology.tensor_rank:
        while not isinstance(batch := group.receive(), _End):
            yield batch
        return
    batches = _batches(loader_or_none, topology)
    while True:
        try:
            batch = next(batches, _End())
        except Exception as error:
            group.send_failure(error)
            raise
        group.send(batch)
        if isinstance(batch, _End):
            return
        yield batch


def _batches(loader: Iterable[Any] | None, topology: Topology) -> Iterator[Any]:
    if loader is None:
        raise ConfigError(f"Rank {topology.rank} reads for its tensor-parallel group but passed None; pass its loader.")
    yield from loader


class _PeerGroup:
    """Each message is two lengths, then one block: a pickled description, and the bytes of every tensor."""

    def __init__(self, topology: Topology) -> None:
        ranks = tensor_group(topology)
        if not in_process_group():
            raise ConfigError("Broadcasting needs a process group; call torch.distributed.init_process_group first.")
        if topology.rank != dist.get_rank() or max(ranks) >= dist.get_world_size():
            raise ConfigError(
                f"{topology} does not describe this process, which is rank {dist.get_rank()} of "
                f"{dist.get_world_size()}; make it from the process group's rank and world size."
            )
        self._first, *self._peers = ranks
        # Without `device_id` in init_process_group, "cuda" is the GPU that torch.cuda.set_device chose.
        self._gpu = getattr(dist.group.WORLD, "bound_device_id", None) or "cuda"
        self._device = "cpu" if "cpu:" in dist.get_backend_config() else self._gpu

    def send(self, value: Any) -> None:
        try:
            length, block = self._encode(value)
        except Exception as error:
            self.send_failure(error)
            raise
        for message in torch.tensor([length, len(block)], device=self._device), block:
            for sending in [dist.isend(message, peer, tag=_TAG) for peer in self._peers]:
                if sending is not None:
                    sending.wait()

    def send_failure(self, error: Exception) -> None:
        self.send(Failure.of(error, "a batch to broadcast", f"rank {self._first}"))

    def receive(self) -> Any:
        length, size = self._receive(2, torch.int64).tolist()
        block = self._receive(size, torch.uint8)
        skeleton, specs, kinds = pickle.loads(block[:length].cpu().numpy().tobytes())
        devices = [self._gpu if kind == "cuda" else kind for kind in kinds]
        tensors = [
            block[start : start + size_of((shape, dtype))].view(dtype).view(shape).to(device, copy=True)
            for start, (shape, dtype), device in zip(_starts(length, specs), specs, devices, strict=False)
        ]
        value = unpack(skeleton, tensors)
        if isinstance(value, Failure):
            raise value.error()
        return value

    def _encode(self, value: Any) -> tuple[int, torch.Tensor]:
        skeleton, tensors = pack(value, on_any_device=True)
        specs = [spec_of(tensor) for tensor in tensors]
        description = bytearray(pickle.dumps((skeleton, specs, [tensor.device.type for tensor in tensors])))
        *starts, size = _starts(len(description), specs)
        block = torch.zeros(size, dtype=torch.uint8, device=self._device)
        block[: len(description)] = torch.frombuffer(description, dtype=torch.uint8)
        for start, tensor in zip(starts, tensors, strict=True):
            block[start : start + tensor.nbytes] = bytes_of(tensor)
        return len(description), block

    def _receive(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        message = torch.empty(count, dtype=dtype, device=self._device)
        dist.recv(message, self._first, tag=_TAG)
        return message


def _starts(description_length: int, specs: list[TensorSpec]) -> list[int]:
    """List where each tensor starts in the block, and then where the block ends."""
    sizes = [description_length, *map(size_of, specs)]
    return list(itertools.accumulate(size + -size % _ALIGNMENT for size in sizes))
