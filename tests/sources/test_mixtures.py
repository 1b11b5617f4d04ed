from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support.common import augment, global_batches, interleave, on_ranks, rows
from torch.utils import data

import feedline
from feedline import Arrays, Loader, Mix, Weighted
from feedline.sampling.weights import Laps, Quotas


def numbers(*sizes):
    """Sources whose samples say where they are from: 1,000 times the source's number, plus the index."""
    return [Arrays(torch.arange(size) + 1000 * number) for number, size in enumerate(sizes)]


def drawn(source, epochs=1, **options):
    loader = Loader(source, 500, **{"shuffle": "sampler" not in options, **options})
    return torch.cat([batch for _ in range(epochs) for batch in loader]).numpy()


@given(st.lists(st.integers(0, 400), min_size=1, max_size=5).filter(any), st.sampled_from([False, True, "blocks"]))
def test_without_weights_each_epoch_holds_every_sample_once(sizes, shuffle):
    everything = sorted(1000 * number + index for number, size in enumerate(sizes) for index in range(size))
    for epoch in drawn(Mix(numbers(*sizes)), 2, shuffle=shuffle).reshape(2, -1):
        assert sorted(epoch) == everything


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"weights": [7, 0, 3]}, [700, 0, 300]),
        ({"weights": [0.7, 0.2, 0.1]}, [700, 200, 100]),
        ({"weights": torch.tensor([0.5, 0.25, 0.25])}, [500, 250, 250]),
        ({"temperature": 2}, [100, 300, 600]),
        ({"temperature": float("inf")}, [333, 333, 334]),
    ],
)
def test_shares_are_exact(options, counts):
    assert np.bincount(drawn(Mix(numbers(10, 90, 360), length=1000, **options)) // 1000).tolist() == counts


def test_a_source_is_gone_through_before_any_sample_repeats_across_epochs_too():
    samples = Counter(drawn(Mix(numbers(7, 900), [1, 1], length=600), epochs=3).tolist())
    assert {count for sample, count in samples.items() if sample >= 1000} == {1}
    assert (len(samples), {samples[index] for index in range(7)}) == (907, {128, 129})


def test_a_tiny_share_is_reached_in_the_end():
    assert np.bincount(drawn(Mix(numbers(5, 5), [1, 99], length=10), epochs=20) // 1000).tolist() == [2, 198]


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_rank_gets_its_part_of_each_source(ranks):
    for rank in range(ranks):
        sources = drawn(Mix(numbers(999, 999)), topology=feedline.Topology(rank, ranks)) // 1000
        assert stats.binomtest(int(sources.sum()), len(sources)).pvalue > 1e-3


def test_mixtures_nest():
    first, second, third = numbers(50, 50, 50)
    inner = Mix([first, Weighted(second, [1] + [0] * 49)], [3, 1])
    samples = drawn(Mix([inner, third], length=800, weights=[1, 1]))
    assert (np.bincount(samples // 1000).tolist(), set(samples[samples // 1000 == 1])) == ([300, 100, 400], {1000})


def test_indexed_like_any_dataset_it_is_one_fixed_epoch():
    mixture = Mix(numbers(20, 30), [1, 1])
    (stock,) = data.DataLoader(mixture, 50)
    assert np.bincount(stock // 1000).tolist() == [25, 25]
    with pytest.warns(feedline.FeedlineWarning, match="A Mix inside another dataset is one fixed draw"):
        assert drawn(data.Subset(mixture, range(10)), shuffle=False).tolist() == stock[:10].tolist()


def test_fixed_draws_warn_unless_they_hold_every_sample():
    weighted = Weighted(*numbers(20), np.ones(20))
    for source in weighted, Mix([weighted]):
        with pytest.warns(feedline.FeedlineWarning, match="every epoch has the same samples"):
            assert len(set(drawn(data.ConcatDataset([source]), epochs=5))) < 20
    assert len(set(drawn(data.ConcatDataset([Mix([Mix(numbers(20, 30))])])))) == 50


def test_both_keep_the_native_path(folder):
    images = feedline.ImageFolder(folder, augment())
    for source in Mix([images, data.Subset(images, [1])], [1, 1]), Weighted(feedline.Cached(images), "balanced"):
        assert "Not native" not in Loader(source, 4).explain()


def test_a_huge_mixture_resumes_near_its_end_without_reading_what_came_before():
    source = Mix([feedline.Fake(10**10, (2,), seed=1), feedline.Fake(7, (2,), seed=2)], [0.9, 0.1], length=10**12)
    loaders = [on_ranks(source, ranks, global_batch_size=12, shuffle=True) for ranks in (1, 3)]
    for loader in loaders[0] + loaders[1]:
        loader.load_state_dict(loader.state_dict() | {"epoch": 90, "position": 10**12 - 24})
    assert global_batches(loaders[0]) == global_batches(loaders[1]) != []


@pytest.mark.parametrize("first", [0, 2**63 // 5050 - 10**6, 2**63 // 100])
def test_quotas_are_the_same_whether_or_not_their_products_fit_in_64_bits(first):
    def picks(scale):
        weights = tuple(scale * weight for weight in range(1, 101))
        quotas = Quotas((Laps(50, shuffled=True),) * 100, tuple(range(0, 5000, 50)), weights, 10**9)
        return quotas.pick(first + np.arange(0, 900_000, 9000), seed=1).tolist()

    assert picks(1) == picks(2**64)


def test_weights_over_twenty_million_samples_give_the_same_draws_at_any_world_size():
    count = 20_000_001
    source = Weighted(range(count), np.tile([9.0, 1.0, 0.0], count // 3), length=4000)
    whole = drawn(source, num_workers=0)
    assert interleave([drawn(source, num_workers=0, topology=feedline.Topology(r, 4)) for r in range(4)]) == list(whole)
    kinds = np.bincount(whole % 3, minlength=3)
    assert (kinds[2], whole.max() > 2**24) == (0, True)
    assert stats.binomtest(int(kinds[0]), 4000, 0.9).pvalue > 1e-3


def test_balanced_weights_even_out_the_classes():
    labels = torch.tensor([5] * 90 + [2] * 9 + [7])
    for source in Arrays(labels, labels), data.Subset(data.TensorDataset(labels, labels), range(60, 100)):
        ((_, seen),) = Loader(Weighted(source, "balanced", length=3000), 3000)
        assert stats.chisquare(seen.unique(return_counts=True)[1], [1000] * 3).pvalue > 1e-3


def test_a_weighted_sampler_is_read_and_follows_changes_to_its_weights():
    (source,), sampler = numbers(4), data.WeightedRandomSampler([1, 2, 0, 5], 300)
    assert list(drawn(source, 2, sampler=sampler)) == list(drawn(Weighted(source, [1, 2, 0, 5], length=300), 2))
    loader = Loader(source, 300, sampler=sampler)
    list(loader)
    sampler.weights[:] = torch.tensor([0, 0, 1, 0])
    assert next(iter(loader)).tolist() == [2] * 300


def test_a_weighted_sampler_without_replacement_draws_as_torch_does():
    sampler = data.WeightedRandomSampler([4, 2, 0, 1, 1], 2, replacement=False)
    ours = Counter(map(tuple, drawn(*numbers(5), 1000, sampler=sampler).reshape(-1, 2).tolist()))
    torch.manual_seed(0)
    theirs = Counter(tuple(sampler) for _ in range(1000))
    assert ours.keys() == theirs.keys()
    assert stats.chi2_contingency([[counts[pair] for pair in ours] for counts in (ours, theirs)]).pvalue > 1e-3


@pytest.mark.parametrize("make", [lambda w: Mix(numbers(2, 2), w), lambda w: Weighted(*numbers(2), w)])
def test_a_state_from_other_weights_is_refused(make):
    with pytest.raises(feedline.StateError, match="order was"):
        Loader(make([1, 2]), 1).load_state_dict(Loader(make([2, 1]), 1).state_dict())


def test_blocks_are_the_same_at_any_world_size_and_warn_when_lanes_do_not_divide():
    options = {"global_batch_size": 12, "shuffle": "blocks", "lanes": 4}
    reference = global_batches(on_ranks(*numbers(300), 1, **options), 2)
    assert global_batches(on_ranks(*numbers(300), 4, **options), 2) == reference
    with pytest.warns(feedline.FeedlineWarning, match="lanes=4 does not divide over 3.*lanes=6"):
        assert global_batches(on_ranks(*numbers(300), 3, **options), 2) == reference
    assert reference[0] != rows(torch.arange(12))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mix([]), "at least one"),
        (lambda: Mix(numbers(3)[0]), "in a list"),
        (lambda: Mix(["http://127.0.0.1/a.tar?sig=1"]), "^A source is a path or URL; open it"),
        (lambda: Mix(numbers(3, 3), [1]), "1 weights for 2 sources"),
        (lambda: Mix(numbers(3, 3), [1, -1]), r"weights\[1\]=-1"),
        (lambda: Mix(numbers(3, 3), [0, 0]), "at least one positive"),
        (lambda: Mix(numbers(3, 0), [1, 1]), r"sources\[1\] is empty"),
        (lambda: Mix(numbers(3, 3), [1, 1], temperature=2), "pass one"),
        (lambda: Mix(numbers(3, 3), temperature=0), "temperature=0"),
        (lambda: Weighted(range(3), [1, float("nan"), 1]), r"weights\[1\]=nan"),
        (lambda: Weighted(range(3), [1, 1]), "2 weights for 3 samples"),
        (lambda: Weighted(range(3), "balanced"), "`targets` attribute"),
        (lambda: Weighted(range(3), "even"), "weights='even'"),
        (lambda: feedline.Cached(Mix(numbers(3))), r"Mix\(Cached"),
        (lambda: drawn(range(3), sampler=data.WeightedRandomSampler([1, 0, 0], 2, False)), "there are 1"),
        (lambda: drawn(Mix(numbers(2)), sampler=data.WeightedRandomSampler([1, 1], 2)), "both choose"),
    ],
)
def test_a_mixture_that_cannot_work_is_refused(make, message):
    with pytest.raises(feedline.ConfigError, match=message):
        make()
