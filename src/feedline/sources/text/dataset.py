"""`Tokens`, and its readers."""

import copy
import functools
import itertools
import math
import operator
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import ConfigError, warn, whole_number
from feedline.sampling.permutation import Indices
from feedline.sources.protocol import Field, Filler, Layout, LocalFinder, RangeFinder, Reader, Run, Source, digest
from feedline.sources.text.documents import Documents, Separator, documents_of
from feedline.sources.text.files import TokenFiles
from feedline.sources.text.indexes import integer_dtype
from feedline.storage import ByteRanges, Storage
from feedline.storage.local_prefetch import LocalRead
from feedline.util.timing import READ

_Path = str | os.PathLike[str]


class Tokens(Source):
    """The tokens of files that Megatron, datatrove, llm.c, nanoGPT, OLMo, Scaling or NumPy wrote, joined in order.

    With `seq_len`, sample k is the window of inputs from token k * seq_len on, and its targets, which lie one token
    later. `positions` adds position ids that restart with each document. Without `seq_len`, sample k is document k.
    `dtype` is for files that do not give their own, and `eos` or `bos` marks the documents of files without an index.
    A target is -100 where a `.ds.loss` file of datatrove's masks it.
    """

    def __init__(
        self,
        pattern: _Path | Iterable[_Path],
        seq_len: int | None = None,
        *,
        dtype: Any = None,
        eos: int | None = None,
        bos: int | None = None,
        positions: bool = False,
        cache_bytes: float = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._seq_len = None if seq_len is None else whole_number("seq_len", seq_len, 1)
        if positions not in (True, False):
            raise ConfigError(f"positions={positions!r} is not a truth value; use True or False.")
        if positions and seq_len is None:
            raise ConfigError("positions=True is for windows; pass seq_len=, or pack documents with feedline.Packed.")
        self._positions, self._separator = bool(positions), parse_separator(eos, bos)
        self._files = TokenFiles(Storage(storage_options, cache_bytes), pattern, parse_dtype(dtype))
        _check_separator(self._separator, self._files)
        self._tokens = range(self._files.tokens)
        # These are found only if they are needed. `_chosen` numbers the documents that make up `_tokens`.
        self._documents: Documents | None = None
        self._chosen = range(0)
        if seq_len is None or (positions and self._separator is None):
            self._find_documents("positions=True" if positions else "Tokens without seq_len")
        if not len(self):
            raise ConfigError(
                f"seq_len={seq_len} needs at least one token more than that, and there are {self._files.tokens:,}, "
                f"starting in {self._files.files[0].stored.url}; use a shorter one."
            )

    @property
    def seq_len(self) -> int | None:
        return self._seq_len

    def __len__(self) -> int:
        return len(self._chosen) if self._seq_len is None else max(len(self._tokens) - 1, 0) // self._seq_len

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no sample {index} among {len(self):,}.")
        index = operator.index(index) % len(self)
        if self._seq_len is None:
            return torch.from_numpy(self._document(index).astype(np.int64))
        return tuple(torch.from_numpy(row.astype(np.int64)) for row in self._window(index))

    def __repr__(self) -> str:
        kind = "documents" if self._seq_len is None else f"windows of {self._seq_len:,}"
        files = self._files.files
        return f"{type(self).__name__}({len(self):,} {kind} in {len(files):,} file(s) from {files[0].stored.url!r})"

    def split(self, *shares: float) -> tuple["Tokens", ...]:
        """Cut the data, in its stored order, into one source for each share. No document is in two of them."""
        if not shares or not all(_is_share(share) for share in shares) or not sum(shares):
            raise ConfigError(f"split{shares!r} needs numbers from 0, not all 0; write it like split(969, 30, 1).")
        # This is Megatron's arithmetic, so that one file is cut at the same documents as there.
        ends = list(itertools.accumulate(float(share) / float(sum(shares)) for share in shares[:-1]))
        whole, files = copy.copy(self), self._files.files
        has_indexes = all(file.index or (file.table and self._separator is None) for file in files)
        if whole._documents is None and has_indexes:
            whole._find_documents("split")
        if whole._documents is None and self._separator is None:
            warn("The files have no index, so the split may cut a document in two; pass eos= to cut between documents.")
        size = len(whole._tokens if whole._documents is None else whole._chosen)
        cuts = [0, *(whole._cut_near(min(round(end * size), size)) for end in ends), size]
        parts = tuple(whole._part(start, stop) for start, stop in itertools.pairwise(cuts))
        for number, part in enumerate(parts):
            if shares[number] and not len(part):
                warn(f"Part {number} of split{shares!r} is too small for one sample; give it a larger share.")
        return parts

    def _find_documents(self, purpose: str) -> None:
        self._documents = documents_of(self._files, self._separator, purpose)
        self._chosen = range(self._documents.count)

    def _cut_near(self, place: int) -> int:
        """If the documents are not listed, `place` counts tokens, and is moved on to the start of a document."""
        if self._documents is not None or self._separator is None or place in (0, len(self._tokens)):
            return place
        return self._separator.next_start(self._files, self._tokens[place], self._tokens.stop) - self._tokens.start

    def _part(self, start: int, stop: int) -> "Tokens":
        part = copy.copy(self)
        if self._documents is None:
            part._tokens = self._tokens[start:stop]
        elif chosen := self._chosen[start:stop]:
            part._chosen = chosen
            part._tokens = range(self._documents.span(chosen[0])[0], self._documents.span(chosen[-1])[1])
        else:
            part._chosen = part._tokens = range(0)
        return part

    def _span(self, index: int) -> tuple[int, int]:
        """Return where the tokens of a sample start and stop."""
        if self._seq_len is None:
            assert self._documents is not None
            return self._documents.span(self._chosen[index])
        start = self._tokens.start + index * self._seq_len
        return start, start + self._seq_len + 1

    def _document(self, index: int) -> NDArray[Any]:
        start, stop = self._span(index)
        tokens = self._files.read(start, stop)
        if self._files.has_loss_masks and (self._files.labels(tokens, start) != tokens).any():
            warn("A document of Tokens comes without its loss mask, from .ds.loss; feedline.Packed(tokens) keeps that.")
        return tokens

    def _window(self, index: int) -> list[NDArray[Any]]:
        start, stop = self._span(index)
        tokens = self._files.read(start, stop)
        pair = [tokens[:-1], self._files.labels(tokens, start)[1:]]
        if not self._positions:
            return pair
        if self._separator is not None:
            starts = self._separator.starts_in(tokens[:-1])
        else:
            assert self._documents is not None
            starts = self._documents.starts_within(start, stop - 1) - start
        latest = np.zeros(len(tokens), np.int64)
        latest[starts] = starts
        return [*pair, (np.arange(len(tokens)) - np.maximum.accumulate(latest))[:-1]]

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return DocumentReader(self) if self._seq_len is None else WindowReader(self)

    def _sample_bytes(self) -> int:
        size = sum(file.tokens * file.dtype.itemsize for file in self._files.files)
        return size * (self._seq_len or len(self._tokens) // max(len(self), 1)) // self._files.tokens


def _is_share(share: Any) -> bool:
    return isinstance(share, Real) and not isinstance(share, bool) and 0 <= float(share) < math.inf


def parse_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    if (
        parsed := integer_dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype | str) else dtype)
    ) is None:
        raise ConfigError(f"dtype={dtype!r} is not a type of whole numbers; use one such as 'uint16' or 'uint32'.")
    return parsed


def parse_separator(eos: int | None, bos: int | None) -> Separator | None:
    if eos is not None and bos is not None:
        raise ConfigError(f"eos={eos} and bos={bos} both say where documents begin; pass one.")
    name, token = ("eos", eos) if bos is None else ("bos", bos)
    return None if token is None else Separator(name, whole_number(name, token, 0))


def _check_separator(separator: Separator | None, files: TokenFiles) -> None:
    narrowest = min(files.files, key=lambda file: file.dtype.itemsize)
    if separator is not None and separator.token > np.iinfo(narrowest.dtype).max:
        raise ConfigError(
            f"{separator.name}={separator.token} cannot be among the {narrowest.dtype.name} tokens of "
            f"{narrowest.stored.url}; check the id, and any dtype=."
        )


class TokenReader(Reader):
    sample_stage = READ
    dataset: Tokens

    def __init__(self, dataset: Tokens) -> None:
        super().__init__(dataset)
        self.files, self.separator = dataset._files, dataset._separator

    def name(self, index: int) -> str:
        return f"sample {index} ({self.files.describe(self.dataset._span(index)[0])})"

    def fingerprint(self) -> str:
        source = self.dataset
        samples = f"{source._seq_len} {source._tokens.start} {source._tokens.stop} {len(source)}"
        return "tokens:" + digest(self.files.fingerprint, samples)

    def range_finder(self) -> RangeFinder | None:
        return self._ranges if self.files.is_remote else None

    def local_finder(self) -> LocalFinder | None:
        return None if self.files.is_remote else self._local_reads

    def explain(self) -> list[str]:
        kinds = Counter(f"{file.format} ({file.dtype.name})" for file in self.files.files)
        listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
        return [f"Tokens: {len(self.dataset._tokens):,}, in files of these formats: {listed}."]

    def _ranges(self, indices: Indices) -> list[ByteRanges]:
        return self.files.byte_ranges(map(self.dataset._span, indices.tolist()))

    def _local_reads(self, indices: Indices) -> list[LocalRead]:
        return self.files.local_reads(map(self.dataset._span, indices.tolist()))


class WindowReader(TokenReader):
    def filler(self) -> Filler:
        assert self.dataset.seq_len is not None
        row = Field((self.dataset.seq_len,), torch.int64)
        return Filler(Layout((row,) * (3 if self.dataset._positions else 2)), self._fill, is_constant=True)

    def explain(self) -> list[str]:
        return [*super().explain(), "Native: windows, which are read straight into the batch."]

    def _fill(self, run: Run) -> None:
        for row, index in zip(run.rows.tolist(), run.indices.tolist(), strict=True):
            run.current.name = functools.partial(self.name, index)
            for column, values in zip(run.columns, self.dataset._window(index), strict=True):
                column[row] = values


class DocumentReader(TokenReader):
    def __init__(self, dataset: Tokens) -> None:
        super().__init__(dataset)
        assert dataset._documents is not None
        self._documents = dataset._documents

    def lengths(self) -> Indices:
        """Return the length of every document, without reading tokens."""
        return self._documents.lengths(self.dataset._chosen)

    def cache_key(self) -> str:
        """Unlike the fingerprint, this changes whenever a file is written again or moved."""
        return digest(self.files.cache_key(), f"{self.separator} {self.dataset._chosen}")

    def explain(self) -> list[str]:
        return [*super().explain(), "Not native: documents differ in length; feedline.Packed puts them into rows."]

    def _ranges(self, indices: Indices) -> list[ByteRanges]:
        self._documents.prepare((indices + self.dataset._chosen.start).tolist())
        return super()._ranges(indices)
