"""One cut of a stream as a source of fixed length, and the reader that fills batches from it."""

import operator
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.image.translate.recognize import Transform, flatten
from feedline.sampling.order import Indices
from feedline.sources.adapters import reader_for
from feedline.sources.arrays import Arrays
from feedline.sources.growing import EpochRange
from feedline.sources.protocol import BulkReader, Field, Filler, Layout, Reader, Run, Source, as_array, filler_of
from feedline.stream.log import Rows
from feedline.stream.selection import Selection
from feedline.stream.wire import FieldType
from feedline.util.timing import READ

_RUN_BYTES, _LONGEST_RUN = 4 << 20, 4096  # a run is one round trip


class StreamCut(Source):
    def __init__(self, rows: Rows, cut: EpochRange, selection: Selection, transform: Transform | None) -> None:
        self.rows, self.cut, self.selection, self.transform = rows, cut, selection, transform
        self.types = [rows.fields[name] for name in selection.names]

    def __len__(self) -> int:
        return self.cut.stop - self.cut.start

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        first, *others = self.blocks(np.array([range(len(self))[operator.index(each)] for each in indices], np.int64))
        firsts: Any = first if self.transform is None else self.transformed(first)
        return [self.selection.arrange([firsts[k], *(each[k] for each in others)]) for k in range(len(first))]

    def blocks(self, indices: Indices) -> list[torch.Tensor]:
        """The chosen fields of these samples, as they are stored."""
        blocks = [_empty(kind, len(indices)) for kind in self.types]
        self.fetch(indices, [as_array(block) for block in blocks], np.arange(len(indices), dtype=np.int64))
        return blocks

    def fetch(self, indices: Indices, columns: Sequence[NDArray[Any]], rows: Indices) -> None:
        """Fill a column for each chosen field. One that is chosen twice is downloaded once."""
        named = list(zip(self.selection.names, columns, strict=True))
        distinct = dict(named)
        self.rows.fetch(indices + self.cut.start, distinct, rows)
        for name, column in named:
            if column is not distinct[name]:
                column[rows] = distinct[name][rows]

    def transformed(self, block: torch.Tensor) -> Arrays:
        """The transform gets tensors, unless it is torchvision's and would rather have what `Arrays` makes of NumPy."""
        head = next(iter(flatten(self.transform)), None)
        is_channels_first = isinstance(head, v1.ToPILImage | v2.ToPILImage) and block.ndim == 4 and block.shape[3] > 4
        is_theirs = type(head).__module__.startswith("torchvision.") and not isinstance(head, v1.Lambda | v2.Lambda)
        as_numpy = is_theirs and not is_channels_first and block.dtype != torch.bfloat16
        return Arrays(block.numpy() if as_numpy else block, transform=self.transform)

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return CutReader(self, dtype)


_Stage = tuple[NDArray[Any], Reader, Any]


class CutReader(Reader):
    """Downloads straight into the batch. A transformed field goes through a block that is read as `Arrays` are."""

    dataset: StreamCut
    sample_stage = READ

    def __init__(self, dataset: StreamCut, dtype: torch.dtype | None) -> None:
        super().__init__(dataset)
        self._dtype = dtype
        self._run_length = min(max(_RUN_BYTES // max(sum(kind.nbytes for kind in dataset.types), 1), 1), _LONGEST_RUN)
        self._stages: deque[_Stage] = deque()
        self._is_transformed = bool(dataset.types and flatten(dataset.transform))
        if self._is_transformed:
            with self._stage() as (_, reader, _):
                self.warning = reader.warning

    def filler(self) -> Filler | None:
        fields = [Field(kind.shape, getattr(torch, kind.dtype)) for kind in self.dataset.types]
        if self._is_transformed:
            with self._stage() as (_, _, filler):
                fields = [] if filler is None else [filler.layout.fields[0], *fields[1:]]
        if not fields or self.dataset.selection.keys is not None:
            return None
        layout = Layout(tuple(fields), self.dataset.selection.bare)
        return Filler(layout, self._fill, self._shape_of, longest_run=self._run_length)

    def bulk_reader(self) -> BulkReader | None:
        return None if self._is_transformed else self.dataset.__getitems__

    def sample(self, index: int, key: int) -> Any:
        if not self._is_transformed:
            return self.dataset[index]
        first, *others = self.dataset.blocks(np.array([index], np.int64))
        with self._stage() as (block, reader, _):
            block[0] = as_array(first)[0]
            return self.dataset.selection.arrange([reader.sample(0, key), *(each[0] for each in others)])

    def _fill(self, run: Run) -> None:
        run.current.name = lambda: self.name(int(run.indices[0]))
        for start in range(0, len(run.indices), self._run_length):
            part = slice(start, start + self._run_length)
            indices, rows, keys = run.indices[part], run.rows[part], run.keys[part]
            if not self._is_transformed:
                self.dataset.fetch(indices, run.columns, rows)
                continue
            places = np.arange(len(indices), dtype=np.int64)
            with self._stage() as (block, _, filler):
                others = [as_array(_empty(kind, len(indices))) for kind in self.dataset.types[1:]]
                self.dataset.fetch(indices, [block, *others], places)
                filler.fill(Run(run.columns[:1], rows, places, keys, run.current))
            for column, values in zip(run.columns[1:], others, strict=True):
                column[rows] = values

    def _shape_of(self, index: int, key: int) -> tuple[int, ...]:
        with self._stage() as (_, _, filler):
            return tuple(filler.shape_of(0, key))  # all of a field's samples are of one size

    def name(self, index: int) -> str:
        return f"sample {self.dataset.cut.start + index} of the stream"

    def fingerprint(self) -> str:
        return "cut:{}:{}:{}".format(*self.dataset.cut)

    def begin_epoch(self, epoch: int) -> None:
        self.dataset.rows.prepare()

    def explain(self) -> list[str]:
        cut = self.dataset.cut
        lines = [f"Stream: samples {cut.start:,} to {cut.stop:,}; only this rank's rows are downloaded."]
        if self._is_transformed:
            with self._stage() as (_, reader, _):
                lines += reader.explain()
        return lines

    @contextmanager
    def _stage(self) -> Iterator[_Stage]:
        """A block for the first field, and what transforms it. Each thread has one to itself."""
        try:
            stage = self._stages.pop()
        except IndexError:
            block = _empty(self.dataset.types[0], self._run_length)
            block[:1] = 0  # the transform is tried on this row
            reader = reader_for(self.dataset.transformed(block), self._dtype)
            stage = as_array(block), reader, filler_of(reader)
        yield stage
        self._stages.append(stage)


def _empty(kind: FieldType, count: int) -> torch.Tensor:
    return torch.empty((count, *kind.shape), dtype=getattr(torch, kind.dtype), device="cpu")
