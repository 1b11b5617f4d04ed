"""What holds for every source. A new source joins by adding itself to SOURCES; it must have 29 distinct samples."""

import gc
import json
import pickle
import random

import datasets
import numpy as np
import pytest
import torch
import torchvision
from support.arrays import cifar, pixels, write_mnist
from support.common import augment, global_batches, on_ranks, rows, running, tensors_in
from support.documents import numbered_documents
from support.parquet import image_files, write_parquet
from support.redis_servers import place, redis_server  # noqa: F401
from support.shards import write_shards
from support.smartredis import Producer, database, database_address  # noqa: F401
from support.streams import written
from support.tokens import write_megatron
from torch.utils import data
from torchvision import transforms as T

import feedline
from feedline import Topology

pytestmark = pytest.mark.filterwarnings("ignore:.*which is slower:feedline.FeedlineWarning")

LENGTH = 29
SHUFFLED = {"global_batch_size": 12, "shuffle": True, "seed": 3}
# The ranks here have no process group, so a stream must be told the name of their job.
STREAMED = {"reader": "contract", "timeout": 60}


class Noisy(data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return {"index": index, "torch": torch.rand(3), "numpy": np.random.rand(2), "python": random.random()}


def joined(folder):
    first, second = feedline.ImageFolder(folder, augment()), torchvision.datasets.ImageFolder(folder, augment())
    return data.ConcatDataset([data.Subset(first, range(0, LENGTH, 2)), data.Subset(second, range(1, LENGTH, 2))])


def mapped(scratch):
    np.save(scratch / "rows.npy", pixels(LENGTH, 2000))
    return feedline.Arrays(np.load(scratch / "rows.npy", mmap_mode="r"))


def shifted():
    return T.Compose([T.RandomCrop(28, padding=2), T.RandomHorizontalFlip(), T.ToTensor()])


def in_pairs():
    """Return documents of which two fill a row of 16."""
    return numbered_documents([size for index in range(LENGTH) for size in (1 + index % 7, 15 - index % 7)])


def token_windows(scratch):
    for number, tokens in enumerate(np.array_split(np.arange(LENGTH * 8 + 3), 3)):
        write_megatron(scratch / str(number), np.array_split(tokens, 7))
    return feedline.Tokens(scratch, 8, positions=True)


def second_context_rank(rank, ranks):
    """Stand in for a data-parallel rank with the second of its two context-parallel ones."""
    return Topology(2 * rank + 1, 2 * ranks, context_parallel=2)


def plain_stream(fixture):
    written(fixture("place"), LENGTH, finish=True).close()
    return feedline.RedisStream(*fixture("place"), **STREAMED)


def image_stream(fixture):
    """Return a stream that is still open, and whose images came in two chunks."""
    images, targets = pixels(LENGTH, 20, 24, 3), np.arange(LENGTH)
    with feedline.StreamWriter(*fixture("place")) as writer:
        for part in slice(10), slice(10, None):
            writer.put(samples=images[part], targets=targets[part])
    return feedline.RedisStream(*fixture("place"), transform=augment(), **STREAMED)


def smartredis_list(fixture):
    producer = Producer(fixture("database").name).put_numbered(0, 1, 8, 20, LENGTH)
    return feedline.SmartRedisList(producer.name, **STREAMED)


SOURCES = {
    "folder": lambda folder: feedline.ImageFolder(folder, augment()),
    "torchvision folder": lambda folder: torchvision.datasets.ImageFolder(folder, augment()),
    "folder with own code": lambda folder: feedline.ImageFolder(folder, T.Compose([augment(), T.GaussianBlur(3)])),
    "cached": lambda folder: feedline.Cached(feedline.ImageFolder(folder, T.Compose([T.Resize(30), augment()]))),
    "mixture": lambda folder: feedline.Mix(joined(folder).datasets),
    "weighted": lambda folder: feedline.Weighted(feedline.ImageFolder(folder, augment()), range(LENGTH)),
    "subsets joined": joined,
    "own dataset": lambda folder: Noisy(),
}
# These get an empty folder for their files.
ARRAY_SOURCES = {
    "image arrays": lambda scratch: feedline.Arrays(pixels(LENGTH, 20, 24, 3), range(LENGTH), transform=augment()),
    "memmap": mapped,
    "tensor dataset": lambda scratch: data.TensorDataset(torch.from_numpy(pixels(LENGTH, 5)), torch.arange(LENGTH)),
    "fake": lambda scratch: feedline.Fake(LENGTH, (3, 4, 5), num_classes=10, seed=0),
    "mnist": lambda scratch: feedline.MNIST(write_mnist(scratch), transform=shifted()),
    "torchvision mnist": lambda scratch: torchvision.datasets.MNIST(write_mnist(scratch), transform=shifted()),
    "torchvision cifar": lambda scratch: cifar(shifted()),
    "tars": lambda scratch: feedline.Tars(write_shards(scratch), augment()),
    "tars as dicts": lambda scratch: feedline.Tars(write_shards(scratch), augment(), fields={"x": "jpg", "y": "cls"}),
    "parquet in place": lambda scratch: feedline.Parquet(image_files(scratch, "none"), augment()),
    "parquet of numbers": lambda scratch: feedline.Parquet(
        write_parquet(scratch / "a.parquet", {"x": range(LENGTH), "y": [{"z": n / 2} for n in range(LENGTH)]})
    ),
    "token windows": token_windows,
    "token documents": lambda scratch: feedline.Tokens(
        write_megatron(scratch / "a", np.arange(LENGTH * 3).reshape(-1, 3))
    ),
    "packed": lambda scratch: feedline.Packed(feedline.Tokens(write_megatron(scratch / "text", in_pairs())), 16),
    "packed datasets": lambda scratch: feedline.Packed(datasets.Dataset.from_dict({"input_ids": in_pairs()}), 16),
    "grouped": lambda scratch: feedline.Arrays(pixels(LENGTH, 5)),  # The fixture adds group_by.
    "split context": lambda scratch: feedline.Packed(in_pairs(), 16),  # The fixture adds split_context.
}
# These get a function that gives a fixture by name, so that a server is started only for the sources that need it.
STREAMS = {"stream": plain_stream, "stream with a transform": image_stream, "smartredis list": smartredis_list}


@pytest.fixture(params=[*SOURCES, *ARRAY_SOURCES, *STREAMS])
def source(request, folder, tmp_path, monkeypatch):
    if request.param == "grouped":
        monkeypatch.setitem(SHUFFLED, "group_by", [index % 3 for index in range(LENGTH)])
    if request.param == "split context":
        monkeypatch.setitem(SHUFFLED, "split_context", True)
        monkeypatch.setattr(feedline, "Topology", second_context_rank)
    if request.param in STREAMS:
        return STREAMS[request.param](request.getfixturevalue)
    return SOURCES[request.param](folder) if request.param in SOURCES else ARRAY_SOURCES[request.param](tmp_path)


@pytest.fixture
def reference(source):
    """Read three epochs, uninterrupted, on one rank without workers."""
    return global_batches(on_ranks(source, 1, num_workers=0, **SHUFFLED), epochs=3)


@pytest.mark.parametrize("source", ["split context"], indirect=True)
def test_the_context_parallel_case_gets_half_of_each_row(reference):
    assert {len(column) for batch in reference for row in batch for column in row} == {8 * torch.int64.itemsize}


def test_each_epoch_is_whole_and_in_a_new_order(reference):
    assert [len(batch) for batch in reference] == [12, 12, 5] * 3
    assert len({row for batch in reference[:3] for row in batch}) == LENGTH
    assert reference[0] != reference[3] != reference[6]


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_global_batches_are_identical_at_any_world_size_and_worker_count(source, reference, workers):
    for ranks in (1, 2, 3, 4):
        assert global_batches(on_ranks(source, ranks, num_workers=workers, **SHUFFLED), epochs=2) == reference[:6]


def test_a_resume_at_any_step_on_any_world_size_equals_the_uninterrupted_run(source, reference):
    saved = feedline.Loader(source, num_workers=2, topology=feedline.Topology(1, 2), **SHUFFLED)
    states = [saved.state_dict(), *(saved.state_dict() for _ in range(2) for _ in saved)]
    for step, state in enumerate(states):
        for ranks, workers in (1, 1), (2, 0), (3, 0), (4, 0):
            loaders = on_ranks(source, ranks, num_workers=workers, **SHUFFLED)
            for loader in loaders:
                loader.load_state_dict(json.loads(json.dumps(state)))
            assert global_batches(loaders, epochs=3 - step // 3) == reference[step:]


def test_batches_that_are_kept_never_change(source):
    with feedline.Loader(source, num_workers=2, **SHUFFLED) as loader:
        kept = [(batch, rows(batch)) for batch in loader]
        for _ in range(3):
            for batch in loader:
                for tensor in tensors_in(batch):
                    tensor.zero_()
    assert all(rows(batch) == contents for batch, contents in kept)


def test_batches_have_the_make_that_a_dataloader_gives(source):
    ours = next(iter(feedline.Loader(source, 5)))
    theirs = next(iter(data.DataLoader(pickle.loads(pickle.dumps(source)), 5)))
    assert type(ours) is type(theirs)
    describe = lambda batch: [(type(t), t.shape, t.dtype, t.is_contiguous()) for t in tensors_in(batch)]  # noqa: E731
    assert describe(ours) == describe(theirs)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_trainers_generators_are_untouched(source, workers):
    def next_draws(between):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        np.random.normal(), random.gauss(0, 1)  # Each of these keeps a second number in hand.
        between()
        return torch.rand(1).item(), np.random.normal(), np.random.rand(), random.gauss(0, 1), random.random()

    assert next_draws(lambda: list(feedline.Loader(source, num_workers=workers, **SHUFFLED))) == next_draws(list)


@pytest.mark.parametrize("ending", ["break", "exception", "close", "dropped loader"])
def test_nothing_is_left_running(source, ending):
    gc.collect()
    before = running()
    loader = feedline.Loader(source, 2, num_workers=3, timeout=60)
    if ending == "break":
        for _ in loader:
            assert running() > before
            break
    elif ending == "exception":
        with pytest.raises(ZeroDivisionError):
            [1 / 0 for _ in loader]
    elif ending == "close":
        held = iter(loader)
        next(held)
        loader.close()
    else:
        list(loader)
        del loader
    assert running() <= before
