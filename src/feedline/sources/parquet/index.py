"""What is learned once about Parquet files and kept in the cache: footers, segments, and the places of images.

A segment is one row group, or a few small ones in a row. It is what is decoded at a time, and what `shuffle="blocks"`
keeps together, so the rule for cutting them must not change.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.errors import warn
from feedline.sampling.permutation import Indices
from feedline.sources.parquet.columns import ChosenColumns
from feedline.sources.parquet.faults import BadParquetFile
from feedline.sources.parquet.pieces import Pieces, Recent, read_whole, write_pieces
from feedline.sources.parquet.places import find_places, may_lie_whole
from feedline.sources.parquet.reading import (
    LargePages,
    leaves_of_columns,
    read_batches,
    read_footer,
    read_tail,
)
from feedline.sources.protocol import digest
from feedline.sources.tars.index import writable
from feedline.storage import Storage, StorageError, StoredObject
from feedline.util.cache import LOCK_SUFFIX, PARQUET_CACHE
from feedline.util.files import building, is_being_built, remove
from feedline.util.threads import as_finished, in_order

_SEGMENT_BYTES = 1 << 20
_MOST_REPEATS = 1.1  # A dictionary stores a repeated image once, and reading it in place would fetch it each time.
_KEPT_BYTES = 1 << 25
_FOOTER_GROWTH = 4  # A footer takes about this many times its size once it is parsed.
_LONG_SCAN_BYTES = 10**10
_LOOKUPS = 32


class Segment(NamedTuple):
    file: int
    first_group: int
    stop_group: int
    rows: int
    image_bytes: int  # These two are the sizes in the file.
    other_bytes: int
    is_placed: int  # Its images are read where they lie.


def cache_name(*parts: str) -> str:
    return digest(*parts) + digest("", *parts)


def _key_of(file: StoredObject) -> str:
    """Archives and container images set times of whole seconds, which other contents of the same size may have too."""
    if not file.is_remote and int(file.version) % 10**9 == 0:
        with contextlib.suppress(OSError):  # Reading the file will tell what is wrong.
            return cache_name(file.key, str(os.stat(file.url).st_ctime_ns))
    return file.key


class Footers:
    """Each file's footer, which is fetched once and then comes from the cache."""

    def __init__(self, storage: Storage, files: Sequence[StoredObject]) -> None:
        self.storage, self.files = storage, files
        self.folder = writable(PARQUET_CACHE.path())
        self.large_pages = LargePages(self.folder)
        self._parsed = Recent[int, tuple[Any, str]](_KEPT_BYTES)
        self.keys = list(map(_key_of, files))
        # Some web servers tell no version, and then only a file's end shows that it is another.
        unversioned = [number for number, file in enumerate(files) if not file.version]
        tails = in_order(
            lambda number: digest(read_tail(storage, files[number])), unversioned, _LOOKUPS, "feedline-find"
        )
        for number, tail in zip(unversioned, tails, strict=True):
            self.keys[number] = cache_name(self.keys[number], tail)

    def path(self, file: int, ending: str, *parts: str) -> str:
        return os.path.join(self.folder, cache_name(self.keys[file], *parts) + ending)

    def get(self, file: int) -> tuple[Any, str]:
        """Return a file's footer, and the digest of its contents."""
        if known := self._parsed.get(file):
            return known
        kept = read_whole(path := self.path(file, ".footer"))
        if kept is None or len(kept) != 2:
            data, contents = read_footer(self.storage, self.files[file])
            kept = [data, contents.encode()]
            with contextlib.suppress(StorageError):
                write_pieces(path, ((0, piece) for piece in kept))
        footer = pq.read_metadata(pa.BufferReader(kept[0]))
        return self._parsed.put(file, (footer, kept[1].decode()), _FOOTER_GROWTH * len(kept[0]))

    def forget(self, file: int) -> None:
        remove(self.path(file, ".footer"))
        self._parsed = Recent(_KEPT_BYTES)

    def schema(self, file: int) -> Any:
        footer = self.get(file)[0]
        try:
            return pq.ParquetFile(pa.BufferReader(b""), metadata=footer).schema_arrow
        except (pa.ArrowException, OSError, ValueError) as error:
            url = self.files[file].url
            raise BadParquetFile(f"{url} has a schema that pyarrow cannot read ({error}); leave it out.") from error

    def batches(self, file: int, groups: range, columns: Sequence[str], *options: Any) -> Generator[Any, None, None]:
        footer = self.get(file)[0]
        return read_batches(self.storage, self.files[file], footer, groups, columns, self.large_pages, *options)


class ParquetIndex:
    """The segments of all files, in order. It takes no lock within a process, so it is safe after a fork."""

    def __init__(self, footers: Footers, columns: ChosenColumns) -> None:
        self.footers, self.columns, self.files = footers, columns, footers.files
        self._choice = ascii((columns.image_column, columns.others, columns.is_default))
        self._open()

    def renew(self) -> None:
        """Index the files again, whatever is known of them."""
        self.forget(range(len(self.files)))
        self._open()

    def _open(self) -> None:
        self._tables = Recent[int, Pieces](_KEPT_BYTES)
        self._places = Recent[int, Indices](_KEPT_BYTES)
        path = self._manifest_path()
        kept = read_whole(path)
        if kept is None or len(kept) != 2:
            kept = self._survey()
            with contextlib.suppress(StorageError):  # The manifest only makes the next start quicker.
                write_pieces(path, ((0, piece) for piece in kept))
        self.table: Indices = np.frombuffer(kept[0], "<i8").reshape(-1, len(Segment._fields))
        self.contents = kept[1].decode()
        self.starts: Indices = np.concatenate([[0], self.column("rows").cumsum()])
        self._first_segments = self.column("file").searchsorted(np.arange(len(self.files)))

    def column(self, name: str) -> Indices:
        return self.table[:, Segment._fields.index(name)]

    def segment(self, number: int) -> Segment:
        return Segment(*self.table[number].tolist())

    def locate(self, sample: int) -> tuple[int, int]:
        """Return a sample's segment, and its row there."""
        number = int(self.starts.searchsorted(sample, "right")) - 1
        return number, sample - int(self.starts[number])

    def describe(self, sample: int) -> str:
        """Say where a sample is without reading anything, since the storage may be what has stalled."""
        file = int(self.table[self.locate(sample)[0], 0])
        return f"row {sample - self.starts[self._first_segments[file]]} in {self.files[file].url}"

    def places(self, number: int) -> Indices:
        """Return the offset, length and checksum of each image in a segment that `is_placed`."""
        if (places := self._places.get(number)) is not None:
            return places
        file = self.segment(number).file
        piece = self._read_places(self._tables.get(file), file, number)
        if not piece:
            with building(self._lock_path(file)):
                piece = self._read_places(Pieces.load(self._places_path(file)), file, number)
                if not piece:
                    self._scan(file, None)
                    piece = self._read_places(Pieces.load(self._places_path(file)), file, number)
        if not piece:
            raise self.outdated(file, "its images are not where they were")
        return self._places.put(number, np.frombuffer(piece, "<i8").reshape(-1, 3), len(piece))

    def outdated(self, file: int, how: str) -> StorageError:
        self.forget([file])
        return StorageError(
            f"{self.files[file].url} has changed since it was indexed: {how}; open the dataset again, which indexes "
            "it anew."
        )

    def forget(self, files: Sequence[int]) -> None:
        remove(self._manifest_path())
        for file in files:
            remove(self._places_path(file))
            self.footers.forget(file)

    def _read_places(self, table: Pieces | None, file: int, number: int) -> bytes | None:
        table, within = table or Pieces.load(self._places_path(file)), number - int(self._first_segments[file])
        if table is None or within >= len(table):
            return None
        piece = self._tables.put(file, table, table.nbytes).read(within)
        return piece if piece and len(piece) == 24 * self.segment(number).rows else None

    def _survey(self) -> list[bytes]:
        def describe(file: int) -> tuple[list[Segment], str]:
            check_schema(self.footers, self.columns, file)
            return self._segments(file), self.footers.get(file)[1]

        found = list(in_order(describe, range(len(self.files)), _LOOKUPS, "feedline-index"))
        placed = self._scan_all({file: its for file, (its, _) in enumerate(found) if any(s.is_placed for s in its)})
        segments = [
            segment._replace(is_placed=file in placed and placed[file][within])
            for file, (its, _) in enumerate(found)
            for within, segment in enumerate(its)
        ]
        return [np.array(segments, "<i8").tobytes(), digest("".join(contents for _, contents in found)).encode()]

    def _segments(self, file: int) -> list[Segment]:
        """Cut a file into segments. So far `is_placed` says only that the images are not compressed."""
        footer, columns = self.footers.get(file)[0], self.columns
        images = [] if columns.image is None else leaves_of_columns(footer, [columns.image_leaf])
        others = leaves_of_columns(footer, columns.others)
        segments, size = list[Segment](), _SEGMENT_BYTES
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            of_image, of_others = ([group.column(leaf) for leaf in leaves] for leaves in (images, others))
            if size >= _SEGMENT_BYTES and group.num_rows:
                segments.append(Segment(file, number, number, 0, 0, 0, bool(images)))
                size = 0
            if group.num_rows:
                _, first, _, rows, image_bytes, other_bytes, is_placed = segments.pop()
                image_bytes += sum(chunk.total_compressed_size for chunk in of_image)
                other_bytes += sum(chunk.total_compressed_size for chunk in of_others)
                is_placed = is_placed and all(map(may_lie_whole, of_image))
                size += sum(chunk.total_uncompressed_size for chunk in of_image + of_others)
                rows += group.num_rows
                segments.append(Segment(file, first, number + 1, rows, image_bytes, other_bytes, is_placed))
        counts = [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]
        if min(counts, default=0) < 0 or sum(counts) != footer.num_rows:
            raise BadParquetFile(
                f"{self.files[file].url} is damaged, since its row groups have {sum(counts):,} rows and its footer "
                f"says {footer.num_rows:,}; copy it again, or leave it out."
            )
        return segments

    def _scan_all(self, wanted: dict[int, list[Segment]]) -> dict[int, list[bool]]:
        """Index the images of these files, and tell for each of their segments whether that was possible."""
        left = [file for file in wanted if not os.path.exists(self._places_path(file))]
        if (size := sum(each.image_bytes for file in left for each in wanted[file])) > _LONG_SCAN_BYTES:
            warn(
                f"Reading {len(left):,} Parquet file(s), {size / 1e9:,.0f} GB, to index their images in "
                f"{self.footers.folder}. This is done once; `feedline index FILES` does it ahead of training."
            )

        def placed(wait: bool, file: int, stop: threading.Event) -> list[bool] | None:
            if not wait and is_being_built(self._lock_path(file)):
                return None
            with building(self._lock_path(file)):
                kept = read_whole(self._places_path(file))
                return list(map(bool, kept if kept and len(kept) == len(wanted[file]) else self._scan(file, stop)))

        # Ranks share the work: each first scans the files that no other has locked, and then waits for the rest.
        found: dict[int, list[bool]] = {}
        for wait in False, True:
            turn = as_finished(partial(placed, wait), [file for file in wanted if file not in found])
            found |= {file: flags for file, flags in turn if flags is not None}
        return found

    def _scan(self, file: int, stop: threading.Event | None) -> list[bytes]:
        pieces = [self._scan_segment(each, stop) if each.is_placed else b"" for each in self._segments(file)]
        write_pieces(self._places_path(file), ((len(piece) // 24, piece) for piece in pieces))
        return pieces

    def _scan_segment(self, segment: Segment, stop: threading.Event | None) -> bytes:
        footer, name, found = self.footers.get(segment.file)[0], self.columns.image_leaf, []
        leaf = leaves_of_columns(footer, [name])[0]

        def values(group: int, on_read: Callable[[int, bytes], None]) -> Iterator[Any]:
            for batch in self.footers.batches(segment.file, range(group, group + 1), [name], stop, on_read):
                column = batch.column(self.columns.image_column)
                column = column.flatten()[0] if pa.types.is_struct(column.type) else column
                yield column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

        for group in range(segment.first_group, segment.stop_group):
            if (places := find_places(footer.row_group(group).column(leaf), partial(values, group))) is None:
                return b""
            found.append(places)
        places = np.concatenate(found)
        return b"" if places[:, 1].sum() > _MOST_REPEATS * segment.image_bytes else places.astype("<i8").tobytes()

    def _manifest_path(self) -> str:
        return os.path.join(self.footers.folder, cache_name("".join(self.footers.keys), self._choice) + ".manifest")

    def _places_path(self, file: int) -> str:
        """The other columns have a say in where segments are cut, so the name depends on them too."""
        return self.footers.path(file, ".places", self._choice)

    def _lock_path(self, file: int) -> str:
        return self.footers.path(file, LOCK_SUFFIX, self._choice)


def check_schema(footers: Footers, columns: ChosenColumns, file: int, names: Sequence[str] | None = None) -> None:
    if difference := columns.difference(footers.schema(file), footers.files[file].url, names):
        raise BadParquetFile(
            f"{footers.files[file].url} has another schema: {difference}. Leave the file out, or pass fields= to read "
            "only columns that agree."
        )
