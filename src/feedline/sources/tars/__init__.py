"""WebDataset shards, read where they lie."""

import itertools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feedline.errors import ConfigError, warn
from feedline.image.decoding import open_rgb
from feedline.image.rendering import blaming
from feedline.image.translate.recognize import Transform, check_callable
from feedline.sampling.permutation import Indices
from feedline.sources.protocol import Reader, Source
from feedline.sources.tars.fields import Choice, Fields
from feedline.sources.tars.format import NO_VALUE, PAGE_SAMPLES, values_in
from feedline.sources.tars.index import Index
from feedline.sources.tars.own_index import OwnIndex
from feedline.sources.tars.published import PublishedIndex
from feedline.sources.tars.readers import TarImageReader, TarReader
from feedline.sources.tars.samples import Samples, value_of
from feedline.storage import Storage
from feedline.util.threads import cached_property

_Path = str | os.PathLike[str]

_PAGES_AT_ONCE = 1024


class Tars(Source):
    """The samples of plain tar shards: neighbouring members whose names agree up to the first dot.

    `pattern` is a path or URL, a glob, a brace range, or a list of these. `fields` names members by extension, as a
    tuple or a dict; by default, images with a `.cls` give (image, label), and other shards a dict of their members.
    `transform` gets the first image. `index` is where `feedline index --publish` has put the shards' index.
    """

    def __init__(
        self,
        pattern: _Path | Iterable[_Path],
        transform: Transform | None = None,
        *,
        fields: str | Sequence[str] | Mapping[str, str] | None = None,
        index: _Path | None = None,
        cache_bytes: float = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_callable(transform=transform)
        self.transform = transform
        chosen = None if fields is None else Fields.chosen(fields)
        storage = Storage(storage_options, cache_bytes)
        shards = storage.expand(pattern)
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
        self._first = next(summary for summary in summaries if summary.samples)
        self._fields = chosen or Fields.usual_for(self._first)

    @cached_property
    def targets(self) -> Indices:
        """Each sample's first whole-number field, else its `.cls`. Made on first use, from the index alone."""
        label = next((choice for choice in self._fields.choices if choice.is_number), None)
        if label is None and "cls" not in self._first.extensions:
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
        place = self._samples.place(operator.index(index) % len(self), fields.choices)
        values = []
        for field, parts in enumerate(zip(fields.choices, place.members, self._samples.read(place), strict=True)):
            if field == fields.image:
                with blaming(parts[2]):
                    values.append(open_rgb(parts[2]))
            else:
                values.append(value_of(*parts))
        if self.transform is not None:
            values[fields.transformed] = self.transform(values[fields.transformed])
        return fields.pack(values)

    def __repr__(self) -> str:
        shards = self._samples.shards
        return f"{type(self).__name__}({len(self):,} samples in {len(shards):,} shard(s) from {shards[0].url!r})"

    def _label(self, sample: int, choice: Choice) -> int:
        return self._samples.number(self._samples.place(sample, [choice]), 0, choice)

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return TarReader(self) if self._fields.image is None else TarImageReader(self, dtype)

    def _sample_bytes(self) -> int:
        return sum(summary.end for summary in self._samples.index.summaries) // len(self)


def index_of(tars: Tars) -> Index:
    return tars._samples.index


def has_image(tars: Tars) -> bool:
    """Tell whether one of the chosen fields is an image."""
    return tars._fields.image is not None
