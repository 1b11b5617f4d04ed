"""Compares Feedline's translations of torchvision's augmentations with the real ones."""

import hashlib

import numpy as np
import pytest
import torch
import torchvision
from scipy import stats
from support.augment import (
    SIGNIFICANCE,
    assert_falls_back,
    assert_same_distribution,
    assert_same_results_as_often,
    batch_of,
    boxes,
    dull,
    looks,
    ours,
    theirs,
    width_first,  # noqa: F401
)
from support.common import MEAN, STD
from torchvision import transforms as v1
from torchvision.transforms import v2

import feedline
from feedline.image.augment.entries import torchvision_shifts
from feedline.image.augment.erasing import standard_normal
from feedline.image.translate.recognize import recognize

NEAREST, BILINEAR, BICUBIC = (v1.InterpolationMode(name) for name in ("nearest", "bilinear", "bicubic"))
both_versions = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
both_modes = pytest.mark.parametrize("mode", ["RGB", "L"])
pytestmark = pytest.mark.usefixtures("width_first")


def with_policies(transform, policies):
    setattr(transform, "_policies" if isinstance(transform, v2.Transform) else "policies", policies)
    return transform


FEW_RESULTS = {
    "RandAugment": (300, lambda T: [T.RandAugment(1)]),
    "RandAugment, bilinear": (300, lambda T: [T.RandAugment(1, 30, interpolation=BILINEAR, fill=77)]),
    "RandAugment, bicubic": (300, lambda T: [T.RandAugment(1, 4, 11, BICUBIC, fill=[9])]),
    "TrivialAugmentWide": (800, lambda T: [T.TrivialAugmentWide(3, BILINEAR)]),
    "AutoAugment": (
        200,
        lambda T: [
            with_policies(
                T.AutoAugment(),
                [(("Invert", 0.3, None), ("TranslateY", 0.7, 5)), (("Posterize", 1.0, 8), ("Solarize", 0.5, 3))],
            )
        ],
    ),
    "order of jitter": (300, lambda T: [T.ColorJitter((1.5, 1.5), (0.6, 0.6), hue=(-0.2, -0.2))]),
    "saturation and hue": (40, lambda T: [T.ColorJitter(saturation=(1.7, 1.7), hue=(0.31, 0.31))]),
    "a float as the fill": (300, lambda T: [T.RandomCrop((17, 23), 1, fill=40.0), T.RandAugment(0, fill=128.0)]),
    "Identity": (200, lambda T: [torch.nn.Identity(), T.RandomChoice([v2.Identity(), T.RandomVerticalFlip(1)])]),
    "RandomGrayscale": (200, lambda T: [T.RandomGrayscale(0.3), T.RandomGrayscale(0.3)]),
    "RandomApply": (200, lambda T: [T.RandomApply([T.RandomVerticalFlip(), T.ColorJitter((0.5, 0.5))], 0.7)]),
    "nested choices": (
        300,
        lambda T: [
            T.RandomChoice(
                [
                    T.Compose([T.Resize(12), T.CenterCrop(9)]),
                    T.Resize((9, 9)),
                    T.CenterCrop(9),
                    T.Compose(
                        [T.RandomApply(torch.nn.ModuleList([T.RandomHorizontalFlip(1)]), 0.5), T.CenterCrop((9, 9))]
                    ),
                ],
                [3, 1, 0, 4],
            )
        ],
    ),
    "geometry in between": (
        300,
        lambda T: [
            T.RandomHorizontalFlip(),
            T.ColorJitter(contrast=(2, 2)),
            T.RandomCrop((17, 22)),
            T.Resize((8, 9)),
            T.ColorJitter(contrast=(0.5, 0.5)),
            T.RandomVerticalFlip(0.3),
        ],
    ),
}


@both_modes
@both_versions
@pytest.mark.parametrize("name", FEW_RESULTS)
def test_an_augmentation_gives_torchvisions_results_as_often_as_it_does(T, mode, name):
    count, make = FEW_RESULTS[name]
    assert_same_results_as_often(T.Compose([*make(T), T.PILToTensor()]), dull(mode=mode), count)


def test_rgb_is_native_only_where_it_changes_nothing():
    transform = v2.Compose([v2.RGB(), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    assert_same_results_as_often(transform, dull(), 100)
    with pytest.warns(feedline.FeedlineWarning, match="RGB is not"):
        assert ours(transform, dull(mode="L"), 2).shape == (2, 3, 17, 23)


MANY_RESULTS = {
    "RandAugment": lambda T: T.RandAugment(3, 15, fill=(10, 200, 90)),
    "TrivialAugmentWide": lambda T: T.TrivialAugmentWide(),
    "AutoAugment": lambda T: T.AutoAugment(),
    "AutoAugment for CIFAR": lambda T: T.AutoAugment(v1.AutoAugmentPolicy.CIFAR10),
    "AutoAugment for SVHN": lambda T: T.AutoAugment(v1.AutoAugmentPolicy.SVHN),
    "ColorJitter": lambda T: T.ColorJitter(0.4, 0.5, 0.6, 0.1),
}


@pytest.mark.slow
@both_versions
@pytest.mark.parametrize("name", MANY_RESULTS)
def test_an_augmentation_draws_as_torchvision_does(T, name):
    transform = T.Compose([MANY_RESULTS[name](T), T.PILToTensor()])
    assert_same_distribution(*(looks(draw(transform, dull(), 700)) for draw in (ours, theirs)))


@pytest.mark.parametrize("bins", [10, 31])
def test_shifts_are_torchvisions_at_every_size(bins):
    for side in range(1, 1400):
        assert torchvision_shifts(side, bins) == tuple(torch.linspace(0.0, 150.0 / 331.0 * side, bins).int().tolist())


def test_files_of_any_size_are_augmented_before_their_geometry(folder):
    shift = [(("TranslateX", 1.0, 0), ("Equalize", 1.0, None))]
    steps = [with_policies(v1.AutoAugment(), shift), v1.Grayscale(3), v1.Resize((20, 24)), v1.ToTensor()]
    transform = v1.Compose([*steps, v1.Normalize(MEAN, STD), v1.RandomHorizontalFlip(1)])
    expected = torch.stack([image for image, _ in torchvision.datasets.ImageFolder(folder, transform)])
    assert torch.equal(batch_of(folder, transform), expected)


def test_an_augmented_file_of_another_size_is_named(folder):
    with pytest.raises(feedline.SampleError, match=r"001.image\.jpg.*Resize"):
        batch_of(folder, v1.Compose([v1.RandAugment(), v1.ToTensor()]), num_workers=0)


@both_versions
@pytest.mark.parametrize("options", [{}, {"p": 0.9, "scale": (0.3, 0.9), "ratio": (0.2, 1.0), "value": (1, 2, 3)}])
def test_erasing_draws_torchvisions_boxes_and_later_steps_reach_their_colour(T, options):
    before, after = [T.PILToTensor()], [T.ConvertImageDtype(torch.float32), T.Normalize(MEAN, STD)]
    transform = T.Compose([*before, T.RandomErasing(**options), *after])
    whole = T.Compose([*before, *after])(dull())
    actual, expected = (draw(transform, dull(), 800) for draw in (ours, theirs))
    assert_same_distribution(*(boxes((images != whole).any(1)) for images in (actual, expected)))
    for channel in range(3):
        colours = [images[:, channel][images[:, channel] != whole[channel]].unique() for images in (actual, expected)]
        assert len(colours[0]) == 1
        assert torch.equal(*colours)


def test_noise_is_standard_normal_and_independent():
    noise = standard_normal(1, 1_000_000).astype(np.float64)
    assert stats.kstest(noise, "norm").pvalue > SIGNIFICANCE
    assert stats.binomtest(int((abs(noise) > 4).sum()), len(noise), 2 * stats.norm.sf(4)).pvalue > SIGNIFICANCE
    for one, other in (noise[1:], noise[:-1]), np.split(noise, 2), np.split(noise**2, 2):
        assert stats.pearsonr(one, other).pvalue > SIGNIFICANCE


def everything(T=v1):
    return T.Compose(
        [
            T.Resize(30),
            T.RandomCrop(28),
            T.RandAugment(interpolation=BICUBIC),
            T.TrivialAugmentWide(),
            T.AutoAugment(),
            T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)]),
            T.RandomChoice([T.RandomGrayscale(), T.RandomVerticalFlip()]),
            T.PILToTensor(),
            T.ConvertImageDtype(torch.float32),
            T.Normalize(MEAN, STD),
            T.RandomErasing(0.8, value="random"),
            T.RandomErasing(value=0.1),
        ]
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtype_and_channels_last_equal_a_cast_afterwards(folder, dtype, channels_last):
    actual = batch_of(folder, everything(), dtype=dtype, channels_last=channels_last)
    assert actual.dtype == dtype
    assert torch.equal(actual, batch_of(folder, everything()).to(dtype))


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_every_path_gives_the_same_batch(folder, monkeypatch):
    expected = batch_of(folder, everything(), num_workers=0)
    assert torch.equal(batch_of(folder, everything(), num_workers=3), expected)
    assert torch.equal(batch_of(folder, v1.Compose([everything(), lambda image: image]), num_workers=0), expected)
    cached = feedline.Cached(feedline.ImageFolder(folder, everything()))
    for _ in range(2):
        assert torch.equal(next(iter(feedline.Loader(cached, 999)))[0], expected)
    monkeypatch.setenv("FEEDLINE_NATIVE", "0")
    assert torch.equal(batch_of(folder, everything()), expected)


def test_a_seed_keeps_its_augmentations():
    pixels = (np.arange(32 * 40 * 3) * 7919 % 251).astype(np.uint8).reshape(32, 40, 3)
    images = (ours(everything(), pixels, 64) * 16).round().to(torch.int16)
    assert hashlib.sha256(images.numpy().tobytes()).hexdigest()[:16] == "36e9cbcf5a787dda"
    assert standard_normal(7, 3).tolist() == pytest.approx([0.9084573, -2.1080748, -1.028978], abs=1e-6)


@pytest.mark.parametrize(
    ("place", "name", "value"),
    [
        (2, "magnitude", 3),
        (2, "fill", 9),
        (3, "num_magnitude_bins", 5),
        (5, "p", 0.1),
        (6, "p", [1, 2]),
        (10, "value", 0),
        (11, "p", 1),
    ],
)
def test_a_changed_setting_changes_the_signature(place, name, value):
    transform = everything()
    before = recognize(transform).signature()
    assert recognize(transform).signature() == before
    setattr(transform.transforms[place], name, value)
    assert recognize(transform).signature() != before


FOREIGN = {
    "ColorJitter is given a tensor": lambda: [v2.ToImage(), v2.ColorJitter((0.7, 0.7))],
    "RandomApply holds GaussianBlur": lambda: [v1.RandomApply([v1.GaussianBlur(3, 1.0)], 1), v1.ToTensor()],
    "RandomChoice holds ToTensor": lambda: [v1.RandomChoice([v1.ToTensor()])],
    "CenterCrop comes after RandomErasing": lambda: [v1.ToTensor(), v1.RandomErasing(0), v1.CenterCrop(5)],
    "Normalize changes the noise": lambda: [v1.ToTensor(), v1.RandomErasing(0, value="random"), v1.Normalize(1, 2)],
    "RandomErasing puts noise into torch.uint8": lambda: [v1.PILToTensor(), v1.RandomErasing(0, value="random")],
    "RandAugment has interpolation": lambda: [v1.RandAugment(0, interpolation=v1.InterpolationMode.BOX), v1.ToTensor()],
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_anything_else_runs_as_it_is(folder, cause):
    transform = v1.Compose([v1.CenterCrop(20), *FOREIGN[cause]()])
    expected = torch.stack([image for image, _ in torchvision.datasets.ImageFolder(folder, transform)])
    assert torch.equal(assert_falls_back(transform, folder, cause), expected)
