"""Makes a batch sample by sample, running the user's code under keyed generators."""

from collections.abc import Callable, MutableSequence
from typing import Any

from feedline.keys import derive
from feedline.plan import Step
from feedline.runtime.buffers import Buffers
from feedline.runtime.collate import default_collator
from feedline.runtime.failures import named
from feedline.runtime.seeding import global_states, seed_globals, were_drawn_from
from feedline.sources.protocol import Reader

BETWEEN_SAMPLES = -1


class Samplewise:
    def __init__(self, reader: Reader, collate_fn: Callable[[list[Any]], Any] | None, buffers: Buffers) -> None:
        self._reader = reader
        self._collate = default_collator(buffers) if collate_fn is None else collate_fn
        self._reads_together = reader.reads_together

    def batch(self, step: Step, progress: MutableSequence[int], slot: int) -> Any:
        """The collated batch. Meanwhile `progress[slot]` is the index being read. The generators are left keyed."""
        samples = self._together(step, progress, slot) if self._reads_together else None
        if samples is None:
            samples = self._one_by_one(step, progress, slot)
        return run_on_batch(step, "collate", self._collate, samples)

    def _one_by_one(self, step: Step, progress: MutableSequence[int], slot: int) -> list[Any]:
        samples = []
        for index, key in zip(step.indices.tolist(), step.keys.tolist(), strict=True):
            progress[slot] = index
            seed_globals(key)
            try:
                samples.append(self._reader.sample(index, key))
            except Exception as error:
                raise named(error, self._reader.name(index)) from error
        progress[slot] = BETWEEN_SAMPLES
        return samples

    def _together(self, step: Step, progress: MutableSequence[int], slot: int) -> Any:
        """The samples from `__getitems__`; None if it drew random numbers, which must be keyed sample by sample."""
        seed_globals(derive(int(step.keys[0]), "__getitems__"))
        before = global_states()
        try:
            samples = self._reader.together(step.indices.tolist())
        except Exception as error:
            self._one_by_one(step, progress, slot)  # names the sample, if one is to blame
            raise named(error, name_batch(step)) from error
        is_collated = not isinstance(samples, list) or len(samples) != len(step.indices)
        if is_collated or not were_drawn_from(before):
            return samples
        self._reads_together = False
        return None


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
