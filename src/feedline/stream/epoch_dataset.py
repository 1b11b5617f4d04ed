"""One epoch's range of a stream as a source of fixed length, and the reader that fills batches from it."""

import operator
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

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
from feedline.stream.wire_format import FieldType
from feedline.util.timing import READ

# A run is downloaded in one round trip, and has at most this many bytes and samples.
_RUN_BYTES, _LONGEST_RUN = 4 << 20, 4096


class FieldSelection(NamedTuple):
    """Says which of a stream's fields make a sample, and in what form."""

    names: tuple[str, ...]  # A name may repeat, as it does for an autoencoder.
    keys: tuple[str, ...] | None = None  # If these are given, a sample is a dict with these keys.
    bare: bool = False  # A sample is the only field's tensor, with no tuple around it.

    def arrange(self, values: Sequence[Any]) -> Any:
        if self.keys is not None:
            return dict(zip(self.keys, values, strict=True))
        return values[0] if self.bare else tuple(values)


class EpochDataset(Source):
    def __init__(
        self, rows: Rows, epoch_range: EpochRange, selection: FieldSelection, transform: Transform | None
    ) -> None:
        self.rows, self.selection, self.transform = rows, selection, transform
        self.cut = epoch_range  # Pickles hold this name.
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
        """Download the chosen fields of these samples, as they are stored, into one tensor for each field."""
        blocks = [_empty(kind, len(indices)) for kind in self.types]
        self.fetch(indices, [as_array(block) for block in blocks], np.arange(len(indices), dtype=np.int64))
        return blocks

    def fetch(self, indices: Indices, columns: Sequence[NDArray[Any]], rows: Indices) -> None:
        """Fill these rows of a column for each chosen field. A field that is chosen twice is downloaded once."""
        if not len(indices):
            return
        named = list(zip(self.selection.names, columns, strict=True))
        distinct, order = dict(named), np.argsort(indices, kind="stable")
        self.rows.fetch(indices[order] + self.cut.start, distinct, rows[order])
        for name, column in named:
            if column is not distinct[name]:
                column[rows] = distinct[name][rows]

    def transformed(self, block: torch.Tensor) -> Arrays:
        """Wrap a block of the first field in `Arrays`, with the transform.

        A torchvision transform gets what `Arrays` makes of a NumPy array, such as a PIL image. Any other gets a tensor.
        """
        head = next(iter(flatten(self.transform)), None)
        is_channels_first = isinstance(head, v1.ToPILImage | v2.ToPILImage) and block.ndim == 4 and block.shape[3] > 4
        is_theirs = type(head).__module__.startswith("torchvision.") and not isinstance(head, v1.Lambda | v2.Lambda)
        as_numpy = is_theirs and not is_channels_first and block.dtype != torch.bfloat16
        return Arrays(block.numpy() if as_numpy else block, transform=self.transform)

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return _StreamReader(self, dtype)


class _Staging(NamedTuple):
    """A block that the first field is downloaded into, and the reader and filler that transform it from there."""

    block: NDArray[Any]
    reader: Reader
    filler: Filler | None


class _StreamReader(Reader):
    """Downloads straight into the batch. Only a field that has a transform goes through a staging block."""

    dataset: EpochDataset
    sample_stage = READ

    def __init__(self, dataset: EpochDataset, dtype: torch.dtype | None) -> None:
        super().__init__(dataset)
        self._dtype = dtype
        self._run_length = min(max(_RUN_BYTES // max(sum(kind.nbytes for kind in dataset.types), 1), 1), _LONGEST_RUN)
        self._idle_stagings: deque[_Staging] = deque()
        self._is_transformed = bool(dataset.types and flatten(dataset.transform))
        self._fields = [Field(kind.shape, getattr(torch, kind.dtype)) for kind in dataset.types]
        if self._is_transformed:
            with self._staging() as (_, reader, filler):
                self.warning = reader.warning
                self._fields = [] if filler is None else [filler.layout.fields[0], *self._fields[1:]]

    def sample(self, index: int, key: int) -> Any:
        if not self._is_transformed:
            return self.dataset[index]
        first, *others = self.dataset.blocks(np.array([index], np.int64))
        with self._staging() as (block, reader, _):
            block[0] = as_array(first)[0]
            return self.dataset.selection.arrange([reader.sample(0, key), *(each[0] for each in others)])

    def bulk_reader(self) -> BulkReader | None:
        return None if self._is_transformed else self.dataset.__getitems__

    def filler(self) -> Filler | None:
        if not self._fields or self.dataset.selection.keys is not None:
            return None
        layout = Layout(tuple(self._fields), self.dataset.selection.bare)
        return Filler(layout, self._fill, self._shape_of, longest_run=self._run_length)

    def name(self, index: int) -> str:
        return f"sample {self.dataset.cut.start + index} of the stream"

    def fingerprint(self) -> str:
        return "cut:{}:{}:{}".format(*self.dataset.cut)

    def begin_epoch(self, epoch: int) -> None:
        self.dataset.rows.prepare()

    def explain(self) -> list[str]:
        epoch_range = self.dataset.cut
        lines = [
            f"Stream: samples {epoch_range.start:,} to {epoch_range.stop:,}; only this rank's rows are downloaded."
        ]
        if self._is_transformed:
            with self._staging() as staging:
                lines += staging.reader.explain()
        return lines

    def _fill(self, run: Run) -> None:
        run.current.name = lambda: self.name(int(run.indices[0]))
        for start in range(0, len(run.indices), self._run_length):
            part = slice(start, start + self._run_length)
            indices, rows, keys = run.indices[part], run.rows[part], run.keys[part]
            if not self._is_transformed:
                self.dataset.fetch(indices, run.columns, rows)
                continue
            staged_rows = np.arange(len(indices), dtype=np.int64)
            others = [as_array(_empty(kind, len(indices))) for kind in self.dataset.types[1:]]
            with self._staging() as (block, _, filler):
                assert filler is not None
                self.dataset.fetch(indices, [block, *others], staged_rows)
                filler.fill(Run(run.columns[:1], rows, staged_rows, keys, run.current))
            for column, values in zip(run.columns[1:], others, strict=True):
                column[rows] = values

    def _shape_of(self, index: int, key: int) -> tuple[int, ...]:
        with self._staging() as (_, _, filler):
            assert filler is not None
            return filler.shape_of(0, key)  # Any row will do, since all samples of a field have the same size.

    @contextmanager
    def _staging(self) -> Iterator[_Staging]:
        """Lend the calling thread a staging block that no other thread is using."""
        try:
            staging = self._idle_stagings.pop()
        except IndexError:
            block = _empty(self.dataset.types[0], self._run_length)
            block[:1] = 0  # The reader tries the transform on this row.
            reader = reader_for(self.dataset.transformed(block), self._dtype)
            staging = _Staging(as_array(block), reader, filler_of(reader))
        yield staging
        self._idle_stagings.append(staging)


def _empty(kind: FieldType, count: int) -> torch.Tensor:
    return torch.empty((count, *kind.shape), dtype=getattr(torch, kind.dtype), device="cpu")
