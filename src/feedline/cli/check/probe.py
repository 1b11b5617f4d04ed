"""A source whose batches are findings, so that a check runs in the loader's own workers and on its own readers."""

import warnings
from typing import Any

import numpy as np
import torch

from feedline.cli import parts
from feedline.cli.check import files, values
from feedline.cli.check.findings import Bad, Findings
from feedline.runtime.seeding import seed_globals
from feedline.runtime.stand_ins import is_the_samples_fault
from feedline.sampling.keys import derive
from feedline.sampling.order import Indices
from feedline.sources.adapters import reader_for
from feedline.sources.combining import leaves_of, locate
from feedline.sources.images import EncodedImageReader
from feedline.sources.protocol import (
    BulkReader,
    CurrentSample,
    RangeFinder,
    Reader,
    Run,
    Source,
    as_array,
    bulk_reader_of,
    filler_of,
    range_finder_of,
)


class Probe(Source):
    """Samples `span` of `dataset`."""

    def __init__(self, dataset: Any, span: range) -> None:
        self.dataset, self.span = dataset, span

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, index: int) -> Any:
        return _ProbeReader(self).findings([index])

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return _ProbeReader(self)


def fills_in_bulk(reader: Reader) -> bool:
    """Arrays are read many rows at a time, as in training. Files are not, since each is looked at by itself."""
    filler, leaves = filler_of(reader), leaves_of(reader)
    is_fixed = filler is not None and all(field.shape is not None for field in filler.layout.fields)
    return is_fixed and len(leaves) == 1 and not isinstance(leaves[0], EncodedImageReader)


class _ProbeReader(Reader):
    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._inner, self._first = reader_for(probe.dataset), probe.span.start
        self._names = {leaf: parts.class_names(leaf.dataset) for leaf in leaves_of(self._inner)}
        for leaf in leaves_of(self._inner):
            if isinstance(leaf, EncodedImageReader):
                leaf.bypass_cache()  # A Cached would keep the whole dataset in memory.

    def bulk_reader(self) -> BulkReader:
        return self.findings

    def findings(self, indices: list[int]) -> Findings:
        findings, samples = Findings(samples=len(indices)), [self._first + index for index in indices]
        if not (fills_in_bulk(self._inner) and self._fill(np.array(samples, np.int64), findings)):
            for sample in samples:
                self._read(sample, findings)
        return findings

    def range_finder(self) -> RangeFinder | None:
        find = range_finder_of(self._inner)
        return None if find is None else lambda indices: find(indices + self._first)

    def name(self, index: int) -> str:
        return self._inner.name(self._first + index)

    def begin_epoch(self, epoch: int) -> None:
        self._inner.begin_epoch(epoch)

    def end_epoch(self) -> None:
        self._inner.end_epoch()

    def _fill(self, samples: Indices, findings: Findings) -> bool:
        """False if any of them is bad."""
        filler = filler_of(self._inner)
        assert filler is not None
        columns = [torch.empty(len(samples), *shape or (), dtype=dtype) for shape, dtype in filler.layout.fields]
        keys = np.array([derive(0, "check", sample) for sample in samples.tolist()], np.uint64)
        try:
            filler.fill(
                Run([as_array(each) for each in columns], np.arange(len(samples)), samples, keys, CurrentSample())
            )
        except Exception:
            return False
        values.note_batch(columns, samples, self._names[leaves_of(self._inner)[0]], findings)
        return True

    def _read(self, sample: int, findings: Findings) -> None:
        leaf, index = locate(self._inner, sample)
        key, name = derive(0, "check", sample), files.name_of(leaf, index)
        seed_globals(key)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", ResourceWarning)
            try:
                files.refuse_special(leaf, index)
                value = _one_of(leaf, index, key)
            except Exception as error:
                if not is_the_samples_fault(error) and not isinstance(error.__cause__ or error, MemoryError):
                    raise  # such as a lost connection, which says nothing about the data
                findings.bad.append(Bad(sample, name, _cause(error, name)))
                return
            files.note_file(leaf, index, findings)
        for message in dict.fromkeys(str(each.message) for each in warned):
            findings.note(f"warning: {message}", name or f"sample {sample}")
        values.note_sample(value, name or f"sample {sample}", self._names[leaf], findings)


def _one_of(reader: Reader, index: int, key: int) -> Any:
    if (read := bulk_reader_of(reader)) is None:
        return reader.sample(index, key)
    samples = read([index])
    return samples[0] if isinstance(samples, list) and len(samples) == 1 else samples


def _cause(error: Exception, name: str | None) -> str:
    """Without the file's name, which the report gives once."""
    text = str(error)
    if name is not None and text.startswith(prefix := f"Cannot load {name}: "):
        return text.removeprefix(prefix).removesuffix(f": {name!r}")
    return text if type(error).__module__.startswith("feedline") else f"{type(error).__name__}: {text}"
