"""`feedline bench`. The diagnosis is tested on given figures, and the runs only for what does not depend on time."""

import itertools
import os
import tempfile
from dataclasses import replace

import pytest
import torchvision
from support.commands import config, images, target, vision
from support.common import augment, running, write_folder
from support.shards import write_shards
from torch.utils.data import Subset

import feedline
from feedline.cli.bench import worker_counts
from feedline.cli.bench_diagnosis import STAGES, DropInFigures, EpochFigures, Figures, ImageFigures, diagnose
from feedline.cli.bench_report import show_bench, summarise_bench
from feedline.cli.check_findings import UNFUSED_START
from feedline.cli.race import Race, pace, stock_twin
from feedline.image.extension import native_missing

pytest_plugins = ["support.commands"]

QUICK = "--seconds", 0.01
PHOTOS = ImageFigures({}, 500, 375)


def epoch(rate=1000.0, **spent):
    """It lasts 50 seconds, so two workers that are always busy spend 100."""
    return EpochFigures([rate], 50, dict.fromkeys(STAGES, 0) | spent)


def figures(later, **more):
    return replace(Figures(later, later, later, workers=2, cores=2, images=PHOTOS), **more)


DECODING = epoch(read=5, decode=70, transform=25)
UNFUSED = {
    "python_steps": {"Blur": 0.001, "Sharpen": 0.004, "ToTensor": 0.0001},
    "obstacle": "Blur is unknown; move it",
}


@pytest.mark.parametrize(
    ("given", "kinds", "words"),
    [
        (figures(DECODING), ["decoding"], "70% of the workers' time, which is usual for photos. Only more cores"),
        (figures(DECODING, images=ImageFigures({"PNG": 0.8})), ["decoding"], "80% of the files (PNG). Save those as"),
        (
            figures(DECODING, images=ImageFigures({}, 4000, 3000)),
            ["decoding"],
            "large, about 4,000x3,000. Store copies",
        ),
        (figures(DECODING, native_missing="it was not built"), ["decoding"], "into use: it was not built"),
        (figures(DECODING, as_stored=epoch(read=90, decode=10)), ["storage", "decoding"], "90% of the workers' time"),
        (figures(DECODING, as_stored=epoch(read=0.009, decode=0.001)), ["decoding"], "usual for photos"),
        (
            figures(DECODING, images=ImageFigures({UNFUSED_START: 1.0})),
            ["decoding"],
            "fused step. Start it with the crop",
        ),
        (figures(epoch(read=80, decode=20)), ["storage"], "local SSD"),
        (figures(epoch(read=80, decode=20), is_remote=True), ["storage"], "cache_bytes"),
        (figures(epoch(read=100), images=None), ["copying"], "nothing is decoded"),
        (figures(epoch(decode=20, transform=80)), ["transform"], "all of it is fused"),
        (figures(epoch(transform=100), **UNFUSED), ["unfused transform"], "Blur is not fused, nor 2 steps after it"),
        (figures(DECODING, **UNFUSED), ["decoding", "unfused transform"], "Sharpen, at 4.00 ms a sample. Blur is unk"),
        (figures(epoch(dataset=90, collate=10), own_dataset="Scans"), ["dataset"], "Scans.__getitem__ takes 90%"),
        (
            figures(epoch(dataset=30, collate=70), collate_fn="pad"),
            ["collate_fn", "dataset"],
            "collate_fn pad takes 70",
        ),
        (figures(epoch(dataset=20, collate=80)), ["collation"], "smaller samples"),
        (figures(epoch(transform=20)), ["hand-over"], "busy only 20%"),
        (
            figures(epoch(transform=45), batch_transform="warp", batch_transform_seconds=0.048),
            ["batch_transform"],
            "warp takes 48.0 ms a batch on the training loop's own thread, which is 75%",
        ),
        (figures(DECODING, batch_transform="warp", batch_transform_seconds=0.001), ["decoding"], "Decoding"),
        (figures(DECODING, cores=16), ["decoding", "workers"], "num_workers=2 uses only part of the 16 cores"),
        (figures(epoch(read=40), workers=0, is_inline_by_choice=True, images=None), ["copying"], "Copying"),
        (figures(DECODING, index_obstacle="the disk is full"), ["decoding", "index"], "kept: the disk is full"),
    ],
)
def test_the_limit_is_named_with_what_to_change(given, kinds, words):
    limits = diagnose(given)
    assert [limit.kind for limit in limits] == kinds
    assert words in " ".join(f"{limit.cause} {limit.remedy}" for limit in limits)


def test_the_rates_are_medians_beside_the_stock_loaders_best(capsys):
    stock = {0: [100.0], 2: [240.0, 250.0, 900.0], 4: [200.0]}
    drop_in = DropInFigures(2, [375.0], [750.0], {"images": 9, "fast": 7, "fallbacks": {"CMYK": 2}})
    given = figures(DECODING, first=epoch(500), stock=stock, drop_in=drop_in, index_hit_rate=0.5)
    show_bench(summarise_bench("data", given))
    text = " ".join(capsys.readouterr().out.split())
    assert "DataLoader 250 samples/s with 2 workers, the best of 0, 2, 4 " in text
    assert "feedline.DataLoader, first epoch 375 samples/s 1.5 times" in text
    assert "feedline.DataLoader, later epochs 750 samples/s 3.0 times" in text
    assert "the fast way for 7 of 9 images 2 fell back: CMYK" in text
    assert "feedline.Loader, first epoch 500 samples/s 2.0 times" in text
    assert "indexed 1,000 samples/s 4.0 times" in text
    assert "differed widely" in text


@pytest.mark.parametrize(
    ("arrivals", "processes", "expected"),
    [
        ([1, 2, 3, 4, 5], 0, (30, 3)),
        ([9, 9, 11, 11, 13, 13, 15, 15], 2, (40, 4)),  # Neither the slow start nor half a burst counts.
        ([9, 9, 11, 11, 12], 2, (20, 2)),
        ([9, 9], 4, (20, 9)),  # With only one burst, that burst counts.
    ],
)
def test_a_pace_is_taken_between_bursts(arrivals, processes, expected):
    assert pace([10] * len(arrivals), processes, 3, iter([0, *arrivals]).__next__) == expected


def test_the_stock_loader_gets_a_few_counts_of_workers():
    assert [worker_counts(2, None), worker_counts(64, 6), worker_counts(4, 4)] == [[2, 4, 0], [64, 32, 6], [4, 8]]


def test_the_stock_loader_reads_with_torchvisions_own_code_and_no_cache(folder):
    twin = stock_twin(Subset(feedline.Cached(feedline.ImageFolder(folder)), [5, 7]))
    assert type(twin.dataset).__getitem__ is torchvision.datasets.ImageFolder.__getitem__
    assert list(twin) == list(Subset(torchvision.datasets.ImageFolder(folder), [5, 7]))


@pytest.mark.skipif(bool(native_missing()), reason="only the extension has seek points")
def test_every_first_epoch_starts_without_an_index_and_a_later_one_has_it(tmp_path, cache):
    loader = feedline.Loader(feedline.ImageFolder(write_folder(tmp_path, 4, (200, 200)), augment()), 4, num_workers=0)
    rates = []
    with Race(loader, 1e-9) as race:
        for run in race.first_epoch, race.later_epoch, race.first_epoch:
            assert run().samples == 4
            rates.append(loader.stats()["index_hit_rate"])
    assert rates == [0, 1 / 2, 1 / 3]
    assert os.environ["FEEDLINE_CACHE"] == str(cache)


def test_the_drop_ins_later_run_repeats_only_what_its_first_run_has_read():
    read = []

    class Noting:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            read.append(index)
            return index

    race = Race(feedline.Loader(Noting(), 5, num_workers=0), 1e-9)
    timings = race.drop_in(0)
    assert (timings.first.samples, timings.later.samples) == (5, 5)
    assert read == [0, 1, 2, 3, 4] * 2


def test_both_loaders_keep_to_the_samples_of_the_first_epoch():
    loader = feedline.Loader(range(100), 5, shuffle=True, num_workers=0)
    with Race(loader, 1e-9) as race:
        race.first_epoch()
        loader.set_epoch(0)
        assert list(race.batches()) == [batch.tolist() for batch in itertools.islice(loader, 1)]


def test_a_folder_with_a_bad_file_is_measured_and_nothing_is_left_behind(run, tmp_path, monkeypatch):
    (write_folder(tmp_path / "data", 4) / "000" / "image.jpg").write_text("junk")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = running()
    result = run("bench", "data", *QUICK, "--json")
    assert (result.status, result.json["bad_samples"], result.json["samples_timed"]) == (1, 1, 3)
    assert all(result.json[each]["rate"] > 0 for each in ("stock", "first_epoch", "later_epochs"))
    assert all(result.json["drop_in"][each]["rate"] > 0 for each in ("first_epoch", "later_epochs"))
    assert result.json["drop_in"]["workers"] == result.json["stock"]["workers"]
    assert sum(result.json["later_epochs"]["shares"].values()) == pytest.approx(1)
    assert os.listdir(tmp_path) == ["data"]
    assert running() <= before


def test_a_configs_own_code_is_named(run, tmp_path, folder):
    own = target("support.commands.unchanged", _partial_=True)
    dataset = images(folder, vision("CenterCrop", size=8), vision("Lambda", lambd=own), vision("ToTensor"))
    path = config(tmp_path / "data.json", dataset, batch_transform=target("support.commands.pair", _partial_=True))
    result = run("bench", path, *QUICK, "--batch-size", 3, "--json")
    assert (result.status, result.json["batch_size"]) == (0, 3)
    assert list(result.json["python_steps"]) == ["Lambda", "ToTensor"]
    assert any(limit["cause"].startswith("Lambda is not fused") for limit in result.json["limits"])


@pytest.mark.skipif(bool(native_missing()), reason="only the extension decodes natively")
def test_files_are_not_blamed_for_an_unfused_first_step(run, tmp_path, folder):
    path = config(tmp_path / "data.json", images(folder, vision("RandomRotation", degrees=9), vision("ToTensor")))
    assert f"{UNFUSED_START} (29)" in " ".join(run("check", path).out.split())


def test_shards_are_measured_on_a_terminal(run_on_terminal, tmp_path):
    status, seen = run_on_terminal("bench", write_shards(tmp_path / "shards", (2, 2)), *QUICK)
    assert status == 0
    rows = "torch's DataLoader", "feedline.DataLoader, first epoch", "feedline.Loader, first epoch"
    assert all(words in seen for words in ("Measuring", "━", *rows, "Limit"))


def test_a_sample_that_stops_training_stops_the_benchmark(run, tmp_path):
    result = run("bench", config(tmp_path / "data.json", target("support.commands.Vectors", raises=1)), *QUICK)
    assert (result.status, result.out) == (1, "")
    assert "no such row" in result.err


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_a_time_that_is_none_is_refused(run, folder, seconds):
    assert run("bench", folder, "--seconds", seconds).status == 2
