"""The loader's views of a `Tars`."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch

from feedline.errors import SampleError
from feedline.image.decoding import Files, InMemory
from feedline.image.seek_cache import SeekStore
from feedline.sampling.permutation import Indices
from feedline.sources.encoded import EncodedImageReader
from feedline.sources.protocol import Field, Layout, RangeFinder, Reader, Run
from feedline.sources.tars.fields import Fields
from feedline.sources.tars.names import kind_of
from feedline.sources.tars.samples import Place, Samples, value_of
from feedline.storage import ByteRanges, StoredObject


class TarReader(Reader):
    """Reads through the dataset's `__getitem__`, and says where the samples lie."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._samples: Samples = dataset._samples
        self._fields: Fields = dataset._fields

    def range_finder(self) -> RangeFinder | None:
        return self._ranges if self._samples.is_remote else None

    def _ranges(self, indices: Indices) -> list[ByteRanges]:
        samples, image = self._samples, self._fields.image
        samples.prepare(indices.tolist())
        numbers: dict[StoredObject, int] = {}
        found = []
        for row, index in enumerate(indices.tolist()):
            with contextlib.suppress(SampleError):  # raised when its turn comes
                place = samples.place(index, self._fields.choices)
                wanted = [(samples.shards[place.shard], place.start, place.stop)]
                if image is not None and (points := samples.points_file(place.shard, member := place.members[image])):
                    wanted.append((points, member.value, member.value + member.point_bytes))
                for source, start, stop in wanted:
                    if source.is_remote:
                        found.append((row, numbers.setdefault(source, len(numbers)), start, stop))
        return [ByteRanges(samples.index.storage, list(numbers), *np.array(found, np.int64).reshape(-1, 4).T)]

    def name(self, index: int) -> str:
        return f"sample {index} ({self._samples.describe(index)})"

    def fingerprint(self) -> str:
        return self._samples.fingerprint

    def explain(self) -> list[str]:
        return [self._about_shards(), "Not native: the samples have no image, so they are decoded by Python code."]

    def _about_shards(self) -> str:
        return f"Shards: {len(self._samples.shards):,}; their index is {self._samples.index.describe()}."


class TarImageReader(EncodedImageReader, TarReader):
    """An image followed by whole numbers goes straight into the batch. Beside anything else, it is rendered alone."""

    def __init__(self, dataset: Any, dtype: torch.dtype | None) -> None:
        super().__init__(dataset, 3, dtype)
        fields = self._fields
        assert fields.image is not None
        self._image_field = fields.image
        self.store = SeekStore.of(self._samples.namespace)
        rest = fields.choices[1:]
        self._is_flat = fields.names is None and fields.image == 0 and all(choice.is_number for choice in rest)
        if self.layout is not None:
            columns = (self.layout.fields[0], *(Field((), torch.int64) for _ in rest))
            self.layout = Layout(columns, fields.bare) if self._is_flat else None

    def sample(self, index: int, key: int) -> Any:
        place = self._samples.place(index, self._fields.choices)
        values = []
        for field, parts in enumerate(zip(self._fields.choices, place.members, self._samples.read(place), strict=True)):
            if field == self._image_field:
                image = self._image(index, key, self._samples.with_points(place, field, parts[2]))
                values.append(self._finish(image, 0)[0])
            else:
                values.append(value_of(*parts))
        return self._fields.pack(values)

    def _fill(self, run: Run) -> None:
        samples, current, choices, indices = self._samples, run.current, self._fields.choices, run.indices.tolist()
        places: dict[int, Place] = {}
        for index in indices:
            current.name = functools.partial(self.name, index)
            places[index] = samples.place(index, choices)
        for field in range(1, len(choices)):
            run.columns[field][run.rows] = [samples.number(places[index], field, choices[field]) for index in indices]

        def read(wanted: Indices) -> tuple[Files, Indices]:
            files = []
            for index in wanted.tolist():
                current.name = functools.partial(self.name, index)
                files.append(self._image_at(places[index]))
            return files, np.arange(len(files), dtype=np.int64)

        self._fill_images(run, read)

    def signature(self) -> Any:
        return super().signature(), id(self._samples), id(self._fields), id(self.store)

    def explain(self) -> list[str]:
        lines = [self._about_shards(), *super().explain()]
        if not self._is_flat:
            lines.append("Not native: collating, since the fields are not a tuple of an image and then whole numbers.")
        return lines

    def _image_at(self, place: Place) -> InMemory:
        return self._samples.with_points(place, self._image_field, self._samples.read(place)[self._image_field])

    def file(self, index: int) -> InMemory:
        return self._image_at(self._samples.place(index, self._fields.choices))

    def file_name(self, index: int) -> object:
        return f"sample {self._samples.describe(index)}"

    def _usual_bytes_unless_jpeg(self) -> int | None:
        has_jpeg = any(kind_of(each) in ("jpg", "jpeg") for each in self.dataset._first.first_extensions)
        return None if has_jpeg else self.dataset._sample_bytes()

    def _contents(self) -> Any:
        return self._samples.fingerprint, self._fields.choices[self._image_field]
