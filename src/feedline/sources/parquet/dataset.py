"""`Parquet`, and its readers."""

import contextlib
import functools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import ConfigError, FeedlineError, SampleError
from feedline.image.decoding import Files, InMemory, open_rgb
from feedline.image.rendering import blaming
from feedline.image.seek_cache import SeekStore
from feedline.image.translate.recognize import Transform, check_callable
from feedline.sampling.blocks import Blocks
from feedline.sampling.permutation import Indices
from feedline.sampling.segments import SegmentLanes
from feedline.sources.images import EncodedImageReader
from feedline.sources.parquet.faults import NoRows
from feedline.sources.protocol import Field, Layout, LocalFinder, RangeFinder, Reader, Run, Source, digest
from feedline.sources.splits import warn_of_joined_splits
from feedline.sources.tars.index import find_shards, seek_namespace
from feedline.sources.tars.masks import as_mask, refers_to_places, warn_if_moved_alone, warn_if_unwrapped
from feedline.storage import Storage
from feedline.util.threads import cached_property
from feedline.util.timing import READ, TRANSFORM, spent_on

if TYPE_CHECKING:
    from feedline.sources.parquet.rows import ParquetRows

_Path = str | os.PathLike[str]

FILES = "*.parquet"
_OLDEST_PYARROW = 21
_MOSTLY_PLACED = 50  # Blocks may cut through row groups if under this share of the bytes must be read whole.
_SMALL_ROW_BYTES = 1 << 15


class Parquet(Source):
    """The rows of Parquet files, in the order of the files.

    `pattern` is a path or URL, a glob, a brace range, or a list of these. `fields` names columns, as a tuple or a dict;
    by default, an image column and a label column give (image, label), and other files a dict of their columns.
    `transform` gets the first image, or else the first field, and `sample_transform` then gets the whole sample.
    `images` names the columns that hold image files, where their metadata or names do not tell.
    """

    def __init__(
        self,
        pattern: _Path | Iterable[_Path],
        transform: Transform | None = None,
        *,
        fields: str | Sequence[str] | Mapping[str, str] | None = None,
        sample_transform: Transform | None = None,
        images: str | Sequence[str] | None = None,
        cache_bytes: float = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_callable(transform=transform, sample_transform=sample_transform)
        check_pyarrow()
        from feedline.sources.parquet.columns import ChosenColumns
        from feedline.sources.parquet.index import Footers
        from feedline.sources.parquet.rows import ParquetRows

        self.transform, self.sample_transform = transform, sample_transform
        storage = Storage(storage_options, cache_bytes)
        files = find_shards(storage, pattern, FILES)
        footers = Footers(storage, files)
        self._columns = columns = ChosenColumns(footers.schema(0), fields, images, files[0].url)
        self._rows = ParquetRows(footers, columns)
        if not self._rows:
            raise NoRows(f"There are no rows in {len(files):,} Parquet file(s), starting with {files[0].url}.")
        warn_of_joined_splits(files)
        if columns.image_column is not None:
            beside = [name for name in columns.others if name in columns.images or refers_to_places(name)]
            warn_if_moved_alone(columns.image_column, beside, transform)
            warn_if_unwrapped([name for name in beside if name not in columns.images], sample_transform)

    @property
    def classes(self) -> list[str]:
        """The names that the files' metadata gives to the labels, in their order."""
        if (names := self._columns.class_names(self._columns.label())) is None:
            raise AttributeError("These Parquet files have no classes, since no field has class names in the metadata.")
        return names

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    @cached_property
    def targets(self) -> Indices:
        """Each row's label, or else its first whole-number field. Only that column is read, on first use."""
        if (name := self._columns.label()) is None:
            raise AttributeError("These Parquet files have no targets, since no field is a whole number.")
        values = self._rows.numbers(name)
        if (is_odd := ~(np.abs(values) < 2**53)).any():  # These are nulls, and numbers that a float would round.
            targets = np.where(is_odd, 0, values).astype(np.int64)
            targets[is_odd] = [self._number(index, name) for index in np.flatnonzero(is_odd).tolist()]
            return targets
        return values.astype(np.int64)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no sample {index} among {len(self):,}.")
        index, field = operator.index(index) % len(self), self._columns.image or 0
        values = self._rows.values(index, _open_image)
        if self.transform is not None:
            if self._columns.image is not None and values[field] is None:
                raise self._null(index, self._columns.sources[field])
            values[field] = _run_transform(self.transform, values[field])
        return self._finished(values)

    def __repr__(self) -> str:
        files = self._rows.files
        return f"{type(self).__name__}({len(self):,} rows in {len(files):,} file(s) from {files[0].url!r})"

    def _finished(self, values: list[Any]) -> Any:
        columns = self._columns
        if self.sample_transform is None:
            return columns.pack(values)
        for field, name in enumerate(columns.sources):
            if name in columns.images and name != columns.image_column and values[field] is not None:
                values[field] = as_mask(values[field])
        return _run_transform(self.sample_transform, columns.pack(values))

    def _number(self, index: int, name: str) -> int:
        if (value := self._rows.cells(index)[name].as_py()) is None:
            raise self._null(index, name)
        return int(value)

    def _null(self, index: int, name: str) -> SampleError:
        return SampleError(
            f"The column {name!r} of {self._rows.index.describe(index)} is null; leave such rows out with a Subset, or "
            "give the loader on_error='replace'."
        )

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return ParquetReader(self) if self._columns.image is None else ParquetImageReader(self, dtype)

    def _sample_bytes(self) -> int:
        return self._rows.stored_bytes // len(self)


def block_order(source: Any, lanes: int) -> Blocks | SegmentLanes | None:
    """Return the order for `shuffle="blocks"` if `source` is Parquet. Row groups that are decoded stay together."""
    if not isinstance(source, Parquet) or len(source) != len(rows := source._rows):
        return None
    if int(rows.whole_bytes.sum()) * _MOSTLY_PLACED < rows.stored_bytes:
        # One rank fetches two rounds of blocks ahead, which at the usual length could take a gigabyte.
        return Blocks.fitting(len(rows), lanes, 2 * source._sample_bytes())
    return SegmentLanes(rows.index.starts, digest(rows.index.starts), lanes)


def check_pyarrow() -> None:
    remedy = "install it with pip install 'feedline[parquet]'."
    try:
        import pyarrow
    except ImportError as error:
        raise ConfigError(f"Parquet files are read through pyarrow; {remedy}") from error
    if int(pyarrow.__version__.partition(".")[0]) < _OLDEST_PYARROW:
        raise ConfigError(f"Parquet needs pyarrow {_OLDEST_PYARROW} or later, not {pyarrow.__version__}; {remedy}")


def rows_of(parquet: Parquet) -> "ParquetRows":
    return parquet._rows


@spent_on(TRANSFORM)
def _run_transform(transform: Transform, value: Any) -> Any:
    return transform(value)


def _open_image(file: InMemory) -> Any:
    with blaming(file):
        return open_rgb(file, exif=True)


class ParquetReader(Reader):
    """Reads through the dataset's `__getitem__`, and answers from single columns where it can."""

    sample_stage = READ

    def __init__(self, dataset: Parquet) -> None:
        super().__init__(dataset)
        self._rows, self._columns = dataset._rows, dataset._columns
        self._transform_ids = id(dataset.transform), id(dataset.sample_transform)
        is_plain = not (self._columns.images | self._columns.nested).intersection(self._columns.sources)
        self._is_as_stored = is_plain and dataset.transform is None and dataset.sample_transform is None

    def range_finder(self) -> RangeFinder | None:
        return self._rows.byte_ranges if self._rows.is_remote else None

    def name(self, index: int) -> str:
        return f"sample {index} ({self._rows.index.describe(index)})"

    def fingerprint(self) -> str:
        return f"parquet:{self._rows.index.contents}"

    def signature(self) -> Any:
        return id(self._rows), self._transform_ids

    def begin_epoch(self, epoch: int) -> None:
        self._rows.begin_epoch()

    def explain(self) -> list[str]:
        return [*self._about_files(), "Not native: the samples have no image, so they are made by Python code."]

    def identity(self) -> list[Any]:
        """Describe the files' versions and the fields, in the same way in every process."""
        columns = self._columns
        return [self._rows.index.footers.keys, columns.sources, columns.names, columns.bare, sorted(columns.images)]

    def measurable_columns(self) -> list[str]:
        return self._columns.measurable()

    def column_numbers(self, name: str) -> NDArray[Any]:
        """Return each row's number, or the length of its list or text. The column need not be among the fields."""
        return self._rows.numbers(name)

    def lengths(self) -> Indices | None:
        if (name := self._token_column()) is None:
            return None
        if np.isnan(lengths := self._rows.numbers(name)).any():
            raise self.dataset._null(int(np.isnan(lengths).argmax()), name)
        return lengths.astype(np.int64)

    def document(self, index: int, key: int) -> Any:
        """Read a sample for `Packed`, which has no use for Python's lists."""
        return self._columns.pack(self._rows.arrays(index)) if self._is_as_stored else self.sample(index, key)

    def unnamed_token_fields(self) -> list[str]:
        """Return the fields if a list of them has made tuples of `input_ids` and others, and else nothing."""
        columns = self._columns
        is_tuple = self._is_as_stored and columns.names is None and not columns.bare
        return columns.sources if is_tuple and "input_ids" in columns.sources else []

    def _token_column(self) -> str | None:
        columns = self._columns
        named = dict(zip(columns.names or (), columns.sources, strict=False))
        name = columns.sources[0] if columns.bare else named.get("input_ids")
        return name if self._is_as_stored and name is not None and columns.is_list(name) else None

    def _about_files(self) -> list[str]:
        rows, columns = self._rows, self._columns
        lines = [f"Parquet files: {len(rows.files):,}. Fields: {', '.join(columns.sources)}."]
        if columns.image is not None:
            placed = int(rows.index.column("rows") @ rows.index.column("is_placed"))
            lines.append(f"In place: {placed:,} of {len(rows):,} images are read straight from their files.")
        if size := int(rows.whole_bytes.sum()):
            lines.append(
                f"Decoded by row group: {size / 1e6:,.1f} MB of columns, kept in {rows.others.folder} up to "
                f"{rows.others.limit / 1e9:.3g} GB."
            )
        return lines


class ParquetImageReader(EncodedImageReader, ParquetReader):
    """Writes an image, whole numbers and texts straight into the batch.

    If the sample has other fields, only its image is rendered natively.
    """

    exif = True

    def __init__(self, dataset: Parquet, dtype: torch.dtype | None) -> None:
        super().__init__(dataset, 3, dtype)
        columns = self._columns
        self.store = SeekStore.of(seek_namespace(self._rows.files))
        if dataset.sample_transform is not None:
            self.layout = self.warning = None
        assert columns.image is not None
        numbers = [field for field, name in enumerate(columns.sources) if columns.is_whole_number(name)]
        texts = [field for field, name in enumerate(columns.sources) if columns.is_text(name)]
        self._plain = [(columns.sources[field], field in texts) for field in numbers + texts]
        order = [columns.image, *numbers, *texts]
        self._is_flat = len(order) == len(columns.sources) and (columns.names is not None or order == sorted(order))
        if min(numbers, default=columns.image) < columns.image:
            self._pixel_table = None  # A GPU looks up only the batch's first tensor.
        if self.layout is not None and self._is_flat:
            tensors = (self.layout.fields[0], *(Field((), torch.int64) for _ in numbers))
            names = tuple((name, order.index(field)) for field, name in enumerate(columns.names or ()))
            self.layout = Layout(tensors, columns.bare, len(texts), names or None)
        else:
            self.layout = None

    def sample(self, index: int, key: int) -> Any:
        values = self._rows.values(index, lambda file: self._run_python_steps(self._image(index, key, file), 0)[0])
        if self.dataset.transform is not None and values[self._columns.image or 0] is None:
            raise self.dataset._null(index, self._columns.image_column)
        return self.dataset._finished(values)

    def _fill(self, run: Run) -> None:
        current, dataset = run.current, self.dataset
        for row, index in zip(run.rows.tolist(), run.indices.tolist(), strict=True):
            current.name = functools.partial(self.name, index)
            cells = self._rows.cells(index)
            for column, (name, is_text) in enumerate(self._plain, 1):
                value = self._rows.value(name, cells[name], index)
                if value is None and not is_text:
                    raise dataset._null(index, name)
                run.columns[column][row] = value

        def read(wanted: Indices) -> tuple[Files, Indices]:
            files = []
            for index in wanted.tolist():
                current.name = functools.partial(self.name, index)
                files.append(self.file(index))
            return files, np.arange(len(files), dtype=np.int64)

        self._fill_images(run, read)

    def signature(self) -> Any:
        return super().signature(), id(self._rows), id(self.store), self._transform_ids[1]

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self._rows.begin_epoch()

    def explain(self) -> list[str]:
        lines = [*self._about_files(), *super().explain()]
        if self.dataset.sample_transform is not None:
            lines.append("Not native: sample_transform, and collating.")
        elif not self._is_flat:
            lines.append(
                "Not native: collating, which takes one image, whole numbers and texts, and in a tuple in that order."
            )
        return lines

    def local_finder(self) -> LocalFinder | None:
        if all(file.is_remote for file in self._rows.files) or not self._rows.index.column("is_placed").any():
            return None
        return lambda indices: self._rows.local_reads(np.array(self._uncached(np.asarray(indices)), np.int64))

    def file(self, index: int) -> InMemory:
        if (file := self._rows.image(index)) is None:
            raise self.dataset._null(index, self._columns.image_column)
        return file

    def file_name(self, index: int) -> object:
        return self._rows.index.describe(index)

    def _local_path(self, index: int) -> str | None:
        rows = self._rows
        file = rows.files[rows.index.column("file")[rows.index.locate(index)[0]]]
        return None if file.is_remote else file.url

    def _usual_bytes_unless_jpeg(self) -> int | None:
        with contextlib.suppress(FeedlineError):  # The error is raised again when the sample is read.
            size: int = self.dataset._sample_bytes()
            if size < _SMALL_ROW_BYTES and not self._rows.is_remote and self.file(0).data[:2] != b"\xff\xd8":
                return size
        return None

    def _contents(self) -> Any:
        return self.fingerprint(), self._columns.image_column
