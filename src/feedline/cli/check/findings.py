"""What a check has learnt of some samples. Only the list of bad ones grows with their number."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MOST_VALUES = 1_000_000  # of one tally; whole numbers with more values than that are not classes
_MOST_SHAPES = 1000
_MOST_EXAMPLES = 20

# Stands for a format, where the files are not the cause.
UNFUSED_START = "because the transform does not start with a fused step"


class Bad(NamedTuple):
    sample: int | None  # None for a whole shard
    file: str | None
    cause: str


@dataclass
class Findings:
    samples: int = 0
    bad: list[Bad] = field(default_factory=list)
    classes: Counter[tuple[int, str | None]] = field(default_factory=Counter)  # by label and name
    shapes: Counter[str] = field(default_factory=Counter)  # after the transform
    # Of image files:
    formats: Counter[str] = field(default_factory=Counter)
    slow_formats: Counter[str] = field(default_factory=Counter)  # of those that Pillow decodes
    modes: Counter[str] = field(default_factory=Counter)
    widths: Counter[int] = field(default_factory=Counter)
    heights: Counter[int] = field(default_factory=Counter)
    stored_bytes: int = 0
    # What training reads, but someone may want to know of:
    oddities: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def note(self, oddity: str, sample: str) -> None:
        self.oddities[oddity] += 1
        self._keep(oddity, [sample])

    def add(self, later: "Findings") -> None:
        self.samples += later.samples
        self.stored_bytes += later.stored_bytes
        self.bad += later.bad
        for name in "classes", "formats", "slow_formats", "modes", "widths", "heights":
            _add_within(getattr(self, name), getattr(later, name), _MOST_VALUES)
        _add_within(self.shapes, later.shapes, _MOST_SHAPES)
        _add_within(self.oddities, later.oddities, _MOST_SHAPES)
        for oddity in later.examples.keys() & self.oddities.keys():
            self._keep(oddity, later.examples[oddity])

    def _keep(self, oddity: str, samples: list[str]) -> None:
        kept = self.examples.setdefault(oddity, [])
        kept += samples[: _MOST_EXAMPLES - len(kept)]


def _add_within(whole: Counter[Any], part: Counter[Any], most: int) -> None:
    for value, count in part.items():
        if value in whole or len(whole) < most:
            whole[value] += count
