"""What changes between two epochs shows in the second, and torchvision's ways to change a folder are not ignored."""

import os
import time

import pytest
import torch
from PIL import Image
from torchvision import transforms as T

import feedline
from feedline import Cached, ImageFolder, Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*which is slower")
PIXELS = T.Compose([T.CenterCrop(8), T.PILToTensor()])


def paint(root, value):
    """Bitmaps keep their size, and these keep their dates too, as after `cp -p`."""
    (root / "class").mkdir(exist_ok=True)
    for number in range(8):
        Image.new("RGB", (8, 8), (value,) * 3).save(path := root / "class" / f"{number}.bmp")
        os.utime(path, (0, 0))


def values(loader):
    found = torch.cat([batch[0] for batch in loader]).unique().tolist()
    time.sleep(0.05)  # Any reads for the next epoch get their chance, and the file system's clock moves on.
    return found


@pytest.mark.parametrize("wrap", [lambda source: source, Cached], ids=["plain", "cached"])
@pytest.mark.parametrize("options", [{}, {"collate_fn": lambda samples: samples[0], "persistent_workers": True}])
def test_rewritten_images_are_read_as_they_now_are(tmp_path, wrap, options):
    paint(tmp_path, 1)
    with Loader(wrap(ImageFolder(tmp_path, PIXELS)), 2, num_workers=2, **options) as loader:
        for value in 1, 2, 3:
            paint(tmp_path, value)
            assert values(loader) == [value]


def test_a_rewritten_image_that_no_longer_fits_in_the_cache_is_read_from_its_file(tmp_path):
    paint(tmp_path, 1)
    with Loader(Cached(ImageFolder(tmp_path, PIXELS), max_bytes=2000), 2) as loader:
        assert values(loader) == [1]
        paint(tmp_path, 2)
        assert values(loader) == values(loader) == [2]


def test_an_assigned_loader_opens_the_images(tmp_path):
    paint(tmp_path, 1)
    source = ImageFolder(tmp_path, PIXELS)
    source.loader = lambda path: Image.open(path).convert("L")
    assert next(iter(Loader(source, 2, num_workers=0)))[0].shape == (2, 1, 8, 8)


@pytest.mark.parametrize("method", ["find_classes", "make_dataset"])
def test_a_method_that_torchvision_would_call_is_refused(tmp_path, method):
    paint(tmp_path, 1)
    with pytest.raises(feedline.ConfigError, match=f"Own.{method} would never be called.*torchvision's ImageFolder"):
        type("Own", (ImageFolder,), {method: lambda *arguments: None})(tmp_path)
