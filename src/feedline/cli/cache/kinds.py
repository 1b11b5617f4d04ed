"""The files of the cache, known by the form of their names, and how each may go while a job is using it."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

_KEY, _SHORT = "[0-9a-f]{32}", "[0-9a-f]{16}"
_PAGES = rf"{_KEY}(-\d+)?"  # of a shard, or a copied part of a published index
_SHARD_FILE = rf"({_PAGES}\.pages|{_KEY}\.shard|{_SHORT}\.manifest)"
_ABANDONED_AFTER_SECONDS = 600


@dataclass(frozen=True)
class Kind:
    folder: str
    meaning: str
    finished: str  # what a file's path below the folder must match
    unfinished: str = "(?!)"  # its writer would fail if it went, so it goes only once it is abandoned


KINDS = {
    "seek": Kind(
        "seek-v1",
        "where decoding can begin in each JPEG",
        rf"{_KEY}/{_SHORT}-{_SHORT}\.pack",
        rf"{_KEY}/{_SHORT}-{_SHORT}\.pack\.tmp",
    ),
    "listings": Kind(
        "listings-v1", "the files of image folders", rf"{_KEY}\.(listing|lock)", rf"{_KEY}\.{_SHORT}\.tmp"
    ),
    "shards": Kind(
        "tars-v1", "the members of tar shards", rf"{_SHARD_FILE}|{_PAGES}\.lock", rf"\.{_SHARD_FILE}\.{_KEY}"
    ),
    "remote": Kind("objects-v1", "pages of remote shards, up to cache_bytes", rf"{_KEY}-\d+\.page"),
}


@dataclass
class Account:
    files: int = 0  # that are still there
    bytes: int = 0
    deleted_files: int = 0
    deleted_bytes: int = 0
    problems: list[str] = field(default_factory=list)  # only the first, since the others are much the same


def account_of(kind: Kind, directory: str, clear: bool) -> Account:
    root, account = os.path.join(directory, kind.folder), Account()
    for entry in _files(root, account):
        name = entry.path.removeprefix(root + os.sep)
        is_unfinished = re.fullmatch(kind.unfinished, name)
        if not is_unfinished and not re.fullmatch(kind.finished, name):
            continue
        with _noting(account, "look at", entry.path):
            status, is_gone = entry.stat(follow_symlinks=False), False
            if clear and (not is_unfinished or status.st_mtime < time.time() - _ABANDONED_AFTER_SECONDS):
                with _noting(account, "delete", entry.path):
                    is_gone = _delete(entry.path)
            if is_gone:
                account.deleted_files += 1
                account.deleted_bytes += status.st_size
            else:
                account.files += 1
                account.bytes += status.st_size
    if account.deleted_files and kind is KINDS["remote"]:
        _forget_count(os.path.join(root, "ledger"))
    return account


def _files(folder: str, account: Account, depth: int = 0) -> Iterator[os.DirEntry[str]]:
    """Links are never followed."""
    entries = []
    with _noting(account, "list", folder), os.scandir(folder) as listed:
        entries = sorted(listed, key=lambda entry: entry.name.endswith(".lock"))  # locks go after what they guard
    for entry in entries:
        if entry.is_file(follow_symlinks=False):
            yield entry
        elif depth == 0 and entry.is_dir(follow_symlinks=False) and re.fullmatch(_KEY, entry.name):
            deleted = account.deleted_files
            yield from _files(entry.path, account, 1)
            if account.deleted_files > deleted:
                with contextlib.suppress(OSError):  # it is not empty
                    os.rmdir(entry.path)


def _delete(path: str) -> bool:
    """False if a job has it locked. Readers that have a file open or mapped keep it until they let go."""
    # A job that is making a shard's pages again expects to find them until it lets go of the shard's lock.
    with _locked(re.sub(r"\.pages$", ".lock", path)) as is_free:
        if is_free:
            os.unlink(path)
    return is_free


def _forget_count(ledger: str) -> None:
    """Makes running jobs count the pages again. Otherwise they would take the cache for full, for up to an hour."""
    with contextlib.suppress(OSError), open(os.open(ledger, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
        for _ in range(500):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.truncate()
                return
            time.sleep(0.01)


@contextlib.contextmanager
def _locked(path: str) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW)  # NFS locks only what is open for writing
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


@contextlib.contextmanager
def _noting(account: Account, verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        if not account.problems:
            account.problems.append(f"Cannot {verb} {path}: {error.strerror}; check its owner and mode.")
