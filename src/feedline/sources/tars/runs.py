"""Reads a run of samples from local shards in one call of the extension, so that threads hardly need the GIL."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from feedline.image.decoding import MOST_FILE_BYTES, InMemory
from feedline.image.extension import native_missing
from feedline.sampling.permutation import Indices
from feedline.sources.protocol import CurrentSample
from feedline.sources.tars.fields import KEY, URL, Fields, decode
from feedline.sources.tars.format import NO_VALUE, PAGE_SAMPLES
from feedline.sources.tars.headers import split_name
from feedline.sources.tars.samples import LONGEST_GAP, MemberName, Samples
from feedline.storage.local_prefetch import is_reading_ahead

if TYPE_CHECKING:
    from feedline._native import Shard

# These are the columns in which the extension describes a member.
_HEADERS, _DATA, _STOP, _VALUE, _POINT_BYTES = _COLUMNS = range(5)


class RunContents(NamedTuple):
    images: list[InMemory]
    values: dict[int, Any]  # Each field but the image has a value for every sample.


class RunReader:
    """Serves fields that are one image, whole numbers and texts. `Samples` defines the right values."""

    def __init__(self, samples: Samples, fields: Fields) -> None:
        assert fields.image is not None
        self._samples, self._choices, self._image = samples, fields.choices, fields.image
        # The key and the URL are had from the image.
        self._codes = [choice.codes or fields.choices[fields.image].codes for choice in fields.choices]
        self._shards: dict[int, Shard] = {}

    def read(self, indices: Indices, current: CurrentSample, name_of: Callable[[int], str]) -> RunContents | None:
        """Return None if anything is odd or wrong. `Samples` then reads the run, and says what it is."""
        samples = self._samples
        if samples.is_remote or is_reading_ahead() or native_missing():
            return None
        from feedline._native import plain_names, read_members

        reached, pages = np.zeros(1, np.int64), list[bytes]()
        current.name = lambda: name_of(int(indices[min(len(pages), len(indices) - 1)]))
        shards, numbers = samples.locate_all(indices)
        for shard, page in zip(shards, (numbers // PAGE_SAMPLES).tolist(), strict=True):
            pages.append(samples.index.page(shard, page))
        current.name = lambda: name_of(int(indices[reached[0]]))
        members = np.empty((len(indices), len(self._codes), len(_COLUMNS)), np.int64)
        files = [self._shards.get(shard) or self._describe(shard) for shard in shards]
        read = read_members(files, numbers, pages, self._codes, MOST_FILE_BYTES, LONGEST_GAP, members, reached)
        if read is None:
            return None
        data, own = read.data, members[:, self._image].tolist()
        names = [
            MemberName(samples.shards[shard], data[each[_HEADERS] : each[_DATA]])
            for shard, each in zip(shards, own, strict=True)
        ]
        images = [InMemory(name, data[each[_DATA] : each[_STOP]]) for name, each in zip(names, own, strict=True)]
        values: dict[int, Any] = {}
        for field, choice in enumerate(self._choices):
            if choice.is_number:
                values[field] = members[:, field, _VALUE].tolist()
                if NO_VALUE in values[field]:
                    return None
            elif choice.extensions == (URL,):
                values[field] = [samples.shards[shard].url for shard in shards]
            elif choice.extensions == (KEY,):
                plain = zip(plain_names(read, members[:, field, :_STOP]), names, strict=True)
                values[field] = [(split_name(text or name.text) or "?")[0] for text, name in plain]
            elif field != self._image:
                try:
                    places = members[:, field, _DATA:_VALUE].tolist()
                    values[field] = [decode("txt", InMemory("", data[start:stop])) for start, stop in places]
                except ValueError:
                    return None
        for row, each in enumerate(own):
            if each[_POINT_BYTES]:
                reached[0] = row
                samples.attach_points(images[row], shards[row], each[_VALUE], each[_POINT_BYTES])
        return RunContents(images, values)

    def _describe(self, shard: int) -> "Shard":
        from feedline._native import Shard

        file, summary = self._samples.shards[shard], self._samples.index.summaries[shard]
        is_original = self._samples.is_original(shard)
        self._shards[shard] = Shard(file.url, file.size, int(file.version), summary.end, summary.samples, is_original)
        return self._shards[shard]
