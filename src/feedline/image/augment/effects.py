"""Changes an image's pixels once an augmentation's parameters are drawn. These define the right pixels.

native/augment/effects.cpp does the same far more quickly. Here an image stays in whichever form the last effect left
it, since each conversion costs as much as a cheap effect.
"""

import math

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from feedline.image.decoding import Pixels, to_image, to_pixels
from feedline.image.recipe import Colour

Picture = Pixels | Image.Image  # No effect changes one in place.
Matrix = tuple[float, float, float, float, float, float]  # It maps a point of the result to a point of the source.


def as_image(picture: Picture) -> Image.Image:
    return picture if isinstance(picture, Image.Image) else to_image(picture)


def as_pixels(picture: Picture) -> Pixels:
    return to_pixels(picture) if isinstance(picture, Image.Image) else picture


def size_of(picture: Picture) -> tuple[int, int]:
    """Return the width and the height."""
    return picture.size if isinstance(picture, Image.Image) else (picture.shape[1], picture.shape[0])


def auto_contrast(picture: Picture) -> Picture:
    return ImageOps.autocontrast(as_image(picture))


def equalize(picture: Picture) -> Picture:
    return ImageOps.equalize(as_image(picture))


def invert(picture: Picture) -> Picture:
    return ~as_pixels(picture)


def grayscale(picture: Picture) -> Picture:
    image = as_image(picture)
    return image.convert("L").convert(image.mode)


def posterize(picture: Picture, bits: float) -> Picture:
    return as_pixels(picture) & np.uint8(0xFF00 >> min(max(int(bits), 0), 8) & 0xFF)


def solarize(picture: Picture, threshold: float) -> Picture:
    if threshold > 255:
        return picture
    pixels = as_pixels(picture)
    return pixels ^ -(pixels >= max(math.ceil(threshold), 0)).view(np.uint8)


def solarize_add(picture: Picture, amount: float) -> Picture:
    """`amount` is from 0 to 128."""
    pixels = as_pixels(picture)
    return pixels + (pixels < 128).view(np.uint8) * np.uint8(amount)


def brightness(picture: Picture, factor: float) -> Picture:
    return ImageEnhance.Brightness(as_image(picture)).enhance(factor)


def contrast(picture: Picture, factor: float) -> Picture:
    return ImageEnhance.Contrast(as_image(picture)).enhance(factor)


def saturation(picture: Picture, factor: float) -> Picture:
    return ImageEnhance.Color(as_image(picture)).enhance(factor)


def sharpness(picture: Picture, factor: float) -> Picture:
    return ImageEnhance.Sharpness(as_image(picture)).enhance(factor)


def blur(picture: Picture, radius: float) -> Picture:
    return as_image(picture).filter(ImageFilter.GaussianBlur(radius))


def hue(picture: Picture, turns: float) -> Picture:
    image = as_image(picture)
    if image.mode == "L":
        return picture
    hues, *others = image.convert("HSV").split()
    turned = Image.fromarray(np.asarray(hues) + np.uint8(int(turns * 255) % 256))
    return Image.merge("HSV", (turned, *others)).convert("RGB")


def affine(picture: Picture, matrix: Matrix, resampling: Image.Resampling, fill: Colour) -> Picture:
    image = as_image(picture)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, resampling, fillcolor=fill[: len(image.mode)])


def rotate(picture: Picture, degrees: float, resampling: Image.Resampling, fill: Colour) -> Picture:
    image = as_image(picture)
    return image.rotate(degrees, resampling, fillcolor=fill[: len(image.mode)])
