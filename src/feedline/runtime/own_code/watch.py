"""Decides when a dataset's samples are read twice, and turns the result into a warning."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from feedline.runtime.own_code.generators import DatasetGenerators
from feedline.runtime.own_code.rereading import Check, Rereading, as_bytes, can_reread
from feedline.sampling.plan import Step
from feedline.sources.adapters import OpaqueReader
from feedline.sources.combining import leaves_of, locate
from feedline.sources.protocol import Reader, bulk_reader_of, range_finder_of

TOPIC = "history"
_MOST_PARTS, _SAMPLES = 8, 3
_EFFECT = "so its batches depend on what each worker read before, and will differ after a resume or on other ranks"


class HistoryWatch:
    """A worker checks from its first batch on. The trainer's own process forks only if a batch changed the dataset."""

    def __init__(
        self, reader: Reader, generators: DatasetGenerators, seed_globals: Callable[[int], None], workers: int
    ) -> None:
        self._reader, self._generators, self._seed_globals, self._workers = reader, generators, seed_globals, workers
        self._rereading: Rereading | None = None
        self._is_first = True
        self._stored_before: list[Any] = []
        self._first_read: tuple[Reader, int, int, bytes] | None = None  # Its part, index, key, and states afterwards.

    def before(self, step: Step) -> None:
        if self._is_first and self._workers:
            self._start(step)
        elif self._is_first:
            self._stored_before = self._stored(step)

    def after_sample(self, index: int, key: int) -> None:
        """Without workers the check comes too late to see what only the first read draws, so that is noted here."""
        if self._first_read is None and not self._workers:
            leaf, inner = locate(self._reader, index)
            self._first_read = leaf, inner, key, self._generators.of(leaf).states()

    def after(self, step: Step) -> str | None:
        """Return the warning, "" if there is nothing to warn of, or None until that is known."""
        if self._is_first and not self._workers and self._has_changed(step):
            self._start(step)
        self._is_first = False
        if self._rereading is None:
            return ""
        if (finding := self._rereading.verdict(waits=step.steps_left < max(1, self._workers))) is None:
            return None
        self.close()
        return finding

    def close(self) -> None:
        rereading, self._rereading = self._rereading, None
        if rereading is not None:
            rereading.close()

    def _has_changed(self, step: Step) -> bool:
        if not self._parts(step):
            return False
        return self._generators.have_changed() or self._stored(step) != self._stored_before

    def _stored(self, step: Step) -> list[Any]:
        parts = self._parts(step).items()
        return [
            self._generators.of(leaf).held.stored(indices[0], len(leaf.dataset)) for leaf, indices in parts if indices
        ]

    def _start(self, step: Step) -> None:
        parts = self._parts(step).items()
        checks: list[Check] = [partial(self._check, leaf, indices, int(step.keys[0])) for leaf, indices in parts]
        if checks and can_reread():
            with contextlib.suppress(OSError):  # There may be no memory or process left for a mere check.
                self._rereading = Rereading(checks)

    def _parts(self, step: Step) -> dict[Reader, list[int]]:
        """Choose the parts of the dataset that may be checked, and a few samples of each."""
        chosen: dict[Reader, list[int]] = {}
        for index in step.indices[:_SAMPLES].tolist():
            leaf, inner = locate(self._reader, index)
            chosen.setdefault(leaf, []).append(inner)
        for leaf in leaves_of(self._reader)[:_MOST_PARTS]:
            chosen.setdefault(leaf, [])
        return {
            leaf: indices if len(indices) > 1 else [*indices, *range(min(2, len(leaf.dataset)))]
            for leaf, indices in chosen.items()
            if (held := self._generators.of(leaf).held).has_own_code
            and not held.reaches_outside()
            and range_finder_of(leaf) is None
        }

    def _check(self, leaf: Reader, indices: list[int], key: int) -> str:
        """This runs in the throwaway process."""
        name = type(leaf.dataset).__name__
        first, second = ([self._read(leaf, index, key ^ at) for at, index in enumerate(indices)] for _ in range(2))
        if [sample for sample, _ in first] != [sample for sample, _ in second]:
            return (
                f"{name} gave different values for one sample that was read twice with the same seeds, {_EFFECT}. Keep "
                "no state in __getitem__, copy stored data before editing it, and make any generator or "
                "albumentations pipeline in __init__."
            )
        keeps_draws = first != second
        # A reader of Feedline's draws for recognised transforms in another way than its dataset does.
        if self._first_read is not None and self._first_read[0] is leaf and isinstance(leaf, OpaqueReader):
            keeps_draws |= self._read(*self._first_read[:3])[1] != self._first_read[3]
        if not keeps_draws:
            return ""
        return (
            f"{name} draws from a generator of its own only when it first reads a sample. The loader seeds that "
            f"generator for each sample, {_EFFECT}. Make such a draw in __init__, and cache no random results."
        )

    def _read(self, leaf: Reader, index: int, key: int) -> tuple[bytes, bytes]:
        """Return the sample, and where it left the dataset's own generators."""
        generators = self._generators.of(leaf)
        self._seed_globals(key)
        generators.seed(key)
        # The dataset is asked, and not its reader, which would write to caches that real workers share.
        in_bulk = bulk_reader_of(leaf)
        return as_bytes(leaf.dataset[index] if in_bulk is None else in_bulk([index])), generators.states()
