"""Lets pyarrow read a stored file: its footer, and then chosen columns of some row groups, within bounded memory."""

import atexit
import contextlib
import io
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute  # pyarrow would import this on a thread, and a fork meanwhile would leave the child waiting.
import pyarrow.parquet as pq

from feedline.errors import FeedlineError
from feedline.sources.parquet.faults import BadParquetFile
from feedline.sources.protocol import digest
from feedline.storage import Storage, StoredObject
from feedline.storage.prefetch import AbandonedError
from feedline.util.cache import LOCK_SUFFIX
from feedline.util.files import locked
from feedline.util.formats import BEGINNING_BYTES, format_of

_TAIL_BYTES = 1 << 16  # Fingerprints hash this much of each file's end, so it must not change.
_LARGEST_FOOTER = 1 << 29
_BUFFER_BYTES = _BATCH_BYTES = 1 << 22
_WHOLE_READ_BYTES = 1 << 23
_LARGE_PAGE_BYTES = 1 << 24
_BATCH_ROWS = 512
_TURNS = 64
_EXIT_SECONDS = 5.0

_exiting = threading.Event()
_under_way: set[object] = set()
os.register_at_fork(after_in_child=_under_way.clear)


@atexit.register
def _finish_reads() -> None:
    """A daemon thread that is inside pyarrow while Python shuts down would abort the process."""
    _exiting.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    while _under_way and time.monotonic() < deadline:
        time.sleep(0.005)


def leaves_of_columns(footer: Any, names: Sequence[str]) -> list[int]:
    """Return the numbers of the stored columns that make up these fields. A struct has one for each of its members."""
    paths = (footer.schema.column(number).path for number in range(footer.num_columns))
    prefixes = tuple(f"{name}." for name in names)
    return [number for number, path in enumerate(paths) if f"{path}.".startswith(prefixes)]


def start_of(chunk: Any) -> int:
    """Return where a column chunk begins. Writers give 0 for a page that a chunk does not have."""
    return int(min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0))


def read_tail(storage: Storage, file: StoredObject) -> bytes:
    return bytes(_read(storage, file, max(0, file.size - _TAIL_BYTES), file.size))


def read_footer(storage: Storage, file: StoredObject) -> tuple[bytes, str]:
    """Return the footer as a file of its own, and a digest that identifies the contents wherever they lie."""
    tail = read_tail(storage, file)
    if not tail.endswith((b"PAR1", b"PARE")):
        beginning = bytes(_read(storage, file, 0, min(file.size, BEGINNING_BYTES)))
        if file.size and not beginning.startswith(b"PAR1"):
            found = format_of(beginning=beginning) or "no Parquet file; leave it out of the pattern"
            raise BadParquetFile(f"{file.url} is {found}.")
        raise BadParquetFile(f"{file.url} is {'cut short' if file.size else 'empty'}; copy it again, or leave it out.")
    length = int.from_bytes(tail[-8:-4], "little") + 8  # A file ends with its footer, that length and the magic word.
    with _StoredFile(storage, file).reading():
        if length > min(file.size, _LARGEST_FOOTER):
            raise ValueError(f"its footer claims {length:,} bytes")
        before = _read(storage, file, file.size - length, file.size - len(tail)) if length > len(tail) else b""
        footer = b"".join([b"PAR1", before, tail[-length:]])
        _check_chunks(pq.read_metadata(pa.BufferReader(footer)), _SizeOnly(file.size))
    return footer, digest(str(file.size), tail)


def _check_chunks(footer: Any, source: "_SizeOnly") -> None:
    """Have pyarrow plan a read of every column chunk, and stop it at its first read.

    If a chunk's metadata is damaged, planning raises an error, whereas asking for that metadata aborts the process.
    """
    try:
        next(pq.ParquetFile(source, metadata=footer, pre_buffer=True).iter_batches(1, use_threads=False), None)
    except Exception:
        if not source.was_read:
            raise


class LargePages:
    """Lets one thread or worker of a rank at a time decode a large page, which takes several times its size."""

    def __init__(self, folder: str) -> None:
        self._folder, self._owner = folder, os.getpid()

    @contextlib.contextmanager
    def turn(self, give_up: Callable[[], bool]) -> Iterator[None]:
        name = digest(socket.gethostname()) + digest(str(self._owner % _TURNS)) + LOCK_SUFFIX
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # The lock only saves memory.
                os.makedirs(self._folder, exist_ok=True)
                descriptor = os.open(os.path.join(self._folder, name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
                stack.callback(os.close, descriptor)
                stack.enter_context(locked(descriptor, math.inf, give_up=give_up))
            stack.callback(pa.default_memory_pool().release_unused)
            yield


def read_batches(
    storage: Storage,
    file: StoredObject,
    footer: Any,
    groups: range,
    columns: Sequence[str],
    large_pages: LargePages,
    quit: threading.Event | None = None,
    on_read: Callable[[int, bytes], None] | None = None,
) -> Generator[Any, None, None]:
    """Yield the rows as small record batches. `on_read` sees the offset and the bytes of each read.

    Close the generator when done with it: it may hold the turn for large pages, and a traceback would keep it alive.
    """
    leaves = leaves_of_columns(footer, columns)
    for number in groups:
        source = _StoredFile(storage, file, quit, on_read)
        with source.reading():
            group = footer.row_group(number)
            if not group.num_rows:
                continue
            chunks = [group.column(leaf) for leaf in leaves]
            source.expect(chunks, large_pages)
            size = sum(chunk.total_uncompressed_size for chunk in chunks)
            batch_rows = min(_BATCH_ROWS, max(1, _BATCH_BYTES * group.num_rows // max(1, size)))
            options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, "page_checksum_verification": True}
            batches = pq.ParquetFile(source, metadata=footer, **options).iter_batches(
                batch_rows, [number], list(columns), use_threads=False
            )
            rows = 0
            with contextlib.closing(batches):
                for batch in batches:
                    source.check_wanted()
                    batch.validate()
                    rows += batch.num_rows
                    yield batch
            if rows != group.num_rows:
                raise ValueError(f"row group {number} has {rows:,} rows, and its footer says {group.num_rows:,}")


def _read(storage: Storage, file: StoredObject, start: int, stop: int, quit: threading.Event | None = None) -> Any:
    """Read without waiting for read-ahead, which may itself be waiting for this."""
    is_fetched = file.is_remote and start < stop
    return storage.fetch(file, start, stop, quit) if is_fetched else storage.read(file, start, stop)


class _SizeOnly(io.RawIOBase):
    """A file that has a size and no bytes."""

    def __init__(self, size: int) -> None:
        self._size, self._offset, self.was_read = size, 0, False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1, /) -> Any:
        self.was_read = True
        raise EOFError


class _StoredFile(_SizeOnly):
    """Gives pyarrow the bytes that it asks for, and keeps a failure of the storage apart from damage to the file."""

    def __init__(
        self,
        storage: Storage,
        file: StoredObject,
        quit: threading.Event | None = None,
        on_read: Callable[[int, bytes], None] | None = None,
    ) -> None:
        super().__init__(file.size)
        self._storage, self._file, self._quit, self._on_read = storage, file, quit, on_read
        self._expansion, self._buffered = 1.0, 0
        self._failure: BaseException | None = None
        self._large_pages: LargePages | None = None
        self._stack = contextlib.ExitStack()
        self._runs: list[tuple[int, int]] = []
        self._held: dict[int, Any] = {}  # This has the bytes of each run that has been read, by its start.

    def expect(self, chunks: list[Any], large_pages: LargePages) -> None:
        """Have small chunks that touch each other read in one request."""
        self._large_pages = large_pages
        # Each column has a buffer of its own, so a wide table takes as much memory as a large page.
        self._buffered = sum(min(chunk.total_uncompressed_size, _BUFFER_BYTES) for chunk in chunks)
        for chunk in sorted(chunks, key=start_of):
            start, stop = start_of(chunk), start_of(chunk) + chunk.total_compressed_size
            self._expansion = max(self._expansion, chunk.total_uncompressed_size / max(1, stop - start))
            if self._runs and self._runs[-1][1] == start and stop - self._runs[-1][0] <= _WHOLE_READ_BYTES:
                start = self._runs.pop()[0]
            if stop - start <= _WHOLE_READ_BYTES:
                self._runs.append((start, stop))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        _under_way.add(self)
        try:
            with self._stack:
                self.check_wanted()
                yield
        except (FeedlineError, AbandonedError, MemoryError):
            raise
        except Exception as error:
            if self._failure is not None:
                raise self._failure from None
            reason = " ".join(str(error).split()).rstrip(".")[:300] or type(error).__name__
            raise BadParquetFile(
                f"{self._file.url} is damaged, or pyarrow cannot read it ({reason}); copy it again, or leave it out."
            ) from error
        finally:
            _under_way.discard(self)

    def check_wanted(self) -> None:
        if self._is_abandoned():
            raise AbandonedError("The loader was closed while it read Parquet.")

    def _is_abandoned(self) -> bool:
        is_left_over = _exiting.is_set() and threading.current_thread().daemon
        return is_left_over or (self._quit is not None and self._quit.is_set())

    def read(self, size: int = -1, /) -> Any:
        start = min(max(self._offset, 0), self._file.size)
        stop = self._file.size if size < 0 else min(start + size, self._file.size)
        try:
            # The size of a page shows only in the read that pyarrow makes for it.
            is_large = max((stop - start) * self._expansion, self._buffered) > _LARGE_PAGE_BYTES
            if is_large and self._large_pages is not None:
                large_pages, self._large_pages = self._large_pages, None
                self._stack.enter_context(large_pages.turn(self._is_abandoned))
            self.check_wanted()
            data = self._bytes(start, stop)
        except BaseException as error:
            self._failure = error  # pyarrow may pass it on as an error of its own.
            raise
        if self._on_read is not None:
            self._on_read(start, data)
        self._offset = stop
        return data

    def _bytes(self, start: int, stop: int) -> Any:
        for first, last in self._runs:
            if 0 <= first <= start and stop <= last <= self._file.size:
                if first not in self._held:
                    self._held[first] = _read(self._storage, self._file, first, last, self._quit)
                return memoryview(self._held[first])[start - first : stop - first]
        return _read(self._storage, self._file, start, stop, self._quit)
