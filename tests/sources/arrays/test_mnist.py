"""MNIST and its kin, against torchvision's."""

import gzip
import struct
import tracemalloc

import pytest
import torch
import torchvision
from support.arrays import NAMES, assert_native_and_equal, cifar, contents, fashion_mnist, mnist_files, write_mnist
from torch.utils.data import DataLoader
from torchvision import transforms as T

import feedline
from feedline.sources.adapters import reader_for

PLAIN = T.Compose([T.ToTensor(), T.Normalize([0.2860], [0.3530])])
IMAGES = mnist_files()[NAMES[0]]


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST"])
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("transform", [PLAIN, T.Compose([T.Resize(32), T.PILToTensor()])])
def test_batches_and_attributes_equal_torchvisions(tmp_path, name, train, transform):
    write_mnist(tmp_path, name)
    ours, theirs = (getattr(maker, name)(tmp_path, train, transform) for maker in (feedline, torchvision.datasets))
    assert_native_and_equal(ours, theirs)
    assert_native_and_equal(theirs)
    assert_native_and_equal(ours)
    torch.testing.assert_close((ours.data, ours.targets), (theirs.data, theirs.targets))
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    assert reader_for(ours).fingerprint() == reader_for(theirs).fingerprint()


@pytest.mark.slow
def test_the_real_files_give_torchvisions_batches_and_a_pinned_fingerprint(tmp_path):
    raw = tmp_path / "FashionMNIST/raw"
    raw.mkdir(parents=True)
    for name in NAMES:
        (raw / name).write_bytes(gzip.decompress((fashion_mnist() / f"{name}.gz").read_bytes()))
    ours = feedline.FashionMNIST(fashion_mnist(), False, PLAIN)
    assert_native_and_equal(ours, torchvision.datasets.FashionMNIST(tmp_path, False, PLAIN), 128)
    assert reader_for(ours).fingerprint() == "arrays:28e1bf5acfeab6aa"


def test_cifar_is_read_natively():
    assert_native_and_equal(cifar(T.Compose([T.CenterCrop(30), PLAIN])))


@pytest.mark.parametrize("maker", [feedline.MNIST, torchvision.datasets.MNIST])
def test_filtered_data_and_own_code_are_respected(tmp_path, maker):
    class Relabelled(maker):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], 77

    dataset = maker(write_mnist(tmp_path), transform=PLAIN)
    dataset.data, dataset.targets = dataset.data[::2], dataset.targets[::2].tolist()
    assert_native_and_equal(dataset)
    dataset.target_transform = lambda label: label + 1
    for each in dataset, Relabelled(write_mnist(tmp_path, "Relabelled"), transform=PLAIN):
        with pytest.warns(feedline.FeedlineWarning, match="slower"):
            assert contents(feedline.Loader(each, 8, num_workers=0)) == contents(DataLoader(each, 8))


def test_a_flat_gzipped_folder_is_read_and_never_written(tmp_path):
    with pytest.raises(RuntimeError, match="download=True"):
        feedline.MNIST(tmp_path)
    for name, data in mnist_files().items():
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(data))
    assert feedline.MNIST(tmp_path).data.numpy().tobytes() == IMAGES[16:]
    assert len(list(tmp_path.iterdir())) == 4


def header(*shape):
    return IMAGES[:4] + struct.pack(">3I", *shape)


MALFORMED = {
    "empty": (lambda: b"", "within its header"),
    "a web page": (lambda: b"<html>Not found, sorry</html>", "it is a web page"),
    "cut": (lambda: IMAGES[:-1], "too short"),
    "too long": (lambda: IMAGES + b"\0", "goes on"),
    "absurd": (lambda: header(29, 2**32 - 1, 2**32 - 1), "1 GiB"),
    "no pixels": (lambda: header(29, 0, 28), "1 byte"),
    "other count": (lambda: header(28, 29, 28) + IMAGES[16:], "29 labels"),
    "gzip cut": (lambda: gzip.compress(IMAGES)[:-100], "ended before"),
    "gzip checksum": (lambda: gzip.compress(IMAGES)[:-8] + bytes(8), "CRC"),
    "gzip boast": (lambda: gzip.compress(header(29, 5000, 5000)), "too short"),
    "gzip bomb": (lambda: gzip.compress(IMAGES + bytes(50 << 20), 1), "goes on"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_file_is_refused_in_little_memory(tmp_path, case):
    make, message = MALFORMED[case]
    (write_mnist(tmp_path) / "MNIST/raw" / NAMES[0]).write_bytes(make())
    tracemalloc.start()
    try:
        with pytest.raises(feedline.ConfigError, match=f"{NAMES[0]}.*{message}"):
            feedline.MNIST(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("train", [True, False])
def test_the_other_sets_files_in_a_flat_folder_get_a_warning(train):
    with pytest.warns(feedline.FeedlineWarning, match="are FashionMNIST's"):
        feedline.MNIST(fashion_mnist(), train)
