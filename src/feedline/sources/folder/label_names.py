"""Finds the files that a name in a label file stands for."""

import os
import posixpath
import unicodedata
from collections.abc import Callable

from feedline.sources.folder.directory import IMAGE_ENDINGS, is_hidden, unpacked
from feedline.sources.folder.scan import Tree
from feedline.util.threads import cached_property

# What a name without its ending may stand for. With its ending, it may be any file.
ENDINGS = (*IMAGE_ENDINGS, ".gif", ".jfif", ".jpe", ".avif", ".jp2", ".pbm", ".pnm", ".tga")


class FileNames:
    def __init__(self, root: str, tree: Tree) -> None:
        self.root = root
        self.paths: list[str] = []  # below the root, in the order of the samples
        for path, directory in tree.directories.items():
            others = [name for name in unpacked(directory.others) if not is_hidden(name)]
            prefix = os.path.join(path, "")
            self.paths += [prefix + name for name in sorted(unpacked(directory.images) + others)]
        self._exact = {path: number for number, path in enumerate(self.paths)}
        self._root_names = {composed(os.path.basename(each(root))) for each in (os.path.abspath, os.path.realpath)}

    def find(self, name: str) -> list[int]:
        """The places in `paths` of the files that fit best: by path, else by the name alone."""
        if name in self._exact:
            return [self._exact[name]]
        name = posixpath.normpath(composed(name).replace("\\", "/"))
        if found := self._by_path.find(name):
            return found
        if name.endswith(".0") and name[:-2].isdigit():  # pandas writes a column of numbers so if one is missing
            return self.find(name[:-2])
        if "/" not in name:
            return self._by_name.find(name)
        # Leading folders are dropped only up to the root's own name: train/1.jpg must not label val/1.jpg.
        parts = name.split("/")
        tails = ["/".join(parts[at + 1 :]) for at, part in enumerate(parts) if part in self._root_names or not part]
        return sorted({number for tail in tails for number in self._by_path.find(tail)})

    def is_whole(self, name: str) -> bool:
        """Whether it has its ending, which a label or a row number could not have by chance."""
        return name.lower().endswith(ENDINGS) or ("." in name and name in self._exact)

    def similar(self, name: str) -> str | None:
        wanted = _loose(name.replace("\\", "/"))
        return next((path for path in self.paths if _loose(path) == wanted), None)

    @cached_property
    def _by_path(self) -> "_Index":
        return _Index(self.paths, lambda path: path)

    @cached_property
    def _by_name(self) -> "_Index":
        return _Index(self.paths, lambda path: path.rpartition("/")[2] if "/" in path else "")


class _Index:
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
    return name.rpartition(".")[0] if name.lower().endswith(ENDINGS) else name


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def _loose(path: str) -> str:
    return _stem(path.rpartition("/")[2].casefold()).lstrip("0")
