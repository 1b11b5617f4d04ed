"""Reads the rows of all files by number: an image from where it lies, and all else from decoded segments."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feedline.errors import FeedlineError, SampleError
from feedline.image.decoding import MOST_FILE_BYTES, InMemory, open_upright
from feedline.image.rendering import blaming
from feedline.sampling.permutation import Indices
from feedline.sources.parquet.columns import ChosenColumns, has_encoded_parts, is_image_feature, is_list
from feedline.sources.parquet.decoded import DecodedRows, image_bytes_in
from feedline.sources.parquet.index import Footers, ParquetIndex, cache_name, check_schema
from feedline.sources.parquet.pieces import read_whole, write_pieces
from feedline.sources.parquet.places import NO_BYTES, checksum_of
from feedline.storage import ByteRanges, StorageError, StoredObject, is_url, shown
from feedline.storage.local_prefetch import LocalRead, part_of
from feedline.util.cache import LOCK_SUFFIX
from feedline.util.files import building
from feedline.util.threads import as_finished, in_order

_THREADS, _THREADS_FOR_SMALL = 8, 32
_SMALL_BYTES = 1 << 20  # Segments of up to this size wait mostly for the server.
_GROWTH = 4  # Decoded columns are taken to be this many times their size in the file.


class RowName(NamedTuple):
    """Prints as a row's number and file. That is worked out only if someone asks for it."""

    rows: "ParquetRows"
    sample: int

    def __str__(self) -> str:
        return self.rows.index.describe(self.sample)


class ParquetRows:
    def __init__(self, footers: Footers, columns: ChosenColumns) -> None:
        self.index = index = ParquetIndex(footers, columns)
        self.columns, self.files, self.storage = columns, footers.files, footers.storage
        self.is_remote = any(file.is_remote for file in self.files)
        image = (columns.image_column,) if columns.image_column is not None else ()
        self.others, self._images = DecodedRows(index, columns.others), DecodedRows(index, image)
        self._paths = DecodedRows(index, image, (f"{columns.image_column}.path",)) if columns.has_image_paths else None
        self._is_placed, self._files = index.column("is_placed"), index.column("file")
        # These are the bytes of each segment that must be decoded before any of its rows can be read.
        self.whole_bytes = index.column("other_bytes") + index.column("image_bytes") * (1 - self._is_placed)
        self.stored_bytes = int(index.column("other_bytes").sum() + index.column("image_bytes").sum())

    def __len__(self) -> int:
        return int(self.index.starts[-1])

    def begin_epoch(self) -> None:
        self.others.begin_epoch()
        self._images.begin_epoch()

    def values(self, sample: int, read_image: Callable[[InMemory], Any]) -> list[Any]:
        """Read and decode each field. The main image goes to `read_image`, unless it is null."""
        columns = self.columns
        found = {name: self.value(name, cell, sample) for name, cell in self.cells(sample).items()}
        if columns.image_column is not None:
            file = self.image(sample)
            found[columns.image_column] = None if file is None else read_image(file)
        return [found[name] for name in columns.sources]

    def value(self, name: str, cell: Any, sample: int) -> Any:
        """Turn one of `cells` into what a sample holds."""
        try:
            value = cell.as_py()
            if name in self.columns.images:
                file = self._image_in(value, sample)
                return None if file is None else np.array(open_upright(file))
            return self._decoded(value, self.columns.features[name], sample) if name in self.columns.nested else value
        except Exception:
            with blaming(f"the column {name!r} of {self.index.describe(sample)}"):
                raise

    def cells(self, sample: int) -> dict[str, Any]:
        """Return all but the main image as Arrow's scalars."""
        if not self.columns.others:
            return {}
        batch, row = self.others.row(*self.index.locate(sample))
        return {name: batch.column(number)[row] for number, name in enumerate(self.columns.others)}

    def arrays(self, sample: int) -> list[Any]:
        """Return each field of a sample without images, with lists as NumPy arrays over the stored bytes."""
        cells = self.cells(sample)
        return [
            cell.values.to_numpy(zero_copy_only=False) if cell.is_valid and is_list(cell.type) else cell.as_py()
            for cell in map(cells.__getitem__, self.columns.sources)
        ]

    def image(self, sample: int) -> InMemory | None:
        segment, row = self.index.locate(sample)
        decoded: DecodedRows | None = self._images
        if self._is_placed[segment]:
            offset, length, checksum = self.index.places(segment)[row].tolist()
            if offset != NO_BYTES:
                data = self.storage.read(self.files[file := self._files[segment]], offset, offset + length)
                if checksum_of(data) != checksum:
                    raise self.index.outdated(int(file), f"the image at byte {offset:,} differs")
                return InMemory(RowName(self, sample), data)
            decoded = self._paths
        if decoded is None:
            return None
        batch, row = decoded.row(segment, row)
        stored = batch if isinstance(batch, memoryview) else image_bytes_in(batch.column(0)[row])
        if stored is None:
            return self._image_in(batch.column(0)[row].as_py(), sample)
        return InMemory(RowName(self, sample), stored)

    def byte_ranges(self, samples: Indices) -> list[ByteRanges]:
        """Say where the samples' images lie, and have the remote segments that they need decoded ahead."""
        segments = self.index.starts.searchsorted(samples, "right") - 1
        found = [
            (row, file, start, stop) for row, file, start, stop in self._placed(samples) if self.files[file].is_remote
        ]
        wanted = [each for each in dict.fromkeys(segments.tolist()) if self.files[self._files[each]].is_remote]
        sample_bytes = int(self.whole_bytes.sum()) // len(self)
        table = np.array(found, np.int64).reshape(-1, 4).T
        ranges = ByteRanges(self.storage, self.files, *table)
        return [ranges._replace(prepare=partial(self._prepare, wanted), prepared_bytes=sample_bytes)]

    def local_reads(self, samples: Indices) -> list[LocalRead]:
        places = ((self.files[file], start, stop) for _, file, start, stop in self._placed(samples))
        return [LocalRead(file.url, part_of(file, start, stop)) for file, start, stop in places if not file.is_remote]

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Return each row's number, or the length of its list or text. A null gives NaN. Only this column is read."""
        footers, index = self.index.footers, self.index

        def of_file(file: int) -> list[NDArray[np.float64]]:
            check_schema(footers, self.columns, file, [name])
            groups, schema = range(footers.get(file)[0].num_row_groups), self.columns.schema_of([name])
            with contextlib.closing(footers.batches(file, groups, [name])) as batches:
                return [_measured(batch.select([name]).cast(schema).column(0)) for batch in batches]

        stem = os.path.join(footers.folder, cache_name("".join(footers.keys), name))
        with building(stem + LOCK_SUFFIX):
            if not (kept := read_whole(f"{stem}.numbers")):
                parts = in_order(of_file, range(len(index.files)), _THREADS, "feedline-index")
                kept = [b"".join(each.tobytes() for each in part) for part in parts]
                with contextlib.suppress(StorageError):
                    write_pieces(f"{stem}.numbers", ((len(piece) // 8, piece) for piece in kept))
        return np.frombuffer(b"".join(kept), "<f8")

    def file_of(self, sample: int) -> StoredObject:
        return self.files[int(self._files[self.index.locate(sample)[0]])]

    def _placed(self, samples: Indices) -> Iterator[tuple[int, int, int, int]]:
        """Yield the number among `samples`, the file, the start and the stop of each image that is read in place."""
        segments = self.index.starts.searchsorted(samples, "right") - 1
        for number in np.flatnonzero(self._is_placed[segments]).tolist():
            segment = int(segments[number])
            offset, length, _ = self.index.places(segment)[samples[number] - self.index.starts[segment]].tolist()
            if offset != NO_BYTES:
                yield number, int(self._files[segment]), offset, offset + length

    def _prepare(self, segments: list[int], quit: threading.Event) -> None:
        def decode(segment: int, _: threading.Event) -> None:
            with contextlib.suppress(FeedlineError):  # The error is raised again when a sample is read.
                if self.columns.others:
                    self.others.prepare(segment, quit)
                if self.columns.image is not None and not self._is_placed[segment]:
                    self._images.prepare(segment, quit)

        # What did not fit would push out the segments that are needed first.
        fitting = self.whole_bytes[segments].cumsum() * _GROWTH <= self.others.limit
        threads = _THREADS if self.whole_bytes[segments].max(initial=0) > _SMALL_BYTES else _THREADS_FOR_SMALL
        list(as_finished(decode, segments[: max(1, int(fitting.sum()))], threads, "feedline-decode"))

    def _decoded(self, value: Any, feature: Any, sample: int) -> Any:
        """Decode the images and the JSON within a list or a struct, as `datasets` does."""
        if value is None or not has_encoded_parts(feature):
            return value
        if is_image_feature(feature):
            file = self._image_in(value, sample)
            return None if file is None else open_upright(file)
        if isinstance(feature, list):
            feature = {"_type": "List", "feature": feature[0]}
        if feature.get("_type") == "Json":
            return json.loads(value)
        if isinstance(value, list):
            return [self._decoded(each, feature.get("feature"), sample) for each in value]
        if feature.get("_type") == "Sequence":  # Earlier releases stored a sequence of dicts as a dict of lists.
            feature = {key: [each] for key, each in feature["feature"].items()}
        return {key: self._decoded(each, feature.get(key), sample) for key, each in value.items()}

    def _image_in(self, value: Any, sample: int) -> InMemory | None:
        """Return an image's bytes. Without any, `datasets` has stored only the path of a file on the writer's disk."""
        data, path = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, None)
        name = RowName(self, sample)
        if data is not None or path is None:
            return None if data is None else InMemory(name, data)
        is_here = not self.file_of(sample).is_remote and not is_url(path) and os.path.isfile(path)
        if not is_here:
            raise SampleError(
                f"The image of {name} is only the path {shown(path)!r:.200}, which is followed only from a local "
                "Parquet file to a local image; write the files with the images' bytes in them."
            )
        with blaming(f"{path}, which is the image of {name}"), open(path, "rb") as file:
            return InMemory(name, file.read(min(os.path.getsize(path), MOST_FILE_BYTES + 1)))


def _measured(column: Any) -> NDArray[np.float64]:
    if is_list(column.type):
        column = pc.list_value_length(column)
    elif column.type == pa.large_string():
        column = pc.utf8_length(column)
    return np.asarray(column.to_numpy(zero_copy_only=False), "<f8")
