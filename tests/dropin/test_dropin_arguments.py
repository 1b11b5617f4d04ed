"""Every argument gives what it gives in torch's loader: the same batches, and the same generators afterwards."""

import inspect
import os
import threading

import pytest
import torch
from PIL import Image
from support.common import eventually
from support.dropin import Photos, PhotoStream, Stock, all_fast, frozen, reseed, same_as_torch, stack_images
from support.user_code import Calls, draws
from torch.utils import data

import feedline

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
workers = pytest.mark.parametrize("workers", [0, 2])
ARGUMENTS = inspect.signature(Stock).parameters


def seeded(seed):
    return torch.Generator().manual_seed(seed)


# Each case gives the arguments and the number of images in an epoch.
MAP_STYLE = {
    "defaults": lambda photos: ({}, 12),
    "shuffle": lambda photos: ({"batch_size": 5, "shuffle": True}, 12),
    "drop_last": lambda photos: ({"batch_size": 5, "shuffle": True, "drop_last": True}, 10),
    "no batches": lambda photos: ({"batch_size": None, "shuffle": True}, 12),
    "list as sampler": lambda photos: ({"batch_size": 2, "sampler": [7, 7, 0]}, 3),
    "empty sampler": lambda photos: ({"sampler": []}, 0),
    "weighted": lambda photos: ({"batch_size": 4, "sampler": data.WeightedRandomSampler(range(12), 9)}, 9),
    "distributed": lambda photos: ({"batch_size": 4, "sampler": data.DistributedSampler(photos, 3, 1)}, 4),
    "batch_sampler": lambda photos: ({"batch_sampler": [[3], [1, 4, 1], [5, 9]]}, 6),
    "collate_fn": lambda photos: ({"batch_size": 5, "collate_fn": stack_images}, 12),
    "generator": lambda photos: ({"batch_size": 5, "shuffle": True, "generator": seeded(3)}, 12),
}
WITH_WORKERS = {
    "one worker": {"num_workers": 1},
    "more workers than batches": {"num_workers": 4},
    "worker_init_fn": {"worker_init_fn": reseed},
    "prefetch_factor": {"prefetch_factor": 1},
    "persistent_workers": {"persistent_workers": True},
    "timeout": {"timeout": 100.5},
    "fork": {"multiprocessing_context": "fork"},
}


def test_the_signature_is_torchs():
    assert issubclass(feedline.DataLoader, Stock)
    assert inspect.signature(feedline.DataLoader) == inspect.signature(Stock)
    assert feedline.DataLoader[int].__origin__ is feedline.DataLoader


def test_every_argument_of_the_installed_torch_is_tried_here():
    in_tables = {name for case in MAP_STYLE.values() for name in case(range(12))[0]}.union(*WITH_WORKERS.values())
    assert ARGUMENTS.keys() <= in_tables | {"dataset", "pin_memory", "pin_memory_device", "in_order"}


@workers
@pytest.mark.parametrize("case", MAP_STYLE)
def test_map_style_data(folder, case, workers):
    photos = Photos(folder)
    stats = same_as_torch(lambda kind: kind(photos, num_workers=workers, **MAP_STYLE[case](photos)[0]))
    assert stats == all_fast(2 * MAP_STYLE[case](photos)[1])


@pytest.mark.parametrize("case", WITH_WORKERS)
def test_the_arguments_of_workers(folder, case):
    options = {"num_workers": 2} | WITH_WORKERS[case]
    assert same_as_torch(lambda kind: kind(Photos(folder), 5, True, **options)) == all_fast(24)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_are_not_forked(folder, method):
    options = {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}
    options |= {"collate_fn": stack_images, "worker_init_fn": reseed}
    assert same_as_torch(lambda kind: kind(Photos(folder, size=128), 5, True, **options)) == all_fast(24)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("collate_fn", [None, stack_images])
def test_large_batches_that_are_dropped_at_once(folder, options, collate_fn):
    """These are large enough for their memory to be used again."""
    stats = same_as_torch(
        lambda kind: kind(Photos(folder, 29, size=224), 2, True, collate_fn=collate_fn, **options),
        lambda loader: [frozen(batch) for _ in range(2) for batch in loader],
    )
    assert stats == all_fast(58)


@workers
def test_the_generator_ends_in_the_same_state(folder, workers):
    same_as_torch(
        lambda kind: kind(Photos(folder), 5, True, num_workers=workers, generator=seeded(1)),
        lambda loader: (list(loader), loader.generator.get_state()),
    )


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("batching", [{"batch_size": None}, {"batch_size": 4}, {"batch_size": 4, "drop_last": True}])
def test_iterable_data(folder, options, batching):
    stats = same_as_torch(lambda kind: kind(PhotoStream(folder), **batching, **options))
    assert stats == all_fast(stats["images"])
    assert stats["fast"] >= (16 if "drop_last" in batching else 22)


@workers
def test_a_shuffle_buffer_may_hold_images_across_batches(folder, workers):
    stats = same_as_torch(lambda kind: kind(PhotoStream(folder, 29, held=5), 4, num_workers=workers))
    assert stats["images"] == 58
    assert stats["fast"] > 0


@workers
def test_data_pipes_are_shuffled_and_divided_as_in_torch(folder, workers):
    def build(kind):
        pipe = data.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        return kind(pipe.map(Photos(folder).__getitem__), 4, True, num_workers=workers)

    assert same_as_torch(build) == all_fast(24)


class InBulk(Photos):
    def __getitems__(self, indices):
        images = [Image.open(self.paths[index]).convert("RGB") for index in indices]
        return [(self.transform(image), len(indices)) for image in reversed(images)]


@workers
def test_getitems(folder, workers):
    assert same_as_torch(lambda kind: kind(InBulk(folder), 5, True, num_workers=workers)) == all_fast(24)


@workers
def test_images_that_leave_the_loader_are_pillows_own(folder, workers):
    paths = Photos(folder).paths

    def views(index):
        opened = Image.open(paths[index])
        return opened, opened.convert("RGB").crop((1, 2, 20, 30))

    same_as_torch(lambda kind: kind(Calls(4, views), 2, num_workers=workers, collate_fn=list))


@workers
def test_data_without_images(workers):
    def sample(index):
        return {"draws": draws(index), "text": str(index), "large": torch.full((40_000,), index), "list": [index, 0.5]}

    assert same_as_torch(lambda kind: kind(Calls(9, sample), 2, True, num_workers=workers)) == all_fast(0)


@workers
def test_images_that_begin_after_many_batches_of_text(folder, workers):
    """By then the loader has stopped looking at every batch."""
    photos = Photos(folder, size=128)
    dataset = Calls(240, lambda index: str(index) if index < 150 else photos[index % 12])
    assert same_as_torch(lambda kind: kind(dataset, num_workers=workers), list)["fast"] >= 30


class SeesItsWorker(Photos):
    note = "none"

    def __getitem__(self, index):
        worker = data.get_worker_info()
        seen = (worker.id, worker.num_workers, worker.seed, worker.dataset is self) if worker else "no worker"
        return super().__getitem__(index), seen, self.note


@workers
def test_get_worker_info_gives_the_users_dataset(folder, workers):
    def set_up(worker):
        data.get_worker_info().dataset.note = f"set up by {worker}"

    same_as_torch(lambda kind: kind(SeesItsWorker(folder), 5, num_workers=workers, worker_init_fn=set_up))


@pytest.mark.skipif("in_order" not in ARGUMENTS, reason="this torch has no in_order")
def test_in_order_false_lets_later_batches_overtake(folder, tmp_path):
    photos = Photos(folder)

    def build(kind):
        gate = tmp_path / kind.__module__

        def sample(index):
            assert index != 0 or eventually(gate.exists)
            return photos[index]

        loader = kind(Calls(2, sample), num_workers=2, in_order=False)
        loader.gate = gate
        return loader

    def use(loader):
        batches = iter(loader)
        first = next(batches)
        loader.gate.touch()
        assert first[1].item() == 1
        return first, list(batches)

    assert same_as_torch(build, use) == all_fast(2)


@pytest.fixture
def pinned(monkeypatch):
    """Play an accelerator on the CPU, and collect the thread on which each tensor is pinned."""
    threads = []
    answers = {"is_available": True, "current_accelerator": torch.device("cuda"), "set_device_index": None}
    answers |= {"current_device_index": 0, "current_device": 0, "set_device": None}
    parent = os.getpid()
    for module in filter(None, [torch.cuda, getattr(torch, "accelerator", None)]):
        for name in answers.keys() & set(dir(module)):
            monkeypatch.setattr(module, name, lambda *_, answer=answers[name], **__: os.getpid() == parent and answer)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda tensor, *_: threads.append(threading.current_thread()) or tensor.clone()
    )
    count = torch.get_num_threads()
    yield threads
    torch.set_num_threads(count)


@pytest.mark.filterwarnings("ignore:pin_memory_device is deprecated")
@pytest.mark.parametrize("options", [{}, {"pin_memory_device": "cuda"}], ids=str)
@workers
def test_pin_memory(folder, pinned, workers, options):
    photos = Photos(folder, size=128)
    assert same_as_torch(lambda kind: kind(photos, 4, num_workers=workers, pin_memory=True, **options)) == all_fast(24)
    classes, epochs, batches, fields = 2, 2, 3, 4
    assert len(pinned) == classes * epochs * batches * fields
    assert {thread is threading.main_thread() for thread in pinned} == {workers == 0}
