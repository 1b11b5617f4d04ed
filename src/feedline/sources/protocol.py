"""What the loader needs of a dataset. A `Reader` is a view of one as it is set up at the start of an iteration."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.sampling.keys import Keys
from feedline.sampling.order import Indices
from feedline.storage import ByteRanges
from feedline.util.timing import DATASET


class Field(NamedTuple):
    shape: tuple[int, ...] | None  # of one sample; None where that depends on the sample
    dtype: torch.dtype


class Layout(NamedTuple):
    """The tensors of a batch. By default they are handed over as a list, as `default_collate` does for tuples."""

    fields: tuple[Field, ...]
    bare: bool = False  # the only tensor by itself
    keys: tuple[str, ...] | None = None  # as a dict


class Watch:
    """Lets the training loop ask which sample a thread is stuck on."""

    current: Callable[[], str] | None = None


class Run(NamedTuple):
    """Some samples to write into a batch: sample `indices[k]`, drawn with `keys[k]`, goes to row `rows[k]`."""

    columns: list[NDArray[Any]]  # one per field, over the whole batch; see `as_array`
    rows: Indices
    indices: Indices
    keys: Keys
    watch: Watch


class Reader:
    """Reads any map-style dataset through its own `__getitem__`. Subclasses know more, and can fill whole batches."""

    layout: Layout | None = None  # set if `fill` works
    warning: str | None = None  # set if the native path was in reach and was missed
    is_constant = False  # nothing that `signature` misses can change a sample, so the next epoch may be read early
    in_memory = False  # `fill` only copies from RAM, so a small batch is not worth a thread
    longest_run: int | None = 32  # samples a thread takes at a time, to share out a batch and stop quickly
    reads_together = False  # set if `together` works
    is_remote = False  # set if `spans` has anything to say
    sample_stage = DATASET  # what the time in `sample` counts as, where nothing within it knows better
    pixel_table: torch.Tensor | None = None  # set if the inputs are just `pixel_table[channel, pixel]`

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.origin = dataset  # what another process makes this reader from; a wrapper may put itself here

    def sample(self, index: int, key: int) -> Any:
        """One sample. The global generators have been seeded from `key`."""
        return self.dataset[index]

    def together(self, indices: list[int]) -> Any:
        """What the dataset's `__getitems__` gives."""
        raise NotImplementedError

    def fill(self, run: Run) -> None:
        """Write samples into a batch, on any thread and without running the user's code."""
        raise NotImplementedError

    def is_gil_bound(self) -> bool:
        """Whether `fill` would spend most of its time in Python, so that threads would only take turns."""
        return False

    def shape_of(self, index: int, key: int) -> tuple[int, ...]:
        """The shape that this sample has in the field whose shape the layout leaves open."""
        raise NotImplementedError

    def spans(self, indices: Indices) -> list[ByteRanges]:
        """Where these samples lie in remote objects, so that they can be fetched ahead. See `feedline.storage`."""
        return []

    def leaves(self) -> list["Reader"]:
        """The readers that do this one's work: itself, unless it only maps indices."""
        return [self]

    def name(self, index: int) -> str:
        return f"sample {index}"

    def fingerprint(self) -> str:
        """Names the data, wherever it lies. It is saved in states, so a released one must not change."""
        return "dataset"

    def signature(self) -> Any:
        """Equal for two readers if work that was started for one is right for the other."""
        return id(self.dataset)

    def explain(self) -> list[str]:
        return [f"Not native: {type(self.dataset).__name__} is read through its own __getitem__."]

    def begin_epoch(self) -> None:
        """A chance to pick up what other ranks have learned about the data."""

    def end_epoch(self) -> None:
        """A chance to share what this rank has learned about the data."""


class Source(torch.utils.data.Dataset[Any]):
    """A dataset of Feedline's own."""

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        """`dtype`, if given, is what `fill` should write in place of the inputs' floating type.

        uint8 is asked only of a reader that has a `pixel_table`, and leaves the looking up to the caller.
        """
        raise NotImplementedError

    def _sample_bytes(self) -> int | None:
        """The mean stored size of a sample, if known. It sets the block length, so it must depend on the data alone."""
        return None


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A NumPy view of a CPU tensor; of its bits, where NumPy lacks the dtype."""
    if tensor.dtype.is_floating_point and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.view(torch.int16 if tensor.dtype.itemsize == 2 else torch.uint8)
    return tensor.numpy()


def digest(*parts: bytes | str | NDArray[Any]) -> str:
    hashed = hashlib.blake2b(digest_size=8)
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.astype(part.dtype.newbyteorder("<"), copy=False).tobytes()
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hashed.update(len(data).to_bytes(8, "little"))
        hashed.update(data)
    return hashed.hexdigest()
