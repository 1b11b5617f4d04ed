"""`Tars`: its patterns and fields, what it says of bad shards, and how it serves a loader."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import re
import subprocess
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image, JpegImagePlugin
from support.common import augment, global_batches, on_ranks, picture, rows
from support.shards import jpeg, photo_members, tar_bytes, write_shards, write_tar
from torch.utils import data
from torchvision import transforms as T

import feedline
from feedline import ConfigError, Loader, SampleError, Tars

slower = pytest.mark.filterwarnings("ignore:.*which is slower:feedline.FeedlineWarning")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Write the samples of `folder`, in shards of 10, 1 and 18."""
    return write_shards(tmp_path_factory.mktemp("shards"))


def labels(dataset):
    return [dataset[index][1] for index in range(len(dataset))]


def saved(image, format):
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def epoch(dataset, **options):
    with Loader(dataset, 8, True, **{"num_workers": 0, **options}) as loader:
        return [rows(batch) for batch in loader]


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


# Patterns and fields


def test_every_kind_of_pattern(tmp_path, monkeypatch):
    write_shards(tmp_path / "set", (2, 1, 2))
    monkeypatch.chdir(tmp_path)
    for pattern, expected in [
        ("set/*.tar", [0, 1, 2, 3, 4]),
        ("set", [0, 1, 2, 3, 4]),
        ("set/{001..002}.tar", [2, 3, 4]),
        ("set/{002,000}.tar", [3, 4, 0, 1]),
        (tmp_path / "set/001.tar", [2]),
        (["set/002.tar", tmp_path / "set/00[01].tar", "set/002.tar"], [3, 4, 0, 1, 2, 3, 4]),
    ]:
        assert labels(Tars(pattern)) == expected
    with pytest.raises(ConfigError, match=r"set/003\.tar"):
        Tars("set/{000..003}.tar")


def test_it_is_a_dataset_of_images_and_labels(shards, folder):
    dataset, files = Tars(shards), feedline.ImageFolder(folder)
    assert list(dataset) == [(Image.open(io.BytesIO(jpeg(n))).convert("RGB"), n) for n in range(29)]
    assert dataset[-1] == dataset[np.int64(28)]
    assert dataset.targets.tolist() == list(files.targets)
    assert "29 samples in 3 shard(s)" in repr(dataset)
    with pytest.raises(IndexError, match="no sample -30 among 29"):
        dataset[-30]


def test_members_are_decoded_by_their_extension(tmp_path):
    depth = np.arange(12, dtype=np.uint16).reshape(3, 4) * 5000
    members = {
        "a/b.depth.png": saved(Image.fromarray(depth), "PNG"),
        "a/b.JPG": jpeg(0),
        "a/b.txt": "naïve\n",
        "a/b.json": '{"box": [1, 2]}',
        "a/b.meta.json.gz": gzip.compress(b"[3]"),
        "a/b.npy": npy(np.eye(2, dtype=">f4")),
        "a/b.index": " -7\n",
        "a/b.wav": b"\0\1",
    }
    sample = Tars(write_tar(tmp_path / "0.tar", members), lambda image: (image.mode, image.size))[0]
    assert np.array_equal(sample.pop("depth.png"), depth)
    assert np.array_equal(sample.pop("npy"), np.eye(2))
    assert sample == {
        "__key__": "a/b",
        "jpg": ("RGB", (40, 36)),
        "txt": "naïve\n",
        "json": {"box": [1, 2]},
        "meta.json.gz": [3],
        "index": -7,
        "wav": b"\0\1",
    }


@pytest.mark.parametrize(("other", "photo"), [("png", "jpg"), ("depth.png", "rgb.jpg"), ("mask.png", "png")])
def test_the_photo_is_the_main_image_whatever_comes_before_it(tmp_path, other, photo):
    shard = write_tar(tmp_path / "a.tar", {f"0.{other}": jpeg(0), f"0.{photo}": jpeg(1)})
    sample = Tars(shard, lambda image: "transformed")[0]
    assert [name for name, value in sample.items() if isinstance(value, str)] == ["__key__", photo]


def test_fields_may_be_one_a_tuple_or_a_dict(tmp_path):
    members = {"a.jpg": jpeg(0), "a.txt": "one", "b.txt": "two", "b.png": saved(picture(0, 3, 2), "PNG")}
    path = write_tar(tmp_path / "0.tar", members)
    assert list(Tars(path, str.upper, fields=".txt")) == ["ONE", "TWO"]
    assert list(Tars(path, lambda image: image.width, fields=["txt", "jpg;png"])) == [("one", 40), ("two", 3)]
    named = Tars(path, fields={"id": "__key__", "from": "__url__", "text": "txt"})
    assert named[1] == {"id": "b", "from": str(path), "text": "two"}
    assert not hasattr(named, "targets")
    assert next(iter(Loader(named, 2, num_workers=0)))["text"] == ["one", "two"]


@pytest.mark.parametrize("fields", [(), {}, "", "jpg cls", "jpg,cls", ("jpg", 1), {"jpg", "cls"}, "jpg;txt", 3])
def test_fields_that_name_nothing_are_refused(shards, fields):
    with pytest.raises(ConfigError, match="fields="):
        Tars(shards, fields=fields)


def test_nothing_is_unpickled_or_extracted(tmp_path, cache):
    planted = pickle.dumps(Planted(str(tmp_path / "planted")))
    members = {f"../out/a.{extension}": planted for extension in ("pyd", "pickle", "pth")}
    members["../out/a.npy"] = npy(np.array([Planted(str(tmp_path / "planted"))]))
    path = write_tar(tmp_path / "set/0.tar", members)
    assert Tars(path, fields=("pyd", "pickle", "pth"))[0] == (planted,) * 3
    with pytest.raises(SampleError, match=r"out/a\.npy in .*0\.tar"):
        Tars(path)[0]
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]
    assert {each.suffix for each in cache.rglob("*") if each.is_file()} == {".manifest", ".pages", ".shard"}


def test_what_is_no_sample_is_passed_over(tmp_path):
    folder = tarfile.TarInfo("v1.0")
    folder.type = tarfile.DIRTYPE
    junk = [(folder, b""), ("README", "x"), ("__meta__/a.json", "{}"), ("v1.0/._a.jpg", "x"), ("v1.0/.DS_Store", "x")]
    write_tar(tmp_path / "0.tar", [])
    write_tar(tmp_path / "1.tar", [("v1.0/a.jpg", jpeg(0)), *junk, ("v1.0/a.cls", 4)])
    write_tar(tmp_path / "2.tar", junk)
    assert labels(Tars(tmp_path)) == Tars(tmp_path).targets.tolist() == [4]
    with pytest.raises(ConfigError, match=r"no samples in 2 shard.*0\.tar"):
        Tars(f"{tmp_path}/{{0,2}}.tar")


# Bad shards

SOUND = tar_bytes(photo_members(range(3)), tarfile.USTAR_FORMAT)
SECOND = SOUND.index(b"000001.jpg")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (SOUND[: SECOND + 700], "cut short.*in member '000001.jpg'"),
        (SOUND[: SECOND + 100], "cut short.*after member '000000.cls'"),
        (SOUND[:SECOND], "cut short.*after member '000000.cls'"),
        (SOUND.replace(b"000001.jpg", b"000007.jpg"), "header of '000007.jpg' has a wrong checksum"),
        (SOUND[:SECOND] + bytes(512) + SOUND[SECOND + 512 :], "more members follow.*after member '000000.cls'"),
        (SOUND + SOUND, "more members follow.*tar -A"),
        (tar_bytes([("a.cls", 1), ("a.CLS", 2)]), "two .cls members.*in member 'a.CLS'"),
        (tar_bytes({"é.cls": 1}).replace(b" path=", b" path "), "PAX header.*before any member"),
        (b"words " * 200, "before any member"),
        (b"", "cut short, at 0 bytes"),
    ],
    ids=range(10),
)
def test_a_malformed_shard_is_named_with_its_member(tmp_path, contents, message):
    write_shards(tmp_path, (1,))
    (tmp_path / "bad.tar").write_bytes(contents)
    with pytest.raises(ConfigError, match=rf"bad\.tar is not a sound tar: .*{message}"):
        Tars(tmp_path)


@pytest.mark.parametrize("name", ["a b.tar.gz", "a.tgz", "a.tar"])
def test_a_compressed_shard_is_refused_with_a_command_that_works(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(SOUND))
    with pytest.raises(ConfigError, match="is compressed") as refusal:
        Tars(tmp_path / name)
    subprocess.run(str(refusal.value).partition("with: ")[2], shell=True, check=True)
    (plain,) = set(tmp_path.iterdir()) - {tmp_path / name}
    assert labels(Tars(plain)) == [0, 1, 2]
    assert gzip.decompress((tmp_path / name).read_bytes()) == SOUND


def test_other_compressions_are_told_apart(tmp_path):
    for program, module in ("bzip2", bz2), ("xz", lzma):
        (tmp_path / "a.tar").write_bytes(module.compress(SOUND))
        with pytest.raises(ConfigError, match=f"with: {program} -dc"):
            Tars(tmp_path)
    assert labels(Tars(write_tar(tmp_path / "b.tar", {"BZh.jpg": jpeg(0), "BZh.cls": 1}))) == [1]


FAULTS = {
    "no label": ({"bad.jpg": jpeg(0)}, r"bad\.jpg in .*1\.tar has no cls member"),
    "no image": ({"bad.cls": 9, "bad.txt": ""}, r"bad\.cls, bad\.txt in .*1\.tar has no image member"),
    "label": ({"bad.jpg": jpeg(0), "bad.cls": "cat"}, r"bad\.cls in .*1\.tar: .*cat"),
    "huge label": ({"bad.jpg": jpeg(0), "bad.cls": 2**64}, r"bad\.cls in .*1\.tar: .*64 bits"),
    "image": ({"bad.jpg": jpeg(0)[:900], "bad.cls": 9}, r"bad\.jpg in .*1\.tar: .*truncated"),
}


@pytest.mark.filterwarnings("ignore:.*Reading a sample that lacks")
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("fields", [None, {"x": "jpg;png", "y": "cls"}], ids=["threads", "processes"])
def test_a_bad_sample_is_named_or_replaced(tmp_path, caplog, fault, fields):
    members, message = FAULTS[fault]
    write_tar(tmp_path / "0.tar", photo_members(range(5)))
    write_tar(tmp_path / "1.tar", members)
    dataset = Tars(tmp_path, augment(), fields=fields)
    message = message.replace("image member", "jpg;png member") if fields else message
    with pytest.raises(SampleError, match=message):
        dataset[5]
    with pytest.raises(SampleError, match=message):
        list(Loader(dataset, 3, num_workers=1))
    options = {"global_batch_size": 6, "on_error": "replace", "num_workers": 0}
    one, two = (global_batches(on_ranks(dataset, ranks, **options)) for ranks in (1, 2))
    assert re.search(message, caplog.text)
    assert one == two
    found = [int.from_bytes(row[1], "little") for row in one[0]]
    assert found[:5] == [0, 1, 2, 3, 4]
    assert found[5] in range(5)


# In a loader


@slower
@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (augment(), {"num_workers": 2}),
        (augment(), {"dtype": torch.bfloat16, "channels_last": True}),
        (T.Compose([T.Resize(20), T.CenterCrop(18), T.RandAugment(), T.PILToTensor()]), {}),
        (T.Compose([augment(), T.GaussianBlur(3)]), {"num_workers": 1}),
        (T.Compose([T.Grayscale(), T.RandomCrop(9), T.ToTensor()]), {}),
    ],
)
def test_batches_are_those_of_the_same_files_in_a_folder(shards, folder, transform, options):
    assert epoch(Tars(shards, transform), **options) == epoch(feedline.ImageFolder(folder, transform), **options)


def test_jpegs_are_decoded_natively_whatever_stands_beside_them(shards, monkeypatch):
    expected = epoch(Tars(shards, augment()))
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", None)
    assert epoch(Tars(shards, augment(), fields={"x": "jpg", "y": "cls", "z": "__key__"})) == expected
    assert epoch(Tars(shards, augment(), fields=("cls", "jpg"))) == [[row[::-1] for row in each] for each in expected]
    assert epoch(Tars(shards, augment(), fields="jpg")) == [[row[:1] for row in each] for each in expected]
    assert "straight into the batch" in Loader(Tars(shards, augment()), 4, num_workers=1).explain()


def test_other_formats_and_an_open_size_stand_beside_jpegs(tmp_path):
    images = {"a.png": "PNG", "b.jpeg": "JPEG", "c.webp": "WEBP", "d.jpg": "PNG"}
    members = [
        m
        for n, (name, f) in enumerate(images.items())
        for m in [(name, saved(picture(n, 9, 8), f)), (name[0] + ".cls", n)]
    ]
    dataset = Tars(write_tar(tmp_path / "0.tar", members), T.ToTensor())
    assert rows(next(iter(Loader(dataset, 4)))) == rows(next(iter(data.DataLoader(dataset, 4))))


def test_the_second_epoch_uses_the_seek_index(tmp_path):
    dataset = Tars(write_shards(tmp_path, (3, 2), (320, 240)), augment())
    store = dataset._reader(None).store
    first = epoch(dataset)
    assert (store.misses, store.hits) == (5, 0)
    assert epoch(dataset) == first
    assert (store.misses, store.hits) == (5, 5)


def test_a_stock_dataloader_and_spawned_workers_read_it(shards):
    dataset = Tars(shards, T.Compose([T.CenterCrop(30), T.ToTensor()]), fields={"x": "jpg", "y": "cls"})
    expected = [rows(batch) for batch in data.DataLoader(dataset, 8, num_workers=2)]
    with Loader(dataset, 8, num_workers=1, multiprocessing_context="spawn") as loader:
        assert [rows(batch) for batch in loader] == expected
    assert len(pickle.dumps(dataset)) < 4000  # The pickle holds no offsets.


@pytest.mark.parametrize(
    "wrap",
    [
        feedline.Cached,
        lambda source: data.Subset(source, [28, 3, 10, 3]),
        lambda source: source + source,
        lambda source: feedline.Mix([source, data.Subset(source, range(4))], [1, 3]),
        lambda source: feedline.Weighted(source, "balanced"),
    ],
    ids=["cached", "subset", "concat", "mix", "balanced"],
)
def test_wrappers_keep_it_native(shards, folder, wrap):
    transform = T.Compose([T.Resize(30), augment()])
    dataset = wrap(Tars(shards, transform))
    assert epoch(dataset) == epoch(dataset) == epoch(wrap(feedline.ImageFolder(folder, transform)))
    assert "straight into the batch" in Loader(dataset, 4, num_workers=1).explain()


def ids_of(loader):
    return [batch[1].tolist() for batch in loader]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("counts", [(108,), (1, 7, 100)])
def test_fewer_shards_than_ranks_and_workers_feed_them_all_evenly(tmp_path, counts, shuffle):
    dataset = Tars(write_shards(tmp_path, counts), augment(8))
    shares = [ids_of(each) for each in on_ranks(dataset, 4, batch_size=5, shuffle=shuffle, num_workers=4)]
    assert [list(map(len, share)) for share in shares] == [[5, 5, 5, 5, 5, 2]] * 4
    assert sorted(each for share in shares for batch in share for each in batch) == list(range(108))


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_resume_at_every_step_goes_on_through_whole_epochs(tmp_path, shuffle):
    dataset = Tars(write_shards(tmp_path, (10,) * 5), augment(8))
    with Loader(dataset, 4, shuffle, num_workers=4) as loader:
        states, reference = zip(*[(loader.state_dict(), rows(b)) for _ in range(4) for b in loader], strict=True)
    for step, state in enumerate(states[:14], 1):
        with Loader(dataset, 4, shuffle, num_workers=4) as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            assert global_batches([loader], 3) == list(reference[step : (step // 13 + 3) * 13])


def test_a_state_fits_the_same_samples_anywhere_and_no_others(shards, tmp_path):
    state = Loader(Tars(shards, augment()), 4, True).state_dict()
    Loader(Tars(write_shards(tmp_path), augment()), 4, True).load_state_dict(state)
    write_tar(tmp_path / "001.tar", {"000010.jpg": jpeg(10), "000010.cls": 11})
    with pytest.raises(feedline.StateError):
        Loader(Tars(tmp_path, augment()), 4, True).load_state_dict(state)
