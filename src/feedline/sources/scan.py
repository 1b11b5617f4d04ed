"""Finds the classes and images of a folder, in torchvision's order."""

import os
from collections.abc import Iterator

from feedline.errors import ConfigError

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def class_folders(root: str) -> tuple[list[str], list[str]]:
    """The sorted names of the class folders, and of the hidden folders beside them."""
    names = sorted(entry.name for entry in _entries(root) if _is_folder(entry))
    return [name for name in names if not _is_hidden(name)], [name for name in names if _is_hidden(name)]


def images_below(root: str, folder: str) -> Iterator[str]:
    """The paths, relative to `root`, of the images in one of its folders at any depth."""
    for directory, names in sorted(_walk(root, folder, (_identity(root),))):
        yield from (os.path.join(directory, name) for name in sorted(names))


def _walk(root: str, directory: str, ancestors: tuple[tuple[int, int], ...]) -> Iterator[tuple[str, list[str]]]:
    path = os.path.join(root, directory)
    identity = _identity(path)
    if identity in ancestors:
        return  # a link back to a folder above
    names = []
    for entry in _entries(path):
        if _is_hidden(entry.name):
            continue
        if _is_folder(entry):
            yield from _walk(root, os.path.join(directory, entry.name), (*ancestors, identity))
        elif entry.name.lower().endswith(IMAGE_ENDINGS):
            names.append(entry.name)
    yield directory, names


def _entries(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return list(entries)
    except OSError as error:
        raise _unlistable(path, error) from error


def _identity(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise _unlistable(path, error) from error
    return status.st_dev, status.st_ino


def _unlistable(path: str, error: OSError) -> ConfigError:
    kind = _MissingFolder if isinstance(error, FileNotFoundError) else ConfigError
    return kind(f"Cannot list {path!r}: {error.strerror}; it must be a folder that this process may read.")


class _MissingFolder(ConfigError, FileNotFoundError):
    """Also what torchvision raises, so that a script that catches it keeps working."""


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False  # a link that leads to itself


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
