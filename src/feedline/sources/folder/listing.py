"""What a folder turned out to hold: its labelled files, and the entries that were skipped."""

import io
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from feedline.image.decoding import Paths
from feedline.sampling.order import Indices
from feedline.sources.folder.scan import Tree, is_hidden, unpacked
from feedline.sources.protocol import digest
from feedline.util.threads import cached_property

_KEPT_PER_REASON = 200


@dataclass(frozen=True, eq=False, repr=False)
class Listing(Sequence[tuple[str, int]]):
    """Reads like torchvision's `samples`, a list of (path, label).

    It is packed, so that it is small and forked workers never copy it.
    """

    paths: Paths
    labels: Indices

    @staticmethod
    def of_names(prefix: str, entries: Iterable[tuple[str, int]]) -> "Listing":
        """Pack (name, label) pairs, each name following `prefix` in its path."""
        names, offsets, labels = bytearray(), array("q", [0]), array("q")
        for name, label in entries:
            names += os.fsencode(name)
            offsets.append(len(names))
            labels.append(label)
        paths = Paths(os.fsencode(prefix), bytes(names), np.array(offsets, np.int64))
        return Listing(paths, np.array(labels, np.int64))

    @staticmethod
    def of_folders(root: str, folders: Sequence[tuple[str, bytes, int]]) -> "Listing":
        """Pack (folder, names that each end in a zero byte, label), without making an object for each file."""
        counts = [packed.count(0) for _, packed, _ in folders]
        names, offsets, done = io.BytesIO(), np.zeros(sum(counts) + 1, np.int64), 1
        for (folder, packed, _), count in zip(folders, counts, strict=True):
            prefix = os.fsencode(os.path.join(folder, ""))
            ends = np.flatnonzero(np.frombuffer(packed, np.uint8) == 0)
            offsets[done : done + count] = names.tell() + len(prefix) + ends + (len(prefix) - 1) * np.arange(count)
            names.write(prefix + packed[:-1].replace(b"\0", prefix))
            done += count
        labels = np.repeat(np.array([label for _, _, label in folders], np.int64), counts)
        return Listing(Paths(os.fsencode(os.path.join(root, "")), names.getvalue(), offsets), labels)

    @staticmethod
    def of_samples(root: str | os.PathLike[str], samples: Sequence[tuple[Any, int]]) -> "Listing":
        """Pack (path, label) pairs. Their folder is kept apart, so that moving it leaves the fingerprint alone."""
        if isinstance(samples, Listing):
            return samples
        paths = [os.fsdecode(path) for path, _ in samples]
        prefix = os.path.join(os.path.expanduser(root), "")
        if not all(path.startswith(prefix) for path in paths):
            shared = os.path.commonprefix(paths)  # noqa: RUF071
            prefix = shared[: shared.rfind(os.sep) + 1]
        return Listing.of_names(prefix, ((p[len(prefix) :], s[1]) for p, s in zip(paths, samples, strict=True)))

    @cached_property
    def fingerprint(self) -> str:
        return "files:" + digest(self.paths.names, self.paths.offsets, self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    @overload
    def __getitem__(self, index: int) -> tuple[str, int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[tuple[str, int]]: ...
    def __getitem__(self, index: int | slice) -> tuple[str, int] | list[tuple[str, int]]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        return self.paths[index], int(self.labels[index])

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<{len(self)} (path, label) pairs under {os.fsdecode(self.paths.prefix)!r}>"


class Skipped(list[tuple[str, str]]):
    """Holds (path below the root, reason) of the first few entries for each reason. `counts` covers all entries."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    @staticmethod
    def of(tree: Tree, taken: frozenset[str] | set[str] = frozenset()) -> "Skipped":
        """Collect every entry that is neither an image nor a folder to look in, apart from the paths in `taken`."""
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
    """List the first few names. They are quoted, so that none can put control codes on a terminal."""
    more = (count or len(names)) - 3
    return ", ".join(f"{name!r:.200}" for name in names[:3]) + (f" and {more:,} more" if more > 0 else "")
