"""Decides when a dataset's samples are read twice, and turns the result into a warning."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from feedline.runtime.own_code.generators import DatasetGenerators, OwnGenerators
from feedline.runtime.own_code.rereading import Reads, Rereading, can_reread
from feedline.sampling.plan import Step
from feedline.sources.combining import leaves_of, locate
from feedline.sources.protocol import Reader, bulk_reader_of, range_finder_of

TOPIC = "history"
_MOST_PARTS, _SAMPLES = 8, 3


class HistoryWatch:
    """A worker checks from its first batch on. The trainer's own process forks only if a batch changed the dataset."""

    def __init__(
        self, reader: Reader, generators: DatasetGenerators, seed_globals: Callable[[int], None], workers: int
    ) -> None:
        self._reader, self._generators, self._seed_globals, self._workers = reader, generators, seed_globals, workers
        self._rereading: Rereading | None = None
        self._is_first = True
        self._stored_before: list[Any] = []

    def before(self, step: Step) -> None:
        if self._is_first and self._workers:
            self._start(step)
        elif self._is_first:
            self._stored_before = self._stored(step)

    def after(self, step: Step) -> str | None:
        """Return the warning, "" if there is nothing to warn of, or None until that is known."""
        if self._is_first and not self._workers and self._has_changed(step):
            self._start(step)
        self._is_first = False
        if self._rereading is None:
            return ""
        if (name := self._rereading.verdict(waits=step.steps_left < max(1, self._workers))) is None:
            return None
        self.close()
        return name and (
            f"{name} gave different values for one sample that was read twice with the same seeds, so its batches "
            "depend on what each worker read before, and will differ after a resume or on other ranks. Keep no state "
            "in __getitem__, copy stored data before editing it, and make any generator in __init__."
        )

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
        datasets: list[Reads] = []
        for leaf, indices in self._parts(step).items():
            read = partial(self._read, leaf, self._generators.of(leaf))
            reads = [partial(read, index, int(step.keys[0]) ^ at) for at, index in enumerate(indices)]
            datasets.append((type(leaf.dataset).__name__, list(reads)))
        if datasets and can_reread():
            with contextlib.suppress(OSError):  # There may be no memory or process left for a mere check.
                self._rereading = Rereading(datasets)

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

    def _read(self, leaf: Reader, generators: OwnGenerators, index: int, key: int) -> Any:
        self._seed_globals(key)
        generators.seed(key)
        # The dataset is asked, and not its reader, which would write to caches that real workers share.
        in_bulk = bulk_reader_of(leaf)
        return leaf.dataset[index] if in_bulk is None else in_bulk([index])
