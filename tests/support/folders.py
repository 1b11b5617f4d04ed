"""Trees of empty files, which are all that a listing needs."""

from pathlib import Path


def touch(root, *names):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).touch()
    return root
