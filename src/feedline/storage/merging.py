"""Joins the spans of upcoming samples into few, large reads that hold little else."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.sampling.permutation import Indices

_LONGEST_READ = 1 << 22
_LONGEST_GAP = 1 << 16  # of headers and unwanted members, between samples that follow each other
_CHEAP_GAP = 32  # between any two samples, a gap is read too if it is this many times shorter than the second


@dataclass(frozen=True)
class Table:
    """A row for each span."""

    steps: Indices
    samples: Indices
    sources: Indices
    starts: Indices
    stops: Indices

    @staticmethod
    def joining(tables: list["Table"]) -> "Table":
        if not tables:
            return Table(*np.empty((5, 0), np.int64))
        return Table(*map(np.concatenate, zip(*(vars(table).values() for table in tables), strict=True)))

    def __getitem__(self, rows: NDArray[Any]) -> "Table":
        return Table(*(column[rows] for column in vars(self).values()))

    @property
    def nbytes(self) -> int:
        return int((self.stops - self.starts).sum())


def merge(table: Table) -> tuple[Table, Indices]:
    """The table in the order of the bytes, and the row at which each read begins."""
    table = table[np.lexsort((table.stops, table.starts, table.sources))]
    count = len(table.starts)
    if not count:
        return table, np.empty(0, np.int64)
    gaps = table.starts[1:] - table.stops[:-1]
    are_neighbours = (np.abs(np.diff(table.samples)) <= 1) & (gaps <= _LONGEST_GAP)
    is_cheap = gaps * _CHEAP_GAP <= table.stops[1:] - table.starts[1:]
    begins = np.concatenate([[True], (np.diff(table.sources) != 0) | ~(are_neighbours | is_cheap)])
    run_starts = table.starts[np.maximum.accumulate(np.where(begins, np.arange(count), 0))]
    begins[1:] |= np.diff((table.starts - run_starts) // _LONGEST_READ) != 0
    return table, np.flatnonzero(begins)
