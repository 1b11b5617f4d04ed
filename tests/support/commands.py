"""Runs the command line in this process, since starting one that imports torch takes seconds."""

import json
import os
import pty
import sys
import threading
from typing import NamedTuple

import pytest
import torch

from feedline.cli import app

# A title change, a screen wipe by the 8-bit introducer, a false line, and a reversal of direction.
HOSTILE = "\x1b]0;owned\x07\x9b2J\nfine\u202e[red]"
ESCAPED = r"\x1b]0;owned\x07\x9b2J\nfine\u202e[red]"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def _call(arguments):
    with pytest.raises(SystemExit) as ended:
        app([str(each) for each in arguments], prog_name="feedline")
    return ended.value.code


@pytest.fixture
def plain_environment(monkeypatch, tmp_path):
    for name in "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capfd, plain_environment):
    def run(*arguments):
        capfd.readouterr()
        return Result(_call(arguments), *capfd.readouterr())

    return run


@pytest.fixture
def run_on_terminal(plain_environment):
    """Gives the status, and all that reached the terminal."""

    def run(*arguments):
        outer, inner = pty.openpty()
        seen = bytearray()

        def watch():
            while not seen.endswith(b"\0"):
                seen.extend(os.read(outer, 4096))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        with open(inner, "w", encoding="utf-8") as terminal, pytest.MonkeyPatch.context() as patch:
            patch.setenv("TERM", "xterm")
            patch.setenv("COLUMNS", "80")
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "stderr", terminal)
            status = _call(arguments)
            print("\0", end="", flush=True)
            watcher.join()
        os.close(outer)
        return status, seen[:-1].decode()

    return run


def config(path, dataset, **options):
    path.write_text(json.dumps({"dataset": dataset, "batch_size": 4, **options}))
    return path


def target(name, **arguments):
    return {"_target_": name, **arguments}


def vision(name, **arguments):
    return target(f"torchvision.transforms.{name}", **arguments)


def images(root, *steps):
    return target("feedline.ImageFolder", root=str(root), transform=vision("Compose", transforms=steps))


def untouched(root):
    return {path: path.lstat().st_mtime_ns for path in [root, *root.rglob("*")]}


class Vectors(torch.utils.data.Dataset):
    """A user's dataset, with trouble at the given samples."""

    def __init__(self, raises=None, dies=None, nan=None, longer=None, prints=False):
        self.raises, self.dies, self.nan, self.longer, self.prints = raises, dies, nan, longer, prints

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if self.prints:
            os.write(1, b"chatter\n")
        if index == self.raises:
            raise KeyError("no such row")
        if index == self.dies:
            os._exit(3)
        return torch.full((3 if index == self.longer else 2,), float("nan" if index == self.nan else index)), index % 2


def unchanged(value):
    return value


def pair(inputs, labels):
    return inputs, labels
