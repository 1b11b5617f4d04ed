"""`Packed` puts whole documents into rows of one length. `packing.py` decides which, and this file reads them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import ConfigError, SampleError, whole_number
from feedline.sampling.order import Indices
from feedline.sources import datasets_internals
from feedline.sources.adapters import check_dataset, reader_for
from feedline.sources.combining import leaves_of, locate
from feedline.sources.growing import GrowingSource
from feedline.sources.mixtures import DrawnSource
from feedline.sources.parquet import ParquetReader
from feedline.sources.protocol import RangeFinder, Reader, Source, digest, range_finder_of
from feedline.sources.text.array_cache import cached_array, forget
from feedline.sources.text.dataset import DocumentReader, WindowReader
from feedline.sources.text.lengths import lengths_of, numbers_for, stored_columns
from feedline.sources.text.packing import Packing, pack
from feedline.sources.text.samples import IGNORED, tokens_and_labels
from feedline.storage import ByteRanges

_OVERLONG = ("error", "split", "truncate")
_LONGEST_ROW = 1 << 24
_LONGEST_DOCUMENT = 1 << 40


class Packed(Source):
    """Whole documents in rows of `length` tokens. Train on them with `model(**batch, use_cache=False)`.

    A sample is a dict of `input_ids`, `labels` and `position_ids`. A transformers model keeps the documents apart by
    their positions. With its default `use_cache=True`, or with an `attention_mask`, they silently see each other. Flash
    attention needs `batch_transform=Packed.flatten`. docs/reference/sources.md describes the arguments.
    """

    def __init__(
        self,
        source: Any,
        length: int,
        *,
        lengths: Sequence[int] | Any = None,
        overlong: Literal["error", "split", "truncate"] = "error",
        pad_id: int = 0,
        shift_labels: bool = False,
    ) -> None:
        _check_source(source)
        self._source, self._length = source, whole_number("length", length, 1)
        if self._length > _LONGEST_ROW:
            raise ConfigError(f"length={length} is too long for a row; use at most {_LONGEST_ROW}.")
        if overlong not in _OVERLONG:
            raise ConfigError(f'overlong={overlong!r} is unknown; use "error", "split" or "truncate".')
        self._pad_id, self._shifts = whole_number("pad_id", pad_id, 0), bool(shift_labels)
        self._splits, self._were_given = overlong == "split", lengths is not None
        reader = reader_for(source)
        if any(isinstance(leaf, WindowReader) for leaf in leaves_of(reader)):
            raise ConfigError("Tokens with seq_len= gives full rows already; leave seq_len out to pack its documents.")
        self._lengths, self._measured = lengths_of(reader) if lengths is None else (_checked(lengths, source), None)
        too_long = np.flatnonzero(self._lengths > self._length)
        if len(too_long) and overlong == "error":
            raise ConfigError(
                f"length={length} is too short for {len(too_long):,} of {len(source):,} documents: "
                f"{reader.name(int(too_long[0]))} has {self._lengths[too_long[0]]:,} tokens, and the longest has "
                f'{self._lengths.max():,}. Use longer rows, overlong="split" to keep every token, or "truncate".'
            )
        if not self._lengths.any():
            raise ConfigError(f"The {type(source).__name__} has no tokens to pack; check where it looks for them.")
        # The name of a packing holds all that decides it.
        self._name = digest(self._lengths) + digest(f"{len(source)} {self._length} {self._splits and len(too_long)}")
        self._packing = self._cached_packing()
        self._own_reader: Reader | None = None

    def __len__(self) -> int:
        return len(self._packing.starts) - 1

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        self._own_reader = self._own_reader or _PackedReader(self)
        row: dict[str, torch.Tensor] = self._own_reader.sample(range(len(self))[index], 0)
        return row

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own_reader": None}

    def stats(self) -> dict[str, Any]:
        """Count what the rows hold, and what was cut or left out."""
        excess = self._lengths[self._lengths > self._length] - self._length
        cut = 0 if self._splits else int(excess.sum())
        tokens = int(self._lengths.sum()) - cut
        return {
            "rows": len(self),
            "length": self._length,
            "documents": len(self._lengths),
            "tokens": tokens,
            "fill": tokens / (len(self) * self._length),
            "split_documents": len(excess) if self._splits else 0,
            "truncated_documents": 0 if self._splits else len(excess),
            "truncated_tokens": cut,
            "empty_documents": len(self._lengths) - int(np.count_nonzero(self._lengths)),
        }

    def explain(self) -> str:
        """Say how full the rows are, and what was cut."""
        advice = "Attention: transformers keeps documents apart only with use_cache=False and no attention_mask."
        return "Packed: " + "\n".join([*describe_packing(self.stats()), advice])

    @staticmethod
    def flatten(batch: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Join a batch's rows into one, with the bounds that flash attention takes. Pass it as `batch_transform`."""
        if not isinstance(batch, Mapping) or "position_ids" not in batch:
            raise ConfigError("Packed.flatten needs a dict with position_ids; give it a batch of a Packed.")
        flat: dict[str, Any] = {name: values.reshape(1, -1) for name, values in batch.items()}
        positions = flat["position_ids"][0]
        bounds = torch.cat([(positions == 0).nonzero()[:, 0], positions.new_tensor([len(positions)])]).int()
        longest = int(bounds.diff().max())
        lengths = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
        return flat | lengths | {"use_cache": False}

    def _cached_packing(self) -> Packing:
        def build() -> Indices:
            starts, pieces = pack(self._lengths, self._length, self._splits)
            return np.concatenate([[len(starts)], starts, pieces])

        kept = cached_array(f"{self._name}.rows", build)
        return Packing(*np.split(kept[1:], [kept[0]]))

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return _PackedReader(self)

    def _sample_bytes(self) -> int | None:
        return 4 * self._length


def describe_packing(stats: Mapping[str, Any]) -> Iterator[str]:
    """Put the result of `Packed.stats` into words."""
    yield (
        f"{stats['tokens']:,} tokens of {stats['documents']:,} documents in {stats['rows']:,} rows of "
        f"{stats['length']:,}, {stats['fill']:.2%} full."
    )
    if count := stats["split_documents"]:
        yield f"Overlong: {count:,} document(s) split over several rows; no token is lost."
    if count := stats["truncated_documents"]:
        yield f"Overlong: {count:,} document(s) truncated, which cut {stats['truncated_tokens']:,} tokens."
    if count := stats["empty_documents"]:
        yield f"Left out: {count:,} empty document(s)."


def packed_source(packed: Packed) -> Any:
    """Return the dataset of documents that `packed` reads."""
    return packed._source


class _PackedReader(Reader):
    dataset: Packed

    def __init__(self, packed: Packed) -> None:
        super().__init__(packed)
        self._documents = reader_for(packed._source)
        if len(packed._source) != len(packed._lengths):
            raise ConfigError(
                f"The {type(packed._source).__name__} had {len(packed._lengths):,} documents when it was packed and "
                f"now has {len(packed._source):,}; make a new Packed."
            )
        self._columns = {leaf: stored_columns(leaf) for leaf in leaves_of(self._documents)}

    def sample(self, index: int, key: int) -> dict[str, torch.Tensor]:
        packed, length, filled = self.dataset, self.dataset._length, 0
        ids, labels, positions = np.full(length, packed._pad_id), np.full(length, IGNORED), np.arange(length)
        for piece in self._pieces(index).tolist():
            own_ids, own_labels = self._read(*self._place(piece), key)
            end = filled + len(own_ids)
            # The first token is no target, since what comes before it is another document.
            ids[filled:end], labels[filled + 1 : end] = own_ids, own_labels[1:]
            positions[filled:end] -= filled
            filled = end
        positions[filled:] -= filled  # The filling is one more sequence.
        row = {"input_ids": ids, "labels": labels, "position_ids": positions}
        if packed._shifts:
            row["shift_labels"] = np.roll(labels, -1)
        return {name: torch.from_numpy(values) for name, values in row.items()}

    def name(self, index: int) -> str:
        return f"packed row {index}"

    def fingerprint(self) -> str:
        return "packed:" + digest(self._documents.fingerprint(), self.dataset._name)

    def signature(self) -> Any:
        return id(self.dataset), self._documents.signature()

    def explain(self) -> list[str]:
        return self.dataset.explain().splitlines()

    def begin_epoch(self, epoch: int) -> None:
        self._documents.begin_epoch(epoch)

    def end_epoch(self) -> None:
        self._documents.end_epoch()

    def range_finder(self) -> RangeFinder | None:
        if (find_documents := range_finder_of(self._documents)) is None:
            return None

        def find(indices: Indices) -> list[ByteRanges]:
            pieces = [self._pieces(index) for index in indices.tolist()]
            rows = np.repeat(np.arange(len(indices)), [len(each) for each in pieces])
            places = [self._place(piece) for piece in np.concatenate(pieces).tolist()]
            found = find_documents(np.array([document for document, _ in places]))
            if isinstance(reader := self._documents, DocumentReader):
                spans = (range(*reader.dataset._span(document))[part] for document, part in places)
                found = reader.files.byte_ranges((span.start, span.stop) for span in spans)
            return [each._replace(rows=rows[each.rows]) for each in found]

        return find

    def _pieces(self, index: int) -> Indices:
        starts, pieces = self.dataset._packing
        return pieces[starts[index] : starts[index + 1]]

    def _place(self, piece: int) -> tuple[int, slice]:
        """Return a piece's document, and which of its tokens the piece has."""
        part, document = divmod(piece, len(self.dataset._lengths))
        return document, slice(part * self.dataset._length, (part + 1) * self.dataset._length)

    def _read(self, document: int, part: slice, key: int) -> tuple[NDArray[Any], NDArray[Any]]:
        leaf, index = locate(self._documents, document)
        if isinstance(leaf, DocumentReader):  # A book is not read in full for each of its parts.
            whole = range(*leaf.dataset._span(index))
            self._check_length(document, len(whole))
            tokens = leaf.files.read(whole[part].start, whole[part].stop)
            return tokens, leaf.files.labels(tokens, whole[part].start)
        if names := self._columns[leaf]:
            sample = datasets_internals.stored_lists(leaf.dataset, index, names)
        else:
            sample = leaf.document(index, key) if isinstance(leaf, ParquetReader) else leaf.sample(index, key)
        try:
            tokens, labels = tokens_and_labels(sample)
        except SampleError as error:
            raise SampleError(f"Cannot pack {self._documents.name(document)}: {error}") from None
        self._check_length(document, len(tokens))
        return tokens[part], labels[part]

    def _check_length(self, document: int, found: int) -> None:
        packed = self.dataset
        if found != packed._lengths[document]:
            if packed._measured is not None:
                forget(packed._measured)
            remedy = "correct lengths=" if packed._were_given else "make a new Packed if the data has changed"
            # This is no SampleError, since replacing the row would hide that the packing is wrong.
            raise ConfigError(
                f"The source's {self._documents.name(document)} was packed as {packed._lengths[document]:,} tokens and "
                f"has {found:,}. A document must have the same length every time it is read; {remedy}."
            )


def _check_source(source: Any) -> None:
    kind = type(source).__name__
    if isinstance(source, str | os.PathLike):
        raise ConfigError("The source is a path or URL; open it first, with feedline.Tokens or feedline.Parquet.")
    if isinstance(source, Mapping) and 0 not in source:
        raise ConfigError(f"The source is a {kind} with the keys {list(source)!r:.100}; pass one dataset of documents.")
    check_dataset(source)
    if isinstance(source, GrowingSource):
        raise ConfigError(f"A {kind} grows, and packing is decided once; pack the samples before they are written.")
    if isinstance(source, DrawnSource):
        raise ConfigError(f"Packed({kind}(...)) would fix one epoch's draws; write {kind}(Packed(...)) instead.")


def _checked(lengths: Any, source: Any) -> Indices:
    values = numbers_for("lengths", lengths, len(source))
    is_wrong = (values < 0) | (values > _LONGEST_DOCUMENT)
    if values.dtype.kind == "f":
        is_wrong |= values % 1 != 0
    if is_wrong.any():
        index = is_wrong.argmax()
        raise ConfigError(f"lengths[{index}]={values[index]} is not a count of tokens; use whole numbers from 0.")
    return values.astype(np.int64)
