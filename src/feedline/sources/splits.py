"""Notices when one pattern takes in both the training files and those that were held out."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence

from feedline.errors import warn
from feedline.storage import StoredObject

_JOINED = "are read as one dataset"


@contextlib.contextmanager
def joined_splits_allowed() -> Iterator[None]:
    """Checking or indexing all the splits at once is no mistake."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".* {_JOINED}")
        yield


def warn_of_joined_splits(files: Sequence[StoredObject]) -> None:
    # A split may be named by its folder, but a folder that all the files share says nothing.
    shared = os.path.commonprefix([each.url for each in files]).rfind("/") + 1  # noqa: RUF071 (commonpath breaks URLs)
    names = [each.url[shared:] for each in files]
    is_training, is_held_out = (
        re.compile(rf"(?<![a-z])({words})(?![a-z])").search for words in ("train", "val|valid|validation|test")
    )
    training = next((name for name in names if is_training(name) and not is_held_out(name)), None)
    held_out = next((name for name in names if is_held_out(name) and not is_training(name)), None)
    if training and held_out:
        warn(f"{training} and {held_out} {_JOINED}; to keep them apart, give each a pattern of its own.")
