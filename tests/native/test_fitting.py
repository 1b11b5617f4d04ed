"""Compares the native code with the reference, for the geometric steps that only timm has."""

import numpy as np
import pytest
from support.native import without_pillow

from feedline.image import recipe
from feedline.image.decoding import to_image, to_pixels
from feedline.image.rendering import Renderer, apply_with_pillow

GEOMETRIES = [
    (recipe.RandomResizedCrop(9, 7, (0.08, 1.0), (0.5, 2.0), "random", 0),),
    (recipe.ResizeToFit(20, 31, 1.0, "bicubic"), recipe.CenterCrop(24, 27, (1, 2, 3))),
    (recipe.ResizeToFit(20, 11, 0.0, "bilinear"), recipe.CenterCrop(30, 9, mode="reflect")),
    (
        recipe.RandomResizeToFit(18, 15, 0.3, "random", 0.5, (0.5, 2.0), True, 0.5, (0.7, 1.4), 0),
        recipe.RandomCropOrPad(17, 16, (0, 0, 0), "reflect", 1),
    ),
    (
        recipe.RandomResizeToFit(18, 15, 0.0, "bicubic", 1.0, (0.5, 2.0), False, 0.0, (1.0, 1.0), 0),
        recipe.RandomCropOrPad(21, 12, (9, 8, 7), "constant", 1),
    ),
]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_extension_gives_the_references_pixels(geometry, channels):
    rng, renderer = np.random.default_rng(0), Renderer(geometry)
    for key in range(100):
        pixels = rng.integers(0, 256, (*rng.integers(5, 50, 2), channels), np.uint8)
        expected = to_pixels(apply_with_pillow(geometry, to_image(pixels), key))
        with without_pillow():
            assert np.array_equal(renderer.array(pixels, key).transpose(1, 2, 0), expected)


def test_a_fit_that_leaves_no_pixel_is_an_error():
    with pytest.raises(ValueError, match="leaves no pixel"):
        Renderer((recipe.ResizeToFit(4, 4, 1.0, "bilinear"),)).array(np.zeros((1, 90, 3), np.uint8), 0)
