"""A batch's tensors, while a native reader fills them."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import SampleError
from feedline.runtime.buffers import Buffers
from feedline.runtime.made import Made
from feedline.runtime.stand_ins import Fault, read_or_replace
from feedline.runtime.work import Work
from feedline.sampling.plan import Step
from feedline.sources.protocol import CurrentSample, Run
from feedline.util.timing import READ, TRANSFORM, Costs, Recording


class Assembly:
    def __init__(self, work: Work, buffers: Buffers, step: Step) -> None:
        assert work.filler is not None
        self._reader, self._mixer, self._step = work.filler, work.mixer, step
        self._stand_ins = work.stand_ins
        self._faults: list[Fault] = []
        self._costs: list[Costs] = []
        fields, self._bare = work.filler.layout
        self._tensors: list[torch.Tensor] = []
        self._columns: list[NDArray[Any]] = []
        for shape, dtype in fields:
            if shape is None:
                measure = partial(work.filler.shape_of, key=int(step.keys[0]))
                shape = read_or_replace(measure, step, 0, work.stand_ins, [])
            if work.channels_last and not self._tensors and len(shape) == 3:
                tensor, array = buffers.tensor_and_array((len(step.indices), *shape[1:], shape[0]), dtype)
                tensor, array = tensor.permute(0, 3, 1, 2).detach(), array.transpose(0, 3, 1, 2)
            else:
                tensor, array = buffers.tensor_and_array((len(step.indices), *shape), dtype)
            self._tensors.append(tensor)
            self._columns.append(array)

    def fill(self, start: int, stop: int, watch: CurrentSample) -> None:
        step, rows = self._step, np.arange(start, stop, dtype=np.int64)
        with Recording(READ) as costs:
            self._costs.append(costs)
            try:
                self._reader.fill(Run(self._columns, rows, step.indices[start:stop], step.keys[start:stop], watch))
            except SampleError:
                if self._stand_ins is None:
                    raise
                for row in range(start, stop):
                    read_or_replace(partial(self._fill_row, row, watch), step, row, self._stand_ins, self._faults)

    def made(self) -> Made:
        batch: Any = self._tensors[0] if self._bare else self._tensors
        if self._mixer is not None:
            with Recording(TRANSFORM) as costs:
                batch = self._mixer(batch, self._step, in_place=True)
            self._costs.append(costs)
        return Made(batch, sorted(self._faults), self._costs)

    def _fill_row(self, row: int, watch: CurrentSample, index: int) -> None:
        rows, indices = np.array([row], np.int64), np.array([index], np.int64)
        self._reader.fill(Run(self._columns, rows, indices, self._step.keys[row : row + 1], watch))
