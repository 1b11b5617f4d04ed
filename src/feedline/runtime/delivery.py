"""The form in which a batch is handed over: its dtype, its memory format, its device and a pipeline stage's part."""

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

from feedline.errors import ConfigError
from feedline.ranks.topology import Topology
from feedline.runtime.collation import like, map_tensors
from feedline.util.threads import cached_property

_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

StagePart = Literal["all", "inputs", "targets", "nothing"]


@dataclass(frozen=True)
class Delivery:
    dtype: torch.dtype | None
    channels_last: bool
    device: torch.device | None
    pinned_for: torch.device | None
    pixel_table: torch.Tensor | None = None  # If this is set, the first tensor travels as uint8 and is looked up here.

    @staticmethod
    def here(dtype: torch.dtype | None, channels_last: bool, device: torch.device | None, pin: bool) -> "Delivery":
        """Settle what "cuda" means now, since the current device is known to this thread alone."""
        to_cuda = device is not None and device.type == "cuda"
        # Even asking whether there is a GPU starts the driver, after which a forked process cannot use CUDA.
        if not (to_cuda or pin) or not torch.cuda.is_available():
            if to_cuda:
                raise ConfigError(f"device={str(device)!r}, but torch finds no CUDA device; use device=None.")
            return Delivery(dtype, channels_last, device, None)
        has_index = device is not None and to_cuda and device.index is not None
        gpu = device if has_index else torch.device("cuda", torch.cuda.current_device())
        return Delivery(dtype, channels_last, gpu if to_cuda else device, gpu)

    @cached_property
    def gpu(self) -> torch.device | None:
        return self.device if self.device is not None and self.device.type == "cuda" else None

    def deliver(self, batch: Any, early: "Upload | None" = None) -> Any:
        """`early` is an upload that was begun ahead of time, of this batch or of one that is no longer wanted."""
        if self.gpu is None:
            return self.move(self._convert_inputs(batch))
        upload = early if early is not None and early.source is batch else Upload(batch, self.gpu)
        batch = self.move(upload.result())
        if self.pixel_table is not None:
            tensors = itertools.count()
            batch = map_tensors(lambda each: each if next(tensors) else _looked_up(each, self._table_on_gpu), batch)
        # What the native path has not converted already is quicker to convert on the device.
        return self._convert_inputs(batch)

    def move(self, value: Any) -> Any:
        if self.device is not None and self.device.type != "cpu":
            return map_tensors(self._to_device, value, "to")
        if self.pinned_for is not None:
            with torch.cuda.device(self.pinned_for):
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
        # Only CUDA keeps a copy's source safe until it is done. Elsewhere the next batch could overwrite the buffer.
        if self.gpu is not None and isinstance(part, torch.Tensor):
            return part.to(self.gpu, non_blocking=True)
        return part.to(self.device)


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


class Upload:
    """Copies a batch to a GPU on a side stream, so that the copy overlaps the training step.

    It starts at once. Only the calling thread touches the GPU, and that thread never waits for it.
    """

    def __init__(self, batch: Any, gpu: torch.device) -> None:
        self.source = batch
        self._gpu = gpu
        self._copies: list[torch.Tensor] = []
        # Pinning memory and leaving a stream would each open a context on the current GPU, which may be another.
        with torch.cuda.device(gpu), torch.cuda.stream(side := _side_stream(gpu)):
            self._batch = map_tensors(self._copy, batch, "to")
            self._copied = side.record_event()

    def result(self) -> Any:
        """Return the batch for use on the current stream. Anything but a plain, dense tensor is still where it was."""
        current = torch.cuda.current_stream(self._gpu)
        current.wait_event(self._copied)
        for copy in self._copies:
            copy.record_stream(current)  # Otherwise a later batch could overwrite it while the step still reads it.
        return self._batch

    def _copy(self, part: Any) -> Any:
        if type(part) is not torch.Tensor or not part.is_cpu or part.layout != torch.strided:
            return part
        if part.is_nested or part.is_quantized or part.requires_grad:
            return part
        # torch's pinned allocator keeps the memory from reuse until the copy is done. It cannot pin an expanded tensor.
        source = part if 0 in part.stride() else part.pin_memory()
        self._copies.append(source.to(self._gpu, non_blocking=True))
        return self._copies[-1]


@cache
def _side_stream(gpu: torch.device) -> torch.cuda.Stream:
    """Each GPU has only one, since the allocator keeps separate memory for each stream."""
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]


def _looked_up(pixels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Look up (N, C, H, W) pixels in `table`, keeping their memory format. Arithmetic would round differently."""
    starts = torch.arange(0, table.numel(), 256, dtype=torch.int32, device=pixels.device)
    places, values = (torch.empty_like(pixels, dtype=dtype) for dtype in (torch.int32, table.dtype))
    torch.add(pixels, starts[:, None, None], out=places)
    flat_places, flat_values = (each.as_strided((each.numel(),), (1,)) for each in (places, values))
    torch.index_select(table.view(-1), 0, flat_places, out=flat_values)
    return values


def part_for(topology: Topology, split_stages: bool) -> StagePart:
    """Say which part of each batch this rank's stage of the pipeline needs."""
    if not split_stages or topology.pipeline_parallel == 1:
        return "all"
    if topology.pipeline_rank == 0:
        return "inputs"
    return "targets" if topology.pipeline_rank == topology.pipeline_parallel - 1 else "nothing"


def keep_part(part: StagePart, batch: Any) -> Any:
    if part in ("all", "nothing"):
        return batch
    if callable(own_method := getattr(batch, f"only_{part}", None)):
        return own_method()
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise ConfigError(
            f"split_stages=True cannot tell inputs from targets in this {type(batch).__name__}; make each sample an "
            "(input, target) pair, or give the batch only_inputs() and only_targets() methods."
        )
    inputs, *targets = batch
    kept = [inputs, *[None] * len(targets)] if part == "inputs" else [None, *targets]
    return like(batch, kept) if isinstance(batch, tuple) else tuple(kept)
