"""Reads a run of samples from local shards in one call of the extension, so that threads hardly need the GIL."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from feedline.image.decoding import MOST_FILE_BYTES, Files, InMemory, InRun
from feedline.image.extension import native_missing
from feedline.sampling.permutation import Indices
from feedline.sources.protocol import CurrentSample
from feedline.sources.tars.fields import KEY, URL, Fields
from feedline.sources.tars.format import NO_VALUE
from feedline.sources.tars.headers import split_name
from feedline.sources.tars.samples import LONGEST_GAP, MemberName, Samples
from feedline.storage.local_prefetch import is_reading_ahead

if TYPE_CHECKING:
    from feedline._native import Shard, ShardRun


@functools.cache
def _run_class() -> "type[ShardRun]":
    from feedline._native import ShardRun

    return ShardRun


class RunContents(NamedTuple):
    images: Files
    values: dict[int, Any]  # Each field but the image has a value for every sample.


class RunReader:
    """Serves fields that are one image, whole numbers and texts. `Samples` defines the right values."""

    def __init__(self, samples: Samples, fields: Fields) -> None:
        assert fields.image is not None
        self._samples, self._image = samples, fields.image
        # The key and the URL are had from the image.
        self._codes = [choice.codes or fields.choices[fields.image].codes for choice in fields.choices]
        others = {field: choice for field, choice in enumerate(fields.choices) if field != fields.image}
        self._numbers = [field for field, choice in others.items() if choice.is_number]
        self._texts = {field: choice.extensions for field, choice in others.items() if not choice.is_number}
        self._shards: dict[int, Shard] = {}

    def read(self, indices: Indices, current: CurrentSample, name_of: Callable[[int], str]) -> RunContents | None:
        """Return None if anything is odd or wrong. `Samples` then reads the run, and says what it is."""
        samples = self._samples
        if samples.is_remote or is_reading_ahead() or native_missing():
            return None
        run, pages = _run_class()(samples.starts, indices, self._codes, self._image), list[bytes]()
        shards = run.shards
        current.name = lambda: name_of(int(indices[min(len(pages), len(indices) - 1)]))
        pages.extend(map(samples.index.page, shards, run.pages))
        current.name = lambda: name_of(int(indices[run.reached]))
        files = [self._shards.get(shard) or self._describe(shard) for shard in shards]
        if not run.read(files, pages, MOST_FILE_BYTES, LONGEST_GAP):
            return None
        values: dict[int, Any] = {}
        for field in self._numbers:
            values[field] = run.values(field)
            if NO_VALUE in values[field]:
                return None
        for field, extensions in self._texts.items():
            if extensions == (URL,):
                values[field] = [samples.shards[shard].url for shard in shards]
            elif extensions == (KEY,):
                values[field] = [key or self._key(run, row) for row, key in enumerate(run.keys())]
            else:
                values[field] = run.texts(field)
                if None in values[field]:
                    return None
        if not any(sizes := run.point_bytes()):
            return RunContents(InRun(run, self._file), values)
        data = run.data().data
        images = [self._file_in(data, *run.image_place(row)) for row in range(len(shards))]
        for row, offset in enumerate(run.values(self._image)):
            current.name = functools.partial(name_of, int(indices[row]))
            samples.attach_points(images[row], shards[row], offset, sizes[row])
        return RunContents(images, values)

    def _file(self, run: "ShardRun", row: int) -> InMemory:
        return self._file_in(run.data().data, *run.image_place(row))

    def _file_in(self, data: memoryview, shard: int, headers: int, start: int, stop: int) -> InMemory:
        return InMemory(MemberName(self._samples.shards[shard], data[headers:start]), data[start:stop])

    def _key(self, run: "ShardRun", row: int) -> str:
        name = self._file(run, row).name
        assert isinstance(name, MemberName)
        return (split_name(name.text) or "?")[0]

    def _describe(self, shard: int) -> "Shard":
        from feedline._native import Shard

        file, summary = self._samples.shards[shard], self._samples.index.summaries[shard]
        is_original = self._samples.is_original(shard)
        self._shards[shard] = Shard(file.url, file.size, int(file.version), summary.end, summary.samples, is_original)
        return self._shards[shard]
