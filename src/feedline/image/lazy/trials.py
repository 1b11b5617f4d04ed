"""Tries each operation against the installed libraries, since another release or build may give other pixels.

A trial takes about a millisecond. The verdicts are kept for the process, and a forked worker inherits them.
"""

import functools
import io
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter
from PIL.JpegImagePlugin import JpegImageFile

from feedline.image.lazy import operations
from feedline.image.lazy.operations import PassOrder
from feedline.image.lazy.pillow_internals import STORAGE, make_ordinary
from feedline.image.lazy.pixels import Demand, InterleavedPixels, LazyPixels
from feedline.image.lazy.reading import Reading

Operation = Callable[..., Any]

WIDTH, HEIGHT = 71, 59
_PASS_ORDERS: tuple[PassOrder, ...] = (
    lambda before, after: False,
    lambda before, after: before[1] > after[1] and before[1] - after[1] > 2 * (before[0] - after[0]),  # Pillow 13
)
# These lie on both sides of each edge of that rule, and shrink or stretch each side.
_RESIZES = ((61, 39), (61, 38), (80, 58), (80, 62), (17, 11), (66, 9), (WIDTH, 30), (30, HEIGHT))
_FILTERS = ("NEAREST", "BOX", "BILINEAR", "HAMMING", "BICUBIC", "LANCZOS")
_AMOUNTS = (0.37, 1.83, -0.4, 0.6, 1.1)  # The last two show whether Pillow fuses a multiplication and an addition.
_TABLE = [(level * 37 + 11) % 256 for level in range(768)]

# These are the arguments that follow the image, for the name of each function that is replaced.
_ARGUMENTS: dict[str, tuple[tuple[Any, ...], ...]] = {
    "crop": (((3, 5, 40, 31),), ((-2, 50, 75, 64),), ((1.5, 2.5, 20.4, 30.6),)),
    "transpose": ((0,), (1,), (3,)),
    "convert": (("L",), ("RGB",), ("HSV",)),
    "point": ((_TABLE,), (_TABLE[:256],), ([level * 0.7 for level in _TABLE],)),
    "filter": (*((ImageFilter.GaussianBlur(radius),) for radius in (0.3, 1.7, (5.2, 0.9))), (ImageFilter.SMOOTH,)),
    # Fifths put many results right on a whole value, where a Pillow with fused multiply-adds rounds differently.
    "transform": (
        ((WIDTH, HEIGHT), 0, (1.0, 0.2, 0.0, 0.0, 1.0, 0.0), 2),
        ((WIDTH, HEIGHT), 0, (0.8, 0.6, -9.0, -0.6, 0.8, 20.0), 3),
        ((WIDTH, HEIGHT), 0, (0.8, 0.6, -9.0, -0.6, 0.8, 20.0), 0),
        ((WIDTH, HEIGHT), 0, (0.2, 0.0, 0.1, 0.0, 1.2, -3.0), 0),
    ),
    "adjust_hue": ((0.13,), (-0.29,)),
    "to_grayscale": ((3,),),
}


def can_run() -> bool:
    """Tell whether Pillow would let the trials' images through without a warning."""
    return Image.MAX_IMAGE_PIXELS is None or Image.MAX_IMAGE_PIXELS >= 2 * WIDTH * HEIGHT


def _verdict(trial: Callable[..., bool]) -> Callable[..., bool]:
    """A trial that raises has met a library that it does not know, and so has failed."""

    @functools.cache
    def guarded(*arguments: Any) -> bool:
        try:
            return trial(*arguments)
        except Exception:
            return False

    return guarded


@_verdict
def storage_passes() -> bool:
    """Check that a lazy image can be made, and becomes an ordinary one with the same attributes."""
    for image in _samples():
        lazy = _lazy(image)
        if not isinstance(vars(lazy)[STORAGE], LazyPixels) or not _are_equal(lazy, image.copy()):
            return False
    return True


@_verdict
def decoding_passes() -> bool:
    for mode, subsampling in (("RGB", 0), ("RGB", 1), ("RGB", 2), ("L", 0)):
        _noise(mode).save(file := io.BytesIO(), "JPEG", quality=80, subsampling=subsampling)
        lazy, expected = (JpegImageFile(io.BytesIO(file.getvalue())) for _ in range(2))
        expected.load()
        if operations.load_lazily(_reading(), lazy) is not None:
            return False
        vars(lazy)[STORAGE].planes()  # Without this, Pillow would decode both.
        if not _are_equal(lazy, expected):
            return False
    return True


@functools.cache
def pass_orders() -> dict[int, PassOrder]:
    """Return the filters that resize as Pillow does, each with the order of passes at which it does."""
    orders = {}
    for resample in (int(Image.Resampling[name]) for name in _FILTERS):
        if order := next((order for order in _PASS_ORDERS if _resize_passes(resample, order)), None):
            orders[resample] = order
    return orders


@_verdict
def _resize_passes(resample: int, order: PassOrder) -> bool:
    resize = functools.partial(operations.resize, {resample: order})
    grey = _agree(resize, Image.Image.resize, [_noise("L")], [(size, resample) for size in _RESIZES])
    return grey and _agree(resize, Image.Image.resize, [_noise("RGB")], [((66, 9), resample)])


@_verdict
def function_passes(operation: Operation, stock: Operation) -> bool:
    """Check an operation that takes an image and, perhaps, some arguments."""
    images = [*_samples(), *([_noise("HSV")] if stock.__name__ == "convert" else [])]
    return _agree(operation, stock, images, _ARGUMENTS.get(stock.__name__, [()]))


@_verdict
def fromarray_passes(stock: Operation) -> bool:
    array = np.asarray(_noise("RGB"))[::-1]
    return _are_equal(operations.fromarray(_reading(), array), stock(array))


@_verdict
def blend_passes() -> bool:
    cases = [(_noise("RGB").transpose(Image.Transpose.ROTATE_180), amount) for amount in _AMOUNTS]
    return _agree(operations.blend, Image.blend, [_noise("RGB")], cases)


@_verdict
def enhancer_passes(prepare: Operation, kind: type[ImageEnhance.Brightness], stock: Operation) -> bool:
    def enhance(reading: Reading, image: Image.Image, amount: float) -> Image.Image | None:
        enhancer, expected = object.__new__(kind), object.__new__(kind)
        stock(expected, _noise(image.mode))
        if not prepare(reading, enhancer, image) or vars(enhancer).keys() != vars(expected).keys():
            return None
        return operations.blend(reading, enhancer.degenerate, image, amount)

    return _agree(enhance, lambda image, amount: kind(image).enhance(amount), _samples(), [(0.37,), (1.83,)])


@_verdict
def compose_passes(compose: Operation, kind: type, stock: Operation) -> bool:
    from torchvision import transforms

    container = kind([transforms.ToTensor(), transforms.Normalize([0.4], [0.3])])
    return all(
        _are_equal(compose(_reading(), container, _lazy(each))[0], stock(container, each)) for each in _samples()
    )


@_verdict
def preset_passes(operation: Operation, kind: type) -> bool:
    preset, image = kind(crop_size=32, resize_size=40), _noise("RGB")
    return _are_equal(operation(_reading(), preset, image), preset.forward(image))


def _agree(
    operation: Operation, stock: Operation, images: Iterable[Image.Image], cases: Iterable[tuple[Any, ...]]
) -> bool:
    """Tell whether the operation takes some of the cases, and gives the library's result for all that it takes."""
    verdicts = [
        _are_equal(result, stock(image, *arguments))
        for image in images
        for arguments in cases
        if (result := operation(_reading(), _lazy(image), *arguments)) is not None
    ]
    return bool(verdicts) and all(verdicts)


def _are_equal(result: Any, expected: Any) -> bool:
    if type(result) is not type(expected):
        return False
    if isinstance(expected, torch.Tensor):
        return (result.dtype, result.stride()) == (expected.dtype, expected.stride()) and torch.equal(result, expected)
    if not isinstance(expected, Image.Image):
        return bool(result == expected)
    make_ordinary(result)
    attributes, wanted = ({**vars(image), STORAGE: image.tobytes()} for image in (result, expected))
    return attributes == wanted


def _reading() -> Reading:
    return Reading(None, lambda reason: None, lambda: None, Demand())


def _lazy(image: Image.Image) -> Image.Image:
    planes = InterleavedPixels.copied_from(image).planes()
    return _reading().new_image(operations.from_planes(image.mode, planes), image)


def _samples() -> list[Image.Image]:
    return [_noise(mode) for mode in operations.MODES]


@functools.cache
def _noise(mode: str) -> Image.Image:
    image = Image.frombytes(mode, (WIDTH, HEIGHT), random.Random(0).randbytes(WIDTH * HEIGHT * len(mode)))
    image.info["comment"] = b"An operation either hands this on or drops it."
    return image
