"""A recipe in plain Pillow: the definition of the right pixels, and the path taken without the extension."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from feedline.image import recipe
from feedline.image.decoding import File, InMemory, open_image, open_rgb
from feedline.image.geometry import Crop, Edit, Mirror, Pad, resolve

__all__ = ["File", "InMemory", "Pixels", "apply", "open_image", "open_rgb", "to_image", "to_pixels"]

Pixels = NDArray[np.uint8]  # (height, width, channels), with 1 or 3 channels

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def to_pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1)


def to_image(pixels: Pixels) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def apply(geometry: recipe.Geometry, image: Image.Image, key: int) -> Image.Image:
    """`image`, in mode L or RGB, after every step."""
    for edit in resolve(geometry, image.width, image.height, key)[0]:
        image = _edited(image, edit)
    return image


def _edited(image: Image.Image, edit: Edit) -> Image.Image:
    match edit:
        case Crop(left, top, width, height):
            return image.crop((left, top, left + width, top + height))
        case Mirror(vertical):
            return ImageOps.flip(image) if vertical else ImageOps.mirror(image)
        case recipe.Resize(height, width, name):
            # Two calls fix the order of the passes, which Pillow otherwise picks differently from version to version.
            return image.resize((width, image.height), _FILTERS[name]).resize((width, height), _FILTERS[name])
        case Pad(left, top, right, bottom, mode, fill):
            if mode == "constant":
                return ImageOps.expand(image, (left, top, right, bottom), fill if image.mode == "RGB" else fill[0])
            return to_image(np.pad(to_pixels(image), ((top, bottom), (left, right), (0, 0)), mode))
