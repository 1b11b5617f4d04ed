"""What the loader needs of a dataset: a `Reader` of samples, which may also follow some optional protocols."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.sampling.keys import Keys
from feedline.sampling.order import Indices
from feedline.storage import ByteRanges
from feedline.storage.local_prefetch import LocalRead
from feedline.util.timing import DATASET


class Reader:
    """Reads a dataset one sample at a time. A new reader is made for each pass, from the dataset as it then stands."""

    warning: str | None = None  # The loader gives this warning if the native path was within reach and was missed.
    sample_stage = DATASET  # `stats()` counts the time in `sample` as this stage, unless inner code names another.

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def sample(self, index: int, key: int) -> Any:
        """Read one sample. The global generators have been seeded from `key`."""
        return self.dataset[index]

    def name(self, index: int) -> str:
        """Name a sample in an error message."""
        return f"sample {index}"

    def fingerprint(self) -> str:
        """Identify the data, wherever it lies. States hold this text, so a released one must not change."""
        return "dataset"

    def signature(self) -> Any:
        """Return a value that is equal for two readers if workers that were started for one can serve the other."""
        return id(self.dataset)

    def explain(self) -> list[str]:
        kind = type(self.dataset).__name__
        return [f"Native: {kind}." if filler_of(self) else f"Not native: {kind} is read through its own __getitem__."]

    def begin_epoch(self, epoch: int) -> None:
        """Learn which epoch is about to be read. Each process that reads gets this call, after a resume too."""

    def end_epoch(self) -> None:
        """Share what this process has learned about the data, such as new seek points."""


class Source(torch.utils.data.Dataset[Any]):
    """A dataset of Feedline's own, which makes its own reader."""

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        """Make a reader whose filler writes `dtype`, if that is given, in place of the inputs' floating type.

        A reader may ignore `dtype`, since the loader casts whatever is left. The loader asks for uint8 only if
        the filler has a `pixel_table`, and then does the look-up itself.
        """
        raise NotImplementedError

    def _sample_bytes(self) -> int | None:
        """Return the mean stored size of a sample. It sets the block length, so it must depend on the data alone."""
        return None


class Field(NamedTuple):
    """One tensor of a sample. Its shape is None if that differs from sample to sample."""

    shape: tuple[int, ...] | None
    dtype: torch.dtype


class Layout(NamedTuple):
    """The tensors of a batch. They are handed over in a list, as `default_collate` hands over tuples."""

    fields: tuple[Field, ...]
    bare: bool = False  # The only tensor is handed over by itself.
    texts: int = 0  # So many columns of Python strings follow the tensors.
    # If the batch is a dict, these are its keys in their order, each with the number of its column.
    names: tuple[tuple[Any, int], ...] | None = None

    def pack(self, tensors: list[torch.Tensor], texts: list[NDArray[Any]]) -> Any:
        """Hand over a batch as `default_collate` would, which gives texts as a list in a dict, and else as a tuple."""
        if self.names is None:
            return tensors[0] if self.bare else [*tensors, *map(tuple, texts)]
        columns = [*tensors, *(column.tolist() for column in texts)]
        return {name: columns[number] for name, number in self.names}

    @property
    def sample_bytes(self) -> int:
        return sum(math.prod(shape or ()) * dtype.itemsize for shape, dtype in self.fields)


class CurrentSample:
    """A thread leaves a function here that names the sample it is reading, for the message of a timeout."""

    name: Callable[[], str] | None = None


class Run(NamedTuple):
    """Some samples to write into a batch: sample `indices[k]`, drawn with `keys[k]`, goes to row `rows[k]`."""

    columns: list[NDArray[Any]]  # Each field has one array over the whole batch, as `as_array` gives it.
    rows: Indices
    indices: Indices
    keys: Keys
    current: CurrentSample


@dataclass(frozen=True)
class Filler:
    """Writes samples straight into a batch, on any thread and without running the user's code."""

    layout: Layout
    # For a bad sample, this raises a `SampleError` that names it. No other error leads to a replacement.
    fill: Callable[[Run], None]
    # If the layout leaves a shape open, this finds it from a sample's index and key.
    shape_of: Callable[[int, int], tuple[int, ...]] = lambda index, key: ()
    # The next epoch may be read early, because no sample can change unless the reader's signature does.
    is_constant: bool = False
    # Filling only copies from memory, so a small batch is not worth handing to a thread.
    in_memory: bool = False
    # A thread takes at most this many samples at a time, so that a batch is shared out and work stops quickly.
    longest_run: int = 32
    # This tells whether filling is mostly Python code, so that threads would only take turns. It may look at files.
    is_gil_bound: Callable[[], bool] = lambda: False
    # If this is set, the inputs are exactly `pixel_table[channel, pixel]`, which a GPU can look up.
    pixel_table: torch.Tensor | None = None


RangeFinder = Callable[[Indices], list[ByteRanges]]
LocalFinder = Callable[[Indices], list[LocalRead]]
BulkReader = Callable[[list[int]], Any]


# Whether a reader can do these things depends on its transform or its files, so each method may return None.


@runtime_checkable
class FillsBatches(Protocol):
    def filler(self) -> Filler | None: ...


@runtime_checkable
class HasRemoteRanges(Protocol):
    def range_finder(self) -> RangeFinder | None:
        """Return a function that says where samples lie in remote objects, so that they can be fetched ahead."""


@runtime_checkable
class HasLocalFiles(Protocol):
    def local_finder(self) -> LocalFinder | None:
        """Return a function that lists the local reads that samples will make, so that slow ones can be made ahead."""


@runtime_checkable
class ReadsInBulk(Protocol):
    def bulk_reader(self) -> BulkReader | None:
        """Return a function that reads several samples in one call, as a dataset's `__getitems__` does."""


def filler_of(reader: Reader) -> Filler | None:
    return reader.filler() if isinstance(reader, FillsBatches) else None


def range_finder_of(reader: Reader) -> RangeFinder | None:
    return reader.range_finder() if isinstance(reader, HasRemoteRanges) else None


def local_finder_of(reader: Reader) -> LocalFinder | None:
    return reader.local_finder() if isinstance(reader, HasLocalFiles) else None


def bulk_reader_of(reader: Reader) -> BulkReader | None:
    return reader.bulk_reader() if isinstance(reader, ReadsInBulk) else None


def reads_as(dataset: Any, maker: type) -> bool:
    """Tell whether `dataset` is a `maker` whose class has not overridden how samples are read."""
    return isinstance(dataset, maker) and all(
        getattr(type(dataset), method, None) is getattr(maker, method, None)
        for method in ("__getitem__", "__getitems__", "__len__")
    )


def stored_sample_bytes(dataset: Any) -> int | None:
    return dataset._sample_bytes() if isinstance(dataset, Source) else None


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """View a CPU tensor as a NumPy array. Where NumPy lacks the dtype, the array holds the bits as integers."""
    if tensor.dtype.is_floating_point and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.view(torch.int16 if tensor.dtype.itemsize == 2 else torch.uint8)
    return tensor.numpy()


def digest(*parts: bytes | str | NDArray[Any]) -> str:
    """Hash the parts to 16 digits. Fingerprints are made of these, so the result must not change."""
    hashed = hashlib.blake2b(digest_size=8)
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.astype(part.dtype.newbyteorder("<"), copy=False).tobytes()
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hashed.update(len(data).to_bytes(8, "little"))
        hashed.update(data)
    return hashed.hexdigest()
