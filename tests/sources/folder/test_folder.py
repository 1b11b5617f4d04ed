import multiprocessing
import os
import pickle
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image, ImageOps
from support.common import augment, picture, rows, write_folder
from support.folders import touch
from torch.utils import data
from torchvision import transforms as T

import feedline
from feedline import ImageFolder, Loader

SMALL = T.Compose([T.CenterCrop(8), T.PILToTensor()])


def epoch(dataset, **options):
    return [rows(batch) for batch in Loader(dataset, 8, True, **options)]


def labels(loader):
    return torch.cat([batch[1] for batch in loader]).tolist()


@pytest.mark.parametrize("spelling", [str, Path, lambda root: f"{root}/", lambda root: os.path.relpath(root)])
def test_samples_and_labels_equal_torchvisions(tmp_path, spelling):
    touch(tmp_path, "10/a.jpg", "2/b.JPEG", "2/a.png", "2/notes.txt", "B/z.jpg", "B/x/a.jpg", "B/x-y/a.jpg", "top.jpg")
    touch(tmp_path, "B/x/deep/a.webp", "a b/é.jpg", "a b/Z.bmp", os.fsdecode(b"a b/\xff.jpg"), "é/a.tif")
    (tmp_path / "link").symlink_to(tmp_path / "B")
    ours, theirs = ImageFolder(spelling(tmp_path)), torchvision.datasets.ImageFolder(spelling(tmp_path))
    assert (ours.classes, ours.class_to_idx, ours.targets) == (theirs.classes, theirs.class_to_idx, theirs.targets)
    assert ours.samples == ours.imgs == theirs.samples
    assert (ours.samples[-1], ours.samples[1:4]) == (theirs.samples[-1], theirs.samples[1:4])
    assert Loader(ours, 1).state_dict() == Loader(theirs, 1).state_dict()


def test_hidden_entries_and_link_loops_are_skipped_and_a_shift_from_torchvision_is_reported(tmp_path):
    touch(tmp_path, ".ipynb_checkpoints/a.jpg", "a/1.jpg", "a/._1.jpg", "a/.cache/2.jpg", "c/3.jpg")
    (tmp_path / "b").mkdir()
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "a/self").symlink_to(tmp_path / "a/self")
    with pytest.warns(feedline.FeedlineWarning, match=r"\.ipynb_checkpoints.*labels differ"):
        source = ImageFolder(tmp_path)
    assert list(source.samples) == [(f"{tmp_path}/a/1.jpg", 0), (f"{tmp_path}/c/3.jpg", 2)]


def test_all_that_is_skipped_is_reported_the_same_on_a_warm_start(tmp_path):
    touch(tmp_path, "A/1.JPG", "A/Thumbs.db", "A/.DS_Store", "A/.git/HEAD", "__MACOSX/A/notes", "top.jpg", "B/\x1b[2J")
    (tmp_path / "A/gone").symlink_to("nowhere")
    for _ in range(2):
        source = ImageFolder(tmp_path, SMALL, classes=["A", "B"])
        assert dict(source._skipped) == {
            "__MACOSX": "hidden folder",
            "A/.git": "hidden folder",
            "A/.DS_Store": "hidden file",
            "A/Thumbs.db": "no image ending",
            "A/gone": "broken link",
            "B/\x1b[2J": "no image ending",
            "B": "class folder without images",
            "top.jpg": "outside the class folders",
        }
    explanation = Loader(source, 1).explain()
    assert "'A/Thumbs.db', 'B/\\x1b[2J' (no image ending)" in explanation


@pytest.mark.parametrize(
    ("extra", "link_to", "message"),
    [
        (".ipynb_checkpoints/x.jpg", None, "labels differ"),
        ("__MACOSX/a/._1.jpg", None, "labels differ"),
        ("lost+found/x.jpg", None, "labels differ"),
        ("a/._1.jpg", None, r"hidden images \('a/._1.jpg'\)"),
        ("a/.ipynb_checkpoints/1-checkpoint.jpg", None, "hidden images"),
        ("a/@eaDir/1.jpg/SYNOFILE_THUMB_M.jpg", None, "hidden images"),
        ("a/self", ".", "links back"),
        ("a/root", "..", "links back"),
        ("a/splits", "../..", "links back"),
    ],
)
def test_any_difference_from_torchvision_is_warned_of(tmp_path, extra, link_to, message):
    root = touch(tmp_path, "train/a/1.jpg", "train/z/2.jpg", "val/a/3.jpg") / "train"
    clean = ImageFolder(root).samples
    (root / extra).symlink_to(link_to) if link_to else touch(root, extra)
    assert torchvision.datasets.ImageFolder(root).samples != list(clean)
    for _ in range(2):
        with pytest.warns(feedline.FeedlineWarning, match=message):
            assert ImageFolder(root).samples == clean


def test_an_empty_class_keeps_its_label_and_a_lost_one_is_warned_of(tmp_path):
    touch(tmp_path, "a/1.jpg", "c/2.jpg")
    (tmp_path / "b").mkdir()
    with pytest.warns(feedline.FeedlineWarning, match="'b' have no images"):
        assert ImageFolder(tmp_path).targets == [0, 2]
    (tmp_path / "b").rmdir()
    (tmp_path / "b").symlink_to("unmounted")
    with pytest.warns(feedline.FeedlineWarning, match="'b' lead nowhere"):
        assert ImageFolder(tmp_path).targets == [0, 1]


def test_a_read_only_tree_is_read_and_a_forbidden_folder_is_named(monkeypatch):
    def as_an_ordinary_user():
        if os.getuid() == 0:
            os.setuid(65534)
        assert ImageFolder(f"{top}/open").targets == [0, 1]
        with pytest.raises(feedline.ConfigError, match=r"closed/a/x': Permission denied"):
            ImageFolder(f"{top}/closed")

    with tempfile.TemporaryDirectory() as top:  # Only its owner may enter tmp_path.
        touch(top, "open/a/1.jpg", "open/b/1.jpg", "closed/a/1.jpg", "closed/a/x/2.jpg")
        monkeypatch.setenv("FEEDLINE_CACHE", f"{top}/cache")
        for path in Path(top), *Path(top).rglob("*"):
            path.chmod(0 if path.name == "x" else 0o555)
        process = multiprocessing.get_context("fork").Process(target=as_an_ordinary_user)
        process.start()
        process.join()
    assert process.exitcode == 0


def test_numbered_folders_are_in_the_order_of_text_unless_classes_say_otherwise(tmp_path):
    touch(tmp_path, "0/a.jpg", "1/a.jpg", "2/a.jpg", "10/a.jpg")
    assert ImageFolder(tmp_path).class_to_idx == {"0": 0, "1": 1, "10": 2, "2": 3}
    assert ImageFolder(tmp_path, classes=range(11)).targets == [0, 1, 10, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"classes": each}, "does not give each class one label") for each in ("ab", {"a"}, 10, Path("classes.txt"))),
        ({"classes": ["a", "b", "a"]}, "'a' more than once"),
        ({"classes": [["a"]]}, "not a name"),
        ({"classes": {0: "a"}}, "not the other way round"),
        ({"classes": {"a": "0"}}, "pass a whole number"),
        ({"exif": "no"}, "neither True nor False"),
        ({"root": None}, "not a path"),
    ],
)
def test_bad_arguments_are_refused(folder, options, message):
    with pytest.raises(feedline.ConfigError, match=message):
        ImageFolder(**{"root": folder, **options})


@pytest.mark.parametrize("exif", [False, True])
def test_exif_decides_whether_an_image_is_turned(tmp_path, exif):
    path, tags = touch(tmp_path, "a/1.jpg") / "a/1.jpg", Image.Exif()
    tags[0x0112] = 6
    picture(0, 24, 16).save(path, exif=tags)
    expected = T.PILToTensor()(ImageOps.exif_transpose(Image.open(path)) if exif else Image.open(path))
    source = ImageFolder(tmp_path, T.PILToTensor(), exif=exif)
    assert torch.equal(source[0][0], expected)
    assert torch.equal(next(iter(Loader(source, 1)))[0][0], expected)


def test_classes_keep_labels_in_a_split_that_lacks_one(tmp_path):
    touch(tmp_path, "b/1.jpg", "c/1.jpg")
    assert ImageFolder(tmp_path, classes=["a", "b", "c"]).targets == [1, 2]
    assert ImageFolder(tmp_path, classes={"b": 7, "c": 3}).targets == [7, 3]
    with pytest.raises(feedline.ConfigError, match="classes= lacks: 'c'"):
        ImageFolder(tmp_path, classes=["a", "b"])


def test_a_missing_or_flat_folder_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        ImageFolder(tmp_path / "absent")
    assert isinstance(caught.value, feedline.FeedlineError)
    with pytest.raises(feedline.ConfigError, match="<root>/<class>/<image>"):
        ImageFolder(touch(tmp_path, "a.jpg"))


def test_the_file_list_is_packed(tmp_path):
    touch(tmp_path, *(f"n{number % 10}/image_{number:06}.jpg" for number in range(5000)))
    tracemalloc.start()
    source = ImageFolder(tmp_path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held / len(source) < 50
    assert pickle.loads(pickle.dumps(source)).samples == source.samples


def test_torchvisions_folder_takes_the_native_path_and_gives_the_same_batches(folder):
    theirs = torchvision.datasets.ImageFolder(folder, augment())
    assert epoch(theirs) == epoch(ImageFolder(folder, augment()))
    assert "Not native" not in Loader(theirs, 4).explain()


@pytest.mark.parametrize("kind", [ImageFolder, torchvision.datasets.ImageFolder])
def test_a_subclass_with_its_own_getitem_is_obeyed(folder, kind):
    class Negated(kind):
        def __getitem__(self, index):
            return -super().__getitem__(index)[1]

    with pytest.warns(feedline.FeedlineWarning, match="Negated overrides"):
        assert next(iter(Loader(Negated(folder), 3))).tolist() == [0, -1, -2]


def test_a_loader_function_and_a_target_transform_are_obeyed(folder):
    with pytest.warns(feedline.FeedlineWarning, match="loader of its own"):
        assert next(iter(Loader(torchvision.datasets.ImageFolder(folder, loader=len), 1)))[0] > 0
    with pytest.warns(feedline.FeedlineWarning, match="target_transform"):
        assert labels(Loader(ImageFolder(folder, SMALL, lambda label: label + 100), 8)) == list(range(100, 129))


def test_samples_edited_between_epochs_apply_from_the_first_batch(folder):
    theirs, ours = torchvision.datasets.ImageFolder(folder, SMALL), ImageFolder(folder, SMALL)
    loaders = Loader(theirs, 8), Loader(ours, 8)
    assert [labels(loader)[0] for loader in loaders] == [0, 0]
    theirs.samples[0] = (theirs.samples[0][0], 77)
    ours.samples = theirs.samples
    assert [labels(loader)[0] for loader in loaders] == [77, 77]
    assert ours.targets[0] == 77


def test_a_subset_reads_the_samples_that_it_names(folder):
    source = ImageFolder(folder, SMALL)
    subset = data.Subset(data.ConcatDataset([source, source]), torch.tensor([30, -1, 4, 4]))
    assert rows(next(iter(Loader(subset, 4)))) == rows(next(iter(data.DataLoader(subset, 4))))
    assert "Not native" not in Loader(subset, 4).explain()
    with pytest.raises(feedline.ConfigError, match="index 29 and its dataset has 29"):
        list(Loader(data.Subset(source, [29]), 4))


def test_a_state_survives_a_move_but_not_a_change_of_the_data(folder, tmp_path):
    state = Loader(ImageFolder(folder), 4).state_dict()
    moved = shutil.copytree(folder, tmp_path / "moved")
    Loader(ImageFolder(moved), 4).load_state_dict(state)
    (moved / "003/image.jpg").rename(moved / "003/other.jpg")
    with pytest.raises(feedline.StateError, match="source was 'files:"):
        Loader(ImageFolder(moved), 4).load_state_dict(state)


def test_a_state_from_another_split_of_the_same_size_is_refused(folder):
    first, second = (Loader(data.Subset(ImageFolder(folder), chosen), 1) for chosen in ([1, 2], [1, 3]))
    with pytest.raises(feedline.StateError, match="source was 'subset:"):
        second.load_state_dict(first.state_dict())


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4]),
    "cannot identify": lambda path: path.write_text("not a picture"),
    "No such file": lambda path: path.unlink(),
}


@pytest.mark.filterwarnings("ignore:.*which is slower")
@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("transform", [SMALL, T.Compose([T.Grayscale(), SMALL])], ids=["native", "own code"])
def test_an_unreadable_image_is_named_at_the_step_that_needs_it(tmp_path, cause, workers, transform):
    loader = Loader(ImageFolder(write_folder(tmp_path, 8), transform), 2, num_workers=workers)
    DAMAGE[cause](tmp_path / "005/image.jpg")
    batches = iter(loader)
    assert labels([next(batches), next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(feedline.SampleError, match=rf"005/image\.jpg.*{cause}"):
        next(batches)
    assert loader.state_dict()["position"] == 4
    assert labels(batches) == [6, 7]


def test_nothing_is_written_to_the_data_folder_and_the_index_changes_no_pixel(tmp_path, cache):
    for number in range(6):
        (tmp_path / str(number)).mkdir()
        picture(number, 400, 300).save(tmp_path / f"{number}/a.jpg", quality=95)
    snapshot = lambda: {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}  # noqa: E731
    before = snapshot()
    loader = Loader(ImageFolder(tmp_path, augment()), 4, True)
    first = [rows(batch) for batch in loader]
    assert any(path.is_file() for path in cache.rglob("*"))
    loader.set_epoch(0)
    assert [rows(batch) for batch in loader] == first
    assert snapshot() == before
