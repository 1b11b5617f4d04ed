"""Holds all that lazy images know of the inside of Pillow's images. `trials` checks it against the installed Pillow."""

from typing import Any

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from feedline.image.lazy.pixels import LazyPixels

# Before Pillow 11, `im` was a plain attribute. Since then it is a property that reads `_im`.
IM_PROPERTY: Any = vars(Image.Image).get("im")
STORAGE = "im" if IM_PROPERTY is None else "_im"
_PILLOWS_PIXELS = type(Image.new("L", (1, 1)).im)
_BLANK = vars(Image.Image())
_LOADING_STEPS, _LOADING_MODULES = ("load_prepare", "load_read", "load_end"), ("PIL.ImageFile", "PIL.JpegImagePlugin")


def held_pixels(image: Image.Image) -> LazyPixels | None:
    """Return the pixels of a lazy image, unless somebody has given the image another mode or size."""
    attributes = image.__dict__
    pixels = attributes.get(STORAGE)
    if isinstance(pixels, LazyPixels) and pixels.mode == attributes["_mode"] and pixels.size == attributes["_size"]:
        return pixels
    return None


def has_pixels(image: Image.Image) -> bool:
    """Tell whether an image is loaded and not closed."""
    is_held = isinstance(image.__dict__.get(STORAGE), (LazyPixels, _PILLOWS_PIXELS))
    return is_held and not getattr(image, "tile", None)


def new_image(pixels: LazyPixels, like: Image.Image | None) -> Image.Image:
    """Return a lazy image with the `info` that Pillow would hand on from `like`, or with none."""
    image = object.__new__(Image.Image)
    info = {} if like is None else like.info.copy()
    if like is not None and list in map(type, info.values()):  # Releases differ in whether they copy such lists.
        info = like._new(pixels).info  # type: ignore[arg-type]
    image.__dict__ = {**_BLANK, STORAGE: pixels, "_mode": pixels.mode, "_size": pixels.size, "info": info}
    return image


def make_ordinary(image: Image.Image) -> None:
    """Give a lazy image pixels of Pillow's own."""
    attributes = image.__dict__
    if isinstance(pixels := attributes.get(STORAGE), LazyPixels):
        storage = pixels.to_pillow().im
        if attributes[STORAGE] is pixels:  # Another thread may have been quicker, and have drawn on its copy.
            attributes[STORAGE] = storage


def im_property() -> property:
    """Return an `Image.im` that never shows `LazyPixels`, so that neither Pillow nor a C extension can meet them."""

    def get(image: Image.Image) -> Any:
        attributes = image.__dict__
        storage = attributes.get(STORAGE)
        if type(storage) is _PILLOWS_PIXELS:
            return storage
        make_ordinary(image)
        if IM_PROPERTY is not None:
            return IM_PROPERTY.fget(image)
        if STORAGE not in attributes:
            raise AttributeError(f"{type(image).__name__!r} object has no attribute 'im'")
        return attributes[STORAGE]

    def put(image: Image.Image, storage: Any) -> None:
        image.__dict__[STORAGE] = storage

    return property(get, put)


def is_plain_decode(image: JpegImageFile) -> bool:
    """Tell whether `load` would decode the whole file as it is, which `draft` or the user's code may have changed."""
    whole = ("jpeg", (0, 0, *image.size), 0, (image.mode, ""))
    attributes = image.__dict__
    if any(getattr(getattr(image, name), "__module__", None) not in _LOADING_MODULES for name in _LOADING_STEPS):
        return False
    return image.tile == [whole] and not image.decoderconfig and attributes[STORAGE] is None


def finish_loading(image: Any, pixels: LazyPixels) -> None:
    """Leave an opened JPEG as `load` would, but with lazy pixels."""
    image.__dict__[STORAGE] = pixels
    image.map, image.tile, image.readonly = None, [], 0
    if image._exclusive_fp:
        image.fp.close()
    image.fp = None
