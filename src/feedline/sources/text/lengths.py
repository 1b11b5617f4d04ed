"""Finds how many tokens each sample has: from an index or from Arrow where it can, and else by reading them once."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError, SampleError, warn
from feedline.sampling.order import Indices
from feedline.sources import datasets_internals
from feedline.sources.adapters import DatasetsReader
from feedline.sources.combining import ConcatReader, RemappedReader
from feedline.sources.protocol import Reader, digest
from feedline.sources.text.array_cache import cached_array, forget
from feedline.sources.text.identity import Identity
from feedline.sources.text.samples import COLUMNS, tokens_of

_PROBES = 16
_SECONDS_BETWEEN_LINES = 5.0
_UNWATCHED = -1


@runtime_checkable
class KnowsLengths(Protocol):
    """A reader that can count the tokens of its samples without reading them."""

    def lengths(self) -> Indices | None: ...


def lengths_of(reader: Reader) -> tuple[Indices, str | None]:
    """Return the lengths and, if they had to be measured, their name in the cache."""
    if (lengths := _known(reader)) is not None:
        return lengths, None
    if type(reader.dataset) in (list, tuple):  # Measuring these is quicker than finding out whether they have changed.
        return _measured(reader, range(len(reader.dataset))), None
    try:
        identity = Identity(reader.dataset)
    except Exception as error:  # Hashing runs the pickling code of whatever the dataset holds.
        warn(
            f"The {type(reader.dataset).__name__} cannot be told from other data ({type(error).__name__}: {error}), so "
            "every rank measures its samples at every start; pass the lengths yourself."
        )
        return _measured(reader, _with_progress(reader)), None
    return _measured_once(reader, identity)


def numbers_for(name: str, given: Any, size: int) -> NDArray[Any]:
    """Check that an argument has one number for each of `size` samples."""
    try:
        # NumPy would read a column of `datasets` row by row.
        values = np.asarray(given[:] if type(given).__name__ == "Column" else given)
    except (ValueError, TypeError):
        values = np.empty((), object)
    if values.ndim != 1 or values.dtype.kind not in "iufb":
        raise ConfigError(f"{name}= is a {type(given).__name__} that is not a list of numbers; give each sample one.")
    if len(values) != size:
        raise ConfigError(f"{name}= has {len(values):,} numbers for {size:,} samples; give each sample one.")
    if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
        raise ConfigError(f"{name}= has no number for sample {is_finite.argmin()}; fill it in, or leave it out.")
    return values


def stored_columns(reader: Reader) -> list[str]:
    """Name the columns to read, if the samples are those of a `datasets.Dataset` just as they are stored."""
    if not isinstance(reader, DatasetsReader) or not reader.is_as_made:
        return []
    names = [name for name in datasets_internals.plain_columns(reader.dataset) if name in COLUMNS]
    return names if "input_ids" in names and datasets_internals.is_list_column(reader.dataset, "input_ids") else []


def _known(reader: Reader) -> Indices | None:
    if isinstance(reader, KnowsLengths):
        return reader.lengths()
    if stored_columns(reader):
        numbers = datasets_internals.column_numbers(reader.dataset, "input_ids")
        return numbers_for("input_ids", numbers, len(reader.dataset)).astype(np.int64)
    if isinstance(reader, RemappedReader | ConcatReader):
        lengths = np.empty(len(reader.dataset), np.int64)
        for number, its, inner in reader.routes(np.arange(len(lengths))):
            if (part := _known(reader.parts[number])) is None:
                return None
            lengths[its] = part[inner]
        return lengths
    return None


def _measured_once(reader: Reader, identity: Identity) -> tuple[Indices, str]:
    """Measure in one process for all. The kept array holds the lengths, and then the stamps of the dataset's files."""
    size = len(reader.dataset)
    # The probes notice data that the dataset does not hold itself, as in a global variable or on a server.
    probes = np.unique(np.linspace(0, size - 1, min(size, _PROBES)).astype(np.int64)).tolist()
    probed = digest(str([size, len(identity.stamps()), *_measured(reader, probes).tolist()]))
    name = f"{digest(identity.name)}{probed}.lengths"

    def measure() -> Indices:
        before, lengths = identity.stamps(), _measured(reader, _with_progress(reader))
        # A file that the reading itself changes, such as a log, says nothing about the data.
        stamps = [old if old == new else _UNWATCHED for old, new in zip(before, identity.stamps(), strict=True)]
        return np.concatenate([lengths, np.array(stamps, np.int64)])

    kept = cached_array(name, measure)
    if any(old not in (new, _UNWATCHED) for old, new in zip(kept[size:].tolist(), identity.stamps(), strict=True)):
        forget(name)
        kept = cached_array(name, measure)
    return kept[:size], name


def _measured(reader: Reader, indices: Iterable[int]) -> Indices:
    return np.fromiter((_length(reader, index) for index in indices), np.int64)


def _length(reader: Reader, index: int) -> int:
    try:
        return len(tokens_of(reader.sample(index, 0)))
    except Exception as error:
        cause = error if isinstance(error, SampleError) else f"{type(error).__name__}: {error}"
        raise SampleError(f"Cannot find the length of {reader.name(index)}: {cause}.") from error


def _with_progress(reader: Reader) -> Iterator[int]:
    """Yield every index, and print plain lines, which a job's log shows as well as a terminal does."""
    began = shown_at = time.monotonic()
    title, total = f"Feedline is measuring the samples of the {type(reader.dataset).__name__}", len(reader.dataset)
    for done in range(1, total + 1):
        yield done - 1
        if done in (1, total) or time.monotonic() - shown_at >= _SECONDS_BETWEEN_LINES:
            shown_at = time.monotonic()
            left = f", about {(shown_at - began) * (total - done) / done:,.0f} s left" if 1 < done < total else ""
            print(f"{title}: {done:,} of {total:,}{left}.", file=sys.stderr, flush=True)
