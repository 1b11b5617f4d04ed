"""What changes between two epochs shows in the second, and torchvision's ways to change a folder are not ignored."""

import os
import time

import pytest
import torch
from PIL import Image
from support.shards import write_shards
from torchvision import datasets
from torchvision import transforms as T

import feedline
from feedline import Cached, ImageFolder, Loader
from feedline.storage.local_prefetch import LocalBytes
from feedline.util.background import Background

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


@pytest.mark.parametrize("transform", [PIXELS, T.Compose([PIXELS, lambda image: image])], ids=["native", "own code"])
def test_an_image_that_is_rewritten_after_it_was_read_ahead_is_not_cached_as_the_new_one(
    tmp_path, monkeypatch, transform
):
    def save(value):
        Image.new("RGB", (8, 8), (value,) * 3).save(tmp_path / "class" / "0.png", compress_level=value)

    def start_and_rewrite(local, start=LocalBytes.start):
        start(local)
        time.sleep(0.1)  # The I/O thread gets its chance.
        save(0)

    (tmp_path / "class").mkdir()
    save(9)
    with Loader(Cached(ImageFolder(tmp_path, transform)), 1, num_workers=0) as loader:
        with monkeypatch.context() as patch:
            patch.setattr(Background, "add", lambda *arguments: None)  # The reads then start with the batch.
            patch.setattr(LocalBytes, "start", start_and_rewrite)
            assert values(loader) in ([9], [0])
        assert values(loader) == [0]


def test_cached_notices_a_rewritten_shard_in_the_next_epoch(tmp_path):
    with Loader(Cached(feedline.Tars(write_shards(tmp_path, (4,), (16, 16)), PIXELS)), 2, num_workers=0) as loader:
        assert values(loader) == values(loader)
        (tmp_path / "000.tar").write_bytes(bytes(1024))
        with pytest.raises(feedline.FeedlineError, match=r"000\.tar"):
            values(loader)


def test_an_assigned_loader_opens_the_images(tmp_path):
    paint(tmp_path, 1)
    source = ImageFolder(tmp_path, PIXELS)
    source.loader = lambda path: Image.open(path).convert("L")
    assert next(iter(Loader(source, 2, num_workers=0)))[0].shape == (2, 1, 8, 8)


def test_what_only_shares_a_name_with_torchvisions_hooks_is_left_alone(tmp_path):
    class Own(ImageFolder):
        def loader(self, batch_size):
            return Loader(self, batch_size)

        def find_classes(self):
            raise AssertionError

        def make_dataset(self, split, fraction):
            raise AssertionError

    paint(tmp_path, 1)
    assert values(Own(tmp_path, PIXELS).loader(2)) == [1]
    source = ImageFolder(tmp_path, PIXELS)
    source.loader = Loader(source, 2)
    assert values(source.loader) == [1]


class TwoClasses:
    def find_classes(self, directory):
        return ["c", "a"], {"c": 0, "a": 1}


class AllButTheFirst:
    def find_classes(self, directory):
        names = super().find_classes(directory)[0][1:]
        return names, {name: label for label, name in enumerate(names)}


class EveryOther:
    def make_dataset(self, directory, class_to_idx, extensions, **options):
        return super().make_dataset(directory, class_to_idx, extensions, **options)[::-2]


@pytest.fixture
def three_classes(tmp_path):
    for number, name in enumerate("aabbcc"):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (number,) * 3).save(tmp_path / name / f"{number}.png")
    return tmp_path


@pytest.mark.parametrize("mixins", [[TwoClasses], [AllButTheFirst], [EveryOther], [TwoClasses, EveryOther]])
def test_overrides_list_the_folder_as_in_torchvision(three_classes, mixins):
    ours, theirs = (
        type("Own", (*mixins, base), {})(three_classes, PIXELS) for base in (ImageFolder, datasets.ImageFolder)
    )
    for name in "classes", "class_to_idx", "samples", "targets":
        assert getattr(ours, name) == getattr(theirs, name)
    with Loader(ours, 6) as loader:
        torch.testing.assert_close(list(next(iter(loader))), torch.utils.data.default_collate(list(theirs)))
        assert "Listing: by Own." in loader.explain()


def test_classes_takes_the_place_of_find_classes_and_an_older_make_dataset_is_called(three_classes):
    class Own(TwoClasses, ImageFolder):
        @staticmethod
        def make_dataset(directory, class_to_idx, extensions=None, is_valid_file=None):
            return [(f"{directory}/b/2.png", class_to_idx["b"])]

    assert Own(three_classes, classes=["c", "a", "b"]).targets == [2]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"find_classes": lambda self, root: (["d"], {"d": 0})}, "cannot list.*classes d"),
        ({"make_dataset": lambda *_, **__: []}, "found no samples"),
        ({"make_dataset": lambda *_, **__: [("a/0.png", 0.5)]}, "label=0.5 is a float"),
    ],
)
def test_an_override_that_gives_no_usable_samples_is_refused(three_classes, methods, message):
    with pytest.raises(feedline.ConfigError, match=message):
        type("Own", (ImageFolder,), methods)(three_classes)
