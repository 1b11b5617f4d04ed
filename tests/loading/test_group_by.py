"""`group_by` puts similar samples in one global batch."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.common import ids, interleave, listed

import feedline
from feedline.sampling.keys import words
from feedline.sources.protocol import digest


def lengths_of(count):
    return np.random.default_rng(count).lognormal(5.5, 0.8, count).astype(np.int64) + 1


def batches_of(values, batch, ranks=1, rank=0, epoch=0, **options):
    topology = feedline.Topology(rank, ranks)
    loader = ids(len(values), global_batch_size=batch, shuffle=True, group_by=values, topology=topology, **options)
    loader.set_epoch(epoch)
    return list(loader.batch_sampler)


@given(st.integers(0, 1500), st.integers(1, 12))
def test_every_sample_comes_once(count, batch):
    assert sorted(index for each in batches_of(lengths_of(count), batch) for index in each) == list(range(count))


def test_global_batches_are_the_same_at_any_world_size_and_new_in_each_epoch():
    values = lengths_of(3606)
    whole = batches_of(values, 12)
    for ranks in 2, 3, 6:
        shares = [batches_of(values, 12, ranks, rank) for rank in range(ranks)]
        assert [interleave(step) for step in zip(*shares, strict=True)] == whole
        loads = [sum(values[batch].sum() for batch in share) for share in shares]
        assert max(loads) / min(loads) < 1.02
    assert not set(map(frozenset, whole)) & set(map(frozenset, batches_of(values, 12, epoch=1)))
    longest = [values[batch].max() for batch in whole]
    assert abs(np.corrcoef(longest[:-1], longest[1:])[0, 1]) < 0.2


def test_a_short_epoch_has_new_batches_too_and_even_shares():
    values = np.random.default_rng(0).permutation(62 * 64)
    first, second = (batches_of(values, 64, epoch=epoch) for epoch in range(2))
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 3
    assert all(abs(np.sign(np.diff(values[batch])).sum()) == 63 for batch in first)
    assert [interleave(step) for step in zip(*(batches_of(values, 64, 4, r) for r in range(4)), strict=True)] == first


@pytest.mark.parametrize(
    ("count", "batch", "ranks"),
    [(100, 8, 1), (1000, 32, 1), (5003, 16, 1), (4000, 64, 8), (4000, 48, 6), (40_000, 64, 4)],
)
def test_it_pads_no_more_than_transformers_does(count, batch, ranks):
    pytest.importorskip("transformers")
    from transformers.trainer_pt_utils import get_length_grouped_indices

    def padded(batches):
        return sum(values[each].max() * len(each) for each in batches)

    values, own = lengths_of(count), batch // ranks
    theirs = get_length_grouped_indices(values.tolist(), own, generator=torch.Generator().manual_seed(0))
    ours = sum(padded(batches_of(values, batch, ranks, rank)) for rank in range(ranks))
    assert ours <= padded(theirs[start : start + own] for start in range(0, count, own))


def test_drop_last_does_not_always_drop_the_same_samples():
    values = np.arange(45)
    kept = [{index for batch in batches_of(values, 8, epoch=n, drop_last=True) for index in batch} for n in range(60)]
    assert max(sum(index not in each for each in kept) for index in values) < 20


def test_without_shuffling_the_largest_come_first_in_every_epoch():
    loader = ids(5, 2, group_by=torch.tensor([0.5, 1.5, 0.75, 1.0, 2.0]))
    assert listed(loader) == listed(loader) == [[4, 1], [3, 2], [0]]


def test_a_mixture_keeps_its_draws():
    mix = feedline.Mix([range(10), range(10, 40)], [3, 1], length=64)
    plain, grouped = (listed(feedline.Loader(mix, 8, True, num_workers=0, group_by=by)) for by in (None, range(40)))
    assert sorted(np.ravel(plain)) == sorted(np.ravel(grouped))
    assert np.ptp(grouped, axis=1).mean() < np.ptp(plain, axis=1).mean() / 2


def test_a_state_needs_the_same_numbers_and_within_an_epoch_the_same_global_batch():
    values = lengths_of(50)
    loader = ids(50, 8, True, group_by=values)
    whole = listed(pickle.loads(pickle.dumps(loader)))
    loader.skip(3)
    state, resumed = loader.state_dict(), ids(50, 8, True, group_by=values.tolist())
    assert state.keys() == ids(50, 8).state_dict().keys()
    resumed.load_state_dict(state)
    assert listed(resumed) == whole[3:]
    for other in None, values + 1:
        with pytest.raises(feedline.StateError, match="order was 'shuffled, grouped by"):
            ids(50, 8, True, group_by=other).load_state_dict(state)
    larger = ids(50, 10, True, group_by=values)
    with pytest.raises(feedline.StateError, match="pass global_batch_size=8"):
        larger.load_state_dict(state)
    larger.load_state_dict(resumed.state_dict())
    assert listed(larger) == batches_of(values, 10, epoch=1)


@pytest.mark.parametrize(
    ("group_by", "message"),
    [
        ([1, 2], "2 numbers for 3 samples"),
        ([1, float("nan"), 2], "no number for sample 1"),
        (len, "not a list of numbers"),
        ([[1, 2], [3], [4]], "not a list of numbers"),
        ("width", "names nothing to group by"),
    ],
)
def test_bad_numbers_are_named(group_by, message):
    with pytest.raises(feedline.ConfigError, match=message):
        ids(3, 2, group_by=group_by)


def test_the_grouped_order_never_changes():
    values = [index * 7 % 5 for index in range(14)]
    assert batches_of(values, 3, seed=5, epoch=2) == [[11, 6, 1], [0, 5, 10], [8, 13, 3], [9, 4, 12], [2, 7]]
    assert (
        ids(14, 3, True, group_by=values).state_dict()["order"]
        == "shuffled, grouped by d17608a73ddc56ae in batches of 3"
    )
    assert (
        digest(np.concatenate(batches_of(words(1, np.arange(5003)) % np.uint64(300), 8, seed=5))) == "93e42f176d00c2a2"
    )
    assert (
        digest(np.concatenate(batches_of(words(1, np.arange(5003)) % np.uint64(300), 64, seed=5))) == "5b57efd0d5826862"
    )
