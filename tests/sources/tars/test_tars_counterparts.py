"""Shards from webdataset's writer, GNU tar and `tarfile` give the samples that webdataset reads from them."""

import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from support.common import picture
from support.shards import jpeg, tar_bytes, write_tar
from torchvision import transforms as T

import feedline
from feedline.sources.tars.headers import read_header


def theirs(paths, *decoding):
    samples = webdataset.WebDataset([str(path) for path in paths], shardshuffle=False, empty_check=False)
    return list(samples.decode(*decoding) if decoding else samples)


def assert_alike(paths, count, fields):
    """Images are compared by their pixels."""
    expected = theirs(paths, "pil")
    ours = feedline.Tars(paths, fields={name: name for name in ("__key__", "__url__", *fields)})
    assert len(ours) == len(expected) == count
    for own, other in zip(ours, expected, strict=True):
        assert set(own) == set(other) - {"__local_path__"}
        assert all(np.array_equal(np.asarray(value), np.asarray(other[name])) for name, value in own.items())


@pytest.fixture
def gnu_tar():
    program = shutil.which("gtar") or shutil.which("tar")
    if not program or b"GNU tar" not in subprocess.run([program, "--version"], capture_output=True).stdout:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("GNU tar is not installed")
    return lambda *arguments: subprocess.run([program, *map(str, arguments)], check=True)


def write_files(root, keys):
    for number, key in enumerate(keys):
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{key}.jpg").write_bytes(jpeg(number))
        (root / f"{key}.cls").write_text(f"{number}\n")
    return root


def test_shards_of_webdatasets_writer(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%02d.tar"), maxcount=3, verbose=0) as writer:
        for number in range(7):
            sample = {"__key__": f"é/{number}", "cls": number, "txt": f"ü{number}", "json": {"a": [number]}}
            images = {"jpg": picture(number, 20, 12), "mask.png": picture(number, 4, 4)}
            writer.write(sample | images | {"npy": np.arange(number)})
    paths = sorted(tmp_path.iterdir())
    assert_alike(paths, 7, ["jpg", "mask.png", "cls", "txt", "json", "npy"])
    images, labels = next(iter(feedline.Loader(feedline.Tars(paths, T.ToTensor()), 7)))
    assert torch.equal(images, torch.stack([T.ToTensor()(each["jpg"]) for each in theirs(paths, "pil")]))
    assert labels.tolist() == list(range(7))


@pytest.mark.parametrize("format", ["gnu", "oldgnu", "pax", "ustar", "v7"])
def test_shards_of_gnu_tar(tmp_path, gnu_tar, format):
    keys = ["a", "v1.2/b c", "ü/猫"]
    keys += [] if format == "v7" else [f"{'d' * 80}/{'e' * 80}"]
    keys += [] if format in ("v7", "ustar") else ["f" * 200]
    root = write_files(tmp_path / "files", keys)
    gnu_tar("-cf", tmp_path / "0.tar", f"--format={format}", "--sort=name", "-C", root, ".")
    assert_alike([tmp_path / "0.tar"], len(keys), ["jpg", "cls"])


def test_a_shard_in_directory_order_has_the_samples_of_a_sorted_one(tmp_path, gnu_tar):
    root = write_files(tmp_path / "files", [f"{n:03}" for n in range(30)])
    gnu_tar("-cf", tmp_path / "plain.tar", "-C", root, ".")
    gnu_tar("-cf", tmp_path / "sorted.tar", "--sort=name", "-C", root, ".")
    plain = sorted(feedline.Tars(tmp_path / "plain.tar"), key=lambda sample: sample[1])
    assert plain == list(feedline.Tars(tmp_path / "sorted.tar"))


def test_joined_shards_with_a_label_and_global_headers(tmp_path, gnu_tar):
    root = write_files(tmp_path / "files", ["a", "b"])
    gnu_tar("-cf", tmp_path / "0.tar", "--label=set.v1", "-C", root, "a.cls", "a.jpg")
    gnu_tar("-cf", tmp_path / "1.tar", "--format=pax", "--pax-option=comment=hello", "-C", root, "b.jpg", "b.cls")
    gnu_tar("-Af", tmp_path / "0.tar", tmp_path / "1.tar")
    assert_alike([tmp_path / "0.tar"], 2, ["jpg", "cls"])


@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_sparse_members(tmp_path, gnu_tar, format):
    with open(tmp_path / "a.bin", "wb") as file:
        for number in range(1, 30):
            file.seek(number * 16384)
            file.write(bytes([number]))
    (tmp_path / "a.cls").write_text("3")
    options = f"--format={format}", "--sparse", "--hole-detection=raw"
    gnu_tar("-cf", tmp_path / "0.tar", *options, "-C", tmp_path, "a.bin", "a.cls")
    contents = (tmp_path / "a.bin").read_bytes()
    assert theirs([tmp_path / "0.tar"])[0]["bin"] == contents
    assert feedline.Tars(tmp_path, fields=("bin", "cls"))[0] == (contents, 3)


def test_links_are_skipped_as_webdataset_does_but_aloud(tmp_path, gnu_tar):
    root = write_files(tmp_path / "files", ["a"])
    os.link(root / "a.jpg", root / "b.jpg")
    os.symlink("a.cls", root / "b.cls")
    gnu_tar("-cf", tmp_path / "0.tar", "--sort=name", "-C", root, ".")
    with pytest.warns(feedline.FeedlineWarning, match=r"Skipped 2 .*0\.tar.*--dereference --hard-dereference"):
        assert_alike([tmp_path / "0.tar"], 1, ["jpg", "cls"])
    gnu_tar("-cf", tmp_path / "0.tar", "--sort=name", "--dereference", "--hard-dereference", "-C", root, ".")
    assert_alike([tmp_path / "0.tar"], 2, ["jpg", "cls"])


def test_real_photos(tmp_path, real_data):
    photos = sorted((real_data / "photos").glob("*/*"))[:12]
    with webdataset.TarWriter(str(tmp_path / "0.tar")) as writer:
        for number, photo in enumerate(photos):
            writer.write({"__key__": str(number), "jpg": photo.read_bytes(), "cls": number})
    transform = T.Compose([T.CenterCrop(64), T.PILToTensor()])
    images, _ = next(iter(feedline.Loader(feedline.Tars(tmp_path, transform), 12)))
    assert torch.equal(images, torch.stack([transform(each["jpg"]) for each in theirs([tmp_path / "0.tar"], "pil")]))


FOLDERS = st.sampled_from(["", "./", "/", "a.b/", "__x__/", "é" * 60 + "/"])
NAMES = st.tuples(FOLDERS, st.sampled_from(["a", "b", "__c"]), st.sampled_from(["", ".x", ".Y", ".x.z", ".d__"]))


@settings(max_examples=60)
@given(
    st.dictionaries(NAMES.map("".join), st.integers(0, 1600)), st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
)
def test_members_are_grouped_as_webdataset_groups_them(tmp_path_factory, sizes, format):
    members = {"first.x": b"", **{name: bytes([n]) * size for n, (name, size) in enumerate(sizes.items())}}
    path = write_tar(tmp_path_factory.mktemp("grouped") / "0.tar", members, format)
    expected = {}
    for part in theirs([path]):  # webdataset joins only neighbours.
        del part["__url__"]
        part.pop("__local_path__", None)
        expected.setdefault(part["__key__"], {}).update(part)
    keys = list(feedline.Tars(path, fields="__key__"))
    assert sorted(keys) == sorted(expected)
    for index, sample in enumerate(map(expected.get, keys)):
        assert feedline.Tars(path, fields={name: name for name in sample})[index] == sample


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_size_of_a_member_over_8_gb(tmp_path, format):
    member = tarfile.TarInfo("film.mp4")
    member.size = 2**33 + 5
    (tmp_path / "header").write_bytes(member.tobuf(format))
    with open(tmp_path / "header", "rb") as file:
        assert read_header(file.read)[:2] == ("film.mp4", 2**33 + 5)


def test_a_name_that_is_not_utf8(tmp_path):
    (tmp_path / "0.tar").write_bytes(tar_bytes({"caf\udce9.txt": "x"}, tarfile.GNU_FORMAT))
    assert_alike([tmp_path / "0.tar"], 1, ["txt"])
