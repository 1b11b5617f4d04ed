"""The form in which a batch is handed over: its dtype, memory format and device."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from feedline.errors import ConfigError
from feedline.runtime.structure import like, map_tensors
from feedline.runtime.upload import Upload, looked_up
from feedline.util.threads import cached_property

_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Delivery:
    dtype: torch.dtype | None
    channels_last: bool
    device: torch.device | None
    pinned_for: torch.device | None
    pixel_table: torch.Tensor | None = None  # set if the first tensor travels as uint8, to be looked up in this

    @staticmethod
    def here(dtype: torch.dtype | None, channels_last: bool, device: torch.device | None, pin: bool) -> "Delivery":
        """Settle what "cuda" means now, since the current device is known to this thread alone."""
        to_cuda = device is not None and device.type == "cuda"
        if not torch.cuda.is_available():
            if to_cuda:
                raise ConfigError(f"device={str(device)!r}, but torch finds no CUDA device; use device=None.")
            return Delivery(dtype, channels_last, device, None)
        if not (to_cuda or pin):
            return Delivery(dtype, channels_last, device, None)
        has_index = device is not None and to_cuda and device.index is not None
        gpu = device if has_index else torch.device("cuda", torch.cuda.current_device())
        return Delivery(dtype, channels_last, gpu if to_cuda else device, gpu)

    @cached_property
    def gpu(self) -> torch.device | None:
        return self.device if self.device is not None and self.device.type == "cuda" else None

    def deliver(self, batch: Any, early: Upload | None = None) -> Any:
        """`early` is an upload that was begun ahead of time, of this batch or of one that is no longer wanted."""
        if self.gpu is None:
            return self.move(self._convert_inputs(batch))
        upload = early if early is not None and early.source is batch else Upload(batch, self.gpu)
        batch = self.move(upload.result())
        if self.pixel_table is not None:
            tensors = itertools.count()
            batch = map_tensors(lambda each: each if next(tensors) else looked_up(each, self._table_on_gpu), batch)
        # What the native path has not converted already is quicker to convert on the device.
        return self._convert_inputs(batch)

    def move(self, value: Any) -> Any:
        if self.device is not None and self.device.type != "cpu":
            return map_tensors(self._to_device, value, "to")
        if self.pinned_for is not None:
            return map_tensors(lambda part: part.pin_memory(), value, "pin_memory")
        return value

    @cached_property
    def _table_on_gpu(self) -> torch.Tensor:
        assert self.pixel_table is not None
        return self.pixel_table.contiguous().to(self.gpu)

    def _convert_inputs(self, batch: Any) -> Any:
        if self.dtype is None and not self.channels_last:
            return batch
        if isinstance(batch, tuple | list) and batch:
            return like(batch, [map_tensors(self._convert, batch[0]), *batch[1:]])
        return map_tensors(self._convert, batch)

    def _convert(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.dtype is not None and tensor.is_floating_point():
            tensor = tensor.to(self.dtype)
        if self.channels_last and tensor.layout == torch.strided and tensor.ndim in _CHANNELS_LAST:
            tensor = tensor.contiguous(memory_format=_CHANNELS_LAST[tensor.ndim])
        return tensor

    def _to_device(self, part: Any) -> Any:
        return part.to(self.device, non_blocking=True) if isinstance(part, torch.Tensor) else part.to(self.device)


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is None:
        return None
    name = str(dtype) if str(dtype).startswith("torch.") else f"torch.{dtype}"
    if name not in _DTYPES:
        raise ConfigError(
            f"dtype={dtype!r} is not a floating type of torch; use one of {', '.join(_DTYPES)}. For uint8 images, end "
            "the transform with PILToTensor."
        )
    return _DTYPES[name]


def parse_device(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigError(f'device={device!r} is not a device; use one such as "cuda", "cuda:1" or "cpu".') from None
