"""What a scan left out."""

from collections import Counter

_KEPT_PER_REASON = 200


class Skipped(list[tuple[str, str]]):
    """(path below the root, reason) of the first few entries for each reason. `counts` and `total` cover all."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def add(self, path: str, reason: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= _KEPT_PER_REASON:
            self.append((path, reason))

    def describe(self) -> str:
        firsts = {reason: path for path, reason in reversed(self)}
        return "; ".join(
            f"{reason}: {firsts[reason]!r}" + (f" and {count - 1:,} more" if count > 1 else "")
            for reason, count in self.counts.items()
        )
