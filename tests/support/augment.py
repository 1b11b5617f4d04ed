"""Draws many results from a transform, through Feedline and from the transform itself, and compares them."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision import transforms as v1

import feedline
from support.common import picture

SIGNIFICANCE = 1e-4


@pytest.fixture
def width_first(monkeypatch):
    """Makes torchvision and timm the oracle on any Pillow, by fixing the order of the two passes."""
    resize = Image.Image.resize

    def in_two_passes(image, size, resample=None, **options):
        return resize(resize(image, (size[0], image.height), resample, **options), size, resample, **options)

    monkeypatch.setattr(Image.Image, "resize", in_two_passes)


def dull(width=23, height=17, mode="RGB"):
    """A picture that lacks black and white, so that stretching its contrast shows."""
    return picture(3, width, height).point(lambda value: 20 + value * 4 // 5).convert(mode)


def ours(transform, image, count, **options):
    """`count` results for one image, held as CIFAR's and MNIST's are. Falling back warns, which fails the test."""
    pixels = np.repeat(np.asarray(image)[np.newaxis], count, axis=0)
    source = feedline.Arrays(pixels, transform=v1.Compose([v1.ToPILImage(), transform]))
    return next(iter(feedline.Loader(source, count, **{"num_workers": 0, **options})))


def theirs(transform, image, count):
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    return torch.stack([torch.as_tensor(transform(image)) for _ in range(count)])


def assert_same_results_as_often(transform, image, count):
    """For a transform with few results: exactly the same ones, at the same rates."""
    actual, expected = (
        Counter(each.numpy().tobytes() for each in draw(transform, image, count)) for draw in (ours, theirs)
    )
    assert actual.keys() == expected.keys()
    assert stats.chi2_contingency([[each[key] for key in actual] for each in (actual, expected)]).pvalue > SIGNIFICANCE
    return len(actual)


def assert_same_distribution(actual, expected):
    """Of each column."""
    for column, (one, other) in enumerate(zip(np.asarray(actual).T, np.asarray(expected).T, strict=True)):
        assert stats.ks_2samp(one, other, method="asymp").pvalue > SIGNIFICANCE, column


def looks(images):
    """Some numbers about each image, which between them show its colours and its geometry."""
    images = images.double()
    columns = [*images.mean((2, 3)).T, images.std((1, 2, 3)), images.diff().abs().mean((1, 2, 3))]
    columns += [images[:, 0, y, x] for y, x in ((0, 0), (-1, -1), (2, -3), (-4, 5))]
    return torch.stack(columns, 1).round(decimals=6)


def boxes(erased):
    """Of a mask for each image: its area, and the rows and columns that it touches."""
    rows, columns = erased.any(2).int(), erased.any(1).int()
    return torch.stack([erased.sum((1, 2)), rows.sum(1), columns.sum(1), rows.argmax(1), columns.argmax(1)], 1)


def batch_of(folder, transform, **options):
    return next(iter(feedline.Loader(feedline.ImageFolder(folder, transform), 999, **options)))[0]


def assert_falls_back(transform, folder, cause):
    """With a warning that names the cause. Returns the batch."""
    with pytest.warns(feedline.FeedlineWarning, match=cause):
        return batch_of(folder, transform, num_workers=0)
