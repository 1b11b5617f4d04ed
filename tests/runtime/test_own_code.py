"""The user's own datasets, transforms and collate functions."""

import multiprocessing
import random
import tempfile
import time
from functools import partial

import numpy as np
import pytest
import torch
from support.common import augment, global_batches, ids, listed, on_ranks, rows
from support.user_code import Calls, Pair, Record, ScalingStyle, TokenBatch, draws
from torch.utils import data
from torchvision import transforms as T

import feedline
from feedline import Loader


def only_batch(dataset, **options):
    (batch,) = Loader(dataset, len(dataset), **options)
    return batch


def test_draws_differ_by_sample_epoch_seed_and_generator_but_not_by_worker_count():
    def two_epochs(**options):
        loader = Loader(Calls(12, draws), 4, **options)
        return torch.cat([*loader, *loader])

    inline = two_epochs(num_workers=0)
    assert all(torch.equal(two_epochs(num_workers=workers), inline) for workers in (1, 4))
    both_seeds = torch.cat([inline, two_epochs(num_workers=0, seed=1)])
    assert len(both_seeds.round(decimals=7).unique()) == both_seeds.numel()


@pytest.mark.filterwarnings("ignore:.*which is slower")
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_every_start_method_gives_the_inline_batches(folder, method):
    images = feedline.ImageFolder(folder, T.Compose([augment(), T.GaussianBlur(3)]))
    tensors = data.StackDataset(torch.rand(3, 3, 16, 16), range(3))
    dataset = data.ConcatDataset([images, tensors])
    expected = [rows(batch) for batch in Loader(dataset, 8, True, num_workers=0)]
    assert [rows(b) for b in Loader(dataset, 8, True, num_workers=1, multiprocessing_context=method)] == expected


def test_a_dataset_that_cannot_be_pickled_is_refused_early_under_spawn():
    with pytest.raises(feedline.ConfigError, match=r"'spawn' need .* pickled.*top level.*fork"):
        only_batch(Calls(3, lambda index: index), multiprocessing_context="spawn")


def count_reads(counter, flag, index):
    with counter.get_lock():
        counter.value += 1
    flag[index] = 1
    return index


@pytest.mark.slow
def test_what_the_user_shares_with_spawned_workers_stays_shared():
    context = multiprocessing.get_context("spawn")
    counter, flag = context.Value("i", 0), torch.zeros(4).share_memory_()
    only_batch(Calls(4, partial(count_reads, counter, flag)), num_workers=1, multiprocessing_context=context)
    assert (counter.value, flag.tolist()) == (4, [1] * 4)


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_forked_workers_do_not_share_an_open_files_position(tmp_path, mode):
    class OpenFile(data.Dataset):
        def __init__(self, file):
            self.file = file

        def __len__(self):
            return 200

        def __getitem__(self, index):
            self.file.seek(index)
            time.sleep(0.001)
            return self.file.read(1)[0]

    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    with open(tmp_path / "bytes", mode, buffering=0) as file:
        loader = Loader(OpenFile(file), 10, num_workers=4, multiprocessing_context="fork")
        assert torch.cat(list(loader)).tolist() == list(range(200))
        assert file.tell() == 0


def test_a_log_file_stays_shared_with_forked_workers():
    with tempfile.TemporaryFile(buffering=0) as log:
        list(Loader(Calls(8, lambda index: log.write(b"x")), 1, num_workers=4, multiprocessing_context="fork"))
        assert log.tell() == 8


def test_an_open_hdf5_file_gives_the_right_values(tmp_path):
    import h5py

    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=np.arange(4000).reshape(200, 20), chunks=(1, 20), compression="gzip")
    with h5py.File(tmp_path / "data.h5") as file:
        loader = Loader(Calls(200, lambda index: file["x"][index]), 5, num_workers=4, multiprocessing_context="fork")
        assert torch.cat(list(loader)).flatten().tolist() == list(range(4000))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "sample",
    [
        lambda index: (torch.full((2,), index), 0.5, "name"),
        lambda index: {"a": np.full(3, index, np.float16), "b": {"c": [index, True]}, "d": np.int8(index)},
        lambda index: Pair(torch.full((300, 300), index, dtype=torch.bfloat16).T, index),
        lambda index: (torch.empty(0, 2), torch.tensor(1j * index).conj()),
        lambda index: torch.ones(300, 300, dtype=torch.float64 if index else torch.float32),
    ],
    ids=["tuple", "dict", "named tuple", "odd tensors", "mixed dtypes"],
)
def test_samples_are_collated_as_by_torch(sample, workers):
    ours, theirs = only_batch(Calls(3, sample), num_workers=workers), data.default_collate([*map(sample, range(3))])
    assert type(ours) is type(theirs)
    assert repr(ours) == repr(theirs)
    assert rows(ours) == rows(theirs)


@pytest.mark.parametrize("workers", [0, 1])
def test_dataclasses_and_plain_objects_are_collated_and_cast_field_by_field(workers):
    records = only_batch([Record(torch.tensor([n, 9]), n / 2) for n in range(2)], num_workers=workers, dtype="float16")
    assert (type(records), records.tokens.tolist(), records.note) == (Record, [[0, 9], [1, 9]], None)
    assert (records.weight.tolist(), records.weight.dtype) == ([0, 0.5], torch.float16)
    objects = only_batch([TokenBatch(n, -n) for n in range(2)], num_workers=workers)
    assert (type(objects), objects.inputs.tolist(), objects.targets.tolist()) == (TokenBatch, [0, 1], [0, -1])


def test_any_result_of_a_collate_function_arrives_as_it_was():
    def collate(samples):
        shared, images = torch.tensor(samples), torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
        return {"twice": (shared, shared), "every other": shared[::2], "sparse": shared.to_sparse(), "images": images}

    batch = only_batch(range(4), collate_fn=collate, num_workers=1)
    assert batch["twice"][0] is batch["twice"][1]
    assert (batch["every other"].tolist(), batch["sparse"].to_dense().tolist()) == ([0, 2], [0, 1, 2, 3])
    assert batch["images"].is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(batch["images"], only_batch(range(4), collate_fn=collate, num_workers=0)["images"])


class InBulk(data.Dataset):
    def __init__(self, is_random):
        self.is_random, self.calls = is_random, 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        raise AssertionError("a DataLoader would not call this")

    def __getitems__(self, indices):
        self.calls += 1
        return [index + (random.random() if self.is_random else 0) for index in indices]


def test_getitems_reads_a_batch_in_one_call():
    dataset = InBulk(is_random=False)
    assert listed(Loader(data.Subset(dataset, range(6, 12)), 3, num_workers=0)) == [[6, 7, 8], [9, 10, 11]]
    assert dataset.calls == 2


@pytest.mark.filterwarnings("ignore:.*__getitems__ draws")
def test_a_random_getitems_is_still_keyed_by_sample():
    runs = [
        global_batches(on_ranks(InBulk(is_random=True), ranks, global_batch_size=6, num_workers=workers))
        for ranks, workers in [(1, 0), (2, 0), (3, 2)]
    ]
    assert runs[0] == runs[1] == runs[2]


def test_workers_get_their_info_and_run_the_init_function_once():
    def initialise(number):
        info = data.get_worker_info()
        info.dataset.length += 100 * (number + 1) + info.num_workers

    dataset = Calls(4, lambda index: dataset.length)
    loader = Loader(dataset, 1, num_workers=2, worker_init_fn=initialise, multiprocessing_context="fork")
    assert listed(loader) == [[106], [206], [106], [206]]


@pytest.mark.parametrize("persistent", [False, True])
def test_only_persistent_workers_miss_a_change_to_the_dataset_as_in_torch(persistent):
    dataset = Calls(4, abs)
    with Loader(dataset, 2, num_workers=2, persistent_workers=persistent) as loader:
        next(iter(loader))
        assert listed(loader) == [[0, 1], [2, 3]]
        dataset.function = bool
        assert listed(loader) == ([[0, 1], [2, 3]] if persistent else [[0, 1], [1, 1]])


def test_slow_workers_lose_nothing_and_keep_the_order():
    def dawdle(index):
        time.sleep(random.random() * 0.002)
        return index

    options = {"worker_init_fn": lambda number: time.sleep(0.3 * (number == 1)), "multiprocessing_context": "fork"}
    reference = ids(7, 2, True)
    with Loader(Calls(7, dawdle), 2, True, num_workers=3, persistent_workers=True, **options) as loader:
        assert [listed(loader) for _ in range(200)] == [listed(reference) for _ in range(200)]


def test_a_scaling_style_dataset_works_as_it_is():
    dataset = ScalingStyle()
    loader = Loader(dataset, 4, True, seed=9)
    batches = [*loader, *loader]
    assert {type(batch) for batch in batches} == {TokenBatch}
    assert dataset.seeds == [(9, True), (10, True)]
    with pytest.raises(feedline.StateError, match="source was 'ident:"):
        Loader(ScalingStyle(name="other"), 4, True, seed=9).load_state_dict(loader.state_dict())


def test_without_ident_such_methods_are_not_taken_for_scalings():
    dataset = Calls(2, abs)
    dataset.collate = dataset.set_seed = lambda one: None
    assert only_batch(dataset, num_workers=0).tolist() == [0, 1]


@pytest.mark.parametrize("options", [{}, {"drop_last": True}], ids=["whole", "drop_last"])
def test_skip_equals_taking_that_many_steps(options):
    make = partial(ids, 13, 2, True, topology=feedline.Topology(1, 3), **options)
    reference = make()
    trail = [(batch.tolist(), reference.state_dict()) for _ in range(5) for batch in reference]
    for steps in range(1, 8):
        loader = make()
        loader.skip(1)
        loader.skip(steps - 1)
        assert loader.state_dict() == trail[steps - 1][1]
        assert next(iter(loader)).tolist() == trail[steps][0]


def test_skip_applies_inside_the_loop():
    loader, seen = ids(10, 1, num_workers=2), []
    for batch in loader:
        seen.append(batch.item())
        loader.skip(3)
    assert (seen, listed(loader)[0]) == ([0, 4, 8], [2])


def test_a_late_resume_and_a_skip_read_no_earlier_sample():
    read = []
    loader = Loader(Calls(10**8, lambda index: read.append(index) or index), 100, num_workers=0)
    loader.load_state_dict(loader.state_dict() | {"position": 99 * 10**6})
    loader.skip(100)
    assert next(iter(loader)).tolist() == read == list(range(99_010_000, 99_010_100))


def test_optimiser_steps_see_the_same_samples_however_they_are_accumulated():
    def optimiser_steps(micro_batch, accumulation, ranks):
        micro = global_batches(on_ranks(Calls(77, draws), ranks, batch_size=micro_batch, shuffle=True, num_workers=0))
        return [[row for batch in micro[n * accumulation : (n + 1) * accumulation] for row in batch] for n in range(3)]

    assert optimiser_steps(24, 1, 1) == optimiser_steps(2, 3, 4) == optimiser_steps(2, 6, 2) == optimiser_steps(4, 2, 3)


def test_a_script_in_the_usual_style_needs_only_the_class_name_changed():
    def script(DataLoader, rank, start_epoch):
        dataset = data.StackDataset(torch.arange(24.0), range(24))
        sampler = data.DistributedSampler(dataset, num_replicas=2, rank=rank)
        loader = DataLoader(
            dataset, batch_size=4, shuffle=(sampler is None), num_workers=2, pin_memory=False, sampler=sampler
        )
        epochs = []
        for epoch in range(start_epoch, 3):
            sampler.set_epoch(epoch)
            epochs.append([label for _, labels in loader for label in labels.tolist()])
        return epochs, (len(loader), len(loader.dataset), len(loader.sampler), loader.batch_size, loader.num_workers)

    (first, facts), (second, _) = script(Loader, 0, 0), script(Loader, 1, 0)
    assert facts == script(data.DataLoader, 0, 2)[1]
    assert all(sorted(one + other) == list(range(24)) for one, other in zip(first, second, strict=True))
    assert first[0] != first[1] != first[2]
    assert script(Loader, 0, 1)[0] == first[1:]


class Precollated(Calls):
    def __getitems__(self, indices):
        return [torch.tensor(indices) + torch.rand(()), torch.tensor(indices)]


def test_a_getitems_that_collates_keeps_its_labels():
    dataset = Precollated(5, lambda index: (0.5, index))
    batches = list(Loader(dataset, 3, collate_fn=lambda batch: batch, num_workers=0))
    assert [labels.tolist() for _, labels in batches] == [[0, 1, 2], [3, 4]]
    assert only_batch(data.ConcatDataset([dataset]), num_workers=0)[1].tolist() == [0, 1, 2, 3, 4]


def test_a_subset_may_name_a_datasets_own_keys():
    assert only_batch(data.Subset({100: 1, -1: 2}, [-1, 100]), num_workers=0).tolist() == [2, 1]


def total(count):
    return sum(int(batch.sum()) for batch in Loader(range(count), 2))


def test_a_daemonic_process_reads_without_workers_by_default():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(total, [5]) == 10
