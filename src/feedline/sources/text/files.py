"""Finds the token files that a pattern names, and reads them as one run of tokens. No file is kept open."""

import bisect
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.sources.protocol import digest
from feedline.sources.splits import warn_of_joined_splits
from feedline.sources.text.formats import TOKEN_SUFFIXES, TokenFile, open_token_file
from feedline.sources.text.samples import IGNORED
from feedline.storage import ByteRanges, Storage, StoredObject, shown
from feedline.storage.local_prefetch import LocalRead, part_of
from feedline.util.threads import in_order

PARALLEL_REQUESTS = 32
_IN_FOLDER = "*{" + ",".join(TOKEN_SUFFIXES) + "}"
# A file with one of these endings describes a token file, whose name has the other ending in its place.
_INDEXES = {".idx": ".bin", ".index": ""}
_SIDECARS = (*_INDEXES, ".meta.json", ".metadata", ".loss", ".csv.gz")
_TABLE_BYTES_AT_OPEN = 1 << 20  # Tables must be read whole, so only this much of them is checked at the start.


class TokenFiles:
    def __init__(self, storage: Storage, pattern: Any, dtype: np.dtype[Any] | None) -> None:
        self.storage = storage
        found, open_one = find_token_files(storage, pattern, dtype)
        self.is_remote = any(each.is_remote for each in found)
        # The first is opened alone, so that a missing dtype or a denied request fails only once.
        opened, rest = [open_one(found[0])], found[1:]
        opened += (
            in_order(open_one, rest, PARALLEL_REQUESTS, "feedline-open") if self.is_remote else map(open_one, rest)
        )
        _check_tables(storage, opened)
        self.files = [file for file in opened if file.tokens]
        if not self.files:
            raise ConfigError(f"There are no tokens in {len(found):,} file(s), starting with {found[0].url}.")
        self.starts = [0, *itertools.accumulate(file.tokens for file in self.files)]
        self.tokens = self.starts[-1]
        self.has_loss_masks = any(file.loss_mask for file in self.files)
        self.fingerprint = digest(*(file.fingerprint for file in self.files))
        warn_of_joined_splits(found)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Return these tokens in their stored dtype, or as int64 if they span files."""
        parts = [
            np.frombuffer(self.storage.read(file.stored, file.byte_of(first), file.byte_of(last)), file.dtype)
            for file, first, last in self._pieces(start, stop)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64)

    def labels(self, tokens: NDArray[Any], start: int) -> NDArray[Any]:
        """Apply the files' loss masks to the tokens that were read from `start`."""
        if not self.has_loss_masks:
            return tokens
        labels, done = tokens.astype(np.int64), 0
        for file, first, last in self._pieces(start, start + len(tokens)):
            if file.loss_mask is not None:
                mask = np.frombuffer(self.storage.read(file.loss_mask, first, last), np.uint8)
                labels[done : done + len(mask)][mask == 0] = IGNORED
            done += last - first
        return labels

    def byte_ranges(self, spans: Iterable[tuple[int, int]]) -> list[ByteRanges]:
        """Say where the remote bytes of each span of tokens are."""
        numbers: dict[StoredObject, int] = {}
        found = [
            (row, numbers.setdefault(stored, len(numbers)), first, last)
            for row, span in enumerate(spans)
            for stored, first, last in self._reads(*span)
            if stored.is_remote
        ]
        return [ByteRanges(self.storage, list(numbers), *np.array(found, np.int64).reshape(-1, 4).T)]

    def local_reads(self, spans: Iterable[tuple[int, int]]) -> list[LocalRead]:
        """List the local reads for each span of tokens."""
        reads = (each for span in spans for each in self._reads(*span))
        return [LocalRead(file.url, part_of(file, first, last)) for file, first, last in reads if not file.is_remote]

    def number_at(self, token: int) -> int:
        """Return the number of the file that holds this token."""
        return min(bisect.bisect_right(self.starts, token), len(self.files)) - 1

    def describe(self, token: int) -> str:
        number = self.number_at(token)
        return f"from token {token - self.starts[number]:,} of {self.files[number].stored.url}"

    def cache_key(self) -> str:
        """Return a text that changes whenever any file or index is written again."""
        return "".join(
            f"{file.stored.key}{file.dtype.str}{(file.index.stored if file.index else file.table or file.stored).key}"
            for file in self.files
        )

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[TokenFile, int, int]]:
        """Yield each file that has some of these tokens, and where they start and stop among its own."""
        number = self.number_at(start)
        while start < stop:
            base, end = self.starts[number], min(stop, self.starts[number + 1])
            yield self.files[number], start - base, end - base
            number, start = number + 1, end

    def _reads(self, start: int, stop: int) -> Iterator[tuple[StoredObject, int, int]]:
        """Yield the ranges of bytes that `read` and `labels` take for these tokens."""
        for file, first, last in self._pieces(start, stop):
            yield file.stored, file.byte_of(first), file.byte_of(last)
            if file.loss_mask is not None:
                yield file.loss_mask, first, last


def _check_tables(storage: Storage, files: list[TokenFile]) -> None:
    left = _TABLE_BYTES_AT_OPEN
    for file in files:
        if file.table is not None and ((cost := max(file.table.size, 1 << 14)) <= left or not file.tokens):
            left -= cost
            file.bounds(storage)


def find_token_files(
    storage: Storage, pattern: Any, dtype: np.dtype[Any] | None
) -> tuple[list[StoredObject], Callable[[StoredObject], TokenFile]]:
    """Return the token files that a pattern names, and a function that opens any of them."""
    listed = list_files(storage, pattern)
    beside = partial(_beside, storage, {each.url: each for each in listed})
    found = _token_files_among(listed, beside)
    return found, lambda stored: open_token_file(storage, stored, partial(beside, stored), dtype)


def list_files(storage: Storage, pattern: Any, inside: str = _IN_FOLDER) -> list[StoredObject]:
    """Expand a pattern in which any name may be a prefix without its `.bin`, as Megatron takes them."""
    names = list(pattern) if isinstance(pattern, Iterator) else pattern
    try:
        return storage.expand(names, inside)
    except ConfigError:
        if isinstance(names, str | os.PathLike):
            with contextlib.suppress(ConfigError):
                return storage.expand(f"{os.fspath(names)}.bin", inside)
        elif isinstance(names, list | tuple) and names and all(isinstance(each, str | os.PathLike) for each in names):
            found = in_order(partial(list_files, storage, inside=inside), names, PARALLEL_REQUESTS, "feedline-find")
            return list(itertools.chain.from_iterable(found))
        raise


def _beside(
    storage: Storage, listed: Mapping[str, StoredObject], stored: StoredObject, old: str, new: str
) -> StoredObject | None:
    url = stored.url.removesuffix(old) + new
    if url in listed or (stored.address != shown(stored.address) and "?" in stored.address):
        return listed.get(url)  # A signed URL is good for one object, so its index has to be listed too.
    return storage.find(stored.address.removesuffix(old) + new)


def _token_files_among(listed: list[StoredObject], beside: Callable[..., StoredObject | None]) -> list[StoredObject]:
    """Leave out the files that describe others. An index that is listed without its tokens stands for them."""
    urls, found = {each.url for each in listed}, []
    for stored in listed:
        ending = os.path.splitext(stored.url)[1]
        if not stored.url.endswith(_SIDECARS):
            found.append(stored)
        elif ending in _INDEXES and (url := stored.url.removesuffix(ending) + _INDEXES[ending]) not in urls:
            if (data := beside(stored, ending, _INDEXES[ending])) is None:
                raise ConfigError(f"{stored.url} is an index, but its tokens, {url}, are missing; copy them too.")
            found.append(data)
    if not found:
        raise ConfigError(f"{listed[0].url} describes a token file; pass that file itself.")
    return found
