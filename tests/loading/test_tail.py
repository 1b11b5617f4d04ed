import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.common import ids, interleave, listed, on_ranks

import feedline
from feedline.sampling import order, plan
from feedline.sampling.order import Order


def shares(count, ranks, batch_size, **options):
    return [listed(loader) for loader in on_ranks(range(count), ranks, batch_size=batch_size, num_workers=0, **options)]


@settings(max_examples=600)
@given(
    st.integers(1, 70),
    st.integers(1, 5),
    st.integers(1, 6),
    st.sampled_from(["exact", "even", "drop", "repeat", "mask"]),
    st.data(),
)
def test_from_any_position_all_ranks_step_together_and_follow_the_tail_rule(length, batch_size, ranks, tail, data):
    start = data.draw(st.integers(0, length))
    plans = [plan.Plan(Order(length, length, "sequential", 0), batch_size, rank, ranks, tail) for rank in range(ranks)]
    steps = list(zip(*(each.steps(0, start) for each in plans), strict=True))
    left, whole = length - start, batch_size * ranks
    assert len(steps) == plans[0].count(start)
    real = [index for step in steps for index in interleave([s.indices[: s.real].tolist() for s in step])]
    dropped = {"drop": left % whole, "even": left % ranks}.get(tail, 0)
    assert real == list(range(start, length - dropped))
    for number, step in enumerate(steps):
        sizes = [len(share.indices) for share in step]
        assert 1 <= min(sizes) <= max(sizes) <= batch_size
        assert max(sizes) - min(sizes) <= (tail == "exact")
        assert tail not in ("drop", "mask") or min(sizes) == batch_size
        assert {share.end for share in step} == {plans[0].position_after(start, number + 1)}
    if tail == "exact":
        has_filler = any(share.real < len(share.indices) for step in steps for share in step)
        assert has_filler == plans[0].forces_padding(start) == (left < len(steps) * ranks)
    if len(steps) > 1:
        resumed = [step.indices.tolist() for step in plans[-1].steps(0, steps[-2][0].end)]
        assert resumed == [steps[-1][-1].indices.tolist()]


def test_steps_do_not_depend_on_how_many_are_computed_at_a_time(monkeypatch):
    whole = shares(50, 3, 4, shuffle=True)
    monkeypatch.setattr(order, "_CHUNK_SAMPLES", 9)
    assert shares(50, 3, 4, shuffle=True) == whole


def test_by_default_every_sample_comes_once_without_filler():
    assert shares(11, 2, 3) == [[[0, 2, 4], [6, 8, 10]], [[1, 3, 5], [7, 9]]]


def test_the_last_two_steps_share_their_samples_so_that_no_rank_is_empty():
    assert shares(9, 2, 4) == [[[0, 2], [4, 6, 8]], [[1, 3], [5, 7]]]


def test_fewer_samples_than_ranks_are_repeated_with_one_warning():
    loader = ids(3, 4, topology=feedline.Topology(3, 4))
    with pytest.warns(feedline.FeedlineWarning, match='pad="mask"') as caught:
        assert [listed(loader), listed(loader)] == [[[0]], [[0]]]
    assert len(caught) == 1


def test_drop_last_drops_the_partial_global_batch():
    assert shares(11, 2, 3, drop_last=True) == [[[0, 2, 4]], [[1, 3, 5]]]


def test_repeat_gives_equal_shapes():
    assert shares(9, 2, 3, pad="repeat") == [[[0, 2, 4], [6, 8]], [[1, 3, 5], [7, 0]]]


@pytest.mark.parametrize(("count", "ranks"), [(3, 4), (17, 4), (21, 1), (21, 8), (16, 4)])
def test_mask_gives_full_steps_and_marks_each_sample_valid_once(count, ranks):
    epochs = [list(loader) for loader in on_ranks(range(count), ranks, batch_size=4, pad="mask", num_workers=0)]
    assert len({len(epoch) for epoch in epochs}) == 1
    steps = [step for epoch in epochs for step in epoch]
    assert {(batch.shape, valid.shape, valid.dtype) for batch, valid in steps} == {((4,), (4,), torch.bool)}
    assert sorted(index for batch, valid in steps for index in batch[valid].tolist()) == list(range(count))


def test_an_empty_dataset_has_no_steps():
    assert (len(ids(0, 4)), listed(ids(0, 4, True))) == (0, [])
