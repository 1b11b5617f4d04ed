"""Fetches gzipped files into a folder, safely when many processes ask at once. A file appears whole or not at all."""

import contextlib
import gzip
import hashlib
import http.client
import os
import shutil
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import filelock

from feedline.errors import ConfigError, FeedlineError

_PAUSES = (0.0, 0.5, 2.0, 5.0)  # seconds before each round of the mirrors
_SILENCE_SECONDS = 30.0
_TRANSFER_SECONDS = 900.0
_LOCK_SECONDS = 3600.0
_LARGEST = 1 << 30
_PARTIAL = ".feedline-partial"


class _BadTransfer(Exception):
    pass


def download(folder: str, mirrors: Sequence[str], resources: Sequence[tuple[str, str]]) -> None:
    """Fetch and unpack each (name, MD5) that `folder` lacks. One process does so while the others wait."""
    if isinstance(mirrors, str) or not mirrors:
        raise ConfigError(f"mirrors={mirrors!r} is not a list of URLs; give it one or more.")
    lock = os.path.join(folder, ".feedline-lock")
    try:
        os.makedirs(folder, exist_ok=True)
        with filelock.FileLock(lock, timeout=_LOCK_SECONDS):
            for leftover in Path(folder).glob(f".*{_PARTIAL}"):  # of a process that was killed
                leftover.unlink()
            for name, md5 in resources:
                packed, plain = Path(folder, name), Path(folder, name.removesuffix(".gz"))
                if plain.exists():
                    continue
                if not (packed.exists() and _md5(packed) == md5):
                    _fetch(packed, mirrors, md5)
                if plain != packed:  # torchvision reads only unpacked files
                    with gzip.open(packed) as source, _replacing(plain) as target:
                        shutil.copyfileobj(source, target)
    except filelock.Timeout:
        raise FeedlineError(f"Another process has held {lock!r} for {_LOCK_SECONDS:g} s; end it and retry.") from None
    except OSError as error:
        raise FeedlineError(f"Cannot download into {folder!r}: {error}; pass a root that can be written.") from error


def _fetch(path: Path, mirrors: Sequence[str], md5: str) -> None:
    hopeful = [f"{mirror.rstrip('/')}/{path.name}" for mirror in mirrors]
    failures: dict[str, Exception] = {}
    for pause in _PAUSES:
        time.sleep(pause if hopeful else 0)
        for url in hopeful.copy():
            try:
                with _replacing(path) as file:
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
                    hopeful.remove(url)
    tried = "; ".join(f"{url}: {error}" for url, error in failures.items())
    raise FeedlineError(
        f"Cannot download {path.name} ({tried}). Set the class's mirrors, or put the file in {str(path.parent)!r}."
    )


def _chunks(url: str) -> Iterator[bytes]:
    """The body. The network's errors become `_BadTransfer`, so that they are told from the disk's."""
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


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _md5(path: Path) -> str:
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
