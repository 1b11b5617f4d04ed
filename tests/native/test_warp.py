"""Compares the native affine transform with Pillow's."""

import math
import platform

import numpy as np
import pytest
from PIL import Image
from support.native import instructions

from feedline import _native
from feedline.image.decoding import to_image, to_pixels

FILL = (7, 130, 255)
SIZES = (1, 1), (1, 9), (7, 1), (2, 3), (40, 40), (33, 64), (50, 131), (5, 600)


def matrices(rng, width, height):
    for amount in 0.0, 0.2, -0.5, 1.0, *rng.uniform(-1, 1, 4):
        yield from ((1, amount, 0, 0, 1, 0), (1, 0, 0, amount, 1, 0))
        yield from ((1, 0, amount * width, 0, 1, 0), (1, 0, 0, 0, 1, amount * height))
        yield from ((amount, 0.1, 3, 0, 1, -2), (1, 0, -2, 0.1, amount, 3), (3 * amount, 0, width / 2, 0, -0.2, 0.9))
        yield tuple(rng.uniform(-2, 2, 6))
        yield tuple(rng.integers(-10, 11, 6) / 5)  # These put many points right on an edge.
    yield from ((-1, 0, width, 0, -1, height), (0, 1, 0, 1, 0, 0), (1e-300, 1e-17, 0, -1e-300, 1, 0))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere Pillow may use fused multiply-adds")
@pytest.mark.parametrize("resampling", ["NEAREST", "BILINEAR", "BICUBIC"])
@pytest.mark.parametrize("channels", [1, 3])
def test_warps_give_pillows_pixels(channels, resampling):
    rng, resample = np.random.default_rng(0), Image.Resampling[resampling]
    for height, width in SIZES:
        pixels = rng.integers(-100, 356, (height, width, channels)).clip(0, 255).astype(np.uint8)
        image, planes = to_image(pixels), pixels.transpose(2, 0, 1).copy()
        upside_down = planes[:, ::-1].copy()[:, ::-1]
        for matrix in matrices(rng, width, height):
            expected = image.transform(image.size, Image.Transform.AFFINE, matrix, resample, fillcolor=FILL[:channels])
            for vectorised, source in (True, planes), (False, planes), (True, upside_down):
                with instructions(vectorised):
                    actual = _native.warp(source, matrix, int(resample), FILL)
                assert np.array_equal(actual.transpose(1, 2, 0), to_pixels(expected)), (height, width, matrix)


def test_bad_arguments_are_declined_or_refused():
    planes, identity = np.zeros((3, 4, 5), np.uint8), (1, 0, 0, 0, 1, 0)
    for number in math.nan, math.inf, 1e30:
        assert _native.warp(planes, (1, 0, 0, 0, number, 0), 3, FILL) is None
    assert _native.warp(planes, (1, 0.1, 32768, 0, 1, 0), 0, FILL) is None
    with pytest.raises(ValueError, match="filter"):
        _native.warp(planes, identity, 1, FILL)
    with pytest.raises(ValueError, match="channels"):
        _native.warp(planes[:2], identity, 3, FILL)
