"""What a scan left out."""

import os
from collections import Counter
from collections.abc import Sequence

from feedline.sources.folder.directory import is_hidden, unpacked
from feedline.sources.folder.scan import Tree

OUTSIDE = "outside the class folders"
EMPTY = "class folder without images"
UNLABELLED = "no label"

_KEPT_PER_REASON = 200


class Skipped(list[tuple[str, str]]):
    """(path below the root, reason) of the first few entries for each reason. `counts` and `total` cover all."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    @staticmethod
    def of(tree: Tree, taken: frozenset[str] | set[str] = frozenset()) -> "Skipped":
        """All that is not an image or a folder to look in, apart from the paths in `taken`."""
        skipped = Skipped()
        for path, directory in tree.directories.items():
            skipped.add_all(path, [name for name in directory.folders if is_hidden(name)], "hidden folder")
            prefix = os.path.join(path, "")
            for name in unpacked(directory.others):
                if is_hidden(name):
                    skipped.add(prefix + name, "hidden file")
                elif prefix + name not in taken:
                    is_broken = directory.links.get(name) == "nothing"
                    skipped.add(prefix + name, "broken link" if is_broken else "no image ending")
        skipped.add_all("", tree.loops, "link back to a folder above")
        return skipped

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def add(self, path: str, reason: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= _KEPT_PER_REASON:
            self.append((path, reason))

    def add_all(self, folder: str, names: Sequence[str], reason: str) -> None:
        for name in names:
            self.add(os.path.join(folder, name), reason)

    def describe(self) -> str:
        return "; ".join(
            f"{some([path for path, its_reason in self if its_reason == reason], count)} ({reason})"
            for reason, count in self.counts.items()
        )


def some(names: Sequence[str], count: int = 0) -> str:
    """The first few, quoted so that no name can put control codes on a terminal."""
    more = (count or len(names)) - 3
    return ", ".join(f"{name!r:.200}" for name in names[:3]) + (f" and {more:,} more" if more > 0 else "")
