"""Tests what surrounds the operations: files, counts, the seek index, patches, threads, forks and trials."""

import io
import multiprocessing
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageEnhance, ImageFile, ImageOps
from PIL.Image import open as open_by_name
from support.common import augment, write_folder
from support.lazy import assert_identical, encoded, exif_bytes, is_lazy, opened
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as T
from torchvision.transforms import functional as F
from torchvision.transforms import v2

import feedline
from feedline import _native
from feedline.image.lazy import FAST, LazyImages, operations, patches, trials, why_off
from feedline.image.lazy.images import seek_namespace
from feedline.image.seek_cache import SeekStore


def view(image):
    return image.convert("RGB").crop((5, 7, 60, 50)).resize((31, 29))


def patchable():
    owners = (Image.Image, ImageFile.ImageFile, ImageEnhance.Color, T.Compose, v2.Compose)
    # Python may add a class's empty annotations, or the names of its slots, at any time.
    attributes = [{name: value for name, value in vars(owner).items() if name[:2] != "__"} for owner in owners]
    functions = [Image.blend, Image.fromarray, ImageEnhance.Color.__init__, T.Compose.__call__, F.to_tensor.__code__]
    return attributes, functions


@pytest.fixture
def lazy():
    return LazyImages(None)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "image.jpg").write_bytes(encoded())
    return tmp_path / "image.jpg"


def test_a_file_may_be_closed_and_deleted_before_its_pixels_are_needed(lazy, path):
    with lazy.reading():
        with path.open("rb") as file:
            from_file = open_by_name(file).convert("RGB")
            assert not file.closed
        from_path = Image.open(path)
        file = from_path.fp
        from_path.load()
        assert file.closed
        path.unlink()
        views = view(from_file), view(from_path)
        assert all(map(is_lazy, views))
    assert views == (view(opened()),) * 2
    assert (from_path.format, from_path.filename) == ("JPEG", str(path))
    assert lazy.take_counts() == {FAST: 2}
    assert not lazy.take_counts()


def test_a_file_that_was_closed_too_early_raises_as_in_pillow(lazy, path):
    with lazy.reading():
        with path.open("rb") as file:
            image = Image.open(file)
        with pytest.raises(ValueError, match="closed file"):
            image.convert("RGB")


def test_a_truncated_file_opens_and_raises_at_the_first_call_that_loads(lazy):
    with lazy.reading():
        image = opened(encoded()[:-500])
        with pytest.raises(OSError, match="image file is truncated"):
            image.convert("RGB")


def test_what_the_datasets_library_does_stays_lazy(lazy):
    with lazy.reading():
        image = opened(encoded(exif=exif_bytes(1)))
        image.load()
        assert image.getexif()[274] == 1
        assert is_lazy(ImageOps.exif_transpose(image))
        assert is_lazy(image)


@pytest.mark.parametrize(
    ("data", "use", "reason"),
    [
        (encoded("PNG"), view, "the format is PNG"),
        (encoded(progressive=True), view, "the JPEG is progressive"),
        (encoded(mode="CMYK"), view, "the JPEG is in CMYK"),
        (encoded(size=(9, 9)), view, operations.TINY),
        (
            encoded(),
            lambda image: image.thumbnail((40, 40)),
            "draft(), thumbnail() or other code changed how the JPEG is decoded",
        ),
        (encoded(), lambda image: image.load()[0, 0], "the code uses what load() returns"),
    ],
    ids=range(6),
)
def test_each_fallback_is_counted_once_with_its_reason(lazy, data, use, reason):
    for _ in range(2):
        with lazy.reading():
            use(opened(data))
    assert lazy.take_counts() == {reason: 2}


def test_other_formats_and_arrays_get_the_native_rest(lazy):
    with lazy.reading():
        assert is_lazy(opened(encoded("PNG")).convert("RGB").resize((30, 20)))
        assert is_lazy(Image.new("RGB", (90, 90)).resize((30, 20)))


def test_tiny_images_and_data_without_images_are_left_alone(lazy):
    stock = patchable()
    for number in range(100):
        with lazy.reading():
            augment()(Image.new("RGB", (32, 32)))
            assert Image.Image.resize is stock[0][0]["resize"]
            assert (patchable() == stock) == (number > 64 and number != 96)
    for _ in range(32):
        with lazy.reading():
            image = opened().convert("RGB")
            was_lazy = is_lazy(image)
    assert was_lazy


def test_jpegs_that_pillow_always_needs_whole_are_soon_left_to_it_and_later_taken_again(lazy):
    with lazy.reading():
        for _ in range(30):
            opened().getpixel((0, 0))
        assert lazy.take_counts() == {FAST: 8, "the code needs all pixels of the JPEG in Pillow": 22}
        for _ in range(30):
            view(opened()).tobytes()
        assert lazy.take_counts()[FAST] == 28


@pytest.fixture
def decodes(monkeypatch):
    """The edits of each native decode."""
    calls, real = [], _native.Jpeg
    why_off()

    class Spy:
        def __init__(self, *arguments):
            self.jpeg = real(*arguments)
            self.shape = self.jpeg.shape

        def edit(self, edits):
            calls.append([edit[0] for edit in edits])
            return self.jpeg.edit(edits)

    monkeypatch.setattr(_native, "Jpeg", Spy)
    return calls


def test_one_view_is_one_partial_decode(lazy, decodes):
    with lazy.reading():
        for _ in range(9):
            F.to_tensor(F.hflip(view(opened())))
    assert decodes == [["crop", "resize", "flip"]] * 9


def test_large_views_come_to_share_one_decode(lazy, decodes):
    with lazy.reading():
        for _ in range(9):
            decodes.clear()
            image = opened().convert("RGB")
            views = [image.crop((n, n, 80, 80)).tobytes() for n in range(3)]
    assert decodes == [[]]
    assert views == [opened().crop((n, n, 80, 80)).tobytes() for n in range(3)]


def test_crops_of_one_resize_share_it(lazy, decodes):
    with lazy.reading():
        crops = [crop.tobytes() for crop in F.ten_crop(opened().convert("RGB").resize((70, 70)), 40)]
    assert len(decodes) == 2
    assert crops == [crop.tobytes() for crop in F.ten_crop(opened().resize((70, 70)), 40)]


def test_a_long_chain_of_edits_is_exact(lazy):
    with lazy.reading():
        image = opened().convert("RGB")
        for _ in range(2001):
            image = image.transpose(0)
    assert image == opened().transpose(0)


def test_the_index_serves_bytes_without_a_path_in_a_later_run(cache):
    dataset, data = range(7), encoded(size=(400, 300))
    lazy = LazyImages(dataset)
    with lazy.reading():
        view(opened(data))
    lazy.end_epoch()
    later = SeekStore(str(cache), seek_namespace(range(7)))
    assert _native.Jpeg(data, later.catalogue(), 2**30).sound
    assert (later.hits, later.misses) == (1, 0)
    assert seek_namespace(range(8)) != seek_namespace(dataset)


def test_a_dataset_with_a_root_shares_loaders_index(tmp_path):
    write_folder(tmp_path, 2, (400, 300))
    dataset = torchvision.datasets.ImageFolder(tmp_path, augment())
    assert len(list(feedline.Loader(dataset, batch_size=2, num_workers=1))) == 1
    store = SeekStore.of(seek_namespace(Subset(ConcatDataset([dataset]), [0])))
    assert store.misses == 2


def test_nothing_stays_patched_after_nested_readings_or_an_error(lazy):
    stock = patchable()
    with pytest.raises(KeyError), lazy.reading():  # noqa: PT012
        outer = view(opened())
        with LazyImages(None).reading():
            inner = view(opened())
        assert is_lazy(outer)
        assert not is_lazy(inner)
        assert is_lazy(view(opened()))
        assert patchable() != stock
        raise KeyError
    assert patchable() == stock
    assert outer == inner


def test_other_threads_get_ordinary_images_and_may_use_lazy_ones(lazy):
    with ThreadPoolExecutor(2) as pool, lazy.reading():
        image = opened().convert("RGB")
        theirs = [*pool.map(view, [image, image, opened()])]
        assert not any(map(is_lazy, [image, *theirs]))
    assert theirs == [view(opened())] * 3


def test_a_reading_keeps_its_patches_when_another_threads_ends(lazy):
    began, ended = threading.Event(), threading.Event()

    def read():
        with lazy.reading():
            image = view(opened())
            began.set()
            assert ended.wait(30)
            return is_lazy(image), image.getpixel((3, 3))

    stock = patchable()
    with ThreadPoolExecutor(1) as pool:
        with lazy.reading():
            view(opened())
            future = pool.submit(read)
            assert began.wait(30)
        ended.set()
        assert future.result() == (True, view(opened()).getpixel((3, 3)))
    assert patchable() == stock


def test_a_forked_child_can_use_the_lazy_images_that_it_inherits_and_makes_no_more(lazy):
    def child():
        os._exit(0 if view(image).tobytes() == expected and not is_lazy(view(opened())) else 1)

    expected = view(opened()).tobytes()
    with lazy.reading():
        image = opened().convert("RGB")
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
    assert process.exitcode == 0


def test_somebody_elses_patch_is_obeyed_and_kept(lazy, monkeypatch):
    why_off()
    monkeypatch.setattr(Image.Image, "resize", theirs := lambda image, size: image.getpixel((0, 0)))
    with lazy.reading():
        assert view(opened()) == opened().getpixel((5, 7))
    assert Image.Image.resize is theirs


@pytest.mark.parametrize("switch", ["FEEDLINE_LAZY_IMAGES", "FEEDLINE_NATIVE"])
def test_a_switch_turns_it_all_off(monkeypatch, switch):
    monkeypatch.setenv(switch, "0")
    stock, lazy = patchable(), LazyImages(None)
    with lazy.reading():
        assert not is_lazy(view(opened()))
        assert patchable() == stock
    assert f"{switch}=0" in why_off()
    assert not lazy.take_counts()


@pytest.fixture
def fresh_trials(monkeypatch):
    def forget():
        for value in vars(trials).values():
            getattr(value, "cache_clear", lambda: None)()

    for group in (patches.PILLOW, patches.TORCHVISION):
        monkeypatch.setattr(group, "_patches", None)
    forget()
    yield
    forget()


def test_every_trial_passes_and_takes_no_draw(fresh_trials, monkeypatch):
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    used, dispatcher, before = [], patches._dispatcher, generators()
    monkeypatch.setattr(patches, "_dispatcher", lambda *pair: used.append(pair) or dispatcher(*pair))
    assert why_off() is None
    assert len(used) == 23
    assert [stock for ours, stock in used if getattr(ours, "func", None) is patches._count_failed_trial] == []
    assert len(trials.pass_orders()) == 6
    assert trials.decoding_passes()
    assert generators() == before


@pytest.mark.parametrize(
    ("kernel", "use", "reason"),
    [
        ("edit_pixels", view, "Image.resize"),
        ("shift_hue", lambda image: F.adjust_hue(image.copy(), 0.2), "adjust_hue"),
        ("map_levels", ImageOps.solarize, "Image.point"),
    ],
)
def test_an_operation_that_fails_its_trial_is_left_to_the_library(fresh_trials, monkeypatch, lazy, kernel, use, reason):
    real = getattr(_native, kernel)
    monkeypatch.setattr(_native, kernel, lambda *arguments: real(*arguments) ^ 1)
    with lazy.reading():
        result = use(opened().convert("RGB"))
    assert result == use(opened())
    assert any(reason in key for key in lazy.take_counts())


def test_a_pillow_that_decodes_otherwise_decodes_itself(fresh_trials, monkeypatch, lazy):
    real = _native.Jpeg
    other = io.BytesIO()
    Image.new("RGB", (trials.WIDTH, trials.HEIGHT)).save(other, "JPEG")
    monkeypatch.setattr(_native, "Jpeg", lambda data, *rest: real(other.getvalue(), *rest))
    with lazy.reading():
        result = view(opened())
    assert result == view(opened())
    assert lazy.take_counts() == {"the installed Pillow decodes JPEGs to other pixels": 1}


def test_real_files_give_the_stock_tensors(lazy, real_data):
    def read(path):
        torch.manual_seed(0)
        try:
            return augment(64)(Image.open(path).convert("RGB"))
        except (OSError, SyntaxError, ValueError) as error:
            return repr(error)

    paths = [*sorted(real_data.glob("photos/*/*"))[::12], *sorted(real_data.glob("jpegsuite/**/*.jpg"))[::4]]
    with lazy.reading():
        actual = list(map(read, paths))
    assert_identical(actual, list(map(read, paths)))
    assert lazy.take_counts()[FAST] >= 15
