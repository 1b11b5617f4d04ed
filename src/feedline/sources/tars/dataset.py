"""`Tars`, and its readers."""

import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError, SampleError, warn
from feedline.image.decoding import Files, InMemory, open_rgb
from feedline.image.rendering import blaming
from feedline.image.seek_cache import SeekStore
from feedline.image.translate.recognize import Transform, check_callable
from feedline.sampling.permutation import Indices
from feedline.sources.images import EncodedImageReader
from feedline.sources.protocol import Field, Layout, LocalFinder, RangeFinder, Reader, Run, Source
from feedline.sources.splits import warn_of_joined_splits
from feedline.sources.tars.default_fields import default_fields
from feedline.sources.tars.fields import Choice, Decoder, Fields
from feedline.sources.tars.format import NO_VALUE, PAGE_SAMPLES, kind_of, values_in
from feedline.sources.tars.index import Index, OwnIndex, find_shards
from feedline.sources.tars.masks import warn_if_left_behind, warn_if_masks_are_samples, with_masks
from feedline.sources.tars.published import PublishedIndex
from feedline.sources.tars.runs import RunReader
from feedline.sources.tars.samples import Samples, Span
from feedline.storage import ByteRanges, Storage, StoredObject
from feedline.storage.local_prefetch import LocalRead, part_of
from feedline.util.threads import cached_property
from feedline.util.timing import TRANSFORM, spent_on

_Path = str | os.PathLike[str]

_PAGES_AT_ONCE = 1024


class Tars(Source):
    """The samples of plain tar shards: a shard's members whose names agree up to the first dot.

    `pattern` is a path or URL, a glob, a brace range, or a list of these. `fields` names members by extension, as a
    tuple or a dict; by default, images with a `.cls` give (image, label), and other shards a dict of their members.
    `transform` gets the first image, and `sample_transform` then gets the whole sample, with other images as masks.
    `decode` maps extensions to functions of a member's bytes. `index` is where `feedline index --publish` has put the
    shards' index.
    """

    sample_transform: Transform | None = None  # The pickles of an earlier release lack this.

    def __init__(
        self,
        pattern: _Path | Iterable[_Path],
        transform: Transform | None = None,
        *,
        fields: str | Sequence[str] | Mapping[str, str] | None = None,
        sample_transform: Transform | None = None,
        decode: Mapping[str, Decoder] | None = None,
        index: _Path | None = None,
        cache_bytes: float = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_callable(transform=transform, sample_transform=sample_transform)
        self.transform, self.sample_transform = transform, sample_transform
        chosen = None if fields is None else Fields.chosen(fields)
        storage = Storage(storage_options, cache_bytes)
        shards = find_shards(storage, pattern)
        self._samples = Samples(OwnIndex(storage, shards) if index is None else PublishedIndex(storage, shards, index))
        summaries = self._samples.index.summaries
        if linked := [(shard.url, each.links) for shard, each in zip(shards, summaries, strict=True) if each.links]:
            warn(
                f"Skipped {sum(count for _, count in linked):,} member(s) that are links, as webdataset does, first in "
                f"{linked[0][0]}; to keep them, write the shards with tar --dereference --hard-dereference."
            )
        if not self._samples:
            raise ConfigError(
                f"There are no samples in {len(shards):,} shard(s), starting with {shards[0].url}; members must be "
                "files named <key>.<extension>."
            )
        warn_of_joined_splits(shards)
        self._first = next(summary for summary in summaries if summary.samples)
        self._fields = (chosen or default_fields(summaries)).decoded_by({} if decode is None else decode)
        warn_if_left_behind(self._fields, transform, sample_transform)
        if chosen is None:
            warn_if_masks_are_samples(self._samples, self._fields)

    @cached_property
    def targets(self) -> Indices:
        """Each sample's first whole-number field, or else its `.cls`. It is made on first use, from the index alone."""
        label = next((choice for choice in self._fields.choices if choice.is_number), None)
        if label is None and any(choice.decoder and "cls" in choice.extensions for choice in self._fields.choices):
            raise AttributeError("These shards have no targets, since decode= reads their .cls members.")
        if label is None and not any("cls" in each.extensions for each in self._samples.index.summaries):
            raise AttributeError("These shards have no targets, since their samples have no .cls member.")
        label, index = label or Choice.of("cls"), self._samples.index
        targets, start = np.empty(len(self), np.int64), 0
        pages = index.all_pages()
        while some := list(itertools.islice(pages, _PAGES_AT_ONCE)):
            index.prepare(some)
            for shard, number in some:
                stop = start + min(PAGE_SAMPLES, index.summaries[shard].samples - number * PAGE_SAMPLES)
                values = values_in(index.page(shard, number), label.codes[0])
                is_whole = len(values) == stop - start and NO_VALUE not in values
                targets[start:stop] = values if is_whole else [self._label(each, label) for each in range(start, stop)]
                start = stop
        return targets

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no sample {index} among {len(self):,}.")
        fields = self._fields
        span = self._samples.span(operator.index(index) % len(self), fields.choices)
        values = self._samples.values(span, fields, _open_image)
        if self.transform is not None:
            values[fields.transformed] = self.transform(values[fields.transformed])
        return self._finished(values)

    def __repr__(self) -> str:
        shards = self._samples.shards
        return f"{type(self).__name__}({len(self):,} samples in {len(shards):,} shard(s) from {shards[0].url!r})"

    def _finished(self, values: list[Any]) -> Any:
        if self.sample_transform is None:
            return self._fields.pack(values)
        return _run_transform(self.sample_transform, self._fields.pack(with_masks(self._fields, values)))

    def _label(self, sample: int, choice: Choice) -> int:
        return self._samples.number(self._samples.span(sample, [choice]), 0, choice)

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return TarReader(self) if self._fields.image is None else TarImageReader(self, dtype)

    def _sample_bytes(self) -> int:
        return sum(summary.end for summary in self._samples.index.summaries) // len(self)


@spent_on(TRANSFORM)
def _run_transform(transform: Transform, sample: Any) -> Any:
    return transform(sample)


def _open_image(file: InMemory) -> Any:
    with blaming(file):
        return open_rgb(file)


@functools.lru_cache
def _positions(count: int) -> Indices:
    return np.arange(count, dtype=np.int64)


def index_of(tars: Tars) -> Index:
    return tars._samples.index


def has_image(tars: Tars) -> bool:
    """Tell whether one of the chosen fields is an image."""
    return tars._fields.image is not None


class TarReader(Reader):
    """Reads through the dataset's `__getitem__`, and says where the samples lie."""

    def __init__(self, dataset: Tars) -> None:
        super().__init__(dataset)
        self._samples, self._fields = dataset._samples, dataset._fields

    def range_finder(self) -> RangeFinder | None:
        return self._ranges if self._samples.is_remote else None

    def _ranges(self, indices: Indices) -> list[ByteRanges]:
        samples, image = self._samples, self._fields.image
        samples.prepare(indices.tolist())
        numbers: dict[StoredObject, int] = {}
        found = []
        for row, index in enumerate(indices.tolist()):
            with contextlib.suppress(SampleError):  # The error is raised again when the sample is read.
                span = samples.span(index, self._fields.choices)
                wanted = [(samples.shards[span.shard], start, stop) for start, stop in span.ranges]
                if image is not None and (points := samples.points_file(span.shard, member := span.members[image])):
                    wanted.append((points, member.value, member.value + member.point_bytes))
                for source, start, stop in wanted:
                    if source.is_remote:
                        found.append((row, numbers.setdefault(source, len(numbers)), start, stop))
        return [ByteRanges(samples.index.storage, list(numbers), *np.array(found, np.int64).reshape(-1, 4).T)]

    def local_finder(self) -> LocalFinder | None:
        return None if all(shard.is_remote for shard in self._samples.shards) else self._local_reads

    def _local_reads(self, indices: Indices) -> list[LocalRead]:
        samples, reads = self._samples, []
        samples.load_pages(indices.tolist())
        for index in indices.tolist():
            with contextlib.suppress(SampleError):  # The error is raised again when the sample is read.
                span = samples.span(index, self._fields.choices)
                if not samples.shards[span.shard].is_remote:
                    reads += self._reads_of(span)
        return reads

    def _reads_of(self, span: Span) -> list[LocalRead]:
        shard = self._samples.shards[span.shard]
        return [LocalRead(shard.url, part_of(shard, start, stop)) for start, stop in span.ranges]

    def name(self, index: int) -> str:
        return f"sample {index} ({self._samples.describe(index)})"

    def fingerprint(self) -> str:
        return self._samples.fingerprint

    def explain(self) -> list[str]:
        return [self._about_shards(), "Not native: the samples have no image, so they are decoded by Python code."]

    def _about_shards(self) -> str:
        fields, index = ", ".join(map(str, self._fields.choices)), self._samples.index.describe()
        return f"Shards: {len(self._samples.shards):,}; their index is {index}. Fields: {fields}."


class TarImageReader(EncodedImageReader, TarReader):
    """Writes an image, whole numbers and texts straight into the batch.

    If the sample has other fields, only its image is rendered natively.
    """

    def __init__(self, dataset: Tars, dtype: torch.dtype | None) -> None:
        super().__init__(dataset, 3, dtype)
        fields = self._fields
        assert fields.image is not None
        self._image_field = fields.image
        self.store = SeekStore.of(self._samples.namespace)
        self._sample_transform_id = id(dataset.sample_transform)
        numbers = [field for field, choice in enumerate(fields.choices) if choice.is_number]
        texts = [field for field, choice in enumerate(fields.choices) if choice.is_text]
        self._columns = {field: column for column, field in enumerate([fields.image, *numbers, *texts])}
        is_in_order = list(self._columns) == sorted(self._columns)
        self._is_flat = len(self._columns) == len(fields.choices) and (is_in_order or fields.names is not None)
        self._runs = RunReader(self._samples, fields)
        if min(numbers, default=fields.image) < fields.image:
            self._pixel_table = None  # A GPU looks up only the batch's first tensor.
        if dataset.sample_transform is not None:
            self.layout = self.warning = None
        if self.layout is not None and self._is_flat:
            tensors = (self.layout.fields[0], *(Field((), torch.int64) for _ in numbers))
            names = tuple((name, self._columns[field]) for field, name in enumerate(fields.names or ()))
            self.layout = Layout(tensors, fields.bare, len(texts), names or None)
        else:
            self.layout = None

    def sample(self, index: int, key: int) -> Any:
        span = self._samples.span(index, self._fields.choices)

        def read_image(file: InMemory) -> Any:
            image = self._image(index, key, self._samples.with_points(span, self._image_field, file))
            return self._run_python_steps(image, 0)[0]

        return self.dataset._finished(self._samples.values(span, self._fields, read_image))

    def _fill(self, run: Run) -> None:
        if self._cached or (contents := self._runs.read(run.indices, run.current, self.name)) is None:
            self._fill_one_by_one(run)
            return
        # For so few rows, a loop holds the GIL for less time than NumPy's indexing by an array does.
        rows = run.rows.tolist()
        for field, values in contents.values.items():
            column = run.columns[self._columns[field]]
            for row, value in zip(rows, values, strict=True):
                column[row] = value
        self._render_images(run, lambda indices: (contents.images, _positions(len(indices))))

    def _fill_one_by_one(self, run: Run) -> None:
        samples, current, choices, indices = self._samples, run.current, self._fields.choices, run.indices.tolist()
        spans: dict[int, Span] = {}
        for index in indices:
            current.name = functools.partial(self.name, index)
            spans[index] = samples.span(index, choices)
        for field, choice in enumerate(choices):
            if choice.is_number:
                numbers = [samples.number(spans[index], field, choice) for index in indices]
                run.columns[self._columns[field]][run.rows] = numbers
        # Texts come with the image's bytes, which must not be read twice.
        images: dict[int, InMemory] = {}
        if texts := [field for field, choice in enumerate(choices) if choice.is_text]:
            for row, index in zip(run.rows.tolist(), indices, strict=True):
                current.name = functools.partial(self.name, index)
                values = samples.values(spans[index], self._fields, lambda file: file)
                images[index] = values[self._image_field]
                for field in texts:
                    run.columns[self._columns[field]][row] = values[field]

        def read(wanted: Indices) -> tuple[Files, Indices]:
            files = []
            for index in wanted.tolist():
                current.name = functools.partial(self.name, index)
                image = images.get(index) or samples.read(spans[index])[self._image_field]
                files.append(samples.with_points(spans[index], self._image_field, image))
            return files, np.arange(len(files), dtype=np.int64)

        self._fill_images(run, read)

    def signature(self) -> Any:
        return super().signature(), id(self._samples), id(self._fields), id(self.store), self._sample_transform_id

    def explain(self) -> list[str]:
        lines = [self._about_shards(), *super().explain()]
        if self.dataset.sample_transform is not None:
            lines.append("Not native: sample_transform, and collating.")
        elif not self._is_flat:
            lines.append(
                "Not native: collating, which takes one image, whole numbers and texts, and in a tuple in that order."
            )
        return lines

    def _local_reads(self, indices: Indices) -> list[LocalRead]:
        skips_cached = self.layout is not None and not self.layout.texts
        return super()._local_reads(np.array(self._uncached(indices), np.int64) if skips_cached else indices)

    def _reads_of(self, span: Span) -> list[LocalRead]:
        """Add the image's seek points, from a published index or else from the cache."""
        reads, member = super()._reads_of(span), span.members[self._image_field]
        if points := self._samples.points_file(span.shard, member):
            stop = member.value + member.point_bytes
            return reads if points.is_remote else [*reads, LocalRead(points.url, part_of(points, member.value, stop))]
        for number, (start, stop) in enumerate(span.ranges):
            if start <= member.start < stop:
                jpeg = member.start + member.header_bytes - start, member.size
                reads[number] = reads[number]._replace(catalogue=self.store.catalogue(), jpeg=jpeg)
        return reads

    def file(self, index: int) -> InMemory:
        span = self._samples.span(index, self._fields.choices)
        return self._samples.with_points(span, self._image_field, self._samples.read(span)[self._image_field])

    def file_name(self, index: int) -> object:
        return f"sample {self._samples.describe(index)}"

    def _usual_bytes_unless_jpeg(self) -> int | None:
        has_jpeg = any(kind_of(each) in ("jpg", "jpeg") for each in self.dataset._first.first_extensions)
        return None if has_jpeg else self.dataset._sample_bytes()

    def _local_path(self, index: int) -> str | None:
        shard = self._samples.shards[self._samples.locate(index)[0]]
        return None if shard.is_remote else shard.url

    def _contents(self) -> Any:
        return self._samples.fingerprint, self._fields.choices[self._image_field]
