"""What the samples of shards are, as people really write them: members apart, uneven members, masks and odd labels."""

import gzip
import io
import random
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from support.common import augment, picture, rows
from support.parquet import write_parquet
from support.shards import jpeg, photo_members, tar_bytes, write_tar
from support.storage_servers import FaultyServer
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedline import ConfigError, FeedlineWarning, Loader, Parquet, SampleError, Tars


def png(array):
    file = io.BytesIO()
    Image.fromarray(np.asarray(array)).save(file, "PNG")
    return file.getvalue()


def shard_of(folder, *samples):
    """Each sample is its extensions, with spaces between them."""
    contents = {"jpg": jpeg(0), "png": png(picture(1, 8, 8)), "webp": jpeg(2), "cls": 3, "json": "{}"}
    names = [f"{key}.{extension}" for key, sample in enumerate(samples) for extension in sample.split()]
    return write_tar(folder / "0.tar", [(name, contents.get(name.rpartition(".")[2], "text")) for name in names])


def shuffled(members):
    return random.Random(0).sample(members, len(members))


# Members that lie apart


def test_members_apart_give_the_batches_of_neighbours(tmp_path):
    members = photo_members(range(70), (96, 96))
    crop = v2.Compose([v2.CenterCrop(8), v2.PILToTensor()])
    apart, together = (
        Tars(write_tar(tmp_path / f"{n}.tar", m), crop) for n, m in enumerate([shuffled(members), members])
    )
    assert apart.targets.tolist() == [int(name[:6]) for name, _ in shuffled(members) if name.endswith("jpg")]
    assert sorted(rows(next(iter(Loader(apart, 70))))) == sorted(rows(next(iter(Loader(together, 70)))))


def test_a_key_that_is_used_again_is_another_sample(tmp_path):
    members = [("a.txt", "one"), ("a.cls", 1), ("b.cls", 2), ("b.txt", "two"), ("a.cls", 3), ("a.txt", "three")]
    assert list(Tars(write_tar(tmp_path / "0.tar", members), fields=("txt", "cls"))) == [
        ("one", 1),
        ("two", 2),
        ("three", 3),
    ]


@pytest.mark.parametrize("fields", [None, {"key": "__key__", "label": "cls", "image": "jpg"}], ids=["pair", "dict"])
def test_remote_members_apart_are_fetched_in_few_reads(tmp_path, fields):
    contents = tar_bytes(shuffled(photo_members(range(600), (64, 64))))
    (tmp_path / "0.tar").write_bytes(contents)
    options = {"batch_size": 50, "shuffle": "blocks", "num_workers": 1}
    with FaultyServer({"bucket/0.tar": contents}) as server:
        remote = Tars("s3://bucket/0.tar", augment(8), fields=fields, storage_options=server.options())
        requests, sent = len(server.seen), server.bytes_sent(".tar")
        with Loader(remote, **options) as loader:
            batches = list(loader)
        assert len(server.seen) - requests < 30
        assert server.bytes_sent(".tar") - sent < 2.1 * len(contents)  # The next epoch may have begun.
    with Loader(Tars(tmp_path, augment(8), fields=fields), **options) as loader:
        for own, local in zip(batches, loader, strict=True):
            assert not fields or own.pop("key") == local.pop("key")
            assert rows(own) == rows(local)


# Default fields


@pytest.mark.parametrize(
    ("samples", "keys"),
    [
        (["png txt", "jpg txt", "txt webp"], ["jpg", "txt"]),
        (["rgb.jpg mask.png", "mask.png rgb.jpg"], ["rgb.jpg", "mask.png"]),
        (["jpg cls json", "png cls"], None),
        (["png jpg cls"] * 2, None),
    ],
)
def test_even_samples_get_their_fields_without_a_word(tmp_path, samples, keys):
    for sample in Tars(shard_of(tmp_path, *samples)):
        assert list(sample) == ["__key__", *keys] if keys else sample[1] == 3


@pytest.mark.parametrize(
    ("samples", "keys", "message"),
    [
        (["jpg", "jpg txt", "jpg txt"], ["jpg", "txt"], "is an error.*1 with 'jpg'"),
        (["md", "jpg txt", "jpg txt"], ["jpg", "txt"], "is an error.*1 with 'md'"),
        (["jpg json txt", "jpg txt", "jpg txt"], ["jpg", "txt"], "Most samples lack 'json'"),
        (["jpg cls txt", "jpg txt", "jpg txt"], ["jpg", "txt"], "Most samples lack 'cls'"),
        (["jpg png", "jpg", "jpg"], ["jpg"], "'png' of a sample that has another image"),
        (["png", "jpg png", "jpg png"], ["jpg", "png"], "is an error.*1 with 'png'"),
        (["depth.png rgb.png"], ["depth.png", "rgb.png"], "main image is depth.png.*'rgb.png'"),
        (["rgb.jpg png"], ["png", "rgb.jpg"], "main image is png.*'rgb.jpg'"),
        (["webp png"], ["webp", "png"], "main image is webp.*'png'"),
    ],
)
def test_uneven_samples_get_the_usual_fields_and_one_warning(tmp_path, samples, keys, message):
    with pytest.warns(FeedlineWarning, match=f"{message}.*fields=") as said:
        dataset = Tars(shard_of(tmp_path, *samples))
    assert (len(said), list(dataset[-1])) == (1, ["__key__", *keys])
    assert len(Tars(tmp_path, fields=keys)[-1]) == len(keys)


def test_all_shards_decide_and_not_the_first(tmp_path):
    paths = [shard_of(tmp_path / "a", "jpg"), shard_of(tmp_path / "b", "jpg cls", "jpg cls")]
    with pytest.warns(FeedlineWarning, match="1 with 'jpg'"):
        assert Tars(paths)[2][1] == 3
    with pytest.raises(ConfigError, match=r"different members: 1 with 'jpg', 'txt'; 1 with 'jpg', 'json'.*fields="):
        Tars(shard_of(tmp_path, "jpg txt", "jpg json"))


def test_a_mask_never_stands_in_for_a_missing_photo(tmp_path):
    with pytest.warns(FeedlineWarning), pytest.raises(SampleError, match="has no jpg member"):
        Tars(shard_of(tmp_path, "png cls", "jpg png cls", "jpg png cls"))[0]


# Masks and boxes


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_sample_transform_moves_masks_and_boxes_with_the_image(tmp_path, dtype):
    left = np.zeros((16, 16), "u1")
    left[:, :4] = 1
    sample = {"png": png(255 * left), "mask.png": png(left.astype(dtype)), "json": "[[0, 0, 4, 16]]"}
    path = write_tar(tmp_path / "0.tar", [(f"{n}.{end}", data) for n in range(16) for end, data in sample.items()])

    def with_boxes(sample):
        return sample | {"json": tv_tensors.BoundingBoxes(sample["json"], format="XYXY", canvas_size=(16, 16))}

    dataset = Tars(path, sample_transform=v2.Compose([with_boxes, v2.RandomHorizontalFlip(), v2.ToImage()]))
    batch, again = (next(iter(Loader(dataset, 16, num_workers=workers))) for workers in (0, 1))
    assert torch.equal(batch["png"][:, 0] > 0, batch["mask.png"] > 0)
    assert torch.equal(batch["json"][:, 0, 0] == 0, batch["mask.png"][:, 0, 0] > 0)
    assert set(batch["json"][:, 0, 0].tolist()) == {0, 12}
    assert torch.equal(batch["png"], again["png"])
    assert isinstance(dataset[0]["mask.png"], tv_tensors.Mask)


def test_a_sample_transform_follows_a_native_transform(tmp_path):
    dataset = Tars(shard_of(tmp_path, "jpg cls"), augment(8), sample_transform=lambda pair: (pair[0], pair[1] + 1))
    assert next(iter(Loader(dataset, 1, num_workers=0)))[1].tolist() == [4]


def test_random_geometry_that_leaves_a_mask_behind_is_warned_of(tmp_path):
    path, flip = shard_of(tmp_path, "jpg mask.png boxes.json txt"), v2.RandomApply([v2.RandomHorizontalFlip()])
    for fields in None, ("jpg", "boxes.json"):
        with pytest.warns(FeedlineWarning, match="RandomHorizontalFlip.*no longer fit.*sample_transform="):
            Tars(path, flip, fields=fields)
    Tars(path, flip, fields=("jpg", "txt"))
    Tars(path, v2.ColorJitter(0.1), fields=("jpg", "mask.png"), sample_transform=flip)


def test_a_sample_transform_that_cannot_move_a_field_is_warned_of(tmp_path):
    path, flip = shard_of(tmp_path, "jpg mask.npy boxes.json mask.png"), v2.RandomHorizontalFlip()
    for name in "mask.npy", "boxes.json":
        with pytest.warns(FeedlineWarning, match=f"RandomHorizontalFlip in sample_transform=.*{name}.*tv_tensors"):
            Tars(path, fields=("jpg", name), sample_transform=v2.Compose([v2.ToImage(), flip]))
    Tars(path, fields=("jpg", "mask.png"), sample_transform=flip)
    Tars(path, fields=("jpg", "mask.npy"), sample_transform=flip, decode={"mask.npy": tv_tensors.Mask})
    for wrap in dict, v2.Lambda(dict):
        Tars(path, sample_transform=v2.Compose([wrap, flip]))
    table = write_parquet(tmp_path / "a.parquet", {"image": [jpeg(0)], "bbox": [[0, 0, 4, 4]]})
    with pytest.warns(FeedlineWarning, match="RandomHorizontalFlip in sample_transform=.*bbox"):
        Parquet(table, sample_transform=flip)


@pytest.mark.parametrize(
    "forms", [("images/{}.jpg", "masks/{}.png"), ("{}.jpg", "{}_mask.png"), ("{}.png", "{}_GT.png")], ids=str
)
def test_masks_that_become_samples_of_their_own_are_warned_of(tmp_path, forms):
    alternating = [form.format(number) for number in range(64) for form in forms]
    for number, names in enumerate([alternating, alternating[::2] + alternating[1::2]]):
        path = write_tar(tmp_path / f"{number}.tar", dict.fromkeys(names, b"x"))
        with pytest.warns(FeedlineWarning, match=f"{forms[1].format('[0-9]+')}' seem to be masks.*1.mask.png"):
            Tars(path)
        assert len(Tars(path, fields="jpg;png")) == 128


@pytest.mark.parametrize("folders", [["with_mask", "without_mask"], ["ski_mask", *"abcdefg"], ["segway", "cat"]])
def test_photos_of_masks_are_no_masks(tmp_path, folders):
    names = [f"{folder}/{number}.jpg" for folder in folders for number in range(8)]
    assert len(Tars(write_tar(tmp_path / "0.tar", dict.fromkeys(names, b"x")))) == len(names)


def test_names_with_dots_of_their_own_get_a_remedy(tmp_path):
    with pytest.raises(ConfigError, match="need other names, such as cat_1"):
        Tars(write_tar(tmp_path / "0.tar", {f"{name}.{at}.jpg": b"x" for at, name in enumerate(["cat", "dog", "eel"])}))


# Values


def test_labels_that_are_not_whole_numbers_have_a_way_out(tmp_path):
    def with_label(label):
        return write_tar(tmp_path / f"{len(label)}.tar", {"a.jpg": jpeg(0), "a.cls": label})

    assert Tars(with_label("\ufeff3.0\r\n")).targets.tolist() == [3]
    for label, decoder, expected in (
        ("0.25", float, [0.25]),
        ("1 4", lambda text: np.array(text.split(), int), [[1, 4]]),
    ):
        with pytest.raises(SampleError, match=r"a\.cls in .*not a whole number.*decode=\{'cls': float\}"):
            list(Loader(Tars(with_label(label), augment()), 1))
        dataset = Tars(with_label(label), augment(), decode={"cls": decoder})
        assert next(iter(Loader(dataset, 1, num_workers=0)))[1].tolist() == expected
        assert not hasattr(dataset, "targets")
    for decode in {"txt": str}, {"cls": "float"}, float:
        with pytest.raises(ConfigError, match="decode"):
            Tars(with_label("1"), decode=decode)


def test_text_loses_its_byte_order_mark_and_a_legacy_encoding_has_a_way_out(tmp_path):
    path = write_tar(tmp_path / "0.tar", {"a.txt": "\ufeffcafé", "b.txt": "café".encode("latin-1")})
    assert Tars(path)[0]["txt"] == Tars(path, decode={"txt": lambda data: data.decode("latin-1")})[1]["txt"] == "café"
    with pytest.raises(SampleError, match=r"b\.txt in .*decode=\{'txt'"):
        Tars(path)[1]


def test_photos_that_are_not_opened_for_their_ending_are_warned_of(tmp_path):
    path = write_tar(tmp_path / "0.tar", {"a.jfif": jpeg(0), "a.cls": 1})
    with pytest.warns(FeedlineWarning, match="'jfif' are not opened as images.*decode="):
        assert Tars(path)[0]["jfif"] == jpeg(0)
    opened = Tars(path, fields=("jfif", "cls"), decode={"jfif": lambda data: Image.open(io.BytesIO(data))})
    assert opened[0][0].format == "JPEG"
    assert Tars(write_tar(tmp_path / "1.tar", {"a.jpg": jpeg(0), "a.heic": "original", "a.cls": 3}))[0][1] == 3


def test_other_formats_are_called_by_their_names(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("0.jpg", jpeg(0))
    for name, contents, message in [
        ("b.tar", (tmp_path / "a.zip").read_bytes(), "a zip archive; unpack"),
        ("c.tar", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("d.tar", b"<!DOCTYPE html>" * 99, "a web page"),
        ("f.jsonl", b'{"text": "a"}\n' * 99, "text; leave it out"),
        ("g.jpg", jpeg(0), "an image; .*ImageFolder"),
        ("e.tfrecord-00000-of-00008", bytes(range(256)) * 4, "a TFRecord file"),
    ]:
        (tmp_path / name).write_bytes(contents)
        with pytest.raises(ConfigError, match=f"{name} is not a tar but.*{message}"):
            Tars(tmp_path / name)
    (tmp_path / "set").mkdir()
    (tmp_path / "set/0.tar.gz").write_bytes(gzip.compress(tar_bytes({})))
    with pytest.raises(ConfigError, match=r"0\.tar\.gz' is a compressed file; unpack"):
        Tars(tmp_path / "set")


@pytest.mark.parametrize(("members", "main"), [("webp png", "webp"), ("png webp", "png"), ("webp png cls", "png")])
def test_of_two_equally_likely_images_the_main_one_is_the_releases(tmp_path, members, main):
    with pytest.warns(FeedlineWarning, match=f"The main image is {main}"):
        shards = Tars(shard_of(tmp_path, members, members), lambda image: "transformed")
    assert shards[0][0 if "cls" in members else main] == "transformed"


def test_a_pattern_that_joins_training_and_held_out_shards_is_warned_of(tmp_path):
    for split in "train", "val":
        (tmp_path / f"{split}-000.tar").write_bytes(tar_bytes(photo_members(range(2))))
    with pytest.warns(FeedlineWarning, match=r"train-000\.tar and val-000\.tar are read as one dataset"):
        assert len(Tars(tmp_path / "*.tar")) == 4
    assert len(Tars(tmp_path / "train-*.tar")) == 2
