"""Planes become Pillow's interleaved pixels, or a tensor's values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.native import assert_same, instructions, picture, seeds

from feedline import _native
from feedline.image.decoding import to_image


@st.composite
def images(draw):
    """Planes that are contiguous, or a part of larger ones."""
    shape = draw(st.sampled_from([1, 3])), draw(st.integers(1, 9)), draw(st.integers(1, 200))
    planes = np.random.default_rng(draw(seeds)).integers(0, 256, shape, np.uint8)
    return planes[:, ::-2, shape[2] // 3 :] if draw(st.booleans()) else planes


@settings(max_examples=150)
@given(planes=images(), mode=st.sampled_from(["RGB", "RGBX", None]), vectorised=st.booleans())
def test_interleaved_pixels_equal_pillows(planes, mode, vectorised):
    image = to_image(np.ascontiguousarray(planes.transpose(1, 2, 0)))
    expected = np.atleast_3d(np.asarray(image.convert(mode or image.mode)))
    with instructions(vectorised):
        assert_same(_native.interleave(planes, expected.shape[2]), expected)


@settings(max_examples=400)
@given(
    planes=images(),
    dtype=st.sampled_from([None, "uint8", "float16", "uint16", "float32", "float32", "float64", "int64"]),
    offset=st.integers(0, 17),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_a_look_up_equals_indexing_and_writes_nothing_else(planes, dtype, offset, flags):
    as_rgb, channels_last, bypass_cache, vectorised = flags
    pixels = np.broadcast_to(planes, (3, *planes.shape[1:])) if as_rgb else planes
    channels, height, width = pixels.shape
    table = dtype and np.random.default_rng(offset).uniform(0, 255, (channels, 256)).astype(dtype)
    expected = pixels if table is None else np.stack([row[plane] for row, plane in zip(table, pixels, strict=True)])
    memory = np.full(offset + pixels.size + 70, 7, expected.dtype)
    out = memory[offset:-70]
    out = out.reshape(height, width, channels).transpose(2, 0, 1) if channels_last else out.reshape(pixels.shape)
    with instructions(vectorised):
        _native.look_up(planes, table, out, bypass_cache)
    assert_same(out, expected)
    assert {*memory[:offset], *memory[-70:]} == {7}


TABLE = np.zeros((3, 256), np.float32)


@pytest.mark.parametrize(
    ("table", "out", "error", "message"),
    [
        (TABLE, np.zeros((3, 5, 4), np.float32), ValueError, "cannot fill"),
        (TABLE[:1], np.zeros((1, 4, 5), np.float32), ValueError, "cannot fill"),
        (TABLE[:1], np.zeros((3, 4, 5), np.float32), ValueError, "a row for each"),
        (TABLE, np.zeros((3, 4, 5), np.int32), ValueError, "dtype"),
        (None, np.zeros((3, 4, 5), np.float32), ValueError, "dtype"),
        (TABLE.astype(complex), np.zeros((3, 4, 5), complex), ValueError, "1, 2, 4 or 8"),
        (TABLE, np.zeros((3, 4, 6), np.float32)[..., :5], ValueError, "contiguous or channels-last"),
        (TABLE, np.zeros(241, np.uint8)[1:].view(np.float32).reshape(3, 4, 5), ValueError, "aligned"),
        (TABLE, np.frombuffer(bytes(240), np.float32).reshape(3, 4, 5), TypeError, "incompatible"),
        (TABLE[:, :255], np.zeros((3, 4, 5), np.float32), TypeError, "incompatible"),
    ],
)
def test_an_unsuitable_table_or_target_is_refused(table, out, error, message):
    with pytest.raises(error, match=message):
        _native.look_up(np.zeros((3, 4, 5), np.uint8), table, out)


@pytest.mark.parametrize("depth", [-1, 0, 1, 2, 5])
def test_an_unsuitable_depth_is_refused(depth):
    with pytest.raises(ValueError, match="byte"):
        _native.interleave(np.zeros((3, 4, 5), np.uint8), depth)


def test_results_that_are_held_never_change():
    pictures = [picture(40, 30, seed) for seed in range(60)]
    rows = [_native.interleave(_native.edit_interleaved(pixels, []), 3)[7] for pixels in pictures]
    for row, pixels in zip(rows, pictures, strict=True):
        assert_same(row, pixels[7])
