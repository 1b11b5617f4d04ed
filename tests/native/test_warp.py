"""Compares the native affine transform with Pillow's."""

import math
import platform

import numpy as np
import pytest
from PIL import Image
from support.native import instructions

from feedline import _native
from feedline.image.augment import effects
from feedline.image.augment.effects import as_pixels
from feedline.image.decoding import to_image

FILL = (7, 130, 255)


@pytest.fixture(params=[True, False], ids=["vectorised", "portable"])
def either_code(request):
    with instructions(request.param):
        yield


@pytest.mark.usefixtures("either_code")
@pytest.mark.parametrize("resampling", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
@pytest.mark.parametrize("channels", [1, 3])
def test_warps_give_pillows_pixels(channels, resampling):
    rng = np.random.default_rng(0)
    for height, width in (1, 1), (1, 9), (7, 1), (2, 3), (40, 40), (33, 64), (50, 131):
        pixels = rng.integers(-100, 356, (height, width, channels)).clip(0, 255).astype(np.uint8)
        image, fill = to_image(pixels), FILL[:channels]
        for amount in 0.0, 0.2, -0.5, 1.0, *rng.uniform(-1, 1, 6):
            shears = (1, amount, 0, 0, 1, 0), (1, 0, 0, amount, 1, 0)
            shifts = (1, 0, amount * width, 0, 1, 0), (1, 0, 0, 0, 1, amount * height)
            for matrix in *shears, *shifts, tuple(rng.uniform(-2, 2, 6)), (1e12, 0, 0, 0, 1, 0):
                expected = image.transform(image.size, Image.Transform.AFFINE, matrix, resampling, fillcolor=fill)
                assert np.array_equal(as_pixels(effects.affine(pixels, matrix, resampling, FILL)), as_pixels(expected))
            expected = image.rotate(180 * amount, resampling, fillcolor=fill)
            assert np.array_equal(
                as_pixels(effects.rotate(pixels, 180 * amount, resampling, FILL)), as_pixels(expected)
            )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere Pillow may use fused multiply-adds")
def test_the_native_warp_is_the_one_in_use():
    pixels = np.zeros((4, 4, 3), np.uint8)
    assert isinstance(effects.rotate(pixels, 10, Image.Resampling.BICUBIC, FILL), np.ndarray)


def test_bad_arguments_are_refused():
    pixels, identity = np.zeros((4, 5, 3), np.uint8), (1, 0, 0, 0, 1, 0)
    for number in math.nan, math.inf, 1e30:
        assert not _native.warp(pixels, (1, 0, 0, 0, number, 0), True, FILL, pixels.copy())
    with pytest.raises(ValueError, match="shapes"):
        _native.warp(pixels, identity, True, FILL, pixels[:3].copy())
    with pytest.raises(ValueError, match="channels"):
        _native.warp(pixels[..., :2].copy(), identity, True, FILL, pixels[..., :2].copy())
