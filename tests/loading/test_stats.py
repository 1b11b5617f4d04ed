"""The clock here moves only when the code under test says so, so that nothing depends on the machine's speed."""

import json
from types import SimpleNamespace

import pytest
import torch
from PIL import PngImagePlugin
from support.common import augment, picture, write_folder
from torchvision import transforms as T

import feedline
from feedline.image.rendering import decodes_natively
from feedline.image.seek_cache import SeekStore
from feedline.loading import iterator
from feedline.util import timing

pytestmark = pytest.mark.filterwarnings("ignore:.*which is slower")


@pytest.fixture
def takes(monkeypatch):
    """Makes a function that passes its argument on after so many seconds."""
    now = [0.0]
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])

    def make(seconds):
        def slow(*values):
            now[0] += seconds
            return values[0]

        return slow

    return make


def stats_after(dataset, *arguments, epochs=1, **options):
    with feedline.Loader(dataset, *arguments, **options) as loader:
        for _ in range(epochs):
            list(loader)
        return loader.stats()


def seconds(stats):
    return {stage: stats[f"{stage}_seconds"] for stage in timing.STAGES if stats[f"{stage}_seconds"]}


class Numbers:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.read(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_own_code_is_told_apart(takes, workers):
    options = {"collate_fn": takes(10), "batch_transform": takes(100), "num_workers": workers}
    stats = stats_after(Numbers(takes(1)), 3, multiprocessing_context="fork", **options)
    assert seconds(stats) == {"dataset": 6, "collate": 20, "transform": 200}
    assert (stats["batches"], stats["samples"], stats["index_hit_rate"]) == (2, 6, None)
    assert json.loads(json.dumps(stats)) == stats


def test_a_foreign_step_counts_as_a_transform_also_within_an_own_dataset(takes):
    images = torch.zeros(6, 4, 4, dtype=torch.uint8).numpy()
    source = feedline.Arrays(images, transform=T.Compose([T.ToTensor(), takes(3)]))
    assert seconds(stats_after(source, 3, num_workers=0)) == {"transform": 18}


def test_only_what_was_handed_over_counts(takes):
    loader = feedline.Loader(Numbers(takes(1)), 1, num_workers=2, multiprocessing_context="fork")
    next(iter(loader))
    assert seconds(loader.stats()) == {"dataset": 1}


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1}, {"collate_fn": list, "num_workers": 1}])
def test_jpegs_report_each_stage_and_the_index(tmp_path, options):
    source = feedline.ImageFolder(write_folder(tmp_path, 4, (256, 256)), augment())
    assert stats_after(source, 2, **options)["index_hit_rate"] == 0
    assert decodes_natively(source.samples[0][0], SeekStore.of("elsewhere"))  # This miss is not the loader's.
    stats = stats_after(source, 2, epochs=2, **options)
    assert stats["index_hit_rate"] == 1
    assert min(stats["read_seconds"], stats["decode_seconds"], stats["transform_seconds"], stats["wait_seconds"]) > 0
    assert (stats["dataset_seconds"], stats["collate_seconds"] > 0) == (0, "collate_fn" in options)


def test_the_hit_rate_is_this_loaders_own(tmp_path):
    source = feedline.ImageFolder(write_folder(tmp_path, 4, (256, 256)), augment())
    stats_after(torch.utils.data.Subset(source, [0]), 1, num_workers=0)
    assert stats_after(source, 2, num_workers=0)["index_hit_rate"] == 0.25


def test_pillows_work_counts_as_decoding(tmp_path, takes, monkeypatch):
    (tmp_path / "a").mkdir()
    picture(0, 20, 20).save(tmp_path / "a/0.png")
    finish, slow = PngImagePlugin.PngImageFile.load_end, takes(50)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_end", lambda image: finish(slow(image)))
    stats = stats_after(feedline.ImageFolder(tmp_path, augment()), 1, num_workers=0)
    assert round(stats["decode_seconds"], -1) == 50
    assert round(stats["transform_seconds"], -1) == 0


def test_the_wait_includes_what_an_epoch_waits_for_at_its_start(monkeypatch):
    """A stream waits there for its data."""
    now, begin = [0.0], feedline.Loader._begin

    def begin_late(loader, in_for_loop):
        now[0] += 7
        return begin(loader, in_for_loop)

    monkeypatch.setattr(iterator, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(feedline.Loader, "_begin", begin_late)
    loader = feedline.Loader(range(4), 2, num_workers=0)
    for _ in loader:
        now[0] += 100
    assert loader.stats()["wait_seconds"] == 7
