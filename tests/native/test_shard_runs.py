"""Compares batches that threads fill from shards with those that Python reads and collates."""

import os
import tarfile

import numpy as np
import pytest
import torch
from support.common import augment
from support.shards import jpeg, write_tar
from torch.utils.data import default_collate

from feedline import Cached, Loader, SampleError, Tars, _native
from feedline.sources.protocol import CurrentSample
from feedline.sources.tars.runs import RunReader
from feedline.storage import StorageError

EVERYTHING = {"key": "__key__", "label": "id;cls", "image": "png;jpg", "caption": "txt", "shard": "__url__"}
STEMS = ["plain", "é", "f" * 60 + "/" + "g" * 60, "caf\udce9", "path=/a", "./v1.0/a", "__a", "a/__b__"]


def members(stems):
    for number, stem in enumerate(stems):
        timed = tarfile.TarInfo(f"{stem}.jpg")
        timed.mtime = number / 2  # A fraction takes a PAX header.
        yield timed, jpeg(number)
        yield f"{stem}.bin", bytes(20_000 * (number % 2))
        yield f"{stem}.txt", f"\ufeffnumber {number}\0" * number
        yield f"{stem}.cls", -number


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for format in tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
        write_tar(folder / f"{format}.tar", members(f"{stem}{n}" for stem in STEMS for n in range(2)), format)
    write_tar(folder / "long.tar", members(map(str, range(70))))
    return folder / "*.tar"


def batches(dataset, **options):
    with Loader(dataset, 32, True, **{"num_workers": 0, **options}) as loader:
        loader.set_epoch(0)
        return list(loader)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(actual, torch.Tensor):
        assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
        assert actual.equal(expected)
    elif isinstance(actual, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(actual, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def read_all(dataset):
    return RunReader(dataset._samples, dataset._fields).read(np.arange(len(dataset)), CurrentSample(), str)


@pytest.mark.filterwarnings("ignore:.*collate_fn needs the samples")
@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16, "channels_last": True}])
@pytest.mark.parametrize("fields", [EVERYTHING, {"image": "jpg"}, ("jpg", "cls", "__key__", "txt"), "jpg"], ids=str)
def test_filled_batches_are_the_collated_ones(shards, fields, options, monkeypatch):
    dataset = Tars(shards, augment(), fields=fields)
    assert "Not native" not in Loader(dataset, 8).explain()
    expected = batches(dataset, collate_fn=lambda samples: default_collate(samples), **options)
    assert_same(batches(dataset, num_workers=2, **options), expected)
    assert_same(batches(Cached(dataset), **options), expected)
    # With nothing read ahead, every run goes to the extension, and with everything, none does.
    for is_ahead in False, True:
        monkeypatch.setattr("feedline.sources.tars.runs.is_reading_ahead", lambda answer=is_ahead: answer)
        assert_same(batches(dataset, **options), expected)


def test_the_extension_reads_what_python_reads(shards):
    dataset = Tars(shards, fields=EVERYTHING)
    samples, contents = dataset._samples, read_all(dataset)
    assert read_all(Tars(shards, fields="jpg"))  # A later run must leave these bytes alone.
    for index in range(len(dataset)):
        image = contents.images[index]
        values = samples.values(samples.span(index, dataset._fields.choices), dataset._fields, lambda file: file)
        assert (str(image), image.data) == (str(values[2]), values[2].data)
        assert all(column[index] == values[field] for field, column in contents.values.items())


def test_an_image_keeps_its_bytes_after_its_run_is_gone(shards):
    image = read_all(Tars(shards, fields="jpg")).images[1]
    assert read_all(Tars(shards, fields=EVERYTHING))
    assert image.data == jpeg(1)


def test_a_run_refuses_what_it_does_not_have():
    starts = np.array([0, 70, 70, 140])  # The middle shard is empty.
    run = _native.ShardRun(starts, np.array([0, 69, 70, 139]), [[1]], 0)
    assert (run.shards, run.pages) == ([0, 0, 2, 2], [0, 1, 0, 1])
    with pytest.raises(IndexError, match="no such member"):
        run.keys()
    with pytest.raises(ValueError, match="a shard and a page"):
        run.read([], [], 1, 1)
    for index in -1, 140:
        with pytest.raises(IndexError, match="out of range"):
            _native.ShardRun(starts, np.array([index]), [[1]], 0)


@pytest.mark.parametrize("fields", [("cls", "jpg"), ("jpg", "txt", "cls"), {"image": "jpg", "other": "bin"}], ids=str)
def test_other_fields_are_collated_in_python(shards, fields):
    assert "Not native: collating" in Loader(Tars(shards, augment(), fields=fields), 8).explain()


def test_only_an_image_that_comes_first_travels_as_pixels(shards):
    for fields, is_first in (EVERYTHING, False), ({"key": "__key__", "image": "jpg", "label": "cls"}, True):
        filler = Tars(shards, augment(), fields=fields)._reader(None).filler()
        assert (filler.pixel_table is not None) == is_first


@pytest.mark.parametrize("bad", [{"1.txt": b"\xff"}, {"1.cls": "one"}, {"1.jpg": b"junk"}, {"1.txt": None}], ids=str)
def test_a_bad_sample_is_named_or_replaced_whole(tmp_path, bad):
    good = {f"{n}.{kind}": jpeg(n) if kind == "jpg" else n for n in range(4) for kind in ("jpg", "txt", "cls")}
    path = write_tar(tmp_path / "a.tar", {name: data for name, data in (good | bad).items() if data is not None})
    dataset = Tars(path, augment(), fields=EVERYTHING)
    with pytest.raises(SampleError, match=r"1\.(txt|cls|jpg).* in .*a\.tar"):
        batches(dataset)
    (batch,) = batches(dataset, on_error="replace")
    assert batch["key"] == batch["caption"] == list(map(str, batch["label"].tolist()))
    assert "1" not in batch["key"]


@pytest.mark.parametrize("place", ["header", "beginning", "rest", "end", "time"])
def test_a_changed_shard_is_declined(tmp_path, place):
    image = jpeg(0, (200, 200))
    path = write_tar(tmp_path / "a.tar", {"0.jpg": image}, tarfile.USTAR_FORMAT)
    dataset, status = Tars(path, augment(), fields="jpg"), path.stat()
    dataset._samples._originals[0] = place != "rest"
    assert read_all(dataset).images[0].data == image
    with path.open("r+b") as file:
        file.seek(
            {"header": 1, "beginning": 600, "rest": 2000, "end": 1000 + len(image) + -len(image) % 512}.get(place, 0)
        )
        file.write(b"0" if place == "time" else b"??")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (place == "time") * 10**9))
    assert read_all(dataset) is None
    with pytest.raises(StorageError, match="changed"):
        dataset[0]


def test_a_damaged_page_touches_no_wrong_memory(shards):
    samples = Tars(shards, fields="jpg")._samples
    file, summary, page = samples.shards[0], samples.index.summaries[0], samples.index.page(0, 0)
    shard = _native.Shard(file.url, file.size, int(file.version), summary.end, summary.samples, False)
    codes, rng, declined = (
        [choice.codes for choice in Tars(shards, fields=("jpg", "cls"))._fields.choices],
        np.random.default_rng(0),
        0,
    )
    for _ in range(2000):
        damaged = np.frombuffer(page, np.uint8)[: rng.choice([rng.integers(450), len(page)], p=[0.1, 0.9])].copy()
        for place in rng.choice([*range(4, 12), *range(264, 440)], 2):
            damaged[place : place + 1] = rng.choice([0, 1, 2, 128, 255])
        run = _native.ShardRun(samples.starts, np.zeros(1, np.int64), codes, 0)
        is_read = run.read([shard], [damaged.tobytes()], 1 << 20, 1 << 14)
        declined += not is_read
        assert not is_read or run.data()[run.image_place(0)[2] :].tobytes().startswith(jpeg(0))
    assert 500 < declined < 1900
