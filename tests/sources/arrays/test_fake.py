import pytest
import torch
from support.arrays import assert_native_and_equal

from feedline import ConfigError, Fake, Loader
from feedline.sampling.keys import derive, word
from feedline.sources.adapters import reader_for
from feedline.sources.protocol import as_array, digest

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
DTYPES += [torch.uint8, torch.int8, torch.int64, torch.bool]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (3,), (3, 5, 7)])
def test_batches_equal_a_dataloaders(dtype, shape):
    assert_native_and_equal(Fake(19, shape, dtype=dtype, num_classes=5, seed=1))
    assert_native_and_equal(Fake(19, shape, dtype=dtype))


def test_values_and_fingerprint_are_pinned():
    samples = [as_array(Fake(9, (3, 224, 224), dtype=dtype, seed=7)[5]) for dtype in DTYPES]
    assert digest(*samples) == "f7509f26b258ac9c"
    fake = Fake(10**10, (2,), num_classes=1000, seed=7)
    assert [fake[index][1] for index in (0, 1, -1)] == [261, 844, 263]
    assert reader_for(fake).fingerprint() == "fake:2a2281579db85873"


def test_a_value_is_the_hash_of_seed_index_and_place():
    sample = Fake(10**10, 40_000, dtype=torch.float64, seed=7)[10**10 - 1]
    key = word(derive(7, "fake"), 10**10 - 1)
    assert sample.tolist() == [(word(key, place) >> 11) / 2**53 for place in range(40_000)]


@pytest.mark.parametrize("dtype", DTYPES[:4])
def test_floats_are_uniform_below_one_and_labels_cover_the_classes(dtype):
    values, labels = next(iter(Loader(Fake(500, 200, dtype=dtype, num_classes=7, seed=0), 500)))
    assert 0 <= values.min() < values.max() < 1
    assert (values.float().histc(8, 0, 1) - 12_500).abs().max() < 500
    assert set(labels.tolist()) == set(range(7))


def test_zeros_are_zeros_even_after_earlier_batches_were_overwritten():
    for images, labels in Loader(Fake(640, (1, 28, 28), num_classes=10), 64):
        assert not images.any()
        assert not labels.any()
        images += 1
        labels += 1


def test_ten_billion_samples_are_shuffled_without_memory():
    with Loader(Fake(10**10, (3, 4, 4), seed=0), 10, shuffle=True, channels_last=True) as loader:
        assert len(loader) == 10**9
        assert torch.equal(
            next(iter(loader))[3], loader.dataset[list(zip(range(4), loader.sampler, strict=False))[3][1]]
        )


def test_plain_iteration_ends():
    assert len(list(Fake(3, ()))) == 3


@pytest.mark.parametrize(
    "bad", [{"length": -1}, {"length": 1e3}, {"length": 2**63}, {"shape": (3, -1)}, {"dtype": "f4"}, {"num_classes": 0}]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        Fake(**{"length": 3, "shape": (2,), **bad})
