"""What an augmentation does to an image once its parameters are drawn. The pixels are always Pillow's.

An image stays in whichever form the last effect left it, since each conversion costs as much as a cheap effect.
"""

import math

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from feedline.image.reference import Pixels, to_image, to_pixels

Picture = Pixels | Image.Image  # never changed in place


def as_image(picture: Picture) -> Image.Image:
    return picture if isinstance(picture, Image.Image) else to_image(picture)


def as_pixels(picture: Picture) -> Pixels:
    return to_pixels(picture) if isinstance(picture, Image.Image) else picture


def size_of(picture: Picture) -> tuple[int, int]:
    """Width and height."""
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
