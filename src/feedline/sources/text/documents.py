"""Says where documents begin in a run of token files. All bounds here count tokens from the start of the first file."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError, warn
from feedline.sampling.permutation import Indices
from feedline.sources.protocol import digest
from feedline.sources.text.array_cache import cached_array
from feedline.sources.text.files import PARALLEL_REQUESTS, TokenFiles
from feedline.util.cache import cache_directory
from feedline.util.threads import cached_property, in_order

_PAGE_DOCUMENTS = 4096
_PAGES_KEPT = 1024  # These take 32 MB.
_SCAN_TOKENS, _SEARCH_TOKENS = 1 << 21, 1 << 16
_LONGEST_SEARCH_TOKENS = 1 << 27  # No document is this long, so the search for its end gives up.
_SCAN_THREADS = 8
_WORTH_CACHING_TOKENS = 1 << 22
_LONG_SCAN_TOKENS = 5 * 10**9


class Separator(NamedTuple):
    """The token that ends each document (`eos`), or that begins each (`bos`)."""

    name: str
    token: int

    def starts_in(self, tokens: NDArray[Any]) -> Indices:
        return np.flatnonzero(tokens == self.token) + (self.name == "eos")

    def missing(self, tokens: str) -> ConfigError:
        return ConfigError(
            f"{self.name}={self.token} is not among the {tokens}; pass the id that the data was written with, and "
            "check dtype=."
        )

    def next_start(self, files: TokenFiles, token: int, stop: int) -> int:
        """Return the first start of a document from `token` on, or `stop` if there is none before it."""
        for start in range(max(token - 1, 0), stop, _SEARCH_TOKENS):
            starts = start + self.starts_in(files.read(start, min(start + _SEARCH_TOKENS, stop)))
            if (later := starts[starts >= token]).size:
                return int(later[0])
            if start - token > _LONGEST_SEARCH_TOKENS:
                raise self.missing(f"{start - token:,} tokens {files.describe(token)} on")
        return stop


class IndexedDocuments:
    """Reads the files' own indexes a page at a time, so that neither start-up nor memory grows with their size."""

    def __init__(self, files: TokenFiles) -> None:
        self._files = files
        self._indexes = [file.index for file in files.files if file.index is not None]
        self._firsts = [0, *itertools.accumulate(index.count for index in self._indexes)]
        self.count = self._firsts[-1]
        self._page = functools.lru_cache(_PAGES_KEPT)(self._read_page)

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedDocuments, (self._files,)

    def span(self, document: int) -> tuple[int, int]:
        number, page, row = self._place(document)
        start, stop = self._page(number, page)[row : row + 2].tolist()
        return start, stop

    def prepare(self, documents: list[int]) -> None:
        """Fetch the pages of these documents side by side."""
        pages = list({self._place(document)[:2] for document in documents})
        for _ in in_order(lambda page: self._page(*page), pages, PARALLEL_REQUESTS, "feedline-index"):
            pass

    def lengths(self, documents: range) -> Indices:
        lengths = np.empty(len(documents), np.int64)
        for index, first in zip(self._indexes, self._firsts, strict=False):
            start, stop = max(documents.start, first), min(documents.stop, first + index.count)
            for low in range(start, stop, _SCAN_TOKENS):
                high = min(low + _SCAN_TOKENS, stop)
                lengths[low - documents.start : high - documents.start] = np.diff(
                    index.bounds(low - first, high - first)
                )
        return lengths

    def starts_within(self, start: int, stop: int) -> Indices:
        found = []
        while start < stop:
            bounds = self._page_at(start)
            found.append(bounds[bounds.searchsorted(start) : bounds.searchsorted(stop)])
            start = int(bounds[-1])
        return np.concatenate(found)

    def _place(self, document: int) -> tuple[int, int, int]:
        number = bisect.bisect_right(self._firsts, document) - 1
        return number, *divmod(document - self._firsts[number], _PAGE_DOCUMENTS)

    def _page_at(self, token: int) -> Indices:
        """Search by interpolation, which usually hits at once. Every third step halves, which limits the worst case."""
        number = self._files.number_at(token)
        count = self._indexes[number].count
        low, high, (low_token, high_token) = 0, count, self._files.starts[number : number + 2]
        for step in itertools.count(1):
            share = (token - low_token) * (high - low) // (high_token - low_token) if step % 3 else (high - low) // 2
            page = (low + share) // _PAGE_DOCUMENTS
            bounds = self._page(number, page)
            if token < bounds[0]:
                high, high_token = page * _PAGE_DOCUMENTS, int(bounds[0])
            elif token >= bounds[-1]:
                low, low_token = (page + 1) * _PAGE_DOCUMENTS, int(bounds[-1])
            else:
                break
        return bounds

    def _read_page(self, number: int, page: int) -> Indices:
        index, start = self._indexes[number], page * _PAGE_DOCUMENTS
        return index.bounds(start, min(start + _PAGE_DOCUMENTS, index.count)) + self._files.starts[number]


class ListedDocuments:
    """Lists every document, for files that have to be read through. One process does that, and the cache keeps it."""

    def __init__(self, files: TokenFiles, separator: Separator | None) -> None:
        self._files, self._separator = files, separator
        self.count = len(self._bounds) - 1

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bounds"}

    def span(self, document: int) -> tuple[int, int]:
        start, stop = self._bounds[document : document + 2].tolist()
        return start, stop

    def prepare(self, documents: list[int]) -> None:
        """Nothing is left to fetch."""

    def lengths(self, documents: range) -> Indices:
        return np.diff(self._bounds[documents.start : documents.stop + 1])

    def starts_within(self, start: int, stop: int) -> Indices:
        return self._bounds[self._bounds.searchsorted(start) : self._bounds.searchsorted(stop)]

    @cached_property
    def _bounds(self) -> Indices:
        if self._files.tokens < _WORTH_CACHING_TOKENS:
            return self._list()
        name = digest(self._files.cache_key()) + digest(str(self._separator))
        return cached_array(f"{name}.bounds", self._list)

    def _list(self) -> Indices:
        files, starts, base = self._files, [], 0
        for has_index, group in itertools.groupby(files.files, lambda file: bool(file.index or file.table)):
            if has_index:
                for file in group:
                    starts.append(file.bounds(files.storage)[:-1] + base)
                    base += file.tokens
            else:  # Tools that write shards of one size let a document run on into the next file.
                first, base = base, base + sum(file.tokens for file in group)
                starts += [np.array([first]), *self._scan(first, base)]
        return np.concatenate([*starts, np.array([base])], dtype=np.int64)

    def _scan(self, start: int, stop: int) -> Iterator[Indices]:
        separator, where = self._separator, self._files.files[self._files.number_at(start)].stored.url
        assert separator is not None
        if stop - start > _LONG_SCAN_TOKENS:
            warn(f"Reading {stop - start:,} tokens once, to list their documents in {cache_directory()}.")

        def starts_from(first: int) -> Indices:
            return first + separator.starts_in(self._files.read(first, min(first + _SCAN_TOKENS, stop)))

        seen = 0
        for starts in in_order(starts_from, range(start, stop, _SCAN_TOKENS), _SCAN_THREADS, "feedline-index"):
            seen += len(starts)
            yield starts[(starts > start) & (starts < stop)]
        if not seen:
            raise separator.missing(f"{stop - start:,} tokens from {where} on")


Documents = IndexedDocuments | ListedDocuments


def documents_of(files: TokenFiles, separator: Separator | None, purpose: str) -> Documents:
    if all(file.index is not None for file in files.files):
        return IndexedDocuments(files)
    if separator is None and (bare := next((file for file in files.files if not (file.index or file.table)), None)):
        raise ConfigError(
            f"{purpose} needs to know where documents end, and {bare.stored.url} has no index; pass eos=, the id of "
            "the token that ends each."
        )
    return ListedDocuments(files, separator)
