import copy
import json
import pickle

import pytest
import torch
from support.common import ids, listed, on_ranks

import feedline


def fresh(**options):
    return ids(10, 4, True, **options)


def resumed(state):
    loader = fresh()
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def state_after(steps):
    loader = fresh()
    batches = (batch for _ in range(9) for batch in loader)
    for _ in range(steps):
        next(batches)
    return loader.state_dict()


def place(loader):
    state = loader.state_dict()
    return state["epoch"], state["position"]


@pytest.fixture(scope="module")
def epochs():
    loader = fresh()
    return [listed(loader) for _ in range(4)]


def test_epochs_advance_by_themselves(epochs):
    assert len({str(epoch) for epoch in epochs}) == 4


def test_calling_set_epoch_as_well_does_not_advance_twice(epochs):
    loader = fresh()
    for epoch in (0, 1, 3, 3, 0):
        loader.set_epoch(epoch)
        assert listed(loader) == epochs[epoch]
        assert loader.epoch == epoch


def test_the_position_is_read_at_the_first_next(epochs):
    loader = fresh()
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    assert listed(batches) == epochs[2]


def test_the_last_batch_ends_the_epoch_without_a_further_next(epochs):
    loader = fresh()
    batches = iter(loader)
    for _ in range(len(batches)):
        next(batches)
    assert place(loader) == (0, 10)
    assert listed(loader) == epochs[1]


def test_a_dropped_tail_counts_as_the_end():
    loader = fresh(drop_last=True)
    assert len(listed(loader)) == 2
    assert place(loader) == (0, 10)


def test_a_state_from_the_end_goes_on_with_the_next_epoch(epochs):
    assert listed(resumed(state_after(3))) == epochs[1]


@pytest.mark.parametrize("set_first", [False, True])
def test_set_epoch_keeps_a_loaded_end_so_that_no_epoch_runs_twice(epochs, set_first):
    loader = fresh()
    calls = [lambda: loader.load_state_dict(state_after(3)), lambda: loader.set_epoch(0)]
    for call in calls[::-1] if set_first else calls:
        call()
    assert [listed(loader), listed(loader)] == [[], epochs[1]]


def test_set_epoch_keeps_a_loaded_position_until_that_epoch_is_done(epochs):
    loader = resumed(state_after(4))
    loader.set_epoch(1)
    assert (listed(loader), len(loader)) == (epochs[1][1:], 3)
    loader.set_epoch(1)
    assert listed(loader) == epochs[1]


def test_set_epoch_for_another_epoch_drops_a_loaded_position(epochs):
    loader = resumed(state_after(4))
    loader.set_epoch(2)
    assert listed(loader) == epochs[2]


@pytest.mark.parametrize("steps", [0, 3, 4])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_peek_does_no_harm(steps, sets_epoch):
    peeked, untouched = resumed(state_after(steps)), resumed(state_after(steps))
    next(iter(peeked))
    for loader in (peeked, untouched) if sets_epoch else ():
        loader.set_epoch(state_after(steps)["epoch"])
    assert [listed(peeked), listed(peeked)] == [listed(untouched), listed(untouched)]


def test_a_second_pass_inside_the_loop_does_not_disturb_it(epochs):
    loader, seen = fresh(), []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 1:
            assert listed(loader) == epochs[0]
    assert (seen, listed(loader)) == (epochs[0], epochs[1])


def test_set_epoch_inside_the_loop_applies_to_the_next_pass(epochs):
    loader, seen = fresh(), []
    for batch in loader:
        loader.set_epoch(3)
        seen.append(batch.tolist())
    assert (seen, listed(loader)) == (epochs[0], epochs[3])


def test_a_state_loaded_inside_the_loop_applies_at_once(epochs):
    loader = fresh()
    batches = iter(loader)
    next(batches), next(batches)
    loader.load_state_dict(state_after(1))
    assert next(batches).tolist() == epochs[0][1]
    loader.load_state_dict(state_after(7))
    assert (listed(batches), listed(loader)) == ([], epochs[2][1:])


def test_restarting_a_shuffled_epoch_again_and_again_warns_once():
    loader = fresh()
    with pytest.warns(feedline.FeedlineWarning, match="set_epoch") as caught:
        firsts = {str(next(iter(loader))) for _ in range(6)}
    assert (len(firsts), len(caught)) == (1, 1)


def test_restarting_on_purpose_or_without_a_shuffle_is_quiet():
    shuffled, plain = fresh(), ids(10, 4)
    for _ in range(5):
        shuffled.set_epoch(0)
        assert len(next(iter(shuffled))) == len(next(iter(plain))) == 4


def test_the_state_is_small_plain_and_equal_on_all_ranks():
    states = []
    for loader in on_ranks(range(50), 3, global_batch_size=12, shuffle=True, seed=2**64 - 1, num_workers=0):
        next(iter(loader))
        states.append(loader.state_dict())
    assert states[0] == states[1] == states[2] == json.loads(json.dumps(states[0]))
    assert len(json.dumps(states[0])) < 1000
    assert states[0].keys() == fresh().state_dict().keys()


def test_another_batch_size_goes_on_at_the_same_sample(epochs):
    loader = ids(10, 5, True)
    loader.load_state_dict(state_after(1))
    assert [index for batch in listed(loader) for index in batch] == epochs[0][1] + epochs[0][2]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: ids(11, 4, True), "length was 10 and is now 11"),
        (lambda: ids(10, 4), "order was 'shuffled' and is now 'sequential'"),
        (lambda: fresh(repeats=3), "is now 'shuffled, repeats=3'"),
        (lambda: fresh(seed=5), "seed was 0 and is now 5"),
    ],
)
def test_a_state_from_another_loader_is_refused_naming_the_difference(other, difference):
    loader = other()
    with pytest.raises(feedline.StateError, match=difference):
        loader.load_state_dict(state_after(1))
    assert place(loader) == (0, 0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: None, "NoneType"),
        (lambda state: {"loader": state}, "lacks version, epoch"),
        (lambda state: state | {"version": 99}, "version 99.*upgrade"),
        (lambda state: state | {"position": 11}, "position=11"),
        (lambda state: state | {"position": -1}, "position=-1"),
        (lambda state: state | {"epoch": "0"}, "epoch='0'"),
    ],
)
def test_a_malformed_state_is_refused(damage, message):
    with pytest.raises(feedline.StateError, match=message):
        fresh().load_state_dict(damage(state_after(1)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_used_loader_can_be_copied(epochs, duplicate):
    with fresh(num_workers=1, persistent_workers=True) as loader:
        listed(loader)
        with duplicate(loader) as other:
            assert listed(other) == listed(loader) == epochs[1]


def test_a_peek_at_the_only_step_left_does_not_lose_the_loaded_position(epochs):
    loader = resumed(state_after(2))
    next(iter(loader))
    for expected in epochs[0][2:], epochs[0]:
        loader.set_epoch(0)
        assert listed(loader) == expected


def test_a_peek_inside_the_loop_leaves_the_state_alone():
    loader = fresh()
    batches = iter(loader)
    next(batches), next(batches)
    next(iter(loader))
    assert place(loader) == (0, 8)


@pytest.mark.parametrize("length", [6, 8, 10])
def test_a_state_saved_after_the_data_changed_between_epochs_starts_the_next_one(length):
    subset = torch.utils.data.Subset(range(20), range(8))
    loader = feedline.Loader(subset, 4, True, num_workers=0)
    listed(loader)
    subset.indices = range(1, length + 1)
    other = feedline.Loader(subset, 4, True, num_workers=0)
    other.load_state_dict(loader.state_dict())
    assert listed(other) == listed(loader)
