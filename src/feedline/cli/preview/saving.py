"""Writes a sheet, but never among the data and never over a picture that is not an earlier sheet."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any

from PIL import Image, PngImagePlugin

from feedline.cli import parts
from feedline.errors import ConfigError
from feedline.sources.adapters import reader_for
from feedline.sources.folder.dataset import ImageFileReader

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_MARK = "feedline preview"


def check_name(destination: str) -> None:
    path = _resolved(destination)
    if _ending(destination) not in _FORMATS:
        raise ConfigError(f"-o {destination} does not end in .png or .jpg; name a file such as grid.png.")
    if not os.path.isdir(os.path.dirname(path)):
        raise ConfigError(f"The folder of -o {destination} does not exist; make it, or name another.")
    # Which files the user's own code reads cannot be known, so any picture might be data.
    if os.path.exists(path) and not _may_replace(path):
        raise ConfigError(f"{destination} exists and is not an earlier preview; remove it, or name another with -o.")


def check_place(destination: str, dataset: Any) -> None:
    path = _resolved(destination)
    for folder in _image_folders(dataset):
        if os.path.commonpath([path, real := os.path.realpath(folder)]) == real:
            raise ConfigError(f"{destination} would be inside the data, {folder}; name a file elsewhere with -o.")


def save(sheet: Image.Image, destination: str) -> None:
    path, text = _resolved(destination), PngImagePlugin.PngInfo()
    text.add_text("comment", _MARK)
    unfinished = os.path.join(os.path.dirname(path), f".feedline-{secrets.token_hex(8)}.tmp")
    try:
        sheet.save(unfinished, _FORMATS[_ending(destination)], pnginfo=text, comment=_MARK, quality=92)
        os.replace(unfinished, path)
    except OSError as error:
        raise ConfigError(f"Cannot write {destination}: {error.strerror or error}; name another with -o.") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)


def _image_folders(dataset: Any) -> Iterator[str]:
    """Where a new picture could become a sample. A class folder may be a link to somewhere else."""
    for holder in parts.holders_of(dataset):
        root = getattr(holder, "root", None)
        is_folder = hasattr(holder, "samples") or isinstance(reader_for(holder), ImageFileReader)
        if is_folder and isinstance(root, str | os.PathLike) and os.path.isdir(root):
            yield os.fspath(root)
            yield from (os.path.join(root, str(name)) for name in getattr(holder, "classes", ()) if _is_name(name))


def _is_name(name: object) -> bool:
    """A class from a label file may be called anything."""
    return str(name) != ".." and not set(str(name)) & {os.sep, "\0"}


def _may_replace(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    if not os.path.getsize(path):
        return True  # as mktemp leaves it
    with contextlib.suppress(Exception), Image.open(path, formats=["PNG", "JPEG"]) as existing:
        return existing.info.get("comment") in (_MARK, _MARK.encode())
    return False


def _resolved(destination: str) -> str:
    return os.path.realpath(os.path.expanduser(destination))


def _ending(destination: str) -> str:
    return os.path.splitext(destination)[1].lower()
