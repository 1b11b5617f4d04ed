"""Compares `feedline.DataLoader` with torch's. The datasets live here so that spawned workers can import them."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import feedline
from support.common import augment

Stock = torch.utils.data.DataLoader


class Photos(Dataset):
    """A dataset as most projects write it. It draws from all three global generators."""

    def __init__(self, folder, length=12, size=16):
        self.paths = sorted(Path(folder).glob("*/*.jpg"))[:length]
        self.transform = augment(size)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index, np.random.rand(), random.random()


class PhotoStream(IterableDataset):
    """Divides itself over the workers, and keeps `held` opened images in a shuffle buffer from batch to batch."""

    def __init__(self, folder, length=11, held=0):
        self.photos, self.held = Photos(folder, length), held

    def __iter__(self):
        worker = get_worker_info()
        paths = self.photos.paths[worker.id :: worker.num_workers] if worker else self.photos.paths
        buffer = []
        for path in paths:
            with open(path, "rb") as file:
                buffer.append(Image.open(file).convert("RGB"))
            if len(buffer) > self.held:
                yield self.photos.transform(buffer.pop(random.randrange(len(buffer))))
        yield from map(self.photos.transform, buffer)


def stack_images(samples):
    return {"images": torch.stack([sample[0] for sample in samples]), "noise": torch.rand(1)}


def reseed(worker):
    random.seed(100 + worker)


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def frozen(value):
    """Return plain data that is equal only for values with the same types, layouts and bits."""
    if isinstance(value, torch.Tensor):
        data = value.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.shape, value.stride(), value.requires_grad, digest(data)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, digest(value.tobytes())
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, digest(value.tobytes())
    if isinstance(value, Mapping):
        return type(value), [(key, frozen(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [frozen(each) for each in value]
    return type(value), value


def generator_states():
    return digest(pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())))


def two_epochs(loader):
    """The batches are held until the end, so this also shows that none of them changes."""
    return [list(loader), list(loader)]


def observe(build, loader_class, use=two_epochs):
    """Return the loader, and what a seeded script sees of it."""
    seed_all()
    loader = build(loader_class)
    return loader, (frozen(use(loader)), generator_states())


def same_as_torch(build, use=two_epochs):
    """Check that a script cannot tell the two classes apart, and return the stats of Feedline's loader."""
    expected = observe(build, Stock, use)[1]
    loader, seen = observe(build, feedline.DataLoader, use)
    assert seen == expected
    return feedline.DataLoader.stats(loader)


def all_fast(count):
    return {"images": count, "fast": count, "fallbacks": {}, "off": None}


@contextlib.contextmanager
def installed():
    feedline.install()
    try:
        yield
    finally:
        del Stock.timeout
