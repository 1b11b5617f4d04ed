"""The loader as an object, its iterators, and the ways in which they end or fail."""

import copy
import gc
import os
import pickle
import shutil
import signal
import time
import traceback
import warnings
from itertools import islice

import pytest
import torch
from support.common import eventually, running
from support.dropin import Photos, Stock, all_fast, same_as_torch, stack_images, two_epochs
from support.user_code import Calls
from torch.utils.data import IterableDataset, default_collate

import feedline

workers = pytest.mark.parametrize("workers", [0, 2])
modes = pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)


def outcome(call, *arguments, **options):
    """An error from a worker quotes a traceback, so only the first and last lines of a message are compared."""
    try:
        return call(*arguments, **options)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # An iterator that is left in a cycle takes seconds to shut down.
        lines = str(error).strip().splitlines()
        return type(error).__name__, lines[:1], lines[-1:]


def every_outcome(loader):
    batches = iter(loader)
    return [outcome(next, batches) for _ in range(len(loader) + 2)]


def test_the_attributes_are_torchs():
    options = {"sampler": [1], "batch_size": None, "collate_fn": stack_images, "timeout": 2}
    ours, stock = feedline.DataLoader([1, 2], **options), Stock([1, 2], **options)
    assert vars(ours) == vars(stock)
    assert repr(vars(ours)) == repr(vars(stock))
    assert ours.collate_fn is stack_images
    assert ours.worker_init_fn is None
    assert feedline.DataLoader([1]).collate_fn is default_collate
    assert type(iter(feedline.DataLoader([1]))) is type(iter(Stock([1])))
    assert outcome(setattr, ours, "batch_size", 3) == outcome(setattr, stock, "batch_size", 3)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": None},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"batch_size": None, "drop_last": True},
        {"num_workers": 1, "multiprocessing_context": "threads"},
        {"seed": 1},
    ],
    ids=str,
)
def test_bad_arguments_get_torchs_errors(options):
    expected = outcome(lambda: list(Stock([1], **options)))
    assert isinstance(expected, tuple)
    assert outcome(lambda: list(feedline.DataLoader([1], **options))) == expected


class TooLong(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter("ab")


def test_warnings_are_torchs_and_name_the_same_lines():
    def warned(kind):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            kind([1], num_workers=10_000)
            loader = kind(TooLong(), pin_memory=True)
            assert len(loader) < len(list(loader))
        return [(each.category, each.filename, each.lineno) for each in caught]

    assert warned(feedline.DataLoader) == warned(Stock) != []


@workers
def test_attributes_may_be_changed_between_epochs(folder, workers):
    class Collate:
        scale = 1

        def __call__(self, samples):
            return default_collate(samples)[0] * self.scale

    def use(loader):
        epochs = [list(loader)]
        loader.collate_fn.scale = 2
        epochs.append(list(loader))
        loader.collate_fn, loader.num_workers, loader.prefetch_factor, loader.timeout = stack_images, 1, 2, 100
        return [*epochs, list(loader)]

    assert same_as_torch(lambda kind: kind(Photos(folder), 5, num_workers=workers, collate_fn=Collate()), use) == (
        all_fast(36)
    )


def test_the_users_objects_are_not_altered(folder):
    photos = Photos(folder)
    before, steps = pickle.dumps(photos), list(photos.transform.transforms)
    loader = feedline.DataLoader(photos, 5)
    list(loader)
    assert loader.dataset is photos
    assert photos.transform.transforms == steps
    assert pickle.dumps(photos) == before


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
@workers
def test_a_copy_is_as_fast_and_the_same(folder, duplicate, workers):
    def build(kind):
        made = duplicate(kind(Photos(folder), 5, True, num_workers=workers, timeout=50.5 * workers))
        assert (type(made), made.timeout) == (kind, 50.5 * workers)
        return made

    assert same_as_torch(build) == all_fast(24)


def test_a_subclass_is_fast(folder):
    def build(kind):
        class Own(kind):
            def __init__(self, dataset):
                super().__init__(dataset, 5, True)

            def __iter__(self):
                return (batch[0] for batch in super().__iter__())

        return Own(Photos(folder))

    assert same_as_torch(build) == all_fast(24)


@modes
def test_breaking_off_and_starting_again(folder, options):
    """With persistent workers, the draws after a break depend on how far they had got, unless they had finished."""

    def use(loader):
        return [next(iter(loader)), list(islice(loader, 2)), list(loader), list(loader)]

    assert same_as_torch(lambda kind: kind(Photos(folder), 2, True, **options), use)["fast"] >= 30


@workers
def test_two_iterators_at_once(folder, workers):
    stats = same_as_torch(
        lambda kind: kind(Photos(folder), 5, True, num_workers=workers),
        lambda loader: list(zip(loader, loader, strict=True)),
    )
    assert stats == all_fast(24)


@workers
@pytest.mark.parametrize("inner_is_stock", [False, True])
def test_a_loader_inside_a_dataset(folder, workers, inner_is_stock):
    photos = Photos(folder, 3, size=128)

    def build(kind):
        inner = Stock if inner_is_stock else kind
        return kind(Calls(4, lambda index: (list(inner(photos, 2, True)), photos[0])), 2, num_workers=workers)

    assert same_as_torch(build)["fast"] >= 8


class OwnError(Exception):
    pass


@modes
@pytest.mark.parametrize("error", [OwnError, KeyError, StopIteration])
def test_an_error_in_the_dataset_or_the_collate_function_costs_one_batch(folder, options, error):
    photos = Photos(folder)

    def sample(index):
        made = photos[index]
        if index == 3:
            raise error("in the dataset")
        return made

    def collate(samples):
        if samples[0][1] == 6:
            raise error("in collate_fn")
        return default_collate(samples)

    same_as_torch(lambda kind: kind(Calls(12, sample), 2, collate_fn=collate, **options), every_outcome)


@workers
@pytest.mark.parametrize("shapes", [[(40_000,), (40_001,)], [(40_000,), (200, 200)], [(2,), (3,)]], ids=str)
def test_samples_that_cannot_be_stacked(workers, shapes):
    same_as_torch(lambda kind: kind([torch.zeros(shape) for shape in shapes], 2, num_workers=workers), every_outcome)


@workers
def test_damaged_and_missing_files(folder, tmp_path, workers):
    photos = Photos(shutil.copytree(folder, tmp_path / "damaged"), 6)
    photos.paths[1].write_bytes(photos.paths[1].read_bytes()[:-300])
    photos.paths[2].write_bytes(b"no image")
    photos.paths[4].unlink()
    assert same_as_torch(lambda kind: kind(photos, num_workers=workers), every_outcome)["fast"] == 3


def test_an_error_in_worker_init_fn():
    def fail(worker):
        raise OwnError(worker)

    same_as_torch(lambda kind: kind([1], num_workers=1, worker_init_fn=fail), every_outcome)


@pytest.mark.parametrize("seconds", [1, 0.1])
def test_a_timeout(tmp_path, seconds):
    def use(loader):
        gate.unlink(missing_ok=True)
        batches = iter(loader)
        seen = outcome(next, batches)
        gate.touch()
        assert seen[1] == [f"DataLoader timed out after {seconds} seconds"]
        return seen

    gate = tmp_path / "gate"
    same_as_torch(lambda kind: kind(Calls(1, lambda _: eventually(gate.exists)), num_workers=1, timeout=seconds), use)


@pytest.mark.parametrize("kind", [Stock, feedline.DataLoader])
@pytest.mark.parametrize("die", [lambda: os._exit(3), lambda: os.kill(os.getpid(), signal.SIGKILL)])
def test_a_worker_that_dies(folder, kind, die):
    def sample(index):
        Photos(folder)[index]
        time.sleep(0.1)  # This lets the iterator start to watch its workers.
        die()

    before = running()
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"):
        list(kind(Calls(1, sample), num_workers=1))
    gc.collect()
    assert eventually(lambda: running() <= before)


@modes
@pytest.mark.parametrize("use", [two_epochs, lambda loader: next(iter(loader))])
def test_nothing_is_left_running_or_open(folder, options, use):
    def open_files():
        return len(os.listdir("/dev/fd"))

    photos = Photos(folder, size=128)
    use(feedline.DataLoader(photos, 2, **options))  # The first use may open files that the process keeps.
    gc.collect()
    before, files = running(), open_files()
    gc.disable()  # torch needs no collection to clean up.
    try:
        use(feedline.DataLoader(photos, 2, **options))
        assert eventually(lambda: running() <= before and open_files() <= files)
    finally:
        gc.enable()


def test_a_generator_is_closed_as_soon_as_its_loop_is_left():
    closed = []

    class Closing(IterableDataset):
        def __iter__(self):
            try:
                yield from range(9)
            finally:
                closed.append(True)

    next(iter(feedline.DataLoader(Closing())))
    assert closed == [True]
