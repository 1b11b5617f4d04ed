"""`stats()`, `explain()`, and the publishing of seek points."""

import pickle
import shutil

import pytest
from PIL import Image
from support.common import eventually
from support.dropin import Photos, PhotoStream, Stock, all_fast, same_as_torch, two_epochs
from support.user_code import Calls

import feedline
from feedline import _native

modes = pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)


@modes
def test_fallbacks_are_counted_with_their_reason(folder, tmp_path, options):
    photos = Photos(shutil.copytree(folder, tmp_path / "photos"))
    for path in photos.paths[:2]:
        Image.open(path).convert("CMYK").save(path)
    loader = feedline.DataLoader(photos, 5, **options)
    assert loader.stats() == all_fast(0)
    assert loader.explain() == "Images: none has been opened with Pillow so far."
    list(loader)
    (reason,) = loader.stats()["fallbacks"]
    assert loader.stats() == {"images": 12, "fast": 10, "fallbacks": {reason: 2}, "off": None}
    assert loader.explain() == f"Images: 10 of 12 went the fast way.\nFell back: 2 ({reason})."


def test_the_switch_is_named(folder, monkeypatch):
    monkeypatch.setenv("FEEDLINE_LAZY_IMAGES", "0")
    stats = same_as_torch(lambda kind: kind(Photos(folder), 5, num_workers=1))
    assert stats["fast"] == 0
    assert "FEEDLINE_LAZY_IMAGES=0" in stats["off"]
    assert stats["off"] in feedline.DataLoader([]).explain()


def test_each_loader_has_counts_of_its_own(folder):
    photos = Photos(folder)
    used, other = feedline.DataLoader(photos), feedline.DataLoader(photos)
    list(used)
    assert (used.stats(), other.stats()) == (all_fast(12), all_fast(0))
    assert pickle.loads(pickle.dumps(used)).stats() == all_fast(0)


def test_the_trials_run_before_workers_start_once_there_have_been_images(folder, monkeypatch):
    calls = []
    monkeypatch.setattr("feedline.dropin.patching.why_off", lambda: calls.append(True))
    for dataset, expected in ([1], []), (Photos(folder, 1), [True]):
        two_epochs(feedline.DataLoader(dataset, num_workers=1))
        assert calls == expected


def test_a_stock_loader_has_no_stats():
    with pytest.raises(feedline.ConfigError, match=r"call feedline.install\(\) before"):
        feedline.DataLoader.stats(Stock(Calls(1, int)))


def published(cache):
    catalogue = _native.Catalogue()
    for pack in cache.rglob("*.pack"):
        catalogue.add_pack(bytes(pack))
    return catalogue.published_count


@modes
@pytest.mark.parametrize("dataset", [Photos, PhotoStream])
def test_seek_points_are_published_when_the_epoch_ends(folder, cache, dataset, options):
    loader = feedline.DataLoader(dataset(folder, 11), 4, **options)
    list(loader)
    assert eventually(lambda: published(cache) == 11)


def test_seek_points_are_published_when_a_worker_is_stopped_early(folder, cache):
    next(iter(feedline.DataLoader(Photos(folder), 4, num_workers=1)))
    assert published(cache) >= 4
