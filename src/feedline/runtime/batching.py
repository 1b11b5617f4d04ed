"""The two ways to make one batch: a filler writes it in place, or samples are read one by one and collated.

The user's code runs only in the second, with the global generators and its own seeded from each sample's key.
"""

import random
from collections import Counter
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
from feedline.runtime.own_code import watch
from feedline.runtime.own_code.generators import DatasetGenerators, OwnGenerators
from feedline.runtime.own_collate import PooledCollateFn
from feedline.runtime.shapes import BatchShapes, readable_shapes, shapes_in
from feedline.runtime.work import BatchResult, LoaderFacts, Work
from feedline.sampling.keys import derive
from feedline.sampling.order import Order
from feedline.sampling.plan import Step
from feedline.sources.combining import locate
from feedline.sources.protocol import BulkReader, CurrentSample, Reader, Run, bulk_reader_of
from feedline.util.timing import COLLATE, READ, TRANSFORM, Costs, Recording

BETWEEN_SAMPLES = -1
_COMPARED = 8
IS_RANDOM = "is random"  # This topic is noted, without a warning, once the dataset has drawn a random number.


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
                shape = self._open_shape()
            if work.channels_last and not self._tensors and len(shape) == 3:
                tensor, array = buffers.tensor_and_array((len(step.indices), *shape[1:], shape[0]), dtype)
                tensor, array = tensor.permute(0, 3, 1, 2).detach(), array.transpose(0, 3, 1, 2)
            else:
                tensor, array = buffers.tensor_and_array((len(step.indices), *shape), dtype)
            self._tensors.append(tensor)
            self._columns.append(array)
        self._columns += [np.empty(len(step.indices), object) for _ in range(self._filler.layout.texts)]

    def fill(self, start: int, stop: int, current: CurrentSample) -> None:
        step, rows, order = self._step, np.arange(start, stop, dtype=np.int64), self._work.replace_from
        with Recording(READ) as costs:
            self._costs.append(costs)
            try:
                self._filler.fill(Run(self._columns, rows, step.indices[start:stop], step.keys[start:stop], current))
            except SampleError:
                if order is None:
                    self._blame_an_odd_first_sample()
                    raise
                for row in range(start, stop):
                    read_or_replace(partial(self._fill_row, row, current), step, row, order, self._replacements)

    def result(self) -> BatchResult:
        batch = self._filler.layout.pack(self._tensors, self._columns[len(self._tensors) :])
        if self._work.keyed_transform is not None:
            with Recording(TRANSFORM) as costs:
                batch = self._work.keyed_transform(batch, self._step, in_place=True)
            self._costs.append(costs)
        return BatchResult(batch, sorted(self._replacements), self._costs)

    def _open_shape(self) -> tuple[int, ...]:
        step, shape = self._step, None
        if (shapes := self._work.shapes) is not None:
            own = slice(step.real)
            shape = shapes.choose(step, readable_shapes(self._filler.shape_of, step.indices[own], step.keys[own]))
        return shape or read_or_replace(self._shape_of_first, step, 0, self._work.replace_from, [])

    def _blame_an_odd_first_sample(self) -> None:
        """The first sample sets an open shape, so if it is the odd one, the samples that fail to fit are good."""
        if self._filler.layout.fields[0].shape is not None:
            return
        step, first = self._step, self._columns[0].shape[1:]
        counts = Counter(readable_shapes(self._filler.shape_of, step.indices[:_COMPARED], step.keys[:_COMPARED]))
        for usual, count in counts.most_common(1):
            if count > counts[first]:
                raise SampleError(
                    f"The transform gives the shape {first} for {self._work.reader.name(int(step.indices[0]))} and "
                    f"{usual} for others in its batch; end it with a Resize to a fixed (height, width) or with a crop."
                ) from None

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
        facts: LoaderFacts,
        watches: bool = True,
        workers: int = 0,
    ) -> None:
        self._reader, self._bulk_reader, self._replace_from = reader, bulk_reader_of(reader), replace_from
        self._collate = default_collator(allocate) if collate_fn is None else PooledCollateFn(collate_fn, allocate)
        self._progress, self._slot = progress, slot
        self._images = LazyImages(reader.dataset, SampleBuffers().empty)
        self._bulk_is_random = False
        self._replacements: list[Replacement] = []
        self._facts, self._notes = facts, dict[str, str]()
        self._generators, self._collate_generators = DatasetGenerators(reader), OwnGenerators(collate_fn)
        self._looks_for_draws = IS_RANDOM not in facts.topics
        self._looks_for_collates_draws = self._looks_for_draws and collate_fn is not None
        self._watch = self._shapes = None
        if watches and not facts.is_stream and watch.TOPIC not in facts.topics:
            self._watch = watch.HistoryWatch(reader, self._generators, seed_globals, workers)
        if replace_from is not None and collate_fn is None and not facts.is_stream:
            self._shapes = BatchShapes(self._shapes_of, replace_from, facts.batch_size)

    def batch(self, step: Step) -> BatchResult:
        """Make a batch. The global generators are left as the batch's keys seeded them."""
        self._facts.epoch_seeds.set_epoch(step.epoch)
        if self._watch is not None:
            self._watch.before(step)
        try:
            batch, costs = self._read_and_collate(step)
        finally:
            self._generators.restore()
        if self._watch is not None and (warning := self._watch.after(step)) is not None:
            self._watch, self._notes[watch.TOPIC] = None, warning
        notes, self._notes = tuple(self._notes.items()), {}
        return BatchResult(batch, self._replacements, costs, self._images.take_counts(), notes)

    def end_epoch(self) -> None:
        self._images.end_epoch()
        if self._watch is not None:
            self._watch.close()
            self._watch = None

    def _read_and_collate(self, step: Step) -> tuple[Any, list[Costs]]:
        self._replacements = []
        with self._images.reading():
            with Recording(self._reader.sample_stage) as reading:
                if self._bulk_reader is None:
                    samples = self._one_by_one(self._reader.sample, step)
                else:
                    samples = self._in_bulk(self._bulk_reader, step)
                if self._shapes is not None and isinstance(samples, list) and len(samples) == len(step.indices):
                    self._replace_misfits(self._shapes, samples, step)
            with Recording(COLLATE) as collating:
                batch = run_on_batch(step, "collate", self._collate_generators, self._collate, samples)
            if self._looks_for_collates_draws:
                self._looks_for_collates_draws, after = False, _global_states()
                seed_globals(derive(int(step.keys[0]), "collate"))
                if self._collate_generators or _were_drawn_from(after):
                    self._notes[IS_RANDOM] = ""
            del samples  # An image that is still alive at the end is decoded in full.
        return batch, [reading, collating]

    def _seed(self, index: int, key: int) -> None:
        seed_globals(key)
        if self._generators.may_have_any:
            self._generators.seed(index, key)

    def _keyed(self, read: Callable[[int, int], Any], key: int, index: int) -> Any:
        self._progress[self._slot] = index
        self._seed(index, key)
        try:
            sample = read(index, key)
        except Exception as error:
            raise named(error, self._reader.name(index)) from error
        if self._watch is not None:
            self._watch.after_sample(index, key)
        return sample

    def _one_by_one(self, read: Callable[[int, int], Any], step: Step) -> list[Any]:
        samples = [
            read_or_replace(partial(self._keyed, read, key), step, row, self._replace_from, self._replacements)
            for row, key in enumerate(step.keys.tolist())
        ]
        self._progress[self._slot] = BETWEEN_SAMPLES
        if self._looks_for_draws and not self._replacements:
            self._looks_for_draws, after = False, self._states()
            self._seed(int(step.indices[-1]), int(step.keys[-1]))
            if self._has_drawn_since(after):
                self._notes[IS_RANDOM] = ""
        return samples

    def _states(self) -> tuple[tuple[Any, Any, Any], list[bytes]]:
        return _global_states(), self._generators.states()

    def _has_drawn_since(self, before: tuple[tuple[Any, Any, Any], list[bytes]]) -> bool:
        return _were_drawn_from(before[0]) or before[1] != self._generators.states()

    def _one(self, index: int, key: int) -> Any:
        return self._reader.sample(index, key) if self._bulk_reader is None else self._bulk_reader([index])[0]

    def _shapes_of(self, index: int, key: int) -> Any:
        return shapes_in(self._keyed(self._one, key, index))

    def _replace_misfits(self, shapes: BatchShapes, samples: list[Any], step: Step) -> None:
        """Count a sample as bad if it cannot be stacked with the global batch, as the native path does."""
        own = list(map(shapes_in, samples))
        is_whole = len(own) == step.end - step.begin
        if not any(own) or (is_whole and len(set(own)) == 1 and not self._replacements):
            return
        replaced = {each.row for each in self._replacements}
        wanted = shapes.choose(step, [own[row] for row in range(step.real) if row not in replaced])

        def fitting(index: int, key: int) -> Any:
            if (found := shapes_in(sample := self._one(index, key))) != wanted:
                raise SampleError(f"The shapes are {list(found)} and the batch holds {list(wanted)}; give all one size")
            return sample

        for row, key in enumerate(step.keys.tolist()):
            if wanted is not None and own[row] != wanted:
                self._replacements = [each for each in self._replacements if each.row != row]
                read = partial(self._keyed, fitting, key)
                samples[row] = read_or_replace(read, step, row, self._replace_from, self._replacements)
        self._replacements.sort()
        self._progress[self._slot] = BETWEEN_SAMPLES

    def _in_bulk(self, read: BulkReader, step: Step) -> Any:
        """Read the samples in one call. If that draws random numbers, read each alone, so that each has its own key."""

        def singly() -> list[Any]:
            return self._one_by_one(lambda index, key: read([index]), step)

        if self._bulk_is_random:
            return [sample for (sample,) in singly()]
        self._seed(int(step.indices[0]), derive(int(step.keys[0]), "__getitems__"))
        before = self._states()
        try:
            samples = read(step.indices.tolist())
        except Exception as error:
            singles = singly()  # If one sample is to blame, this names or replaces it.
            if self._replacements and all(isinstance(single, list) and len(single) == 1 for single in singles):
                return [sample for (sample,) in singles]
            raise named(error, name_batch(step)) from error
        if not isinstance(samples, list) or len(samples) != len(step.indices) or not self._has_drawn_since(before):
            return samples
        singles = singly()
        # A batch that is already collated, such as [inputs, targets], has the right length only by chance.
        if any(len(single) != 1 for single in singles):
            return samples
        self._bulk_is_random = len(singles) > 1
        dataset = locate(self._reader, int(step.indices[0]))[0].dataset
        # torch's own wrappers only loop over the samples, so nothing is lost.
        if self._bulk_is_random and not str(getattr(dataset.__getitems__, "__module__", "")).startswith("torch."):
            self._notes["__getitems__"] = (
                f"{type(dataset).__name__}.__getitems__ draws random numbers, so it is called with one sample at a "
                "time, to give the same batches on any number of ranks. Move any work across samples, such as mixing "
                "or padding, to collate_fn, or use feedline.DataLoader."
            )
        return [sample for (sample,) in singles]


def run_on_batch(step: Step, purpose: str, own: OwnGenerators, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's `function`, with the generators seeded from the key of the batch's first sample."""
    seed_globals(key := derive(int(step.keys[0]), purpose))
    own.seed(key)
    try:
        return function(*arguments)
    except Exception as error:
        raise named(error, f"the {purpose} of {name_batch(step)}") from error
    finally:
        own.restore()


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
