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
from feedline.sources.encoded import EncodedImageReader
from feedline.sources.protocol import Reader, Run, Source, Watch, as_array
from feedline.storage import ByteRanges


class Probe(Source):
    """Samples `span` of `dataset`."""

    def __init__(self, dataset: Any, span: range) -> None:
        self.dataset, self.span = dataset, span

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, index: int) -> Any:
        return self._reader(None).together([index])

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return _ProbeReader(self)


def fills_in_bulk(reader: Reader) -> bool:
    """Arrays are read many rows at a time, as in training. Files are not, since each is looked at by itself."""
    is_fixed = reader.layout is not None and all(field.shape is not None for field in reader.layout.fields)
    return is_fixed and len(reader.leaves()) == 1 and not isinstance(reader.leaves()[0], EncodedImageReader)


class _ProbeReader(Reader):
    reads_together = True

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._inner, self._first = reader_for(probe.dataset), probe.span.start
        self.is_remote = self._inner.is_remote
        self._names = {leaf: parts.class_names(leaf.dataset) for leaf in self._inner.leaves()}
        for leaf in self._inner.leaves():
            if isinstance(leaf, EncodedImageReader):
                leaf._shortcut = None  # a Cached would keep the whole dataset in memory

    def together(self, indices: list[int]) -> Findings:
        findings, samples = Findings(samples=len(indices)), [self._first + index for index in indices]
        if not (fills_in_bulk(self._inner) and self._fill(np.array(samples, np.int64), findings)):
            for sample in samples:
                self._read(sample, findings)
        return findings

    def spans(self, indices: Indices) -> list[ByteRanges]:
        return self._inner.spans(indices + self._first)

    def name(self, index: int) -> str:
        return self._inner.name(self._first + index)

    def begin_epoch(self) -> None:
        self._inner.begin_epoch()

    def end_epoch(self) -> None:
        self._inner.end_epoch()

    def _fill(self, samples: Indices, findings: Findings) -> bool:
        """False if any of them is bad."""
        assert self._inner.layout is not None
        columns = [torch.empty(len(samples), *shape or (), dtype=dtype) for shape, dtype in self._inner.layout.fields]
        keys = np.array([derive(0, "check", sample) for sample in samples.tolist()], np.uint64)
        try:
            self._inner.fill(Run([as_array(each) for each in columns], np.arange(len(samples)), samples, keys, Watch()))
        except Exception:
            return False
        values.note_batch(columns, samples, self._names[self._inner.leaves()[0]], findings)
        return True

    def _read(self, sample: int, findings: Findings) -> None:
        leaf, index = parts.locate(self._inner, sample)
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
    if not reader.reads_together:
        return reader.sample(index, key)
    samples = reader.together([index])
    return samples[0] if isinstance(samples, list) and len(samples) == 1 else samples


def _cause(error: Exception, name: str | None) -> str:
    """Without the file's name, which the report gives once."""
    text = str(error)
    if name is not None and text.startswith(prefix := f"Cannot load {name}: "):
        return text.removeprefix(prefix).removesuffix(f": {name!r}")
    return text if type(error).__module__.startswith("feedline") else f"{type(error).__name__}: {text}"
