"""The native decoder gives Pillow's pixels, or leaves the file to Pillow."""

import itertools
import random
import struct

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image
from support.native import (
    EVALUATION,
    INSTRUCTION_SETS,
    TRAINING,
    assert_native_equals_oracle,
    assert_same,
    crop_anywhere,
    encoded,
    geometries,
    instructions,
    keys,
    oracle,
    picture,
    pillow_reads,
    saved,
    seeds,
)
from support.odd_jpegs import odd_jpeg

from feedline import _native
from feedline.errors import SampleError
from feedline.image import recipe
from feedline.image.recipe import resolve
from feedline.image.rendering import Renderer
from feedline.image.seek_cache import SeekStore

SUBSAMPLINGS = ["4:4:4", "4:2:2", "4:2:0"]

encoder_options = st.fixed_dictionaries(
    {
        "subsampling": st.sampled_from(SUBSAMPLINGS),
        "quality": st.integers(1, 100) | st.integers(90, 100),
        "optimize": st.booleans(),
        "restart_marker_blocks": st.sampled_from([0, 0, 0, 1, 2, 5, 33]),
    }
)


def is_taken(path, geometry=()):
    return _native.Pipeline(geometry, None).file(path.encode(), 0, None, 2**40) is not None


def assert_behaves_as_in_pillow(path, geometry, key, store):
    try:
        expected = oracle(geometry, path, key)
    except Exception as error:
        cause = type(error)
        with pytest.raises(SampleError) as caught:
            Renderer(geometry, store=store).file(path, key)
        assert type(caught.value.__cause__) is cause
        return
    for chosen in INSTRUCTION_SETS:
        with instructions(*chosen):
            assert_same(Renderer(geometry, store=store).file(path, key), expected)


@pytest.mark.parametrize("part", range(5))
def test_photos_equal_the_oracle(real_data, part):
    store = SeekStore.of("photos")
    paths = sorted(map(str, real_data.glob("photos/*/*")))[part::5]
    for key, path in enumerate(paths):
        assert_native_equals_oracle(path, [TRAINING, (), TRAINING, EVALUATION][key % 4], key, store)
    assert store.hits == 5 * store.misses > 4.5 * len(paths)


def test_the_suites_behave_as_in_pillow(real_data):
    paths = [path for suite in ("jpegsuite", "pngsuite", "exif") for path in sorted((real_data / suite).rglob("*.*"))]
    assert len(paths) > 100
    for key, path in enumerate(paths):
        for geometry in ((), (recipe.RandomResizedCrop(9, 7, (0.08, 1.0), (0.5, 2.0), "bicubic", 0),)):
            assert_behaves_as_in_pillow(str(path), geometry, key, SeekStore.of("suites"))
    plain = [path for path in paths if path.parent.name == "baseline" and "grayscale" in path.name]
    plain += real_data.glob("jpegsuite/baseline/32x32x8_ycbcr*1_interleaved.jpg")
    assert plain
    assert all(is_taken(str(path)) for path in plain)


@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_every_small_size_equals_the_oracle(tmp_path, subsampling):
    for width, height in itertools.product([*range(1, 11), 15, 16, 17, 18, 31, 32, 33], repeat=2):
        data = encoded(picture(width, height, noise=120), subsampling=subsampling, quality=90)
        assert_native_equals_oracle(saved(tmp_path / "small.jpg", data), (), 0, None)


@settings(max_examples=250)
@given(data=st.data(), options=encoder_options, channels=st.sampled_from([3, 3, 3, 1]), seed=seeds, key=keys)
def test_any_crop_of_a_generated_jpeg_equals_the_oracle(tmp_path, data, options, channels, seed, key):
    width, height = (data.draw(st.integers(1, 40) | st.integers(120, 300)) for _ in range(2))
    pixels = picture(width, height, seed, data.draw(st.sampled_from([0, 10, 60])), channels)
    geometry = crop_anywhere(data.draw(st.integers(1, width)), data.draw(st.integers(1, height)))
    path = saved(tmp_path / "generated.jpg", encoded(pixels, **options))
    assert_native_equals_oracle(path, geometry, key, SeekStore.of("generated"))


@settings(max_examples=200)
@given(geometry=geometries(), options=encoder_options, channels=st.sampled_from([3, 1]), seed=seeds, key=keys)
def test_any_steps_on_a_generated_jpeg_equal_the_oracle(tmp_path, geometry, options, channels, seed, key):
    width, height = 1 + seed % 199, 1 + seed // 199 % 150
    try:
        resolve(geometry, width, height, key)
    except ValueError:
        assume(False)
    path = saved(tmp_path / "generated.jpg", encoded(picture(width, height, seed, channels=channels), **options))
    assert_native_equals_oracle(path, geometry, key, SeekStore.of("generated"))


@pytest.mark.parametrize("restarts", [0, 1, 7])
@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_crops_around_every_block_edge_equal_the_oracle_from_the_index(tmp_path, subsampling, restarts):
    data = encoded(picture(211, 117), subsampling=subsampling, quality=92, restart_marker_blocks=restarts)
    path, store = saved(tmp_path / "indexed.jpg", data), SeekStore.of("edges")
    whole = oracle((), path, 0)
    for key in range(400):
        geometry = crop_anywhere(1 + key % 20, 1 + key // 20)
        (box,), _, _ = resolve(geometry, 211, 117, key)
        expected = whole[:, box.top : box.top + box.height, box.left : box.left + box.width]
        assert_same(Renderer(geometry, store=store).file(path, key), expected)
    assert (store.misses, store.hits) == (1, 399)


@pytest.mark.parametrize("size", [(2000, 1500), (20000, 9), (9, 20000)])
@pytest.mark.parametrize("noise", [None, 4])
def test_large_and_flat_images_equal_the_oracle(tmp_path, size, noise):
    """A flat image's scan repeats itself, so a reader that starts at a guess may never fall into step."""
    pixels = np.full((size[1], size[0], 3), 77, np.uint8) if noise is None else picture(*size, noise=noise)
    path = saved(tmp_path / "large.jpg", encoded(pixels, quality=60))
    assert_native_equals_oracle(path, TRAINING, 5, SeekStore.of("large"))


@pytest.mark.parametrize("seed", range(48))
def test_unusual_codes_and_symbols_equal_the_oracle(tmp_path, seed):
    across, down, components = [(1, 1, 3), (2, 1, 3), (2, 2, 3), (2, 2, 1)][seed % 4]
    data = odd_jpeg(seed, 90 + seed, 70, across, down, components, [0, 0, 3][seed % 3], share_codes=seed % 5 == 0)
    path, store = saved(tmp_path / "odd.jpg", data), SeekStore.of("odd")
    assert_native_equals_oracle(path, (), seed, store)
    assert_native_equals_oracle(path, crop_anywhere(30, 30), seed, store)


@pytest.mark.parametrize(("across", "down", "components", "restarts"), [(1, 1, 3, 0), (2, 2, 3, 7), (1, 1, 1, 0)])
def test_unusual_codes_in_many_segments_equal_the_oracle(tmp_path, across, down, components, restarts):
    """AVX-512 reads a file only if it has many segments and one pair of codes for chroma."""
    path = saved(tmp_path / "odd.jpg", odd_jpeg(restarts, 40, 400, across, down, components, restarts, True))
    assert_native_equals_oracle(path, (), 0, SeekStore.of("odd"))


def test_samples_far_out_of_range_are_left_to_pillow(tmp_path):
    taken = []
    for seed, largest_step in itertools.product(range(40), [6, 12, 24, 255, 32767, 65535]):
        path = saved(tmp_path / "loud.jpg", odd_jpeg(seed, 8, 8, 1, 1, 1, 0, False, largest_step))
        assert_behaves_as_in_pillow(path, (), 0, None)
        taken.append(is_taken(path))
    assert 0 < sum(taken) < len(taken)


def with_segments(data, *segments, names=b"\1\2\3"):
    """Return `data` with these segments in place of its JFIF one, and its components renamed."""
    body = bytearray(data[20:])
    frame, scan = body.index(b"\xff\xc0"), body.index(b"\xff\xda")
    body[frame + 10 : frame + 19 : 3] = body[scan + 5 : scan + 11 : 2] = names
    return data[:2] + b"".join(struct.pack(">BBH", 0xFF, kind, len(text) + 2) + text for kind, text in segments) + body


JFIF = (0xE0, b"JFIF\0\1\1\0\0\1\0\1\0\0")


@pytest.mark.parametrize("names", [b"\1\2\3", b"RGB", b"\0\1\2", b"\1\1\1"])
@pytest.mark.parametrize("transform", [None, 0, 1, 2])
@pytest.mark.parametrize("jfif", [[], [JFIF]])
def test_the_colour_space_is_chosen_as_pillow_chooses_it(tmp_path, jfif, transform, names):
    adobe = [] if transform is None else [(0xEE, b"Adobe\0\x64\0\0\0\0" + bytes([transform]))]
    data = with_segments(encoded(picture(20, 20), subsampling="4:4:4"), *jfif, *adobe, names=names)
    assert_behaves_as_in_pillow(saved(tmp_path / "colours.jpg", data), (), 0, None)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "text"),
    [
        JFIF,
        (0xE1, b"Exif\0\0II*\0\x08\0\0\0\1\0\x1a\1\5\0\1\0\0\0\x1a\0\0\0\0\0\0\0"),
        (0xE2, b"ICC_PROFILE\0\1\1profile"),
        (0xE2, b"MPF\0II*\0\x08\0\0\0\1\0\1\xb0\4\0\1\0\0\0\2\0\0\0\0\0\0\0"),
        (0xED, b"Photoshop 3.0\x008BIM\4\4\0\0\0\0\0\1x\x008BIM\3\xed\2ab\0\0\0\0\2xy"),
        (0xEE, b"Adobe\0\x64\0\0\0\0\0"),
    ],
)
def test_metadata_cut_short_behaves_as_in_pillow(tmp_path, kind, text):
    for length in range(len(text) + 1):
        data = with_segments(encoded(picture(9, 9)), (kind, text[:length]), names=b"RGB" if kind == 0xE0 else b"123")
        assert_behaves_as_in_pillow(saved(tmp_path / "metadata.jpg", data), (), 0, None)


def mutated(data, chance):
    data = bytearray(data)
    scan = data.index(b"\xff\xda")
    for _ in range(chance.choice([1, 1, 2])):
        at = min(chance.choice([chance.randrange(scan + 14), chance.randrange(scan, 2**14) % len(data)]), len(data) - 1)
        match chance.randrange(7):
            case 0:
                del data[at : at + chance.choice([1, 2, 50])]
            case 1:
                data[at:at] = chance.choice([b"\xff", b"\0", b"\xff\0" * 3, b"\xff\xd0", b"\xff\xd9"])
            case 2:
                data[at] = chance.choice([0, 1, 0x11, 0x22, 0xFF])
            case _:
                data[at] ^= 1 << chance.randrange(8)
    return bytes(data)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(12))
def test_mutated_jpegs_behave_as_in_pillow(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    options = {"subsampling": SUBSAMPLINGS[seed % 3], "optimize": seed % 2, "restart_marker_blocks": 3 * (seed > 8)}
    data = encoded(picture(97, 81, seed, channels=1 if seed == 7 else 3), quality=[97, 70][seed % 4 // 2], **options)
    chance, outcomes = random.Random(seed), set()
    for key in range(250):
        path = saved(tmp_path / "mutated.jpg", mutated(data, chance))
        assert_behaves_as_in_pillow(path, [(), crop_anywhere(9, 9)][key % 2], key, SeekStore.of("mutated"))
        outcomes.add((pillow_reads(path), is_taken(path)))
    assert outcomes == {(True, True), (True, False), (False, False)}


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_truncated_file_is_noticed_even_far_from_the_crop(tmp_path, ending):
    data, middle = encoded(picture(200, 200), quality=90), (recipe.CenterCrop(8, 8),)
    for length in [*range(0, 700, 7), len(data) * 7 // 8, *range(len(data) - 9, len(data) - 2)]:
        path = saved(tmp_path / "short.jpg", data[:length] + ending)
        assert not is_taken(path, middle)
        assert_behaves_as_in_pillow(path, middle, 0, SeekStore.of("short"))


def test_a_header_that_promises_more_than_the_file_holds_is_declined(tmp_path):
    data = bytearray(encoded(picture(16, 16)))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 65000, 65000)
    assert not is_taken(saved(tmp_path / "bomb.jpg", data))


def test_pillows_limit_on_pixels_holds(tmp_path, monkeypatch):
    path = saved(tmp_path / "large.jpg", encoded(picture(40, 40)))
    renderer = Renderer(crop_anywhere(4, 4))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 800)
    assert_native_equals_oracle(path, (), 0, None)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 799)
    with pytest.raises(SampleError, match="decompression bomb"):
        renderer.file(path, 0)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    assert_native_equals_oracle(path, (), 0, None)
