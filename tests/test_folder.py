import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import pytest
import torch
import torchvision
from support import augment, picture, rows, write_folder
from torch.utils import data
from torchvision import transforms as T

import feedline
from feedline import ImageFolder, Loader

SMALL = T.Compose([T.CenterCrop(8), T.PILToTensor()])


def touch(root, *names):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).touch()
    return root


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
