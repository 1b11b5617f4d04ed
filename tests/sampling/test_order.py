import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from feedline.sampling import keys
from feedline.sampling.blocks import Blocks
from feedline.sampling.order import Order
from feedline.sampling.permutation import permute


def shuffled(size, seed=0, epoch=0, positions=None):
    positions = np.arange(size) if positions is None else np.asarray(positions)
    return Order(size, size, "shuffled", seed).indices(epoch, positions)


def test_words_are_the_published_splitmix64_sequence():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [keys.word(1234567, counter) for counter in range(3)] == published
    assert keys.words(1234567, np.arange(3)).tolist() == published


@given(st.integers(1, 5000), st.integers(0, 2**64 - 1))
def test_a_shuffle_holds_every_index_once(size, key):
    assert np.array_equal(np.sort(permute(np.arange(size), size, key)), np.arange(size))


@pytest.mark.parametrize("size", [1024, 1025, 2047, 2048, 2049, 65537])
def test_sizes_around_a_power_of_two_are_permuted(size):
    assert np.array_equal(np.sort(shuffled(size)), np.arange(size))


def test_an_index_does_not_depend_on_which_other_positions_are_asked_for():
    assert np.array_equal(shuffled(5000, positions=np.arange(3, 5000, 7)), shuffled(5000)[3::7])


def test_a_huge_epoch_is_looked_up_without_being_built():
    indices = shuffled(10**12, positions=np.arange(10**12 - 1000, 10**12))
    assert len(set(indices.tolist())) == 1000
    assert stats.kstest(indices / 10**12, "uniform").pvalue > 1e-3


def test_the_next_seed_is_not_the_next_epoch():
    assert not np.array_equal(shuffled(100, seed=0, epoch=1), shuffled(100, seed=1, epoch=0))


@pytest.mark.parametrize("size", [1000, 2**14, 1_281_167])
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_ranks_strided_share_is_spread_over_low_and_high_bits(size, ranks):
    positions = np.arange(1, min(size, 128 * ranks), ranks)
    shares = [shuffled(size, epoch=epoch, positions=positions) for epoch in range(40)]
    for bucket in (lambda share: share % 8, lambda share: share * 8 // size):
        assert min(stats.chisquare(np.bincount(bucket(share), minlength=8)).pvalue for share in shares) > 1e-5


def test_neighbouring_positions_are_unrelated():
    indices = shuffled(200_000)
    for lag in (1, 2, 8, 512):
        cells = np.bincount(indices[:-lag] * 16 // 200_000 * 16 + indices[lag:] * 16 // 200_000)
        assert stats.chisquare(cells).pvalue > 1e-4


def test_every_order_of_a_tiny_dataset_is_equally_likely():
    counts = Counter(tuple(shuffled(4, epoch=epoch)) for epoch in range(2400))
    assert stats.chisquare([counts[order] for order in itertools.permutations(range(4))]).pvalue > 1e-3


def test_a_long_epoch_goes_round_the_source_in_new_orders():
    laps = Order(50, 150, "shuffled", 0).indices(0, np.arange(150)).reshape(3, 50)
    assert (np.sort(laps) == np.arange(50)).all()
    assert len({tuple(lap) for lap in laps}) == 3


def test_draws_with_replacement_are_uniform_and_do_repeat():
    counts = np.bincount(Order(50, 5000, "with replacement", 0).indices(0, np.arange(5000)), minlength=50)
    assert 1e-3 < stats.chisquare(counts).pvalue < 0.999


@given(st.integers(1, 3000), st.integers(1, 70), st.sampled_from([1, 2, 16, 64]), st.integers(0, 3))
def test_blocks_hold_every_index_once(size, lanes, block, epoch):
    order = Order(size, size, "blocks", 0, picker=Blocks(size, lanes, block))
    indices = order.indices(epoch, np.arange(size))
    assert np.array_equal(np.sort(indices), np.arange(size))
    assert np.array_equal(order.indices(epoch, np.arange(size)[1::3]), indices[1::3])


@pytest.mark.parametrize(("ranks", "shortest"), [(1, 12), (8, 9), (64, 9)])
def test_in_each_round_of_blocks_a_rank_reads_long_stretches(ranks, shortest):
    blocks = Blocks.fitting(100_003, 64, 110_000)
    share = np.sort(blocks.pick(np.arange(blocks.round_length + ranks - 1, 2 * blocks.round_length, ranks), 0))
    assert blocks.block == 16
    assert len(share) / (1 + np.count_nonzero(np.diff(share) != 1)) > shortest


def test_blocks_mix_a_sorted_dataset_and_change_with_the_epoch():
    order = Order(100_000, 100_000, "blocks", 0, picker=Blocks.fitting(100_000, 64, None))
    first, second = (order.indices(epoch, np.arange(256)) // 100 for epoch in range(2))
    assert len(set(first)) > 140  # of 1,000 classes: a full shuffle gives 226 and no shuffle 3
    assert len(set(first) & set(second)) < 70
