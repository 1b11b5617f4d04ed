"""MNIST and Fashion-MNIST, with the reading and the download of their IDX files."""

import contextlib
import gzip
import hashlib
import http.client
import io
import math
import os
import re
import shutil
import struct
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import datasets

from feedline.errors import ConfigError, FeedlineError, warn
from feedline.image.translate.recognize import Transform, check_callable
from feedline.sources.arrays.dataset import labelled_reader
from feedline.sources.protocol import Reader, Source
from feedline.util.files import atomic_write, draft_pattern, locked, remove
from feedline.util.formats import BEGINNING_BYTES, format_of

# The two datasets name their files alike, so only the first labels show which one a folder holds.
_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "MNIST",
    (7, 2, 1, 0, 4, 1, 4, 9, 5, 9): "MNIST",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "FashionMNIST",
    (9, 2, 1, 1, 6, 1, 4, 6, 5, 7): "FashionMNIST",
}

_UNSIGNED_BYTES = 0x08
_LARGEST = 1 << 30  # This is twice the size of the family's largest file, which is EMNIST's by class.
_BEST_DEFLATE_RATIO = 1032
_CHUNK = 1 << 20

_PAUSES = (0.0, 0.5, 2.0, 5.0)  # Each round of the mirrors begins with a pause of this many seconds.
_SILENCE_SECONDS = 30.0
_TRANSFER_SECONDS = 900.0
_LOCK_SECONDS = 3600.0
_OLDER_DRAFTS = r"\.[0-9a-f]{32}\.feedline-partial"  # Earlier releases gave these names to unfinished files.


class MNIST(Source):
    """(image, label), as from torchvision's `MNIST`.

    The IDX files, plain or gzipped, lie in `root/MNIST/raw` or in `root` itself. Only `download=True` ever writes.
    """

    mirrors: Sequence[str] = list(datasets.MNIST.mirrors)
    resources: Sequence[tuple[str, str]] = list(datasets.MNIST.resources)
    classes: Sequence[str] = list(datasets.MNIST.classes)

    def __init__(
        self,
        root: str | os.PathLike[str],
        train: bool = True,
        transform: Transform | None = None,
        target_transform: Transform | None = None,
        download: bool = False,
    ) -> None:
        if train not in (True, False):
            raise ConfigError(f"train={train!r} is not True or False; pass a transform as transform=.")
        check_callable(transform=transform, target_transform=target_transform)
        self.root = os.path.expanduser(os.fsdecode(root))
        self.train = train
        self.transform = transform
        self.target_transform = target_transform
        self.data, self.targets = self._load(download)

    @property
    def raw_folder(self) -> str:
        return os.path.join(self.root, type(self).__name__, "raw")

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, label = Image.fromarray(self.data[index].numpy()), int(self.targets[index])
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.root!r}, train={self.train}, {len(self)} images)"

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        reader = labelled_reader(self, dtype)
        if reader is None:
            raise ConfigError(
                f"The {type(self).__name__}'s data and targets are no longer uint8 images and a whole number for each; "
                "change both alike, or use feedline.Arrays(data, targets)."
            )
        return reader

    def _load(self, may_download: bool) -> tuple[torch.Tensor, torch.Tensor]:
        split = "train" if self.train else "t10k"
        names = f"{split}-images-idx3-ubyte", f"{split}-labels-idx1-ubyte"
        if may_download:
            try:
                return self._read(names)
            except ConfigError:  # A file is missing, or another program has cut its .gz short.
                _download(self.raw_folder, self.mirrors, self.resources)
        return self._read(names)

    def _read(self, names: tuple[str, str]) -> tuple[torch.Tensor, torch.Tensor]:
        for folder in self.raw_folder, self.root:
            images, labels = (_find_file(folder, name) for name in names)
            if images and labels:
                targets = read_idx(labels, 1).astype(np.int64)
                found = _FIRST_LABELS.get(tuple(targets[:10].tolist()))
                if folder == self.root and found and (found == "FashionMNIST") != isinstance(self, FashionMNIST):
                    warn(
                        f"The files in {folder!r} are {found}'s, which have the same names as {type(self).__name__}'s; "
                        f"use feedline.{found}, or another root."
                    )
                return torch.from_numpy(read_idx(images, 3, len(targets))), torch.from_numpy(targets)
        raise _NotFound(
            f"Neither {self.raw_folder!r} nor {self.root!r} has both {names[0]} and {names[1]}, plain or as .gz; put "
            "them there, or pass download=True."
        )


class FashionMNIST(MNIST):
    """Like `MNIST`, with its files in `root/FashionMNIST/raw` or in `root` itself."""

    mirrors: Sequence[str] = list(datasets.FashionMNIST.mirrors)
    resources: Sequence[tuple[str, str]] = list(datasets.FashionMNIST.resources)
    classes: Sequence[str] = list(datasets.FashionMNIST.classes)


class _NotFound(ConfigError, RuntimeError):
    """This is also what torchvision raises, so that a script that catches it keeps working."""


def _find_file(folder: str, name: str) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(folder, name + ending) for ending in ("", ".gz"))), None)


def read_idx(path: str, dimensions: int, count: int | None = None) -> NDArray[np.uint8]:
    """Read an IDX file, plain or gzipped, that must have this many dimensions and, if given, this many items."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if file.peek(2)[:2] != b"\x1f\x8b":
                return _parse_idx(file, dimensions, count, size)
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _parse_idx(unpacked, dimensions, count, size * _BEST_DEFLATE_RATIO)
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ConfigError(f"{path!r} is not a sound IDX file: {error}; delete it and fetch it again.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path!r}: {error.strerror}; this process must be allowed to.") from error


def _parse_idx(file: io.BufferedIOBase, dimensions: int, count: int | None, most_bytes: int) -> NDArray[np.uint8]:
    magic, header = bytes([0, 0, _UNSIGNED_BYTES, dimensions]), file.read(4 + 4 * dimensions)
    if len(header) < 4 + 4 * dimensions:
        raise ValueError("it ends within its header")
    if header[:4] != magic:
        if found := format_of(beginning=header + file.read(BEGINNING_BYTES)):
            raise ValueError(f"it is {found.name}")
        raise ValueError(f"it begins with {header[:4].hex()} instead of {magic.hex()}")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    size, claim = math.prod(shape), f"its header gives the shape {shape}"
    if not 0 < size <= _LARGEST:
        raise ValueError(f"{claim}, which is not from 1 byte to 1 GiB")
    if len(header) + size > most_bytes:
        raise ValueError(f"{claim}, and the file is too short for that")
    if count not in (None, shape[0]):
        raise ValueError(f"{claim}, and there are {count} labels")
    values = np.empty(size, np.uint8)
    for start in range(0, size, _CHUNK):
        chunk = values[start : start + _CHUNK]
        if file.readinto(chunk.data) != len(chunk):
            raise ValueError(f"{claim}, and the file is too short for that")
    if file.read(1):  # Reading past the end also makes gzip verify its checksum.
        raise ValueError(f"{claim}, and the file goes on after that")
    return values.reshape(shape)


class _BadTransfer(Exception):
    """The network or the mirror is at fault, so another attempt may succeed."""


def _download(folder: str, mirrors: Sequence[str], resources: Sequence[tuple[str, str]]) -> None:
    """Fetch and unpack each (name, MD5) that `folder` lacks. One process does so while the others wait."""
    if isinstance(mirrors, str) or not mirrors:
        raise ConfigError(f"mirrors={mirrors!r} is not a list of URLs; give it one or more.")
    try:
        os.makedirs(folder, exist_ok=True)
        with _downloading(folder, [name for name, _ in resources]):
            for name, md5 in resources:
                packed, plain = Path(folder, name), Path(folder, name.removesuffix(".gz"))
                if plain.exists():
                    continue
                if not (packed.exists() and _md5(packed) == md5):
                    _fetch(packed, mirrors, md5)
                if plain != packed:  # torchvision reads only unpacked files.
                    with gzip.open(packed) as source, atomic_write(plain, sync=True) as target:
                        shutil.copyfileobj(source, target)
    except OSError as error:
        raise FeedlineError(f"Cannot download into {folder!r}: {error}; pass a root that can be written.") from error


@contextlib.contextmanager
def _downloading(folder: str, names: Sequence[str]) -> Iterator[None]:
    """Hold the folder's lock, and delete the drafts of these files that a killed process left behind."""
    lock = os.path.join(folder, ".feedline-lock")
    own = "|".join(re.escape(each) for name in names for each in (name, name.removesuffix(".gz")))
    with contextlib.ExitStack() as stack:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        stack.callback(os.close, descriptor)
        # Where the file system has no locks, each process downloads for itself, and a draft may still be in use.
        with contextlib.suppress(OSError):
            if not stack.enter_context(locked(descriptor, _LOCK_SECONDS)):
                raise FeedlineError(f"Another process has held {lock!r} for {_LOCK_SECONDS:g} s; end it and retry.")
            for name in os.listdir(folder):
                if re.fullmatch(f"{draft_pattern(own)}|{_OLDER_DRAFTS}", name):
                    remove(os.path.join(folder, name))
        yield


def _fetch(path: Path, mirrors: Sequence[str], md5: str) -> None:
    urls = [f"{mirror.rstrip('/')}/{path.name}" for mirror in mirrors]
    failures: dict[str, Exception] = {}
    for pause in _PAUSES:
        time.sleep(pause if urls else 0)
        for url in urls.copy():
            try:
                with atomic_write(path, sync=True) as file:
                    digest = hashlib.md5(usedforsecurity=False)
                    for chunk in _chunks(url):
                        digest.update(chunk)
                        file.write(chunk)
                    if digest.hexdigest() != md5:
                        raise _BadTransfer(f"its {file.tell()} bytes have the MD5 {digest.hexdigest()}, not {md5}")
                return
            except _BadTransfer as error:
                failures[url] = error
                cause = error.__cause__
                if isinstance(cause, urllib.error.HTTPError) and cause.code < 500 and cause.code not in (408, 429):
                    urls.remove(url)
    tried = "; ".join(f"{url}: {error}" for url, error in failures.items())
    raise FeedlineError(
        f"Cannot download {path.name} ({tried}). Set the class's mirrors, or put the file in {str(path.parent)!r}."
    )


def _chunks(url: str) -> Iterator[bytes]:
    """Yield a response's body. The network's errors become `_BadTransfer`, to tell them from the disk's."""
    deadline, size = time.monotonic() + _TRANSFER_SECONDS, 0
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response:
            while chunk := response.read1(1 << 20):
                size += len(chunk)
                if size > _LARGEST or time.monotonic() > deadline:
                    raise _BadTransfer(f"it did not end within 1 GiB and {_TRANSFER_SECONDS:g} s")
                yield chunk
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _BadTransfer(str(error) or type(error).__name__) from error


def _md5(path: Path) -> str:
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
