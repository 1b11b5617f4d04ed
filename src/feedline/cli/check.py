"""`feedline check` reads every sample in a loader's workers, and goes on past any that hangs or kills one."""

import os
import threading
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, default_collate
from torchvision import transforms as T

from feedline.cli import datasets, opening, output
from feedline.cli.check_findings import BadEntry, Findings, file_name_of, note_batch, note_file, note_sample
from feedline.cli.check_report import summarise_check
from feedline.cli.parquet import open_sound_files
from feedline.cli.tokens import TokenOptions, TokenSurvey
from feedline.errors import ConfigError, FeedlineWarning, SampleError, WorkerError, warn
from feedline.image.mixup import Mixup
from feedline.loading.hooks import setup_of
from feedline.loading.loader import Loader
from feedline.ranks.topology import Topology
from feedline.runtime.batching import seed_globals
from feedline.runtime.failures import is_the_samples_fault
from feedline.sampling.keys import derive
from feedline.sampling.order import Indices
from feedline.sources import protocol
from feedline.sources.adapters import OpaqueReader, reader_for
from feedline.sources.combining import leaves_of, locate
from feedline.sources.folder.dataset import ImageFileReader
from feedline.sources.images import EncodedImageReader
from feedline.sources.parquet import Parquet
from feedline.sources.protocol import Filler, Reader
from feedline.sources.splits import joined_splits_allowed
from feedline.sources.tars import Tars
from feedline.sources.tars.index import OwnIndex, find_shards
from feedline.storage import Storage, StoredObject
from feedline.util.threads import as_finished

_FILES_AT_A_TIME = 32
_BYTES_AT_A_TIME = 1 << 23
_MOST_LOSSES_IN_A_ROW = 16


class _NoSoundShard(Exception):
    """There is nothing left to read."""


def run_check(path: str, section: str | None, labels: opening.LabelFile | None, tokens: TokenOptions) -> dict[str, Any]:
    """Read all the data, and return the report that `--json` prints."""
    findings, is_configured = Findings(), opening.is_config(path)
    token_survey = TokenSurvey(findings)
    if opening.reads_tokens(path, section, labels, tokens):
        token_survey.read_path(path, tokens)
        return summarise_check(path, [], findings, token_survey.problems, is_configured, token_survey.summary())
    whole_image = T.Compose([T.Resize((32, 32)), T.PILToTensor()])  # Unlike a crop, a resize decodes all of an image.
    try:
        open_shards = partial(_open_sound_shards, findings.bad)
        open_parquet = partial(_open_sound_parquet, findings.bad)
        loader = opening.open_loader(
            path, section, labels, whole_image, open_shards, open_parquet=open_parquet, batch_size=1
        )
    except _NoSoundShard:
        return summarise_check(path, [], findings, [], is_configured)
    sources = datasets.parts_of(loader.dataset)
    if not (total := sum(map(len, sources))):
        raise ConfigError(f"The dataset of {path!r} has no samples; check where it looks for them.")
    token_survey.read_within(loader.dataset)
    if is_configured and findings.bad:  # A damaged index would stop the reading of samples.
        return summarise_check(path, sources, findings, [], is_configured, token_survey.summary())
    whole = sources[0] if len(sources) == 1 else ConcatDataset(sources)
    if (reader := reader_for(whole)).warning:
        warn(reader.warning)
    filler = _array_filler(reader)
    at_a_time = max(1, _BYTES_AT_A_TIME // max(filler.layout.sample_bytes, 256)) if filler else _FILES_AT_A_TIME
    with output.progress("Reading", total) as advance:
        for found in _Survey(whole, reader, loader).read(range(total), at_a_time):
            findings.add(found)
            for message in found.warnings:
                warn(message)
            advance(found.samples)
    problems = list(_problems(loader, findings)) if is_configured else []
    return summarise_check(
        path, sources, findings, token_survey.problems + problems, is_configured, token_survey.summary()
    )


def _open_sound_shards(bad: list[BadEntry], pattern: str) -> Tars:
    """Add the faulty shards to `bad` and open the others. `Tars` itself would stop at the first faulty one."""
    storage = Storage()
    shards = find_shards(storage, pattern)

    def fault_of(shard: StoredObject, _: threading.Event) -> str | None:
        """A lost connection is raised, since it says nothing about the shard."""
        try:
            OwnIndex(storage, [shard])
        except ConfigError as error:
            return str(error).removeprefix(shard.url).strip().removeprefix("is ")
        return None

    faults = dict(output.track(as_finished(fault_of, shards), "Indexing", len(shards)))
    bad += [BadEntry(None, shard.url, fault) for shard in shards if (fault := faults[shard]) is not None]
    if len(bad) == len(shards):
        raise _NoSoundShard
    sound = [shard.address for shard in shards if not faults[shard]]
    with joined_splits_allowed():
        return Tars(sound if bad else pattern)


def _open_sound_parquet(bad: list[BadEntry], pattern: str) -> Parquet:
    source, faults = open_sound_files(pattern)
    bad += [BadEntry(None, url, fault) for url, fault in faults]
    if source is None:
        raise _NoSoundShard
    return source


def _problems(loader: Loader[Any], findings: Findings) -> Iterator[str]:
    """Yield what would stop training although no one sample is to blame."""
    work = setup_of(loader).work
    shapes = list(findings.shapes)
    if work.collate_fn in (None, default_collate) and loader.batch_size > 1 and len(set(map(_sizes, shapes))) > 1:
        yield (
            f"Samples differ in shape, such as {shapes[0]} and {shapes[1]}, so they cannot be stacked; end the "
            "transform with a crop or a Resize to a fixed (height, width), or give the loader a collate_fn."
        )
    elif not findings.bad:
        try:
            with loader:
                next(iter(loader), None)
        except (SampleError, WorkerError, ConfigError) as error:
            yield f"The first batch cannot be made: {str(error).splitlines()[0]}"
    if type(mixup := loader.batch_transform) is Mixup:
        for label in sorted(label for label, _ in findings.classes if not 0 <= label < mixup.num_classes)[-1:]:
            yield f"There is a label {label}, and Mixup has num_classes={mixup.num_classes}; make them agree."


def _sizes(shape: str) -> tuple[str, ...]:
    """Leave out the dtypes, since samples that differ only in those can be stacked."""
    return tuple(word for word in shape.replace("(", " ").split() if word[0].isdigit())


class _Survey:
    """Reads samples in workers. If a worker is lost, its batch is read again one sample at a time to find the cause."""

    def __init__(self, dataset: Any, reader: Reader, configured: Loader[Any]) -> None:
        self._dataset, self._reader, self._losses = dataset, reader, 0
        # The user's own code may be kept out of workers for a reason.
        stays_here = configured.num_workers == 0 and any(isinstance(leaf, OpaqueReader) for leaf in leaves_of(reader))
        self._options: dict[str, Any] = {
            "collate_fn": _unchanged,
            "topology": Topology(),
            "num_workers": 0 if stays_here else None,
            "timeout": 0 if stays_here else configured.timeout or opening.TIMEOUT_SECONDS,
            "multiprocessing_context": configured.multiprocessing_context,
            "worker_init_fn": datasets.worker_init_for(configured.worker_init_fn, configured.dataset),
        }

    def read(self, span: range, at_a_time: int) -> Iterator[Findings]:
        while span:
            try:
                with Loader[Any](_Probe(self._dataset, span), at_a_time, **self._options) as loader:
                    for findings in loader:
                        span, self._losses = span[findings.samples :], 0
                        yield findings
            except WorkerError as error:
                suspects, span = span[:at_a_time], span[at_a_time:]
                yield from self.read(suspects, 1) if at_a_time > 1 else [self._loss(suspects[0], error)]

    def _loss(self, sample: int, error: WorkerError) -> Findings:
        self._losses += 1
        if self._losses >= _MOST_LOSSES_IN_A_ROW:
            raise WorkerError(f"Gave up after losing a worker on {self._losses} samples in a row: {error}") from error
        return Findings(1, [BadEntry(sample, file_name_of(*locate(self._reader, sample)), str(error))])


def _unchanged(findings: Any) -> Any:
    return findings


class _Probe(protocol.Source):
    """A batch of this source is the findings on some samples of `dataset`, so that workers do the checking."""

    def __init__(self, dataset: Any, span: range) -> None:
        self.dataset, self.span = dataset, span

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, index: int) -> Any:
        return _ProbeReader(self).findings([index])

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return _ProbeReader(self)


def _array_filler(reader: Reader) -> Filler | None:
    """Arrays are read many rows at a time, as in training. Files are not, since each is looked at by itself."""
    filler, leaves = protocol.filler_of(reader), leaves_of(reader)
    is_fixed = filler is not None and all(field.shape is not None for field in filler.layout.fields)
    return filler if is_fixed and len(leaves) == 1 and not isinstance(leaves[0], EncodedImageReader) else None


class _ProbeReader(Reader):
    def __init__(self, probe: _Probe) -> None:
        super().__init__(probe)
        self._inner, self._first = reader_for(probe.dataset), probe.span.start
        self._names = {leaf: datasets.class_names(leaf.dataset) for leaf in leaves_of(self._inner)}
        for leaf in leaves_of(self._inner):
            if isinstance(leaf, EncodedImageReader):
                leaf.bypass_cache()  # A Cached would keep the whole dataset in memory.

    def bulk_reader(self) -> protocol.BulkReader:
        return self.findings

    def findings(self, indices: list[int]) -> Findings:
        findings, samples = Findings(samples=len(indices)), [self._first + index for index in indices]
        if not self._fill(np.array(samples, np.int64), findings):
            for sample in samples:
                self._read(sample, findings)
        return findings

    def range_finder(self) -> protocol.RangeFinder | None:
        find = protocol.range_finder_of(self._inner)
        return None if find is None else lambda indices: find(indices + self._first)

    def name(self, index: int) -> str:
        return self._inner.name(self._first + index)

    def begin_epoch(self, epoch: int) -> None:
        self._inner.begin_epoch(epoch)

    def end_epoch(self) -> None:
        self._inner.end_epoch()

    def _fill(self, samples: Indices, findings: Findings) -> bool:
        """Read the samples together. Return False if they are not arrays, or if any of them is bad."""
        if (filler := _array_filler(self._inner)) is None:
            return False
        columns = [torch.empty(len(samples), *shape or (), dtype=dtype) for shape, dtype in filler.layout.fields]
        keys = np.array([derive(0, "check", sample) for sample in samples.tolist()], np.uint64)
        arrays = [protocol.as_array(each) for each in columns]
        try:
            filler.fill(protocol.Run(arrays, np.arange(len(samples)), samples, keys, protocol.CurrentSample()))
        except Exception:
            return False
        note_batch(columns, samples, self._names[leaves_of(self._inner)[0]], findings)
        return True

    def _read(self, sample: int, findings: Findings) -> None:
        leaf, index = locate(self._inner, sample)
        key, name = derive(0, "check", sample), file_name_of(leaf, index)
        seed_globals(key)
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", ResourceWarning)
            try:
                # Reading a pipe or a device might never end.
                if name and isinstance(leaf, ImageFileReader) and os.path.exists(name) and not os.path.isfile(name):
                    raise SampleError("not a regular file")
                value = _read_one(leaf, index, key)
            except Exception as error:
                if not is_the_samples_fault(error) and not isinstance(error.__cause__ or error, MemoryError):
                    raise  # A lost connection, for example, says nothing about the data.
                findings.bad.append(BadEntry(sample, name, _cause(error, name)))
                return
            note_file(leaf, index, findings)
        findings.warnings += [str(each.message) for each in warned if each.category is FeedlineWarning]
        for message in dict.fromkeys(str(each.message) for each in warned if each.category is not FeedlineWarning):
            findings.note(f"warning: {message}", name or f"sample {sample}")
        note_sample(value, name or f"sample {sample}", self._names[leaf], findings)


def _read_one(reader: Reader, index: int, key: int) -> Any:
    if (read := protocol.bulk_reader_of(reader)) is None:
        return reader.sample(index, key)
    samples = read([index])
    return samples[0] if isinstance(samples, list) and len(samples) == 1 else samples


def _cause(error: Exception, name: str | None) -> str:
    """Describe an error without the file's name, which the report gives separately."""
    text = str(error)
    if name is not None and text.startswith(prefix := f"Cannot load {name}: "):
        return text.removeprefix(prefix).removesuffix(f": {name!r}")
    return text if type(error).__module__.startswith("feedline") else f"{type(error).__name__}: {text}"
