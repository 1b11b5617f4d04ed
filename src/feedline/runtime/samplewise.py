"""Makes a batch sample by sample, running the user's code under keyed generators."""

from collections.abc import Callable, MutableSequence
from functools import partial
from typing import Any

from feedline.runtime.buffers import Buffers
from feedline.runtime.collate import default_collator
from feedline.runtime.failures import named
from feedline.runtime.made import Made
from feedline.runtime.seeding import global_states, seed_globals, were_drawn_from
from feedline.runtime.stand_ins import Fault, read_or_replace
from feedline.sampling.keys import derive
from feedline.sampling.order import Order
from feedline.sampling.plan import Step
from feedline.sources.protocol import Reader, bulk_reader_of
from feedline.util.timing import COLLATE, Recording

BETWEEN_SAMPLES = -1


class Samplewise:
    def __init__(
        self, reader: Reader, collate_fn: Callable[[list[Any]], Any] | None, stand_ins: Order | None, buffers: Buffers
    ) -> None:
        self._reader, self._stand_ins = reader, stand_ins
        self._collate = default_collator(buffers) if collate_fn is None else collate_fn
        self._bulk: Any = bulk_reader_of(reader)
        self._draws_together = False
        self._faults: list[Fault] = []

    def batch(self, step: Step, progress: MutableSequence[int], slot: int) -> Made:
        """The collated batch. Meanwhile `progress[slot]` is the index being read. The generators are left keyed."""
        self._faults = []
        with Recording(self._reader.sample_stage) as reading:
            if self._bulk:
                samples = self._together(step, progress, slot)
            else:
                samples = self._one_by_one(self._reader.sample, step, progress, slot)
        with Recording(COLLATE) as collating:
            batch = run_on_batch(step, "collate", self._collate, samples)
        return Made(batch, self._faults, [reading, collating])

    def _one_by_one(
        self, read: Callable[[int, int], Any], step: Step, progress: MutableSequence[int], slot: int
    ) -> list[Any]:
        def keyed(key: int, index: int) -> Any:
            progress[slot] = index
            seed_globals(key)
            try:
                return read(index, key)
            except Exception as error:
                raise named(error, self._reader.name(index)) from error

        samples = [
            read_or_replace(partial(keyed, key), step, row, self._stand_ins, self._faults)
            for row, key in enumerate(step.keys.tolist())
        ]
        progress[slot] = BETWEEN_SAMPLES
        return samples

    def _together(self, step: Step, progress: MutableSequence[int], slot: int) -> Any:
        """The samples from `__getitems__`: in one call, unless it draws random numbers, which are keyed by sample."""

        def singly() -> list[Any]:
            return self._one_by_one(lambda index, key: self._bulk([index]), step, progress, slot)

        if self._draws_together:
            return [sample for (sample,) in singly()]
        seed_globals(derive(int(step.keys[0]), "__getitems__"))
        before = global_states()
        try:
            samples = self._bulk(step.indices.tolist())
        except Exception as error:
            singles = singly()  # names or replaces the sample, if one is to blame
            if self._faults and all(isinstance(single, list) and len(single) == 1 for single in singles):
                return [sample for (sample,) in singles]
            raise named(error, name_batch(step)) from error
        if not isinstance(samples, list) or len(samples) != len(step.indices) or not were_drawn_from(before):
            return samples
        singles = singly()
        # A batch that is already collated, such as [inputs, targets], has the right length only by chance.
        if any(len(single) != 1 for single in singles):
            return samples
        self._draws_together = len(singles) > 1
        return [sample for (sample,) in singles]


def run_on_batch(step: Step, purpose: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's `function`, keyed by the batch's first position."""
    seed_globals(derive(int(step.keys[0]), purpose))
    try:
        return function(*arguments)
    except Exception as error:
        raise named(error, f"the {purpose} of {name_batch(step)}") from error


def name_batch(step: Step) -> str:
    shown = ", ".join(map(str, step.indices[:8].tolist()))
    return f"samples {shown}{', ...' if len(step.indices) > 8 else ''}"
