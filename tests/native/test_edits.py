"""Explicit edits of JPEGs and of pixels give the installed Pillow's results."""

import io
import itertools
import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.native import INSTRUCTION_SETS, TRAINING, assert_same, encoded, instructions, picture, saved, seeds
from support.odd_jpegs import odd_jpeg

from feedline import _native
from feedline.image.decoding import to_image

NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING = FILTERS = range(6)
NO_LIMIT = 2**40


def edit_lists(longest=90):
    side, corner = st.integers(1, longest) | st.integers(1, 5), st.integers(-20, longest) | st.integers(0, 9)
    return st.lists(
        st.one_of(
            st.builds(lambda x, y, width, height: ("crop", x, y, x + width, y + height), corner, corner, side, side),
            st.tuples(st.just("flip"), st.booleans()),
            st.tuples(st.just("resize"), side, side, st.sampled_from(FILTERS), st.booleans()),
        ),
        max_size=4,
    )


def planes_of(image):
    return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))


def with_pillow(image, edits):
    """Each pass of a resize is a call of its own, so that every release of Pillow keeps the order that is asked for."""
    for kind, *arguments in edits:
        if kind == "crop":
            image = image.crop(arguments)
        elif kind == "flip":
            image = image.transpose(Image.FLIP_TOP_BOTTOM if arguments[0] else Image.FLIP_LEFT_RIGHT)
        else:
            width, height, resample, height_first = arguments
            if resample != NEAREST:
                image = image.resize((image.width, height) if height_first else (width, image.height), resample)
            image = image.resize((width, height), resample)
    return planes_of(image)


def assert_gives(function, *arguments, expected):
    for chosen in INSTRUCTION_SETS:
        with instructions(*chosen):
            result = function(*arguments)
        assert_same(result, expected)
        assert result.flags.c_contiguous
        assert result.flags.writeable


def assert_pixels_equal_pillow(pixels, edits):
    image = to_image(pixels)
    expected = with_pillow(image, edits)
    assert_gives(_native.edit_pixels, planes_of(image), edits, expected=expected)
    assert_gives(_native.edit_interleaved, pixels, edits, expected=expected)


def assert_jpeg_equals_pillow(data, views, catalogue=None):
    image, jpeg = Image.open(io.BytesIO(data)), _native.Jpeg(data, catalogue, NO_LIMIT)
    assert jpeg.sound
    assert jpeg.shape == (len(image.mode), image.height, image.width)
    for edits in views:
        assert_gives(jpeg.edit, edits, expected=with_pillow(image, edits))


@settings(max_examples=500)
@given(edits=edit_lists(), seed=seeds, channels=st.sampled_from([1, 3]), noise=st.sampled_from([20, 900]))
def test_any_edits_of_pixels_equal_pillow(edits, seed, channels, noise):
    assert_pixels_equal_pillow(picture(1 + seed % 131, 1 + seed // 131 % 101, seed, noise, channels), edits)


@pytest.mark.parametrize("resample", FILTERS)
def test_every_pair_of_small_lengths_equals_pillow(resample):
    """Small ratios put inputs exactly on the edge of a filter, and nearest inputs on a tie."""
    for before, after in itertools.product(range(1, 26), repeat=2):
        pixels = picture(before, before, after, 255, 1)
        assert_pixels_equal_pillow(pixels, [("resize", after, after, resample, after % 2 == 0)])


@pytest.mark.parametrize("resample", FILTERS)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((20000, 3), (2, 5)),
        ((3, 20000), (5, 2)),
        ((2, 3), (9001, 4)),
        ((3, 2), (4, 9001)),
        ((30011, 1), (29989, 1)),
        ((1100, 700), (70, 333)),
    ],
)
def test_extreme_resizes_equal_pillow(before, after, resample):
    pixels = picture(*before, noise=200)
    for height_first in (False, True):
        assert_pixels_equal_pillow(pixels, [("resize", *after, resample, height_first)])


@pytest.mark.parametrize("resample", FILTERS)
def test_a_whole_resize_by_pillow_is_one_of_the_two_orders(resample):
    chance, orders_differ = random.Random(resample), False
    for seed in range(40):
        pixels = picture(chance.randint(1, 200), chance.randint(1, 200), seed)
        size = chance.randint(1, 120), chance.randint(1, 120)
        results = [_native.edit_interleaved(pixels, [("resize", *size, resample, first)]) for first in (False, True)]
        expected = planes_of(to_image(pixels).resize(size, resample))
        assert any(np.array_equal(result, expected) for result in results)
        orders_differ |= not np.array_equal(*results)
    assert orders_differ == (resample != NEAREST)


@pytest.mark.parametrize("corner", [(-(2**23), 0), (2**23, 2**23), (-9, -9), (20, 3), (3, 10), (-8, 2), (19, 9)])
def test_a_crop_far_outside_or_on_the_edge_is_black_as_in_pillow(corner):
    left, top = corner
    assert_pixels_equal_pillow(picture(20, 10), [("crop", left, top, left + 9, top + 9)])


@settings(max_examples=150)
@given(edits=edit_lists(), seed=seeds, layout=st.sampled_from(["part", "reversed", "lines", "broadcast"]))
def test_planes_may_have_any_outer_strides(edits, seed, layout):
    whole = planes_of(picture(90, 70, seed))
    planes = {
        "part": whole[:, 3::2, 5:-7],
        "reversed": whole[::-1, ::-1],
        "lines": whole.transpose(1, 0, 2).copy().transpose(1, 0, 2),
        "broadcast": np.broadcast_to(whole[:1], whole.shape),
    }[layout]
    expected = with_pillow(to_image(np.ascontiguousarray(planes.transpose(1, 2, 0))), edits)
    assert_gives(_native.edit_pixels, planes, edits, expected=expected)


@settings(max_examples=100)
@given(edits=edit_lists(), seed=seeds)
def test_the_fourth_byte_of_a_pixel_is_ignored(edits, seed):
    pixels = picture(1 + seed % 99, 40, seed, channels=4)
    assert_gives(_native.edit_interleaved, pixels, edits, expected=with_pillow(to_image(pixels[..., :3].copy()), edits))


@pytest.mark.parametrize("resample", FILTERS)
def test_no_byte_after_an_array_is_read(tmp_path, resample):
    """The array ends with its file, and reading the next page of the mapping would end the process."""
    pixels = picture(37, 29)
    planes = planes_of(pixels)
    with open(tmp_path / "planes", "w+b") as file:
        file.truncate(2 * mmap.PAGESIZE)
        memory = mmap.mmap(file.fileno(), 0)
        file.truncate(mmap.PAGESIZE)
    last = np.frombuffer(memory, np.uint8, planes.size, mmap.PAGESIZE - planes.size).reshape(planes.shape)
    last[:] = planes
    flips = [[], [("flip", True)], [("crop", 0, 0, 30, 28)]]
    for first, size, order in itertools.product(flips, [(37, 9), (3, 29), (20, 20), (50, 50)], [False, True]):
        edits = [*first, ("resize", *size, resample, order)]
        assert_gives(_native.edit_pixels, last, edits, expected=with_pillow(to_image(pixels), edits))
        reversed_pixels = to_image(pixels[::-1, :, ::-1].copy())
        assert_gives(_native.edit_pixels, last[::-1, ::-1], edits, expected=with_pillow(reversed_pixels, edits))


@settings(max_examples=150)
@given(
    views=st.lists(edit_lists(), min_size=1, max_size=3),
    seed=seeds,
    channels=st.sampled_from([3, 3, 1]),
    subsampling=st.integers(0, 2),
    restarts=st.sampled_from([0, 0, 3]),
)
def test_any_views_of_a_generated_jpeg_equal_pillow(views, seed, channels, subsampling, restarts):
    pixels = picture(1 + seed % 199, 1 + seed // 199 % 150, seed, channels=channels)
    data = encoded(pixels, quality=93, subsampling=subsampling, restart_marker_blocks=restarts)
    catalogue = _native.Catalogue()
    for _ in ("recording", "using the index"):
        assert_jpeg_equals_pillow(data, views, catalogue)


def test_views_of_photos_equal_pillow(real_data):
    chance, catalogue, taken = random.Random(0), _native.Catalogue(), 0
    paths = sorted(real_data.glob("photos/*/*"))[::12]
    for path in paths:
        data = path.read_bytes()
        _, height, width = _native.Jpeg(data, catalogue, NO_LIMIT).shape
        if height:
            left, top = chance.randrange(width // 2), chance.randrange(height // 2)
            crop = ("crop", left, top, chance.randint(left + 1, width), chance.randint(top + 1, height))
            view = [crop, ("resize", 224, 224, taken % 6, chance.random() < 0.5), ("flip", False)]
            assert_jpeg_equals_pillow(data, [view, []], catalogue)
            taken += 1
    assert taken > 0.9 * len(paths)


@pytest.mark.parametrize("seed", range(12))
def test_views_of_jpegs_with_unusual_codes_equal_pillow(seed):
    across, down, components = [(1, 1, 3), (2, 1, 3), (2, 2, 3), (2, 2, 1)][seed % 4]
    data = odd_jpeg(seed, 60 + seed, 50, across, down, components, [0, 0, 3][seed % 3], share_codes=seed % 5 == 0)
    assert_jpeg_equals_pillow(data, [[], [("crop", 31, 17, 80, 45), ("resize", 20, 9, seed % 6, seed > 5)]])


def test_a_file_is_looked_up_once_for_all_its_views():
    data, catalogue = encoded(picture(200, 200), quality=95), _native.Catalogue()
    for hits in range(3):
        assert_jpeg_equals_pillow(data, [[], [("crop", 90, 90, 120, 120)]], catalogue)
        assert (catalogue.misses, catalogue.hits) == (1, hits)


def test_open_files_are_not_mixed_up_by_other_work_or_by_threads(tmp_path):
    files = [encoded(picture(150, 120, seed), quality=90 + seed, optimize=True) for seed in range(4)]
    catalogue, edits = _native.Catalogue(), [("crop", 30, 20, 140, 99), ("resize", 40, 50, BICUBIC, True)]
    jpegs = [_native.Jpeg(data, catalogue, NO_LIMIT) for data in files]
    expected = [with_pillow(Image.open(io.BytesIO(data)), edits) for data in files]
    path = saved(tmp_path / "other.jpg", files[0]).encode()
    others = [
        lambda: None,
        lambda: _native.Pipeline(TRAINING, None).file(path, 0, None, NO_LIMIT),
        lambda: catalogue.entry_for(files[1]),
        lambda: _native.Jpeg(files[2][:-99], None, NO_LIMIT),
        lambda: _native.Jpeg(files[2], None, 1),
    ]

    def work(seed):
        chance, results = random.Random(seed), []
        for index in chance.choices(range(4), k=100):
            chance.choice(others)()
            results.append((jpegs[index].edit(edits), expected[index]))
        return results

    with ThreadPoolExecutor(3) as pool:
        for result, wanted in itertools.chain.from_iterable(pool.map(work, range(3))):
            assert_same(result, wanted)


def test_files_that_are_damaged_foreign_or_too_large_are_not_sound():
    pixels = picture(200, 200)
    data = encoded(pixels, quality=90)
    refused = [b"", data[:-2], data[:-200] + data[-2:], encoded(pixels, "PNG"), encoded(pixels, progressive=True)]
    for file, most_pixels in [*((file, NO_LIMIT) for file in refused), (data, 39_999)]:
        catalogue = _native.Catalogue()
        jpeg = _native.Jpeg(file, catalogue, most_pixels)
        assert (jpeg.sound, jpeg.shape, jpeg.edit([]), catalogue.pending_count) == (False, (0, 0, 0), None, 0)
    assert _native.Jpeg(data, None, 40_000).sound


def test_a_sound_file_with_samples_far_out_of_range_is_declined_late():
    declined = []
    for seed, largest_step in itertools.product(range(20), [6, 24, 255]):
        data = odd_jpeg(seed, 8, 8, 1, 1, 1, 0, False, largest_step)
        jpeg = _native.Jpeg(data, None, NO_LIMIT)
        assert jpeg.sound
        declined.append(jpeg.edit([]) is None)
        if not declined[-1]:
            assert_jpeg_equals_pillow(data, [[]])
    assert 0 < sum(declined) < len(declined)


@pytest.mark.parametrize(
    "edit",
    [
        ("crop", 2, 2, 2, 5),
        ("crop", 5, 5, 2, 9),
        ("crop", -(2**24), 0, 2**24, 1),
        ("crop", 2**31, 0, 2**31 + 1, 1),
        ("crop", -(2**70), 0, 1, 1),
        ("resize", 0, 4, BOX, False),
        ("resize", 4, -1, BOX, False),
        ("resize", 2**24 + 1, 1, NEAREST, False),
    ],
)
def test_empty_and_enormous_results_are_declined(edit):
    assert _native.edit_interleaved(picture(9, 9), [edit]) is None


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ((), ValueError, "a crop, a flip or a resize"),
        (["flip", True], ValueError, "must be a tuple"),
        (("turn", True), ValueError, "turn"),
        (("crop", 0, 0, 1), ValueError, "a crop, a flip or a resize"),
        (("crop", 0, 0, 1.5, 1), TypeError, "float"),
        (("flip", 1), ValueError, "True or False"),
        (("resize", 2, 2, 6, False), ValueError, "from 0 to 5"),
        (("resize", 2, 2, 2**40, False), ValueError, "from 0 to 5"),
    ],
)
def test_a_malformed_edit_is_refused(edit, error, message):
    with pytest.raises(error, match=message):
        _native.edit_interleaved(picture(9, 9), [edit])


@pytest.mark.parametrize(
    ("function", "array", "error"),
    [
        (_native.edit_pixels, np.zeros((2, 4, 4), np.uint8), ValueError),
        (_native.edit_pixels, np.zeros((3, 0, 4), np.uint8), ValueError),
        (_native.edit_pixels, np.zeros((3, 4, 8), np.uint8)[..., ::2], ValueError),
        (_native.edit_pixels, np.zeros((3, 4, 4), np.int16), TypeError),
        (_native.edit_interleaved, np.zeros((4, 4, 2), np.uint8), ValueError),
        (_native.edit_interleaved, np.zeros((4, 0, 3), np.uint8), ValueError),
        (_native.edit_interleaved, np.zeros((4, 4, 3), np.uint8)[::-1], TypeError),
    ],
)
def test_an_unsuitable_array_is_refused(function, array, error):
    with pytest.raises(error):
        function(array, [])
