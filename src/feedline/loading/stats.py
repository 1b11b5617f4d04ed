"""Counts what a loader has handed over, and holds its bad samples to a limit."""

import logging
import operator
from collections import Counter
from typing import Any

from feedline.errors import ConfigError, SampleError, whole_number
from feedline.runtime.failures import Replacement
from feedline.util.timing import INDEX_HITS, INDEX_MISSES, STAGES, Costs, no_costs

_log = logging.getLogger("feedline")
_LEAST_DEFAULT_LIMIT = 100


class Stats:
    images: Counter[str] | None = None  # These are the counts of lazy images. An older pickle does not have them.

    def __init__(self, on_error: str, max_errors: int | None) -> None:
        if on_error not in ("raise", "replace"):
            raise ConfigError(f'on_error={on_error!r} is not a way to handle bad samples; use "raise" or "replace".')
        if max_errors is not None and on_error == "raise":
            raise ConfigError(f'max_errors={max_errors!r} has no effect with on_error="raise"; add on_error="replace".')
        self.replaces = on_error == "replace"
        self._limit = None if max_errors is None else whole_number("max_errors", max_errors, 0)
        self.bad_samples: set[int] = set()
        self._batches = self.samples = self._replaced = 0
        self.wait_seconds = 0.0
        self._costs = no_costs()

    def add_batch(self, samples: int) -> None:
        self._batches += 1
        self.samples += samples

    def add_images(self, counts: Counter[str]) -> None:
        self.images = counts + (self.images or Counter())

    def add_costs(self, costs: list[Costs]) -> None:
        for each in costs:
            self._costs = list(map(operator.add, self._costs, each))

    def add_replacements(self, replacements: list[Replacement], source_size: int) -> None:
        limit = max(_LEAST_DEFAULT_LIMIT, source_size // 100) if self._limit is None else self._limit
        for each in replacements:
            if each.sample not in self.bad_samples:
                if len(self.bad_samples) >= limit:
                    raise SampleError(
                        f"{each.message}. That is bad sample {limit + 1} on this rank, and max_errors={limit}; "
                        "mend the data (`feedline check` lists the bad files), or raise max_errors."
                    )
                self.bad_samples.add(each.sample)
                _log.warning("Using a stand-in: %s", each.message)
        self._replaced += len(replacements)

    def as_dict(self) -> dict[str, Any]:
        lookups = self._costs[INDEX_HITS] + self._costs[INDEX_MISSES]
        return {
            "batches": self._batches,
            "samples": self.samples,
            "replaced": self._replaced,
            "errors": len(self.bad_samples),
            "wait_seconds": self.wait_seconds,
            **{f"{name}_seconds": self._costs[stage] for stage, name in enumerate(STAGES)},
            "index_hit_rate": self._costs[INDEX_HITS] / lookups if lookups else None,
        }
