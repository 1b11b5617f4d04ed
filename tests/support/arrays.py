"""Data and checks that the tests of array sources share."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

import feedline
from support.common import rows, tensors_in

NAMES = [f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def idx(values):
    return bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape) + values.tobytes()


def mnist_files(count=29):
    images, labels = pixels(2, count, 28, 28), np.arange(count, dtype=np.uint8) % 10
    return dict(zip(NAMES, map(idx, (images[0], labels, images[1], labels[::-1])), strict=True))


def write_mnist(root, name="MNIST"):
    raw = Path(root, name, "raw")
    raw.mkdir(parents=True, exist_ok=True)
    for file, data in mnist_files().items():
        (raw / file).write_bytes(data)
    return root


def cifar(transform, count=29):
    """A CIFAR10 as its constructor leaves it. That only accepts the real files, by their checksums."""
    dataset = torchvision.datasets.CIFAR10.__new__(torchvision.datasets.CIFAR10)
    torchvision.datasets.VisionDataset.__init__(dataset, "unused", transform=transform)
    dataset.data, dataset.targets = pixels(count, 3, 32, 32).transpose(0, 2, 3, 1), list(range(count))
    return dataset


def fashion_mnist():
    path = Path(os.environ.get("FEEDLINE_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not path.is_dir():
        reason = f"no Fashion-MNIST at {path}; install Debian's dataset-fashion-mnist, or set FEEDLINE_FASHION_MNIST"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return path


def contents(loader):
    """All that can be told about each batch, down to the bits."""
    return [(type(batch), [(t.dtype, t.shape) for t in tensors_in(batch)], rows(batch)) for batch in loader]


def assert_native_and_equal(dataset, expected=None, batch_size=8):
    loader = feedline.Loader(dataset, batch_size)
    assert "Not native" not in loader.explain()
    stock = torch.utils.data.DataLoader(dataset if expected is None else expected, batch_size)
    assert contents(loader) == contents(stock)
