"""Makes a batch sample by sample, running the user's code under keyed generators."""

from collections.abc import Callable, MutableSequence
from typing import Any

from feedline.keys import derive
from feedline.plan import Step
from feedline.runtime.buffers import Buffers
from feedline.runtime.collate import default_collator
from feedline.runtime.failures import describe, sample_error
from feedline.runtime.seeding import seed_globals
from feedline.sources.protocol import Reader

BETWEEN_SAMPLES = -1


class Samplewise:
    def __init__(self, reader: Reader, collate_fn: Callable[[list[Any]], Any] | None, buffers: Buffers) -> None:
        self._reader = reader
        self._collate = default_collator(buffers) if collate_fn is None else collate_fn

    def batch(self, step: Step, progress: MutableSequence[int], slot: int) -> Any:
        """The collated batch. Meanwhile `progress[slot]` is the index being read. The generators are left keyed."""
        samples = []
        for index, key in zip(step.indices.tolist(), step.keys.tolist(), strict=True):
            progress[slot] = index
            seed_globals(key)
            try:
                samples.append(self._reader.sample(index, key))
            except Exception as error:
                raise sample_error(describe(error, self._reader.name(index)), type(error)) from error
        progress[slot] = BETWEEN_SAMPLES
        return run_on_batch(step, "collate", self._collate, samples)


def run_on_batch(step: Step, purpose: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the user's `function`, keyed by the batch's first position."""
    seed_globals(derive(int(step.keys[0]), purpose))
    try:
        return function(*arguments)
    except Exception as error:
        raise sample_error(describe(error, f"the {purpose} of {name_batch(step)}"), type(error)) from error


def name_batch(step: Step) -> str:
    shown = ", ".join(map(str, step.indices[:8].tolist()))
    return f"samples {shown}{', ...' if len(step.indices) > 8 else ''}"
