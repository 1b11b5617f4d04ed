"""Finds the files of a folder by the names that people write for them."""

import os
import posixpath
import unicodedata
from collections.abc import Callable

from feedline.sources.folder.scan import Tree, is_hidden, unpacked
from feedline.sources.images import IMAGE_ENDINGS
from feedline.util.threads import cached_property

# A name without an ending may stand for a file with one of these. A name with an ending may be any file's.
_ENDINGS = (*IMAGE_ENDINGS, ".gif", ".jfif", ".jpe", ".avif", ".jp2", ".pbm", ".pnm", ".tga")


class FileNames:
    """Finds the files that a name in a label file stands for."""

    def __init__(self, root: str, tree: Tree) -> None:
        self.root = root
        self.paths: list[str] = []  # The paths are relative to the root, and in the order of the samples.
        for path, directory in tree.directories.items():
            others = [name for name in unpacked(directory.others) if not is_hidden(name)]
            prefix = os.path.join(path, "")
            self.paths += [prefix + name for name in sorted(unpacked(directory.images) + others)]
        self._exact = {path: number for number, path in enumerate(self.paths)}
        self._root_names = {composed(os.path.basename(each(root))) for each in (os.path.abspath, os.path.realpath)}

    def find(self, name: str) -> list[int]:
        """Return the indices in `paths` of the files that fit best: by their path, or else by their name alone."""
        if name in self._exact:
            return [self._exact[name]]
        name = posixpath.normpath(composed(name).replace("\\", "/"))
        if found := self._by_path.find(name):
            return found
        # pandas writes whole numbers like this if one in the column is missing.
        if name.endswith(".0") and name[:-2].isdigit():
            return self.find(name[:-2])
        if "/" not in name:
            return self._by_name.find(name)
        # Leading folders are dropped only up to the root's own name, because train/1.jpg must not label val/1.jpg.
        parts = name.split("/")
        tails = ["/".join(parts[at + 1 :]) for at, part in enumerate(parts) if part in self._root_names or not part]
        return sorted({number for tail in tails for number in self._by_path.find(tail)})

    def is_full_name(self, name: str) -> bool:
        """Tell whether a name has its ending, which a label or a row number could not have by chance."""
        return name.lower().endswith(_ENDINGS) or ("." in name and name in self._exact)

    def similar(self, name: str) -> str | None:
        """Find a file to suggest in an error message."""
        wanted = _loose(name.replace("\\", "/"))
        return next((path for path in self.paths if _loose(path) == wanted), None)

    @cached_property
    def _by_path(self) -> "_PathIndex":
        return _PathIndex(self.paths, lambda path: path)

    @cached_property
    def _by_name(self) -> "_PathIndex":
        return _PathIndex(self.paths, lambda path: path.rpartition("/")[2] if "/" in path else "")


class _PathIndex:
    """Finds paths by a part of them, with or without its ending. Few keys repeat, so only those get a list."""

    def __init__(self, paths: list[str], part_of: Callable[[str], str]) -> None:
        self._paths, self._part_of = paths, part_of
        self._first: dict[str, int] = {}
        self._later: dict[str, list[int]] = {}
        for number, part in enumerate(map(part_of, paths)):
            if part and self._first.setdefault(key := _stem(composed(part)), number) != number:
                self._later.setdefault(key, []).append(number)

    def find(self, name: str) -> list[int]:
        found = self._with_stem(name)
        if (stem := _stem(name)) != name:
            found += (at for at in self._with_stem(stem) if composed(self._part_of(self._paths[at])) == name)
        return found

    def _with_stem(self, stem: str) -> list[int]:
        return [self._first[stem], *self._later.get(stem, ())] if stem in self._first else []


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_ENDINGS) else name


def composed(name: str) -> str:
    """Join each accent to its letter, since macOS stores them apart."""
    return unicodedata.normalize("NFC", name)


def _loose(path: str) -> str:
    """Reduce a path to what a slip would leave alone: its name without case, ending or leading zeros."""
    return _stem(path.rpartition("/")[2].casefold()).lstrip("0")
