"""Shears, shifts and rotations. They are native, since Pillow takes longer over one than Feedline over a JPEG."""

import functools
import math

import numpy as np
from PIL import Image

from feedline.image.augment.effects import Picture, as_image, as_pixels, size_of
from feedline.image.extension import native_missing
from feedline.image.reference import Pixels
from feedline.sampling.keys import words

Colour = tuple[int, int, int]  # a one-channel image takes the first
Matrix = tuple[float, float, float, float, float, float]  # takes a point of the result to one of the source


def affine(picture: Picture, matrix: Matrix, resampling: Image.Resampling, fill: Colour) -> Picture:
    if resampling != Image.Resampling.NEAREST and native_missing() is None and _native_is_exact():
        result = _natively(as_pixels(picture), matrix, resampling, fill)
        if result is not None:
            return result
    return _through_pillow(picture, matrix, resampling, fill)


def rotate(picture: Picture, degrees: float, resampling: Image.Resampling, fill: Colour) -> Picture:
    if resampling == Image.Resampling.NEAREST:
        image = as_image(picture)
        return image.rotate(degrees, resampling, fillcolor=fill[: len(image.mode)])
    angle = -math.radians(degrees % 360.0)
    cos, sin = round(math.cos(angle), 15), round(math.sin(angle), 15)  # as Image.rotate does
    x, y = (side / 2 for side in size_of(picture))
    return affine(picture, (cos, sin, cos * -x + sin * -y + x, -sin, cos, sin * x + cos * -y + y), resampling, fill)


def _through_pillow(picture: Picture, matrix: Matrix, resampling: Image.Resampling, fill: Colour) -> Picture:
    image = as_image(picture)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, resampling, fillcolor=fill[: len(image.mode)])


def _natively(pixels: Pixels, matrix: Matrix, resampling: Image.Resampling, fill: Colour) -> Pixels | None:
    from feedline import _native

    result = np.empty(pixels.shape, np.uint8)
    return result if _native.warp(pixels, matrix, resampling == Image.Resampling.BICUBIC, fill, result) else None


@functools.cache
def _native_is_exact() -> bool:
    """A Pillow built with fused multiply-adds rounds otherwise. Fifths land on many whole values, and show that."""
    pixels = words(0, np.arange(64 * 64 * 3)).astype(np.uint8).reshape(64, 64, 3)
    cases = [
        (pixels, matrix, resampling, (1, 2, 3))
        for matrix in ((1.0, 0.2, 0.0, 0.0, 1.0, 0.0), (0.8, 0.6, -9.0, -0.6, 0.8, 20.0))
        for resampling in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)
    ]
    results = ((_natively(*case), as_pixels(_through_pillow(*case))) for case in cases)
    return all(ours is not None and np.array_equal(ours, pillows) for ours, pillows in results)
