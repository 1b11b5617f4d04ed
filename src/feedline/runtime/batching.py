"""The two ways to make one batch: a filler writes it in place, or samples are read one by one and collated.

The user's code runs only in the second, with the global generators seeded from each sample's key.
"""

import random
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import SampleError
from feedline.image.lazy import Allocate, LazyImages
from feedline.runtime.buffers import Buffers, SampleBuffers
from feedline.runtime.collation import default_collator
from feedline.runtime.failures import Replacement, named, read_or_replace
from feedline.runtime.own_collate import PooledCollateFn
from feedline.runtime.work import BatchResult, Work
from feedline.sampling.keys import derive
from feedline.sampling.order import Order
from feedline.sampling.plan import Step
from feedline.sources.protocol import BulkReader, CurrentSample, Reader, Run, bulk_reader_of
from feedline.util.timing import COLLATE, READ, TRANSFORM, Costs, Recording

BETWEEN_SAMPLES = -1


class NativeBatch:
    """The tensors of one batch while a filler writes them. Several threads may each fill some of the rows."""

    def __init__(self, work: Work, buffers: Buffers, step: Step) -> None:
        assert work.filler is not None
        self._work, self._filler, self._step = work, work.filler, step
        self._replacements: list[Replacement] = []
        self._costs: list[Costs] = []
        self._tensors: list[torch.Tensor] = []
        self._columns: list[NDArray[Any]] = []
        for shape, dtype in self._filler.layout.fields:
            if shape is None:
                shape = read_or_replace(self._shape_of_first, step, 0, work.replace_from, [])
            if work.channels_last and not self._tensors and len(shape) == 3:
                tensor, array = buffers.tensor_and_array((len(step.indices), *shape[1:], shape[0]), dtype)
                tensor, array = tensor.permute(0, 3, 1, 2).detach(), array.transpose(0, 3, 1, 2)
            else:
                tensor, array = buffers.tensor_and_array((len(step.indices), *shape), dtype)
            self._tensors.append(tensor)
            self._columns.append(array)

    def fill(self, start: int, stop: int, current: CurrentSample) -> None:
        step, rows, order = self._step, np.arange(start, stop, dtype=np.int64), self._work.replace_from
        with Recording(READ) as costs:
            self._costs.append(costs)
            try:
                self._filler.fill(Run(self._columns, rows, step.indices[start:stop], step.keys[start:stop], current))
            except SampleError:
                if order is None:
                    raise
                for row in range(start, stop):
                    read_or_replace(partial(self._fill_row, row, current), step, row, order, self._replacements)

    def result(self) -> BatchResult:
        batch: Any = self._tensors[0] if self._filler.layout.bare else self._tensors
        if self._work.keyed_transform is not None:
            with Recording(TRANSFORM) as costs:
                batch = self._work.keyed_transform(batch, self._step, in_place=True)
            self._costs.append(costs)
        return BatchResult(batch, sorted(self._replacements), self._costs)

    def _shape_of_first(self, index: int) -> tuple[int, ...]:
        return self._filler.shape_of(index, int(self._step.keys[0]))

    def _fill_row(self, row: int, current: CurrentSample, index: int) -> None:
        rows, indices = np.array([row], np.int64), np.array([index], np.int64)
        self._filler.fill(Run(self._columns, rows, indices, self._step.keys[row : row + 1], current))


class SampleBatcher:
    """Reads samples one by one and collates them. Meanwhile `progress[slot]` is the index that is being read."""

    def __init__(
        self,
        reader: Reader,
        collate_fn: Callable[[list[Any]], Any] | None,
        replace_from: Order | None,
        allocate: Allocate,
        progress: MutableSequence[int],
        slot: int,
    ) -> None:
        self._reader, self._bulk_reader, self._replace_from = reader, bulk_reader_of(reader), replace_from
        self._collate = default_collator(allocate) if collate_fn is None else PooledCollateFn(collate_fn, allocate)
        self._progress, self._slot = progress, slot
        self._images = LazyImages(reader.dataset, SampleBuffers().empty)
        self._bulk_is_random = False
        self._replacements: list[Replacement] = []

    def batch(self, step: Step) -> BatchResult:
        """Make a batch. The global generators are left as the batch's keys seeded them."""
        self._replacements = []
        with self._images.reading():
            with Recording(self._reader.sample_stage) as reading:
                if self._bulk_reader is None:
                    samples = self._one_by_one(self._reader.sample, step)
                else:
                    samples = self._in_bulk(self._bulk_reader, step)
            with Recording(COLLATE) as collating:
                batch = run_on_batch(step, "collate", self._collate, samples)
            del samples  # An image that is still alive at the end is decoded in full.
        return BatchResult(batch, self._replacements, [reading, collating], self._images.take_counts())

    def end_epoch(self) -> None:
        self._images.end_epoch()

    def _one_by_one(self, read: Callable[[int, int], Any], step: Step) -> list[Any]:
        def keyed(key: int, index: int) -> Any:
            self._progress[self._slot] = index
            seed_globals(key)
            try:
                return read(index, key)
            except Exception as error:
                raise named(error, self._reader.name(index)) from error

        samples = [
            read_or_replace(partial(keyed, key), step, row, self._replace_from, self._replacements)
            for row, key in enumerate(step.keys.tolist())
        ]
        self._progress[self._slot] = BETWEEN_SAMPLES
        return samples

    def _in_bulk(self, read: BulkReader, step: Step) -> Any:
        """Read the samples in one call. If that draws random numbers, read each alone, so that each has its own key."""

        def singly() -> list[Any]:
            return self._one_by_one(lambda index, key: read([index]), step)

        if self._bulk_is_random:
            return [sample for (sample,) in singly()]
        seed_globals(derive(int(step.keys[0]), "__getitems__"))
        before = _global_states()
        try:
            samples = read(step.indices.tolist())
        except Exception as error:
            singles = singly()  # If one sample is to blame, this names or replaces it.
            if self._replacements and all(isinstance(single, list) and len(single) == 1 for single in singles):
                return [sample for (sample,) in singles]
            raise named(error, name_batch(step)) from error
        if not isinstance(samples, list) or len(samples) != len(step.indices) or not _were_drawn_from(before):
            return samples
        singles = singly()
        # A batch that is already collated, such as [inputs, targets], has the right length only by chance.
        if any(len(single) != 1 for single in singles):
            return samples
        self._bulk_is_random = len(singles) > 1
        return [sample for (sample,) in singles]


def run_on_batch(step: Step, purpose: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's `function`, with the generators seeded from the key of the batch's first sample."""
    seed_globals(derive(int(step.keys[0]), purpose))
    try:
        return function(*arguments)
    except Exception as error:
        raise named(error, f"the {purpose} of {name_batch(step)}") from error


def name_batch(step: Step) -> str:
    shown = ", ".join(map(str, step.indices[:8].tolist()))
    return f"samples {shown}{', ...' if len(step.indices) > 8 else ''}"


def seed_globals(key: int) -> None:
    # All three are Mersenne Twisters, and would repeat each other's numbers if given the same seed.
    # torch.manual_seed would cost 100 times more, and would seed the GPUs too.
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)
    np.random.seed(key >> 32)
    random.seed(key)


def _global_states() -> tuple[Any, Any, Any]:
    of_numpy: Any = np.random.get_state(legacy=False)
    if of_numpy["bit_generator"] == "MT19937":
        of_numpy["state"]["key"] = of_numpy["state"]["key"].tolist()  # set_state reads a list far more quickly.
    return torch.default_generator.get_state(), of_numpy, random.getstate()


def _were_drawn_from(before: tuple[Any, Any, Any]) -> bool:
    """Tell whether any generator has moved since `_global_states` gave `before`."""
    now = _global_states()
    if not torch.equal(before[0], now[0]) or before[2] != now[2]:
        return True
    # The states of other bit generators hold arrays, which `!=` cannot compare. Printing is far slower.
    is_plain = before[1]["bit_generator"] == "MT19937"
    return bool(before[1] != now[1] if is_plain else repr(before[1]) != repr(now[1]))


@contextmanager
def globals_restored() -> Iterator[None]:
    """Give the trainer its generators back as they were."""
    of_torch, of_numpy, of_python = _global_states()
    try:
        yield
    finally:
        torch.default_generator.set_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
