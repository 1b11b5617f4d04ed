"""A loader reads code that it does not recognise with lazy images, and its batches stay the same."""

import pytest
import torch
from PIL import Image
from support.common import augment, write_folder
from support.user_code import Calls
from torchvision.datasets import ImageFolder

from feedline import Loader
from feedline.image.lazy import why_off

pytestmark = [
    pytest.mark.skipif(why_off() is not None, reason="lazy images are off"),
    pytest.mark.filterwarnings("ignore:.*which is slower"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("large"), 10, (200, 160))  # Tiny JPEGs are left to Pillow.


def own_dataset(folder):
    samples, transform = ImageFolder(folder).samples, augment()
    return Calls(len(samples), lambda index: (transform(Image.open(samples[index][0]).convert("RGB")), index)), None


def own_transform(folder):
    transform = augment()
    return ImageFolder(folder, lambda image: transform(image)), None


def own_collate(folder):
    transform = augment()
    return ImageFolder(folder), lambda samples: [torch.stack([transform(image) for image, _ in samples])]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shape", [own_dataset, own_transform, own_collate])
def test_the_batches_are_the_same_and_explain_counts_the_images(folder, monkeypatch, shape, workers):
    dataset, collate_fn = shape(folder)

    def read():
        loader = Loader(dataset, 4, True, num_workers=workers, collate_fn=collate_fn, multiprocessing_context="fork")
        return torch.cat([batch[0] for batch in loader]), loader.explain()

    lazy, explained = read()
    assert f"So far: {len(dataset)} of {len(dataset)} images went the fast way." in explained
    monkeypatch.setenv("FEEDLINE_LAZY_IMAGES", "0")
    ordinary, explained = read()
    assert "Lazy images: off, since FEEDLINE_LAZY_IMAGES=0" in explained
    assert torch.equal(lazy, ordinary)
