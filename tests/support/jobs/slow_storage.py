"""Reads through the library of benchmarks/slow_storage.c, which must be preloaded: slow_storage.py LIBRARY FOLDER"""

import ctypes
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as T

import feedline

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.common import augment, write_folder
from support.shards import write_shards

COUNT, BATCH, SIZE = 48, 16, (160, 120)
library, root = ctypes.CDLL(sys.argv[1]), Path(sys.argv[2])
folders = (ctypes.c_char * 4096 * 2).in_dll(library, "slow_folder")
delays, opens = ((ctypes.c_long * 2).in_dll(library, name) for name in ("slow_microseconds", "slow_opens"))
most_waiting = ctypes.c_long.in_dll(library, "slow_most_waiting")
folders[0].value = bytes(root)
folder, shards = write_folder(root / "folder", COUNT, SIZE), write_shards(root / "shards", (20, 28), SIZE)
np.arange(64 * COUNT + 1, dtype=np.uint16).tofile(root / "tokens.bin")


def epoch(loader, milliseconds):
    delays[0], opens[0], most_waiting.value = 1000 * milliseconds, 0, 0
    torch.manual_seed(0)
    return [[each.tolist() for each in batch] for batch in loader]


def loader(source, **options):
    return feedline.Loader(source, BATCH, shuffle=True, **{"num_workers": 1, **options})


def stock(transform=None):
    return torchvision.datasets.ImageFolder(folder, transform or augment())


def parts(dataset):
    return ConcatDataset([Subset(dataset, range(COUNT - 1, 9, -1)), Subset(dataset, range(10))])


own = T.Compose([lambda image: image, augment()])
LOADERS = {
    "threads": lambda: loader(feedline.ImageFolder(folder, augment())),
    "inline": lambda: loader(parts(stock()), num_workers=0),
    "cached": lambda: loader(feedline.Cached(feedline.ImageFolder(folder, augment()), max_bytes=500_000)),
    "own code": lambda: loader(feedline.ImageFolder(folder, own), num_workers=0),
    "shards": lambda: loader(feedline.Tars(shards, augment())),
    "tokens": lambda: loader(feedline.Tokens(root / "tokens.bin", 64, dtype="uint16")),
    "DataLoader": lambda: feedline.DataLoader(parts(stock()), BATCH, shuffle=True),
    "DataLoader, own folder": lambda: feedline.DataLoader(feedline.ImageFolder(folder, augment()), BATCH),
}
for name, make in LOADERS.items():
    delays[0] = 0
    first, second = make(), make()
    assert epoch(first, 0) == epoch(second, 10), name
    assert most_waiting.value >= 8, f"{name} waited for {most_waiting.value} files at once"
    assert opens[0] <= COUNT + 10, f"{name} opened {opens[0]} files"

# Cached images need only their files' stamps, which are fetched side by side too.
delays[0] = 0
cached, plain = (loader(wrap(feedline.ImageFolder(folder, augment()))) for wrap in (feedline.Cached, lambda each: each))
assert epoch(plain, 0) == epoch(cached, 10)
assert epoch(plain, 0) == epoch(cached, 10)
assert opens[0] == 0
assert most_waiting.value >= 8 or tuple(map(int, os.confstr("CS_GNU_LIBC_VERSION").split()[1].split("."))) < (2, 33)

# A worker tells how many of its threads have waited at once, in place of a label.
delays[0] = 0
telling = feedline.ImageFolder(folder, own, lambda label: most_waiting.value)
in_workers = loader(telling), feedline.DataLoader(telling, BATCH, num_workers=1)
assert all(max(epoch(each, 10)[-1][1]) >= 8 for each in in_workers)

# An error arrives with its own batch, and torchvision's is the one that it would have raised.
delays[0] = 0
source, theirs = feedline.ImageFolder(folder, augment()), stock()
for contents in b"\xff\xd8\xff no JPEG", None:
    path = folder / "040" / "image.jpg"
    path.write_bytes(contents) if contents else path.unlink()
    with pytest.raises(OSError, match="040") as expected:
        theirs[40]
    for each, error in (
        (feedline.Loader(source, BATCH), feedline.SampleError),
        (feedline.DataLoader(theirs, BATCH), OSError),
    ):
        delays[0], batches = 5000, iter(each)
        assert [len(next(batches)[1]) for _ in range(2)] == [BATCH] * 2
        with pytest.raises(error, match="040") as caught:
            next(batches)
    assert repr(caught.value) == repr(expected.value)
shutil.copy(folder / "000" / "image.jpg", path)

# A stalled read holds up neither a timeout nor Ctrl-C.
delays[0] = 600_000_000
with pytest.raises(feedline.WorkerError, match=r"Timed out .* sample \d+ \(.*image.jpg\)"):
    next(iter(loader(source, timeout=0.5)))
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
with pytest.raises(KeyboardInterrupt):
    next(iter(loader(source)))
print("done")
