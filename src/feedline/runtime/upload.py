"""Copies batches to a GPU on a stream of their own, so that the copies overlap the training step."""

from functools import cache
from typing import Any

import torch

from feedline.runtime.structure import map_tensors


class Upload:
    """Starts at once. Only the calling thread touches the GPU, and it never waits for it."""

    def __init__(self, batch: Any, gpu: torch.device) -> None:
        self.source = batch
        self._gpu = gpu
        self._copies: list[torch.Tensor] = []
        side = _side_stream(gpu)
        with torch.cuda.stream(side):
            self._batch = map_tensors(self._copy, batch, "to")
        self._copied = side.record_event()

    def result(self) -> Any:
        """The batch, for use on the current stream. Anything but a plain, dense tensor is still where it was."""
        current = torch.cuda.current_stream(self._gpu)
        current.wait_event(self._copied)
        for copy in self._copies:
            copy.record_stream(current)  # or a later batch could be copied over it while the step still reads it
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
    """One for each GPU, since the allocator keeps separate memory for each stream."""
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]


def looked_up(pixels: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """`table[channel, pixel]` for (N, C, H, W) pixels, in their memory format. Arithmetic would round differently."""
    starts = torch.arange(0, table.numel(), 256, dtype=torch.int32, device=pixels.device)
    places, values = (torch.empty_like(pixels, dtype=dtype) for dtype in (torch.int32, table.dtype))
    torch.add(pixels, starts[:, None, None], out=places)
    flat_places, flat_values = (each.as_strided((each.numel(),), (1,)) for each in (places, values))
    torch.index_select(table.view(-1), 0, flat_places, out=flat_values)
    return values
