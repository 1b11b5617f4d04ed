"""Splits any object into a small pickle and its tensors, so that the bulk can travel as plain bytes."""

import io
import math
import pickle
from collections.abc import Sequence
from typing import Any

import torch

Spec = tuple[tuple[int, ...], torch.dtype]  # a tensor's shape and dtype


def pack(value: Any, on_any_device: bool = False) -> tuple[bytes, list[torch.Tensor]]:
    stream = io.BytesIO()
    packer = _Packer(stream, on_any_device)
    packer.dump(value)
    return stream.getvalue(), packer.tensors


def unpack(skeleton: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    return _Unpacker(io.BytesIO(skeleton), tensors).load()


def spec_of(tensor: torch.Tensor) -> Spec:
    return tuple(tensor.shape), tensor.dtype


def size_of(spec: Spec) -> int:
    return math.prod(spec[0]) * spec[1].itemsize


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's bytes in row-major order: a view if it is contiguous, else a copy."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    # A single element counts as contiguous whatever its stride, but only stride 1 can change dtype.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _tensor_number(number: int) -> None:
    """Stands for a tensor in a pickle; `_Unpacker` replaces it."""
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
