"""Datasets that keep generators or other state of their own, stall, or are seeded by epoch."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from support.common import count_shown, eventually, global_batches, listed, on_ranks, running
from support.user_code import Calls, at_five, draws
from torch.utils import data

import feedline
from feedline import Loader
from feedline.runtime.own_code.search import search

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="samples are read twice only on Linux")
MODULE_GENERATOR = np.random.default_rng()


@pytest.fixture(autouse=True)
def patient_check(monkeypatch):
    monkeypatch.setattr("feedline.runtime.own_code.rereading._LONGEST_WAIT_SECONDS", 60)


class OwnGenerators:
    of_class = random.Random()

    def __init__(self):
        self.usual, self.legacy, self.of_torch = np.random.default_rng(), np.random.RandomState(), torch.Generator()
        self.nested = {"steps": [partial(np.random.Generator.random, np.random.Generator(np.random.Philox()))]}
        self.methods = random.Random().random, np.random.default_rng().random

    def __len__(self):
        return 8

    def __getitem__(self, index):
        values = [self.usual.random(), self.legacy.rand(), torch.rand((), generator=self.of_torch).item()]
        values += [self.nested["steps"][0](), *(draw() for draw in self.methods)]
        return torch.tensor([*values, self.of_class.random(), MODULE_GENERATOR.random()], dtype=torch.float64)


class InBulk(OwnGenerators):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


WRAPPERS = {
    "alone": lambda dataset: dataset,
    "Subset": lambda dataset: data.Subset(dataset, range(len(dataset))),
    "ConcatDataset": lambda dataset: data.ConcatDataset([dataset, dataset]),
    "Mix": lambda dataset: feedline.Mix([dataset, dataset]),
    "Cached": feedline.Cached,
    "StackDataset": data.StackDataset,
}
wrapped = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
pytestmark = pytest.mark.filterwarnings("ignore:Cached keeps nothing")


@wrapped
def test_own_generators_are_keyed_by_position(wrap):
    def run(ranks, workers):
        return global_batches(on_ranks(wrap(OwnGenerators()), ranks, global_batch_size=4, num_workers=workers), 2)

    reference = run(1, 0)
    assert run(2, 0) == run(1, 2) == reference
    values = np.frombuffer(b"".join(row[0] for batch in reference for row in batch))
    assert len(set(values)) == len(values)


@pytest.mark.slow
def test_own_generators_are_keyed_in_spawned_workers_whose_start_is_no_stall(monkeypatch):
    monkeypatch.setattr("feedline.runtime.work._STALL_SECONDS", 2)
    spawned = Loader(OwnGenerators(), 4, num_workers=1, multiprocessing_context="spawn")
    assert listed(spawned) == listed(Loader(OwnGenerators(), 4, num_workers=0))


def test_a_seed_keeps_the_draws_of_own_generators():
    first = next(iter(Loader(OwnGenerators(), 1, num_workers=0)))[0]
    assert first.mul(1000).int().tolist() == [46, 496, 598, 76, 678, 365, 816, 544]


def test_the_users_generators_are_left_as_they_were():
    dataset, late = OwnGenerators(), random.Random(1)
    before = dataset.usual.bit_generator.state, dataset.of_class.getstate(), late.getstate()
    options = {"collate_fn": lambda samples: late.random(), "batch_transform": lambda batch: (batch, late.random())}
    inline, forked = (list(Loader(dataset, 4, num_workers=workers, **options)) for workers in (0, 2))
    assert (inline, len({value for pair in inline for value in pair})) == (forked, 4)
    assert (dataset.usual.bit_generator.state, dataset.of_class.getstate(), late.getstate()) == before


def test_a_dataset_that_holds_the_global_generators_keeps_its_draws():
    holding = Calls(4, draws)
    holding.held = np.random.rand, random.random, torch.default_generator, np.random.get_bit_generator()
    assert listed(Loader(holding, 2, num_workers=0)) == listed(Loader(Calls(4, draws), 2, num_workers=0))


def test_albumentations_differs_by_sample_and_epoch_but_not_by_worker(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # Otherwise its import asks a server for new versions.
    import albumentations as A

    def run(workers):
        flips = A.OneOf([A.HorizontalFlip(), A.VerticalFlip()])
        augment = A.Compose([A.RandomCrop(2, 2), flips, A.GaussNoise()])
        grid = np.linspace(0, 1, 10000, dtype=np.float32).reshape(100, 100, 1)
        loader = Loader(Calls(8, lambda index: augment(image=grid)["image"].flatten()), 2, num_workers=workers)
        return torch.cat([*loader, *loader])

    inline = run(0)
    assert torch.equal(run(2), inline)
    assert len(inline.unique(dim=0)) == 16


def test_a_random_getitems_is_keyed_and_reported_once():
    with pytest.warns(feedline.FeedlineWarning, match=r"InBulk.__getitems__ draws.*collate_fn") as said:
        inline, forked = (global_batches(on_ranks(InBulk(), 1, batch_size=4, num_workers=n), 2) for n in (0, 2))
    assert (inline, count_shown(said)) == (forked, 2)


class Keeps:
    """Sample `index` is `read(self, index)`."""

    def __init__(self, read):
        self.read, self.count, self.cache, self.table = read, 0, {}, torch.zeros(8, 2)
        self.numbers, self.generator = iter(range(1000)), None
        self.array, self.records = np.ones((8, 50, 50)), [{"x": np.ones(2)} for _ in range(8)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(self, index)


def counts(self, index):
    self.count += 1
    return self.count


def mixes_with_the_last(self, index):
    last, self.count = self.count, index + 1
    return index + last


def makes_a_generator_late(self, index):
    self.generator = self.generator or np.random.default_rng()
    return self.generator.random()


def stores_its_result(self, index):
    record = self.records[index]
    record["x"] = record["x"] / 255
    return record


def caches(self, index):
    self.count += 1
    print("reading", index)
    return self.cache.setdefault(index, {"x": torch.tensor([index, 1.0]), "name": str(index)}), torch.rand(2)


@linux_only
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "read",
    [
        counts,
        mixes_with_the_last,
        makes_a_generator_late,
        lambda self, index: self.table[index].add_(1),
        lambda self, index: next(self.numbers),
        lambda self, index: np.divide(self.array[index], 255, out=self.array[index]),
        stores_its_result,
    ],
)
def test_samples_that_depend_on_earlier_reads_are_reported_once(read, workers):
    loader = Loader(data.ConcatDataset([Keeps(read), Keeps(read)]), 4, num_workers=workers)
    with pytest.warns(feedline.FeedlineWarning, match="Keeps gave different values.*Keep no state") as said:
        list(loader), list(loader)
    assert sum(each.category is feedline.FeedlineWarning for each in said) == 1  # Newer Pythons warn of each fork.


def shuffles_on_first_use(self, index):
    if not self.cache:
        self.cache["order"] = self.own.permutation(8)
    return self.cache["order"][index]


def caches_a_draw(self, index):
    if index not in self.cache:
        self.cache[index] = self.own.random()
    return self.cache[index]


@linux_only
@pytest.mark.parametrize("workers", [0, 2])
def test_a_draw_that_is_kept_is_reported_and_one_made_anew_is_not(workers):
    def run(read):
        dataset = Keeps(read)
        dataset.own = np.random.default_rng(0)
        list(Loader(dataset, 4, num_workers=workers, multiprocessing_context="fork"))

    for read in shuffles_on_first_use, caches_a_draw:
        with pytest.warns(feedline.FeedlineWarning, match="Keeps draws.*only when it first reads.*__init__"):
            run(read)
    run(lambda self, index: (caches(self, index), self.own.random()))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_cache_is_no_such_state_and_the_check_leaves_no_trace(workers, tmp_path):
    def logs(self, index):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return counts(self, index)

    before, caching, shared = running(), Keeps(caches), multiprocessing.get_context("fork").Value("i", 0)

    def takes_from_a_stream(self, index):
        shared.value += 1
        return counts(self, index)

    for dataset in caching, Keeps(logs), Keeps(takes_from_a_stream):
        list(Loader(dataset, 4, num_workers=workers, multiprocessing_context="fork"))
    assert (caching.count, (tmp_path / "log").read_text(), shared.value) == (0 if workers else 8, "x" * 8, 8)
    assert eventually(lambda: running() <= before)


def test_only_the_users_code_in_a_hugging_face_dataset_is_searched():
    import datasets

    plain, noise = datasets.Dataset.from_dict({"x": [1, 2]}).with_format("torch"), random.Random()
    assert not search(plain).has_own_code
    held = search(plain.with_transform(lambda rows: {"x": [noise.random()]}))
    assert held.has_own_code
    assert [each for each in held.objects.values() if isinstance(each, random.Random)] == [noise]


@linux_only
def test_a_worker_that_is_killed_by_a_signal_without_a_name_is_an_error():
    dataset = Calls(8, partial(at_five, lambda: os.kill(os.getpid(), signal.SIGRTMIN + 1)))
    with pytest.raises(feedline.WorkerError, match=r"killed by signal \d+ while working on sample"):
        list(Loader(dataset, 2, num_workers=1, multiprocessing_context="fork"))


def test_a_worker_that_exits_beside_a_thread_of_its_own_is_an_error(monkeypatch):
    monkeypatch.setattr("feedline.runtime.processes.worker._EXIT_SECONDS", 0.05)

    def leave():
        threading.Thread(target=time.sleep, args=[600], daemon=False).start()
        sys.exit()

    with pytest.raises(feedline.WorkerError, match="while working on sample 5"):
        list(Loader(Calls(8, partial(at_five, leave)), 2, num_workers=1, multiprocessing_context="fork"))


def test_a_stall_is_reported_once(monkeypatch):
    monkeypatch.setattr("feedline.runtime.work._STALL_SECONDS", 0.05)
    go_on = multiprocessing.get_context("fork").Event()
    dataset, said = Calls(8, partial(at_five, go_on.wait)), []
    with warnings.catch_warnings():
        warnings.simplefilter("always", feedline.FeedlineWarning)
        warnings.showwarning = lambda message, *rest: (said.append(str(message)), go_on.set())
        assert len(list(Loader(dataset, 2, num_workers=1, multiprocessing_context="fork"))) == 4
    assert len(said) == 1
    assert said[0].startswith("Still waiting for sample")
    assert "num_workers=0" in said[0]


def test_a_timeout_in_the_users_code_names_the_remedy():
    loader = Loader(
        Calls(1, lambda index: time.sleep(600)), 1, num_workers=1, timeout=0.1, multiprocessing_context="fork"
    )
    with pytest.raises(feedline.WorkerError, match=r"Timed out.*owns a thread.*num_workers=0"):
        list(loader)


class Repacks:
    """Like Scaling's text datasets, it has other samples, and another number of them, for each seed."""

    def __init__(self, varies=True):
        self.seeds, self.varies = [0], varies

    def __len__(self):
        return 4 + 2 * (self.seeds[-1] % 2) * self.varies

    def __getitem__(self, index):
        return self.seeds[-1]

    def ident(self):
        return "text"

    def set_seed(self, seed, shuffle=True):
        self.seeds.append(seed)


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2, "persistent_workers": True}])
def test_a_scaling_style_dataset_is_seeded_for_each_epoch_and_after_a_resume(options):
    with Loader(dataset := Repacks(), 2, True, seed=40, **options) as loader:
        trail = [(batch.tolist(), loader.state_dict()) for _ in range(3) for batch in loader]
    assert [batch[0] for batch, _ in trail] == [40, 40, 41, 41, 41, 42, 42]
    assert dataset.seeds == [0, 40, 41, 42]
    for steps in 2, 3, 5, 6:
        resumed, skipping = (Loader(Repacks(), 2, True, seed=40, num_workers=0) for _ in range(2))
        resumed.load_state_dict(trail[steps - 1][1])
        skipping.skip(steps)
        assert next(iter(resumed)).tolist() == next(iter(skipping)).tolist() == trail[steps][0]


@pytest.mark.parametrize("name", ["ConcatDataset", "Mix", "Cached"])
def test_a_wrapped_scaling_style_dataset_is_seeded_too_and_may_be_shared(name):
    dataset = WRAPPERS[name](Repacks(varies=False))
    loader, other = Loader(dataset, 2, seed=40, num_workers=0), Loader(dataset, 2, seed=7, num_workers=0)
    for epoch in 0, 1:
        pairs = {(int(ours[0]), int(theirs[0])) for ours, theirs in zip(loader, other, strict=True)}
        assert pairs == {(40 + epoch, 7 + epoch)}


def test_a_subset_of_a_scaling_style_dataset_keeps_its_samples():
    loader = Loader(data.Subset(dataset := Repacks(), [0, 1]), 2, True, seed=40, num_workers=0)
    with pytest.warns(feedline.FeedlineWarning, match="Repacks.set_seed is not called") as said:
        list(loader), list(loader)
    assert (dataset.seeds, len(said)) == ([0], 1)


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1, "persistent_workers": True}])
def test_joined_scaling_style_datasets_may_change_their_lengths(options):
    class Numbered(Repacks):
        def __getitem__(self, index):
            return range(len(self))[index]

    joined = data.ConcatDataset([data.ConcatDataset([Numbered()]), Numbered()])
    with Loader(joined, 2, seed=40, multiprocessing_context="fork", **options) as loader:
        assert [torch.cat(list(loader)).tolist() for _ in range(3)] == [2 * [*range(size)] for size in (4, 6, 4)]
