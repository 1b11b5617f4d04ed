"""Keeps decoded segments on disk, so that any thread, worker or rank of a node can read one row without the rest.

A compressed row group can only be decoded from its beginning, and a shuffled epoch has too many open to hold in memory.
"""

import contextlib
import errno
import os
import threading
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pyarrow as pa

from feedline.errors import SampleError, warn
from feedline.sources.parquet.faults import BadParquetFile
from feedline.sources.parquet.index import ParquetIndex
from feedline.sources.parquet.pieces import Pieces, Recent, write_pieces
from feedline.sources.tars.index import scratch_folder, writable
from feedline.storage import StorageError
from feedline.util.cache import DECODED_CACHE, DEFAULT_LIMIT, LOCK_SUFFIX, cache_limit, make_room
from feedline.util.files import building

_PIECE_BYTES = 1 << 14
_KEPT_BYTES, _KEPT_BATCH_BYTES = 1 << 25, 1 << 23
_TRIMS = 32  # A process looks at the whole folder each time that it has written this share of the limit.
_SAFE_SECONDS = 0.25  # A new file stays this long, so that its rows are read however small the limit is.
_BARE = b"an image"  # A piece that begins so is one image without Arrow's framing, which is slow to undo.
_ATTEMPTS, _WRITES = 8, 3
_TOO_MANY_DECODES = 3


def image_bytes_in(cell: Any) -> memoryview | None:
    stored = cell.get("bytes") if cell.is_valid and pa.types.is_struct(cell.type) else cell
    return memoryview(stored.as_buffer()).cast("B") if stored is not None and stored.is_valid else None


def _bytes_in(folder: str) -> int:
    size = 0
    for path in Path(folder).glob("*.rows"):
        with contextlib.suppress(OSError):  # Another process may be making room too.
            size += path.stat().st_size
    return size


class DecodedRows:
    """Some columns of all segments. Each segment is decoded on first use, by one process for all."""

    def __init__(self, index: ParquetIndex, names: tuple[str, ...], paths: tuple[str, ...] | None = None) -> None:
        """`paths` narrows struct columns to some of their members."""
        self._index, self._paths = index, paths or names
        self._is_image = names == (index.columns.image_column,)
        self._schema = index.columns.schema_of(names)
        if paths is not None:
            self._schema = pa.schema([(names[0], pa.struct([("path", pa.large_string())]))])
        # Rows cannot be read at all without a place for them, so with the cache turned off they get a temporary one.
        self.folder = writable(DECODED_CACHE.path()) if cache_limit() else scratch_folder()
        self.limit = cache_limit() or DEFAULT_LIMIT
        self._choice = ascii((self._paths, str(self._schema)))
        self._tables = Recent[int, Pieces](_KEPT_BYTES)
        self._batches = Recent[tuple[Pieces, int], Any](_KEPT_BATCH_BYTES)
        self._faults: dict[int, str] = {}
        self._decodes = Counter[int]()
        self._written, self._has_warned = self.limit, False

    def row(self, segment: int, row: int) -> tuple[Any, int]:
        """Return a small record batch, or else the bytes of a large image, and the row's number in it."""
        table, is_suspect = self._tables.get(segment) or self._table(segment), False
        for _ in range(_ATTEMPTS):
            if table is not None:
                number = int(table.rows.searchsorted(row, "right")) - 1
                if (batch := self._batch(table, number)) is not None:
                    return batch, row - int(table.rows[number])
            table, is_suspect = self._table(segment, row if is_suspect else None), True
        raise StorageError(
            f"The decoded rows of {self._url(segment)} keep vanishing from {self.folder}; raise FEEDLINE_CACHE_BYTES, "
            "and check that disk."
        )

    def prepare(self, segment: int, quit: threading.Event) -> None:
        if table := self._table(segment, quit=quit):
            table.touch()

    def begin_epoch(self) -> None:
        self._decodes.clear()

    def _batch(self, table: Pieces, number: int) -> Any:
        if (batch := self._batches.get((table, number))) is None:
            if (piece := table.read(number)) is None:
                return None
            if piece.startswith(_BARE):
                table.touch()
                return memoryview(piece)[len(_BARE) :]
            batch = pa.ipc.read_record_batch(pa.py_buffer(piece), self._schema)
            if batch.num_rows > 1:  # A row that is alone in its piece will not be wanted again soon.
                self._batches.put((table, number), batch, len(piece))
        table.touch()
        return batch

    def _table(
        self, segment: int, checked_row: int | None = None, quit: threading.Event | None = None
    ) -> Pieces | None:
        """Load a segment's table. The segment is decoded first if there is none, or if `checked_row` is damaged."""
        place = self._index.segment(segment)
        name = self._index.footers.path(place.file, "", self._choice, str(place[1:3]))
        stem = os.path.join(self.folder, os.path.basename(name))

        def load() -> Pieces | None:
            table = Pieces.load(f"{stem}.rows")
            if table is None or table.rows[-1] != place.rows:
                return None
            is_sound = checked_row is None or table.read(int(table.rows.searchsorted(checked_row, "right")) - 1)
            return self._tables.put(segment, table, table.nbytes) if is_sound else None

        if (table := load()) is None:
            with building(stem + LOCK_SUFFIX):
                if (table := load()) is None:
                    self._decode(segment, f"{stem}.rows", quit)
                    table = load()
        return table

    def _decode(self, segment: int, path: str, quit: threading.Event | None) -> None:
        if segment not in self._faults:
            try:
                self._write(segment, path, quit)
            except BadParquetFile as error:
                self._faults[segment] = str(error)  # Each of its rows may be asked for, and would fail as slowly.
        if segment in self._faults:
            raise SampleError(self._faults[segment])
        self._decodes[segment] += 1
        if self._decodes[segment] >= _TOO_MANY_DECODES and not self._has_warned:
            self._has_warned = True
            warn(
                f"Row groups of {self._url(segment)} are decoded again and again, since those in use do not fit in "
                f'{self.limit / 1e9:.3g} GB of cache. Give the loader shuffle="blocks" and perhaps fewer lanes=, or '
                "raise FEEDLINE_CACHE_BYTES."
            )

    def _write(self, segment: int, path: str, quit: threading.Event | None) -> None:
        """A disk that has less room than the limit gets a lower one."""
        for attempts_left in reversed(range(_WRITES)):
            if self._written >= self.limit // _TRIMS:
                self._written = 0
                with contextlib.suppress(OSError):
                    make_room(DECODED_CACHE, self.folder, self.limit, seconds=_SAFE_SECONDS)
            try:
                with contextlib.closing(self._pieces(segment, quit)) as pieces:
                    self._written += write_pieces(path, pieces)
                return
            except StorageError as error:
                is_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                if not (is_full and attempts_left and (held := _bytes_in(self.folder))):
                    raise
            self._written = self.limit = min(self.limit, held // 2)
            warn(
                f"The disk of {self.folder} is full, so fewer decoded rows are kept there; lower FEEDLINE_CACHE_BYTES, "
                "or move the cache with FEEDLINE_CACHE."
            )

    def _pieces(self, segment: int, quit: threading.Event | None) -> Generator[tuple[int, bytes], None, None]:
        place = self._index.segment(segment)
        groups = range(place.first_group, place.stop_group)
        for batch in self._index.footers.batches(place.file, groups, self._paths, quit):
            try:
                batch = batch.select(self._schema.names).cast(self._schema)
            except (pa.ArrowException, ValueError) as error:
                raise BadParquetFile(f"{self._url(segment)} holds bad values ({error}); leave it out.") from error
            rows = max(1, _PIECE_BYTES * batch.num_rows // max(1, batch.nbytes))
            for start in range(0, batch.num_rows, rows):
                piece = batch.slice(start, rows)
                image = image_bytes_in(piece.column(0)[0]) if rows == 1 and self._is_image else None
                yield piece.num_rows, piece.serialize() if image is None else _BARE + image

    def _url(self, segment: int) -> str:
        return self._index.files[self._index.segment(segment).file].url
