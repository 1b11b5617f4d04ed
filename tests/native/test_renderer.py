"""Checks edits, tables, batches and errors, with the extension and without it."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.native import (
    TRAINING,
    assert_same,
    crop_anywhere,
    encoded,
    geometries,
    instructions,
    keys,
    oracle,
    output_of,
    packed,
    picture,
    saved,
    seeds,
    start_python,
    without_pillow,
)

from feedline.errors import SampleError
from feedline.image import recipe
from feedline.image.decoding import Paths
from feedline.image.extension import native_missing
from feedline.image.rendering import Renderer
from feedline.image.seek_cache import SeekStore

SMALL = (recipe.RandomResizedCrop(21, 35, (0.08, 1.0), (0.75, 1.33), "bilinear", 0), recipe.RandomFlip(False, 0.5, 1))


@pytest.fixture(params=["vectorised", "portable", "reference"])
def _each_path(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setenv("FEEDLINE_NATIVE", "0")
    assert (native_missing() is None) == (request.param != "reference")
    with instructions(request.param == "vectorised"):
        yield


on_each_path = pytest.mark.usefixtures("_each_path")


def random_table(channels, dtype):
    return dtype and np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (channels, 256), dtype)


def through(table, planes):
    return planes if table is None else table[np.arange(len(planes))[:, None, None], planes]


def batch(shape, dtype=None, channels_last=False):
    count, channels, height, width = shape
    if channels_last:
        return np.zeros((count, height, width, channels), dtype or np.uint8).transpose(0, 3, 1, 2)
    return np.zeros(shape, dtype or np.uint8)


def render_in_order(renderer, paths, out, done=None):
    order = np.arange(len(paths))
    done = np.zeros(len(paths), np.uint8) if done is None else done
    renderer.files(packed(paths), order, order.astype(np.uint64), out, order, done)


def assert_native_edits_equal_oracle(geometry, pixels, key):
    expected = oracle(geometry, pixels, key)
    for vectorised in (True, False):
        with instructions(vectorised), without_pillow():
            assert_same(Renderer(geometry).array(pixels, key), expected)


@settings(max_examples=1000)
@given(geometries(), st.integers(1, 90), st.integers(1, 90), st.sampled_from([1, 3]), seeds, keys)
def test_any_sequence_of_steps_equals_the_oracle(geometry, width, height, channels, seed, key):
    pixels = picture(width, height, seed, 200, channels)
    try:
        oracle(geometry, pixels, key)
    except ValueError as error:
        with pytest.raises(ValueError, match=r"RandomCrop needs|leaves no pixel") as caught:
            Renderer(geometry).array(pixels, key)
        assert str(caught.value) == str(error)  # noqa: PT017
    else:
        assert_native_edits_equal_oracle(geometry, pixels, key)


@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_every_scale_equals_the_oracle(name):
    for length in [*range(1, 330), 999, 4001]:
        pixels = picture(length, 5, length, 255, channels=1)
        for target in (1, 3, 37):
            assert_native_edits_equal_oracle((recipe.Resize(5, target, name),), pixels, 0)
            assert_native_edits_equal_oracle((recipe.Resize(target, 5, name),), pixels.transpose(1, 0, 2).copy(), 0)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_borders_wider_than_the_image_equal_the_oracle(mode):
    for width, height, key in itertools.product(range(1, 6), range(1, 6), range(6)):
        side = [24, 3][key % 2]
        step = recipe.RandomCrop(side, side, (13, 2 * key, 11, 23), False, (1, 2, 3), mode, 0)
        assert_native_edits_equal_oracle((step,), picture(width, height, key, 255), key)


@on_each_path
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [None, np.uint8, np.uint16, np.uint32, np.uint64])
def test_files_of_any_kind_reach_their_rows_through_the_table(tmp_path, dtype, channels_last):
    contents = [
        encoded(picture(50, 40, 0)),
        encoded(picture(31, 47, 1), "PNG"),
        encoded(picture(60, 20, 2, channels=1)),
        encoded(picture(44, 44, 3), progressive=True),
    ]
    paths = [saved(tmp_path / os.fsdecode(b"\xff%d.jpg" % number), data) for number, data in enumerate(contents)]
    table, out = random_table(3, dtype), batch((7, 3, 21, 35), dtype, channels_last)
    indices, rows, done = np.array([1, 0, 2, 0, 3]), np.array([6, 0, 3, 2, 1]), np.zeros(5, np.uint8)
    sample_keys = np.array([2**64 - 1, 1, 2, 3, 4], np.uint64)
    renderer = Renderer(SMALL, table)
    renderer.files(packed(paths), indices, sample_keys, out, rows, done)
    assert done.all()
    assert not out[4:6].any()
    for index, key, row in zip(indices, sample_keys.tolist(), rows, strict=True):
        assert_same(out[row], through(table, oracle(SMALL, paths[index], key)))
        alone = renderer.file(paths[index], key)
        assert_same(alone, out[row])
        assert alone.flags.writeable
        assert (alone if dtype else alone.transpose(1, 2, 0)).flags.c_contiguous


@settings(max_examples=150)
@given(
    mean=st.sampled_from([0.0, 0.485, 0.5]) | st.floats(-2, 2),
    deviation=st.sampled_from([1.0, 0.229, 0.5]) | st.floats(0.01, 300),
    divides=st.booleans(),
    odd_level=st.none() | st.integers(0, 255),
    width=st.integers(256, 270),
)
def test_a_table_that_normalises_keeps_its_bits_even_if_one_is_odd(mean, deviation, divides, odd_level, width):
    """AVX2 computes the values of such a table, and must notice one that only nearly follows the formula."""
    levels = np.arange(256, dtype=np.float32)
    scaled = levels / np.float32(255) if divides else levels * np.float32(1 / 255)
    means = np.array([[mean], [mean / 2], [0.406]], np.float32)
    table = ((scaled - means) / np.float32(deviation)).view(np.uint32)
    if odd_level is not None:
        table[odd_level % 3, odd_level] ^= 1
    pixels = np.resize(np.arange(256, dtype=np.uint8), (3, 3, width)).transpose(1, 2, 0).copy()
    with instructions(True, avx512=False):
        assert_same(Renderer((), table).array(pixels, 0), through(table, pixels.transpose(2, 0, 1)))


@on_each_path
@pytest.mark.parametrize("geometry", [(), (recipe.RandomCrop(9, 11, (4,) * 4, False, (5, 6, 7), "constant", 0),)])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", [None, np.uint16, np.uint32])
def test_arrays_reach_their_rows_through_the_table(dtype, channels, channels_last, geometry):
    images = np.stack([picture(11, 9, seed, channels=channels) for seed in range(4)])
    images.flags.writeable = False
    table, out = random_table(channels, dtype), batch((4, channels, 9, 11), dtype, channels_last)
    indices, rows = np.array([3, 0, 3]), np.array([1, 3, 0])
    Renderer(geometry, table).arrays(images, indices, np.arange(3, dtype=np.uint64), out, rows)
    assert not out[2].any()
    for key, (index, row) in enumerate(zip(indices, rows, strict=True)):
        assert_same(out[row], through(table, oracle(geometry, images[index], key)))
    assert Renderer(geometry, table).array(images[0], 0).flags.writeable


@on_each_path
@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_batch_too_large_for_the_cache_gets_the_same_values(channels_last, dtype):
    images, table = picture(301, 299)[np.newaxis], random_table(3, dtype)
    out, rows = batch((19, 3, 299, 301), dtype, channels_last), np.array([1, 2, 3, 18])
    Renderer((), table).arrays(images, np.zeros(4, np.int64), np.zeros(4, np.uint64), out, rows)
    for row in rows:
        assert_same(out[row], through(table, images[0].transpose(2, 0, 1)))
    assert not out[[0, 4, 17]].any()


@on_each_path
@pytest.mark.parametrize(
    ("content", "geometry", "cause", "words"),
    [
        (None, (), FileNotFoundError, "No such file"),
        ("folder", (), IsADirectoryError, "directory"),
        (b"", (), OSError, "cannot identify"),
        (encoded(picture(30, 20))[:-99], (), OSError, "truncated"),
        (encoded(picture(31, 22)), (), ValueError, "31x22 .* 30x20.* Resize .* crop"),
        (encoded(picture(31, 22), "PNG"), (), ValueError, "31x22 .* 30x20.* Resize .* crop"),
        (encoded(picture(9, 9)), crop_anywhere(30, 20), ValueError, "RandomCrop needs 30x20 pixels"),
    ],
    ids=["missing", "folder", "empty", "truncated", "other size", "other size of PNG", "too small"],
)
def test_an_error_names_the_file_and_the_cause(tmp_path, content, geometry, cause, words):
    good, bad = saved(tmp_path / "good.jpg", encoded(picture(30, 20))), tmp_path / "bad.jpg"
    if content == "folder":
        bad.mkdir()
    elif content is not None:
        bad.write_bytes(content)
    done = np.zeros(3, np.uint8)
    with pytest.raises(SampleError, match=words) as caught:
        render_in_order(Renderer(geometry), [good, str(bad), good], batch((3, 3, 20, 30)), done)
    assert str(bad) in str(caught.value)
    assert isinstance(caught.value.__cause__, cause)
    assert done.tolist() == [1, 0, 0]


def test_a_name_is_not_cut_short_at_a_zero_byte(tmp_path):
    with pytest.raises(SampleError, match="null"):
        Renderer(()).file(saved(tmp_path / "good.jpg", encoded(picture(8, 8))) + "\0more", 0)


def test_the_flags_show_which_file_is_stalled(tmp_path):
    data = encoded(picture(30, 20))
    good, pipe = saved(tmp_path / "good.jpg", data), tmp_path / "pipe.jpg"
    os.mkfifo(pipe)
    out, done = batch((3, 3, 20, 30)), np.zeros(3, np.uint8)
    thread = threading.Thread(target=render_in_order, args=(Renderer(()), [good, str(pipe), good], out, done))
    thread.daemon = True
    thread.start()
    while not done[0]:
        thread.join(0.01)
    thread.join(0.2)
    assert done.tolist() == [1, 0, 0]
    pipe.write_bytes(data)
    thread.join()
    assert_same(out[1], out[0])


@pytest.mark.parametrize(
    "change",
    [
        {"indices": np.array([1])},
        {"indices": np.array([-1])},
        {"rows": np.array([2])},
        {"rows": np.array([-1])},
        {"rows": np.array([0, 1])},
        {"keys": np.zeros(0, np.uint64)},
        {"done": np.zeros(0, np.uint8)},
        {"done": np.zeros(1, np.int64)},
        {"paths": Paths(b"", b"name", np.array([9, 12]))},
        {"out": batch((2, 1, 8, 8))},
        {"out": batch((2, 3, 8, 8), np.uint32)},
        {"out": batch((2, 3, 8, 16))[..., ::2]},
        {"out": np.broadcast_to(np.uint8(0), (2, 3, 8, 8))},
    ],
)
def test_arguments_that_do_not_fit_are_refused(tmp_path, change):
    arguments = {
        "paths": packed([saved(tmp_path / "good.jpg", encoded(picture(8, 8)))]),
        "indices": np.array([0]),
        "keys": np.zeros(1, np.uint64),
        "out": batch((2, 3, 8, 8)),
        "rows": np.array([0]),
        "done": np.zeros(1, np.uint8),
    }
    Renderer(()).files(**arguments)
    with pytest.raises((IndexError, TypeError, ValueError)):
        Renderer(()).files(**arguments | change)


@on_each_path
def test_a_table_for_other_channels_is_refused():
    with pytest.raises(ValueError, match="channels"):
        Renderer((), random_table(1, np.uint32)).array(picture(4, 4), 0)


def test_threads_share_a_renderer_and_a_store(tmp_path):
    paths = [saved(tmp_path / f"{seed}.jpg", encoded(picture(160, 120, seed), quality=95)) for seed in range(24)]
    expected = np.stack([oracle(TRAINING, path, key) for key, path in enumerate(paths)])
    store = SeekStore.of("threads")
    renderer = Renderer(TRAINING, store=store)

    def work(_):
        out = batch(expected.shape)
        render_in_order(renderer, paths, out)
        store.flush()
        store.refresh()
        assert_same(out, expected)

    with without_pillow(), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(16)))
    assert store.hits + store.misses == 16 * 24
    assert store.misses <= 4 * 24


def test_python_runs_while_a_call_is_under_way(tmp_path):
    paths = [saved(tmp_path / "one.jpg", encoded(picture(300, 300)))] * 200
    done, seen = np.zeros(200, np.uint8), set()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(render_in_order, Renderer(SMALL), paths, batch((200, 3, 21, 35)), done)
        while not call.done():
            seen.add(int(done.sum()))
        call.result()
    assert seen - {0, 200}


def test_daemon_threads_inside_a_call_do_not_spoil_the_exit(tmp_path):
    code = """
        import threading, time
        from feedline.image.seek_cache import SeekStore

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        def work():
            renderer = Renderer(TRAINING, store=SeekStore.of("daemons"))
            while True:
                renderer.file(sys.argv[1], 0)

        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
        sys.slow_exit = SlowExit()
    """
    output_of(start_python(code, saved(tmp_path / "one.jpg", encoded(picture(300, 300)))))


def test_without_the_extension_the_reason_is_given_and_the_pixels_are_the_same(tmp_path):
    code = """
        from feedline.image.extension import native_missing
        from feedline.image.seek_cache import SeekStore

        sys.modules["feedline._native"] = None
        store = SeekStore.of("none")
        assert_same(Renderer(TRAINING, store=store).file(sys.argv[1], 3), oracle(TRAINING, sys.argv[1], 3))
        store.flush()
        print(native_missing(), store.describe(), store.misses)
    """
    output = output_of(start_python(code, saved(tmp_path / "one.jpg", encoded(picture(300, 300)))))
    assert "compiler" in output
    assert output.endswith("without the native extension 0")
