"""`feedline index`."""

import gzip
import json
import shutil

import pytest
from support.common import augment, rows, write_folder
from support.shards import jpeg, shard_files, write_shards, write_tar
from support.storage_servers import KEY, SECRET, FaultyServer
from typer.testing import CliRunner

import feedline
from feedline.cli import app
from feedline.image import seek_cache
from feedline.sources.tars import index as tar_index

LARGE = (320, 240)  # This is large enough to get seek points.


def index(*arguments, status=0):
    result = CliRunner().invoke(app, ["index", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*arguments, status=0):
    return json.loads(index(*arguments, "--json", status=status).stdout)


def first_epoch(dataset):
    """Its batches, and how many JPEGs found and lacked their seek points, in a process that knows nothing yet."""
    seek_cache._stores.clear()
    with feedline.Loader(dataset, 4, num_workers=0) as loader:
        batches = [rows(batch) for batch in loader]
    store = dataset._reader(None).store
    return batches, (store.hits, store.misses)


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_indexed_shards_need_no_scan_and_have_their_seek_points(tmp_path, cache, monkeypatch):
    shards = write_shards(tmp_path, (3, 2), LARGE)
    before = contents(tmp_path)
    lines = index(tmp_path).stdout.splitlines()
    assert lines[0].startswith("5 samples in 2 shards, 0.")
    assert lines[1:] == ["Members: cls, jpg.", "Seek points: recorded for 5 JPEGs.", f"Index: {cache}/tars-v1"]
    monkeypatch.setattr(tar_index, "scan", None)
    assert first_epoch(feedline.Tars(shards, augment()))[1] == (5, 0)
    assert report(*tmp_path.iterdir(), "--no-seek-points")["indexed"][0]["samples"] == 5
    assert contents(tmp_path) == before


@pytest.mark.parametrize("harm", [None, "deleted", "shifted", "left out"])
def test_published_seek_points_spare_the_first_epoch_and_never_change_a_pixel(tmp_path, cache, harm):
    shards, place = write_shards(tmp_path, (3, 2), LARGE), tmp_path / "index"
    expected, _ = first_epoch(feedline.Tars(shards, augment()))
    (part,) = report(shards, "--publish", place, *["--no-seek-points"] * (harm == "left out"))["indexed"]
    assert (part["index"], part["published"], part["seek_points"]) == (str(place), True, 5 * (harm != "left out"))
    shutil.rmtree(cache)
    for path in place.glob("*.points") if harm else []:
        path.unlink() if harm == "deleted" else path.write_bytes(b"\0" * 8 + path.read_bytes())
    assert first_epoch(feedline.Tars(shards, augment(), index=place)) == (expected, (0, 5) if harm else (5, 0))


def test_an_index_in_a_bucket_spares_a_new_machine_the_scan(cache, monkeypatch):
    files = {f"bucket/{name}": data for name, data in shard_files((3, 2), LARGE).items()}
    with FaultyServer(files) as server:
        for name in "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT":
            monkeypatch.setenv(name, server.url)
        for name, value in {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "REGION": "us-east-1"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        index("s3://bucket/{000..001}.tar", "--publish", "s3://bucket/index")
        assert not list(cache.iterdir())
        server.sent.clear()
        dataset = feedline.Tars(
            "s3://bucket/*.tar", augment(), index="s3://bucket/index", storage_options=server.options()
        )
        assert (len(dataset), server.bytes_sent(".tar")) == (5, 0)
        assert first_epoch(dataset)[1] == (5, 0)


def test_a_folder_gets_its_seek_points(tmp_path):
    root = write_folder(tmp_path, 3, LARGE)
    (part,) = report(root)["indexed"]
    assert (part["kind"], part["samples"], part["seek_points"]) == ("folder", 3, 3)
    assert first_epoch(feedline.ImageFolder(root, augment()))[1] == (3, 0)


def test_a_flat_folder_is_indexed_by_its_labels(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(0, LARGE))
    (tmp_path / "labels.csv").write_text("a.jpg,cat\n")
    assert "recorded for 1 JPEG." in index(tmp_path, "--labels", tmp_path / "labels.csv").stdout


def test_every_source_of_a_config_is_indexed(tmp_path):
    shards, root = write_shards(tmp_path / "shards", (2,), LARGE), write_folder(tmp_path / "folder", 3, LARGE)
    sources = [
        {"_target_": "feedline.Tars", "pattern": shards},
        {"_target_": "torchvision.datasets.ImageFolder", "root": str(root)},
    ]
    config = {"train": {"dataset": {"_target_": "feedline.Mix", "sources": sources}, "batch_size": 1}}
    (tmp_path / "job.json").write_text(json.dumps(config))
    parts = report(tmp_path / "job.json", "--section", "train", "--publish", tmp_path / "index")["indexed"]
    assert [(part["kind"], part["seek_points"]) for part in parts] == [("tars", 2), ("folder", 3)]
    assert first_epoch(feedline.Tars(shards, augment(), index=tmp_path / "index"))[1] == (2, 0)
    assert first_epoch(feedline.ImageFolder(root, augment()))[1] == (3, 0)


def test_bad_shards_end_with_1_and_publish_no_manifest(tmp_path):
    write_shards(tmp_path / "cut", (2, 2))
    (tmp_path / "cut/001.tar").write_bytes((tmp_path / "cut/001.tar").read_bytes()[:700])
    (problem,) = report(tmp_path / "cut", "--publish", tmp_path / "index", status=1)["problems"]
    assert "001.tar is not a sound tar" in problem
    assert not (tmp_path / "index/tars.manifest").exists()
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(b""))
    assert "gzip -dc" in index(tmp_path, status=1).stderr
    assert "hold no samples" in index(write_tar(tmp_path / "empty.tar", []), status=1).stderr


def test_seek_points_that_find_no_room_end_with_1(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "0")
    assert "FEEDLINE_CACHE_BYTES=0" in index(write_shards(tmp_path, (1,), LARGE), status=1).stderr


def test_a_wrong_call_ends_with_2(tmp_path, folder):
    shards, config = write_shards(tmp_path, (1,)), tmp_path / "job.json"
    config.write_text(
        json.dumps({"dataset": {"_target_": "feedline.Fake", "length": 1, "shape": [1]}, "batch_size": 1})
    )
    for arguments, message in [
        ([tmp_path / "absent.tar"], "Nothing was found"),
        ([folder, "--publish", tmp_path], "leave out --publish"),
        ([shards, "--section", "train"], "--section is for"),
        ([shards, "--labels", "labels.csv"], "--labels is for"),
        ([shards, "--publish", tmp_path / "000.tar"], "Cannot write"),
        ([config], "nothing to index"),
    ]:
        assert message in index(*arguments, status=2).stderr
