"""Does Pillow's operations on lazy images.

Each function takes the `Reading` and then Pillow's own arguments. It handles only plain, valid cases and returns None
for all others. Pillow then does the call itself, and so gives its own results, warnings and errors. A result that
may itself be None is returned in a tuple.
"""

import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageFilter
from PIL.JpegImagePlugin import JpegImageFile

from feedline import _native
from feedline.image.lazy import pillow_internals
from feedline.image.lazy.pillow_internals import held_pixels
from feedline.image.lazy.pixels import (
    Edit,
    EditedPixels,
    EnhancerPixels,
    InterleavedPixels,
    JpegPixels,
    LazyPixels,
    Planes,
    Size,
)
from feedline.image.lazy.reading import Reading

PassOrder = Callable[[Size, Size], bool]  # It tells whether a resize from one size to another does the height first.

MODES = ("RGB", "L")
# Below this area, moving pixels to and from Pillow costs more than the native code saves.
SMALLEST_AREA = 64 * 64
TINY = "the image has fewer than 64 x 64 pixels"
_LARGEST_SIDE, _LARGEST_AREA = 2**16, 2**27
_LONGEST_CHAIN = 32
_TALLEST_ASPECT = 100  # Some releases of Pillow resize taller images in another way.
_MOST_METADATA_BYTES = 2**24
_LARGEST_AMOUNT = 1000
_FIXED_SIZE_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "BMP")  # Some other formats change their size as they load.
_PATIENCE, _RETRY_EVERY = 8, 32
_WHOLE_NUMBERS = (int, np.integer)
_NUMBERS = (int, float, np.integer, np.floating)
_NEAREST, _BILINEAR, _BICUBIC = Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_SMOOTH = (3, 3), 13, 0, (1, 1, 1, 1, 5, 1, 1, 1, 1)
_FLIPS: dict[int, list[Edit]] = {
    Image.Transpose.FLIP_LEFT_RIGHT: [("flip", False)],
    Image.Transpose.FLIP_TOP_BOTTOM: [("flip", True)],
    Image.Transpose.ROTATE_180: [("flip", False), ("flip", True)],
}
_CONVERSIONS: dict[tuple[str, str], Callable[[Planes], Planes] | None] = {
    ("L", "RGB"): None,
    ("RGB", "L"): _native.to_grey,
    ("RGB", "HSV"): _native.rgb_to_hsv,
    ("HSV", "RGB"): _native.hsv_to_rgb,
}


def lazy_pixels(image: Any) -> LazyPixels | None:
    """Return the pixels of a lazy image. A JPEG that was only opened so far is loaded, as any operation would."""
    kind = type(image)
    if kind is JpegImageFile:
        if image.tile:
            image.load()
    elif kind is not Image.Image:
        return None
    return held_pixels(image)


def any_pixels(image: Any, modes: tuple[str, ...] = MODES, smallest_area: int = SMALLEST_AREA) -> LazyPixels | None:
    """Return the pixels of a lazy image, or a copy of those of an ordinary one that is large enough to pay for it."""
    if (pixels := lazy_pixels(image)) is not None:
        return pixels if pixels.mode in modes else None
    kind = type(image)
    if kind is not Image.Image and not (
        kind.__module__.startswith("PIL.") and getattr(kind, "format", None) in _FIXED_SIZE_FORMATS
    ):
        return None
    width, height = image.size
    if width * height < smallest_area or image.mode not in modes or not _is_manageable(width, height):
        return None
    image.load()
    return InterleavedPixels.copied_from(image) if (image.im.mode, image.im.size) == (image.mode, image.size) else None


def from_planes(mode: str, planes: Planes) -> LazyPixels:
    return LazyPixels(mode, (planes.shape[2], planes.shape[1]), planes)


def load_lazily(reading: Reading, image: ImageFile.ImageFile) -> str | None:
    """Read a file that was only opened so far and check it, without decoding it. Return the reason if Pillow must."""
    if type(image) is not JpegImageFile:
        return "the image's class is not Pillow's own"
    (width, height), mode, demand = image.size, image.mode, reading.demand
    if mode not in MODES:
        return f"the JPEG is in {mode}"
    if not pillow_internals.is_plain_decode(image):
        return "draft(), thumbnail() or other code changed how the JPEG is decoded"
    if "progressive" in image.info:
        return "the JPEG is progressive"
    if not _is_manageable(width, height):
        return "the JPEG is huge"
    if demand.unedited_in_a_row >= _PATIENCE and demand.unedited_in_a_row % _RETRY_EVERY:
        demand.unedited_in_a_row += 1  # Checking the scan would only be more work.
        return "the code needs all pixels of the JPEG in Pillow"
    data = _read(image.fp, 4 * width * height + _MOST_METADATA_BYTES)
    if data is None:
        return "the file cannot be read in one piece"
    jpeg = _native.Jpeg(data, reading.catalogue(), width * height)
    if jpeg.shape != (len(mode), height, width):
        return "the JPEG is damaged, or of a rare kind"
    pillow_internals.finish_loading(image, JpegPixels(mode, image.size, data, jpeg, demand))
    reading.track(image)
    return None


def copy(reading: Reading, image: Image.Image, /) -> Image.Image | None:
    pixels = lazy_pixels(image)
    return None if pixels is None else reading.new_image(pixels, image)


def crop(reading: Reading, image: Image.Image, /, box: Any) -> Image.Image | None:
    if type(box) not in (tuple, list) or len(box) != 4:
        return None
    left, top, right, bottom = box
    if not (type(left) is type(top) is type(right) is type(bottom) is int):
        if not all(isinstance(side, _NUMBERS) and abs(float(side)) < _LARGEST_AREA for side in box):
            return None
        left, top, right, bottom = (round(side) for side in box)
    width, height, limit = right - left, bottom - top, Image.MAX_IMAGE_PIXELS
    if not _is_manageable(width, height) or max(abs(left), abs(top)) > _LARGEST_SIDE:
        return None
    if (limit is not None and width * height > limit) or (pixels := lazy_pixels(image)) is None:
        return None
    return _edited(reading, image, pixels, (width, height), [("crop", left, top, right, bottom)])


def resize(
    orders: Mapping[int, PassOrder], reading: Reading, image: Image.Image, /, size: Any, resample: Any = None
) -> Image.Image | None:
    """`orders` holds the filters that may be used, each with the order of passes that the installed Pillow has."""
    if resample is None:
        resample = _BICUBIC
    if type(size) not in (tuple, list) or len(size) != 2 or not isinstance(resample, int) or resample not in orders:
        return None
    if not (isinstance(size[0], _WHOLE_NUMBERS) and isinstance(size[1], _WHOLE_NUMBERS)):
        return None
    width, height = size = int(size[0]), int(size[1])
    before = image.size
    if size == before or not _is_manageable(width, height) or before[1] > _TALLEST_ASPECT * before[0]:
        return None
    # Pillow picks nearest pixels faster than an ordinary image could be copied.
    pixels = lazy_pixels(image) if resample == _NEAREST else any_pixels(image)
    if pixels is None:
        return None
    edit = ("resize", width, height, int(resample), orders[resample](before, size))
    return _edited(reading, image, pixels, size, [edit])


def transpose(reading: Reading, image: Image.Image, /, method: Any) -> Image.Image | None:
    if not isinstance(method, int) or method not in _FLIPS or (pixels := lazy_pixels(image)) is None:
        return None
    return _edited(reading, image, pixels, pixels.size, _FLIPS[method])


def transform(
    reading: Reading, image: Image.Image, /, size: Any, method: Any, data: Any, resample: Any, *, fillcolor: Any = None
) -> Image.Image | None:
    """Do the affine warps behind `rotate`, shears and shifts."""
    if not (isinstance(method, int) and method == Image.Transform.AFFINE and type(size) is tuple):
        return None
    if not (isinstance(resample, int) and resample in (_NEAREST, _BILINEAR, _BICUBIC) and type(data) in (tuple, list)):
        return None
    bands = len(image.mode)
    fill = (0,) * bands if fillcolor is None else fillcolor if type(fillcolor) is tuple else (fillcolor,)
    if len(fill) != bands or not all(type(each) is int for each in (*fill, *size)) or min(fill) < 0 or max(fill) > 255:
        return None
    if size != image.size or len(data) != 6 or not all(isinstance(each, int | float) for each in data):
        return None
    if (
        pixels := lazy_pixels(image) if resample == _NEAREST else any_pixels(image)
    ) is None or pixels.mode not in MODES:
        return None
    planes = pixels.planes() if len(set(fill)) == 1 else pixels.all_planes()
    result = _native.warp(planes, tuple(data), int(resample), fill * (3 // bands))
    return None if result is None else reading.new_image(from_planes(pixels.mode, result), image)


def convert(reading: Reading, image: Image.Image, /, mode: Any) -> Image.Image | None:
    if type(mode) is not str:
        return None
    if mode == image.mode:
        return copy(reading, image)
    if (change := (image.mode, mode)) not in _CONVERSIONS or "transparency" in image.info:
        return None
    pixels = any_pixels(image, ("RGB", "HSV")) if "HSV" in change else lazy_pixels(image)
    if pixels is None:
        return None
    if (kernel := _CONVERSIONS[change]) is None:
        return reading.new_image(EditedPixels(pixels, mode, pixels.size, []), image)
    return reading.new_image(from_planes(mode, kernel(pixels.all_planes())), image)


def tobytes(reading: Reading, image: Image.Image, /) -> bytes | None:
    """NumPy, `pickle` and `==` all get an image's pixels through this."""
    pixels = lazy_pixels(image)
    return None if pixels is None else pixels.interleaved().tobytes()


def fromarray(reading: Reading, /, obj: Any) -> Image.Image | None:
    """Take an RGB array. Pillow would copy it too, whereas it shares the memory of a grey one."""
    if type(obj) is not np.ndarray or obj.dtype != np.uint8 or obj.shape[2:] != (3,):
        return None
    if obj.size < 3 * SMALLEST_AREA or not _is_manageable(*obj.shape[:2]):
        return None
    return reading.new_image(InterleavedPixels("RGB", obj.copy()))


def histogram(reading: Reading, image: Image.Image, /, mask: Any = None) -> list[int] | None:
    pixels = lazy_pixels(image) if mask is None else None
    return None if pixels is None else _native.histogram(pixels.all_planes())


def point(reading: Reading, image: Image.Image, /, lut: Any) -> Image.Image | None:
    if (pixels := lazy_pixels(image)) is None:
        return None
    bands = len(pixels.mode)
    if callable(lut) and not isinstance(lut, Image.ImagePointHandler):
        return image.point([lut(level) for level in range(256)] * bands)  # The function must not be called twice.
    if type(lut) not in (list, tuple) or len(lut) != 256 * bands:
        return None
    try:
        table = bytes(lut)
    except (TypeError, ValueError):
        try:
            table = bytes(map(round, lut))
        except (TypeError, ValueError, OverflowError):
            return None
    return reading.new_image(from_planes(pixels.mode, _native.map_levels(pixels.all_planes(), table)), image)


def equalize(reading: Reading, image: Image.Image, /) -> Image.Image | None:
    if (pixels := lazy_pixels(image)) is None or pixels.mode not in MODES:
        return None
    return reading.new_image(from_planes(pixels.mode, _native.equalize(pixels.planes())), image)


def blur(reading: Reading, image: Image.Image, /, filter: Any) -> Image.Image | None:
    """Do a Gaussian blur, or the smoothing that `ImageEnhance.Sharpness` starts with."""
    if filter is ImageFilter.SMOOTH and filter.filterargs == _SMOOTH and (pixels := any_pixels(image)) is not None:
        return reading.new_image(from_planes(pixels.mode, _native.smooth(pixels.planes())), image)
    if type(filter) is not ImageFilter.GaussianBlur or list(vars(filter)) != ["radius"]:
        return None
    radius: Any = filter.radius
    radii = radius if type(radius) in (tuple, list) else (radius, radius)
    if len(radii) != 2 or not all(_is_amount(each) and each > 0 for each in radii):
        return None
    if (pixels := any_pixels(image)) is None:
        return None
    return reading.new_image(from_planes(pixels.mode, _native.gaussian_blur(pixels.planes(), *radii)), image)


def blend(reading: Reading, first: Any, second: Any, /, alpha: Any) -> Image.Image | None:
    if not (_is_amount(alpha) and type(first) is Image.Image and isinstance(second, Image.Image)):
        return None
    if first.mode != second.mode or first.size != second.size or (start := any_pixels(first)) is None:
        return None
    if (end := any_pixels(second)) is None:
        return None
    if type(start) is EnhancerPixels and start.source is end:
        planes = start.enhance(end.all_planes(), alpha)
    else:
        planes = _native.blend(start.all_planes(), end.all_planes(), alpha)
    return reading.new_image(from_planes(end.mode, planes), first)


def prepare_enhancer(
    enhance: Callable[[Planes, float], Planes], reading: Reading, enhancer: Any, /, image: Any
) -> tuple[None] | None:
    """Do the `__init__` of `ImageEnhance.Brightness`, `Contrast` or `Color`. Their `enhance` then calls `blend`."""
    is_colour = enhance is _native.adjust_saturation
    if not isinstance(image, Image.Image) or not pillow_internals.has_pixels(image) or "transparency" in image.info:
        return None
    if (pixels := any_pixels(image, ("RGB",) if is_colour else MODES)) is None:
        return None
    enhancer.image = image
    if is_colour:
        enhancer.intermediate_mode = "L"
    enhancer.degenerate = reading.new_image(EnhancerPixels(pixels, enhance), image if is_colour else None)
    return (None,)


def _edited(reading: Reading, image: Image.Image, pixels: LazyPixels, size: Size, edits: list[Edit]) -> Image.Image:
    if type(pixels) is EditedPixels and pixels.depth >= _LONGEST_CHAIN:
        pixels = from_planes(pixels.mode, pixels.planes())
    return reading.new_image(EditedPixels(pixels, pixels.mode, size, edits), image)


def _is_manageable(width: int, height: int) -> bool:
    return 0 < width <= _LARGEST_SIDE and 0 < height <= _LARGEST_SIDE and width * height <= _LARGEST_AREA


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and -_LARGEST_AMOUNT <= value <= _LARGEST_AMOUNT


def _read(file: Any, most_bytes: int) -> bytes | None:
    """Read a whole file. If that fails, Pillow reads it in its own way and raises whatever it meets."""
    try:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        data = file.read(size) if size <= most_bytes else None
    except Exception:
        return None
    return data if type(data) is bytes else None
