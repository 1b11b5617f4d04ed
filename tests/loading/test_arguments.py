import inspect
import logging

import pytest
import torch
from support.common import ids, listed
from torch.utils import data

import feedline
from feedline import Loader, Topology


class Endless(data.IterableDataset):
    def __iter__(self):
        return iter(range(3))


def distributed(count=10, ranks=2, rank=0, **options):
    return data.DistributedSampler(range(count), num_replicas=ranks, rank=rank, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ids(10), "exactly one"),
        (lambda: ids(10, 2, global_batch_size=2), "exactly one"),
        (lambda: ids(10, 0), "batch_size=0 is too small; use 1"),
        (lambda: ids(10, 2.0), "batch_size=2.0 is a float"),
        (lambda: ids(10, True), "batch_size=True is a bool"),
        (
            lambda: ids(999, global_batch_size=100, topology=Topology(0, 8)),
            "global_batch_size=100 does not divide over 8 data-parallel ranks; use 96 or 104.",
        ),
        (lambda: ids(10, global_batch_size=3, topology=Topology(0, 8)), r"use 8\."),
        (lambda: ids(10, 2, "false"), "shuffle='false'"),
        (lambda: ids(10, 2, drop_last="no"), "drop_last='no'"),
        (lambda: ids(10, 2, repeats=0), "repeats=0.*use 1"),
        (lambda: ids(10, 2, seed=1.5), "seed=1.5"),
        (lambda: ids(10, 2, pad="zeros"), "pad='zeros'"),
        (lambda: ids(10, 2, pad="mask", drop_last=True), "choose one"),
        (lambda: len(ids(3, 4, drop_last=True)), "leaves nothing"),
        (lambda: ids(10, 2, dtype=torch.uint8), "PILToTensor"),
        (lambda: ids(10, 2, device="gpu"), "device='gpu'"),
        (lambda: ids(10, 2, num_workers=-1), "num_workers=-1"),
        (lambda: ids(10, 2, prefetch_factor=0), "prefetch_factor=0"),
        (lambda: ids(10, 2, timeout=-1), "timeout=-1"),
        (lambda: ids(10, 2, timeout=float("nan")), "timeout=nan"),
        (lambda: ids(10, 2, collate_fn="stack"), "collate_fn='stack' is not callable"),
        (lambda: ids(10, 2, multiprocessing_context="threads"), "use .*spawn"),
        (lambda: ids(10, 2, generator=3), "seed="),
        (lambda: ids(10, 2, topology=(0, 2)), "not a Topology"),
        (lambda: ids(10, 2).set_epoch(-1), "epoch=-1"),
        (lambda: Topology(2, 2), "use 0 to 1"),
        (lambda: Loader("photos/train", 2), "is a path or URL; pass feedline.ImageFolder"),
        (lambda: Loader("http://127.0.0.1/a.tar?sig=1", 2), "^The dataset is a path or URL; .*Tars for shards"),
        (lambda: feedline.Tars("a.tar", "http://127.0.0.1/b.tar?sig=1"), "^transform is a URL, which is not callable"),
        (lambda: Loader(Endless(), 2), "IterableDataset.*__getitem__.*feedline.DataLoader"),
        (lambda: Loader(iter([1]), 2), "not a map-style dataset"),
        (lambda: ids(10, batch_sampler=[[0, 1]]), "batch_sampler.*Pass batch_size=.*feedline.DataLoader"),
        (lambda: ids(10, 2, batch_sampler=data.BatchSampler([1], 2, False)), "leave batch_size out"),
        (lambda: ids(10, batch_sampler=data.BatchSampler(iter([1]), 2, False)), "sampler=list_iterator.*DataLoader"),
        (lambda: len(ids(10, 2, sampler=data.SubsetRandomSampler([10]))), "index 10 and the dataset has 10"),
        (lambda: len(ids(10, 2, sampler=[[3, 1], [2]])), "not a flat list.*feedline.DataLoader"),
        (lambda: len(ids(2, 2, sampler=[True, False])), "not a flat list of whole numbers"),
        (
            lambda: ids(10, 2, sampler=type("Mine", (data.RandomSampler,), {})(range(10))),
            "sampler=Mine.*feedline.DataLoader",
        ),
        (lambda: ids(10, 2, True, sampler=distributed()), "leave shuffle out"),
        (lambda: ids(10, 2, sampler=distributed(9)), "made for 9 samples and the dataset has 10"),
        (lambda: ids(10, 2, sampler=distributed(), topology=Topology(1, 2)), "sampler is for rank 0 of 2"),
        (lambda: ids(10, 2, sampler=distributed(seed=1), seed=2), "seed=2 differs from the sampler's seed, 1"),
    ],
)
def test_a_bad_argument_is_refused_with_the_fix(make, message):
    with pytest.raises(feedline.ConfigError, match=message):
        make()


def test_a_loader_is_no_dataloader_but_takes_all_its_arguments():
    assert not isinstance(ids(4, 2), data.DataLoader)
    assert inspect.signature(data.DataLoader.__init__).parameters.keys() <= (
        inspect.signature(Loader.__init__).parameters.keys()
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_distributed_sampler_gives_its_shuffle_seed_ranks_and_epochs(shuffle):
    sampler = distributed(20, 3, 1, shuffle=shuffle, seed=7)
    sampler.set_epoch(4)
    loader, same = ids(20, 2, sampler=sampler), ids(20, 2, shuffle, seed=7, topology=Topology(1, 3))
    same.set_epoch(4)
    assert [listed(loader), listed(loader)] == [listed(same), listed(same)]
    for epoch in (9, 9, 2):
        sampler.set_epoch(epoch)
        same.set_epoch(epoch)
        assert listed(loader) == listed(same)
    assert loader.sampler is sampler


def test_a_samplers_set_epoch_counts_even_when_it_repeats_the_number():
    finished = ids(10, 2, sampler=distributed())
    listed(finished)
    sampler = distributed()
    loader = ids(10, 2, sampler=sampler)
    loader.load_state_dict(finished.state_dict())
    sampler.set_epoch(0)
    assert listed(loader) == []


def test_two_loaders_can_follow_one_sampler():
    sampler = distributed()
    first, second = ids(10, 2, sampler=sampler), ids(10, 2, sampler=sampler)
    for epoch in (3, 3):
        sampler.set_epoch(epoch)
        assert listed(first) == listed(second)
        assert first.epoch == second.epoch == 3


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_sampler_that_drops_gives_the_batches_of_a_dataloader(drop_last):
    for rank in range(3):
        options = {"sampler": distributed(23, 3, rank, shuffle=False, drop_last=True), "drop_last": drop_last}
        assert listed(ids(23, 2, **options)) == listed(data.DataLoader(range(23), 2, **options))


def test_random_and_sequential_samplers_are_read_and_sharded():
    on_rank = {"topology": Topology(1, 2)}
    assert listed(ids(9, 2, sampler=data.SequentialSampler(range(9)), **on_rank)) == listed(ids(9, 2, **on_rank))
    sampler = data.RandomSampler(range(9), generator=torch.Generator().manual_seed(3))
    assert listed(ids(9, 2, sampler=sampler, **on_rank)) == listed(ids(9, 2, True, seed=3, **on_rank))


@pytest.mark.parametrize("replacement", [False, True])
def test_a_random_samplers_length_and_replacement_are_kept(replacement):
    (drawn,) = listed(ids(20, 40, sampler=data.RandomSampler(range(20), replacement, num_samples=40)))
    assert len(drawn) == 40
    assert (sorted(drawn) == sorted([*range(20)] * 2)) != replacement


def test_a_generator_supplies_the_seed_and_is_not_advanced():
    generator = torch.Generator().manual_seed(11)
    before = generator.get_state()
    assert listed(ids(30, 8, True, generator=generator)) == listed(ids(30, 8, True, seed=11))
    assert torch.equal(generator.get_state(), before)


def test_a_generator_seeded_by_rank_leaves_a_distributed_samplers_order_alone():
    by_rank = torch.Generator().manual_seed(1)
    assert listed(ids(10, 2, sampler=distributed(), generator=by_rank)) == listed(ids(10, 2, sampler=distributed()))


def test_the_loaders_own_sampler_lists_this_ranks_share():
    loader = ids(11, 2, True, topology=Topology(1, 2))
    assert len(loader.sampler) == 5
    assert list(loader.sampler) == [index for batch in listed(loader) for index in batch]


def test_ranks_are_found_at_first_use_and_logged_once(monkeypatch, caplog):
    loader = ids(8, global_batch_size=4)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with caplog.at_level(logging.INFO, "feedline"):
        assert (listed(loader), len(loader), loader.batch_size) == ([[1, 3], [5, 7]], 2, 2)
    assert caplog.messages == ["Reading as rank 1 of 2 (RANK and WORLD_SIZE)."]
    assert listed(ids(4, 4, topology=Topology())) == [[0, 1, 2, 3]]


def test_a_len_taken_before_the_job_starts_does_not_turn_sharding_off(monkeypatch):
    loader = ids(8, 2)
    assert len(loader) == 4
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert listed(loader) == [[0, 2], [4, 6]]


def test_half_a_job_in_the_environment_is_reported(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(feedline.FeedlineWarning, match="no RANK"):
        len(ids(8, 2))
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(feedline.ConfigError, match="RANK='2' and WORLD_SIZE='2'"):
        len(ids(8, 2))


def test_with_a_sampler_a_state_from_the_end_still_goes_on_with_the_next_epoch():
    finished, loader = ids(10, 2, sampler=distributed()), ids(10, 2, sampler=distributed())
    listed(finished)
    loader.load_state_dict(finished.state_dict())
    assert listed(loader) == listed(finished) != []


def test_a_samplers_epoch_stays_a_plain_number():
    sampler = distributed()
    sampler.set_epoch(2)
    listed(ids(10, 2, sampler=sampler))
    assert (type(sampler.epoch), sampler.epoch) == (int, 2)


def test_a_dataloaders_other_attributes_are_there():
    ours, theirs = ids(5, 2), data.DataLoader(range(5), 2)
    for loader in ours, theirs:
        batches = loader.batch_sampler
        assert (list(batches), len(batches), batches.batch_size, len(batches.sampler)) == (
            [[0, 1], [2, 3], [4]],
            3,
            2,
            5,
        )
        assert (loader.collate_fn([1, 2]).tolist(), loader.generator) == ([1, 2], None)
