"""Trees and images that are probably not what was meant get one warning, and ordinary ones get none."""

import unicodedata

import numpy as np
import pytest
from PIL import Image
from support.folders import touch
from torchvision import transforms as T

from feedline import ConfigError, FeedlineWarning, ImageFolder, Loader, SampleError
from feedline.lightning import ImageNetDataModule

ON_MACOS = unicodedata.normalize("NFD", "café")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("set/a/0.jpg set/b/0.jpg", "only class is 'set'.*name 'set' as the root"),
        ("images/0.jpg val_annotations.txt", "only class is 'images'.*labels=FILE"),
        ("faces/0.jpg labels.csv", "only class is 'faces'"),
        ("train2017/0.jpg val2017/0.jpg", "look like splits"),
        ("seg_pred/0.jpg seg_test/a/0.jpg seg_train/a/0.jpg", "'seg_test', 'seg_train' look like splits"),
        ("images/0.jpg masks/0.png", "look like kinds of file"),
        (f"café/0.jpg {ON_MACOS}/0.jpg", "accents stored differently"),
    ],
)
def test_unlikely_classes_are_warned_of_unless_they_are_given(tmp_path, files, message):
    with pytest.warns(FeedlineWarning, match=message) as said:
        source = ImageFolder(touch(tmp_path, *files.split()))
    assert len(said) == 1
    assert ImageFolder(tmp_path, classes=source.classes).targets == source.targets


@pytest.mark.parametrize("files", ["faces/0.jpg", "bus/0.jpg train/0.jpg", "a/0.jpg a/0.HEIC a/notes.txt logo.gif"])
def test_ordinary_trees_get_no_warning(tmp_path, files):
    assert len(ImageFolder(touch(tmp_path, *files.split()))) == files.count(".jpg")


def test_photos_with_other_endings_are_warned_of_until_labels_name_them(tmp_path):
    touch(tmp_path, "a/0.jpg", "a/1.jfif", "a/2.HEIC")
    for labels in None, {"0": "x"}:
        with pytest.warns(FeedlineWarning, match=r"'a/1\.jfif', 'a/2\.HEIC'"):
            ImageFolder(tmp_path, labels=labels)
    assert len(ImageFolder(tmp_path, labels={"0": "x", "1": "x", "a/2.HEIC": "y"})) == 3


def test_an_accent_matches_however_it_is_stored(tmp_path):
    touch(tmp_path, "train/café/0.jpg", "train/tea/0.jpg", f"val/{ON_MACOS}/0.jpg")
    assert ImageFolder(tmp_path / "val", classes=["tea", "café"]).targets == [1]
    assert ImageFolder(tmp_path / "train", classes=["tea", ON_MACOS]).targets == [1, 0]
    assert ImageNetDataModule(tmp_path).dataset_val.targets == [0]


@pytest.mark.parametrize(
    ("value", "warns"), [(np.uint16(4000), True), (np.int32(99), True), (np.uint16(9000), False), (np.uint16(0), False)]
)
def test_deep_images_that_come_out_black_are_warned_of_once(tmp_path, recwarn, value, warns):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(np.full((8, 8), value)).save(tmp_path / name / "0.tif")
    with Loader(ImageFolder(tmp_path, T.PILToTensor()), 1) as loader:
        assert len([*loader, *loader]) == 4
    assert sum("comes out black" in str(each.message) for each in recwarn) == warns


def test_other_formats_are_called_by_their_names(tmp_path):
    touch(tmp_path, "set/cats.zip", "photos/a/0.jpg")
    for root in "set", "set/cats.zip":
        with pytest.raises(ConfigError, match="a zip archive; unpack"):
            ImageFolder(tmp_path / root)
    with pytest.raises(ConfigError, match=r"is a URL.*feedline\.Tars"):
        ImageFolder("s3://bucket/train")
    for contents, name in (b"\0\0\0\x18ftypheic", "HEIF image"), (b"<!DOCTYPE html>", "web page"):
        (tmp_path / "photos/a/0.jpg").write_bytes(contents)
        with pytest.raises(SampleError, match=f"but a {name}"):
            ImageFolder(tmp_path / "photos")[0]


@pytest.mark.parametrize(
    ("header", "row", "doubt"),
    [
        ("file,label,true_label", "p{n}.jpg,{third},{half}", "'true_label' also looks like labels"),
        ("file,label,class_name", "p{n}.jpg,{half},{split}", None),
        ("file,kfold", "p{n}.jpg,{third}", "does not suggest classes"),
        ("", "p{n}.jpg {split}", "look like splits"),
        ("", "{n} p{n}.jpg", "only counts the rows"),
        ("", "{third} p{n}.jpg", None),
    ],
)
def test_a_column_that_may_hold_no_labels_is_warned_of(tmp_path, recwarn, header, row, doubt):
    touch(tmp_path, *(f"set/p{n}.jpg" for n in range(6)))
    rows = (row.format(n=n, half=n % 2, third=n % 3, split=("train", "test")[n % 2]) for n in range(6))
    (tmp_path / "labels.txt").write_text("\n".join([header, *rows]))
    ImageFolder(tmp_path / "set", labels=tmp_path / "labels.txt")
    assert [doubt in str(each.message) for each in recwarn] == [True] * bool(doubt)
