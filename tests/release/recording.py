"""Turns what Feedline gives into JSON values, which are equal only if the originals are equal bit for bit."""

import contextlib
import dataclasses
import hashlib
import io
import itertools
import runpy
import sys
from unittest import mock

import numpy as np
import torch
from PIL import Image


def digest(content):
    return hashlib.sha256(content).hexdigest()[:20]


def describe(value):
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        content = value.flatten().contiguous().view(torch.uint8).numpy().tobytes()
        layout = "contiguous" if value.is_contiguous() else value.stride()
        return f"{kind} {value.dtype} {tuple(value.shape)} {layout} {digest(content)}"
    if isinstance(value, np.ndarray | np.generic | Image.Image):
        array = np.asarray(value)
        return f"{kind} {array.dtype} {array.shape} {digest(array.tobytes())}"
    if dataclasses.is_dataclass(value):
        return {kind: describe(vars(value))}
    if isinstance(value, dict):
        return {kind: [[key, describe(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {kind: [describe(item) for item in value]}
    assert isinstance(value, bool | int | float | str | bytes | None), f"a {kind} cannot be compared"
    return repr(value)


def steps(loader, count=None):
    """The batches of one pass, or its first `count`, each with the state that follows it."""
    return [{"batch": describe(batch), "state": loader.state_dict()} for batch in itertools.islice(loader, count)]


def trace(loader, epochs=2):
    """All that a training loop sees of a loader."""
    with loader:
        seen = {"len": len(loader), "state": loader.state_dict(), "epochs": [steps(loader) for _ in range(epochs)]}
        assert any(seen["epochs"]), "the loader gave no batch"
        counts = {key: loader.stats()[key] for key in ("batches", "samples", "replaced", "errors")}
        return seen | counts | {"epoch": loader.epoch, "finished": loader.finished}


def command(*arguments):
    """What `feedline ARGUMENTS` prints. It runs in this process, which has imported torch already."""
    with mock.patch.object(sys, "argv", ["feedline", *map(str, arguments)]):
        try:
            with contextlib.redirect_stdout(printed := io.StringIO()):
                runpy.run_module("feedline", run_name="__main__")
        except SystemExit as exit:
            if exit.code:
                raise RuntimeError(f"{sys.argv} exited with {exit.code}: {printed.getvalue()}") from None
    return printed.getvalue()
