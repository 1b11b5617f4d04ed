"""What the tests of lazy images share."""

import functools
import io

import torch
from PIL import Image

from feedline.image.lazy.pillow_internals import STORAGE
from feedline.image.lazy.pixels import LazyPixels
from support.common import picture


@functools.cache
def encoded(kind="JPEG", mode="RGB", size=(97, 83), **options):
    file = io.BytesIO()
    image = picture(sum(size), *size)
    if mode == "I;16":
        image = image.convert("L")  # The oldest Pillow has no way there from RGB.
    image.convert(mode).save(file, kind, **options)
    return file.getvalue()


def exif_bytes(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif.tobytes()


def opened(data=None):
    return Image.open(io.BytesIO(encoded() if data is None else data))


def is_lazy(image):
    return isinstance(vars(image).get(STORAGE), LazyPixels)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
        assert torch.equal(actual, expected)
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_identical(one, other)
    else:
        same = actual == expected
        assert same if isinstance(same, bool) else same.all() and actual.strides == expected.strides
