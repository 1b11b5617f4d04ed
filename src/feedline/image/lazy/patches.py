"""Holds all the patching of other libraries that lazy images need.

Patches are in place only while some thread reads a batch, and on any other thread they call the library's own code.
They come in groups, so that a batch without images pays only for `FILE_LOAD`, which notices the first one.
"""

import dis
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType, FunctionType
from typing import Any

from PIL import Image, ImageEnhance, ImageFile, ImageOps

from feedline import _native
from feedline.image.lazy import operations, pillow_internals, trials
from feedline.image.lazy.pillow_internals import STORAGE
from feedline.image.lazy.pixels import LazyPixels
from feedline.image.lazy.reading import Reading, current, replaced
from feedline.image.lazy.trials import Operation

# A patch is an object, the name of its attribute, the library's own value or None, and the replacement.
Patch = tuple[Any, str, Any, Any]

_POP_TOP = bytes([dis.opmap["POP_TOP"]])
_TRUSTED = ("torch.", "torchvision.", __name__)
_lock = threading.RLock()


class PatchGroup:
    """Patches that are in place while they have users. They are made at their first use, which runs their trials."""

    def __init__(self, make: Callable[[], Iterator[Patch | None]]) -> None:
        self._make = make
        self._users: set[object] = set()
        self._patches: list[Patch] | None = None

    def prepare(self) -> list[Patch]:
        if self._patches is None:
            with replaced(None):
                patches = [patch for patch in self._make() if patch]
            with _lock:
                if self._patches is None:
                    self._patches = patches
        return self._patches

    def acquire(self, user: object) -> None:
        """Both this and `release` may be repeated, so that a Ctrl-C in the middle of either does no lasting harm."""
        patches = self.prepare()
        with _lock:
            self._users.add(user)
            # What somebody else has replaced is left alone, both here and in `release`.
            for owner, name, stock, replacement in patches:
                if _own(owner, name) is stock:
                    setattr(owner, name, replacement)

    def release(self, user: object) -> None:
        with _lock:
            self._users.discard(user)
            for owner, name, stock, replacement in () if self._users else self._patches or ():
                if _own(owner, name) is replacement:
                    if stock is None:
                        delattr(owner, name)
                    else:
                        setattr(owner, name, stock)


def is_torchvision_unchanged() -> bool:
    """Tell whether the code that Feedline would skip is still torchvision's. A script may replace it at any time."""
    return all(_is_stock(getattr(owner, name), _TRUSTED) for owner, name in _skipped_in_torchvision())


@functools.cache
def _skipped_in_torchvision() -> list[tuple[Any, str]]:
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    from feedline.image.translate.from_torchvision import POINTWISE, Preset

    functions = ("to_tensor", "pil_to_tensor", "to_image", "normalize", "convert_image_dtype", "to_dtype")
    classes = (v1.Compose, v2.Compose, v1.RandomResizedCrop, v1.RandomHorizontalFlip, Preset, *POINTWISE)
    places = [
        *itertools.product((v1.functional, v2.functional), (*functions, "get_dimensions")),
        *itertools.product(classes, ("__call__", "forward")),
    ]
    return [(owner, name) for owner, name in places if hasattr(owner, name)]


def guards_pixels() -> bool:
    """Tell whether `Image.im` is patched, without which no image may be lazy."""
    return getattr(Image.Image, "im", None) is _IM


def _own(owner: Any, name: str) -> Any:
    """Return an attribute that is not inherited."""
    return owner.__code__ if name == "__code__" else vars(owner).get(name)


def _load_of(owner: type[Image.Image]) -> Iterator[Patch | None]:
    stock = vars(owner)["load"]
    yield (owner, "load", stock, _load(stock, owner is ImageFile.ImageFile)) if _is_stock(stock, "PIL.") else None


def _pillow() -> Iterator[Patch | None]:
    yield Image.Image, "im", pillow_internals.IM_PROPERTY, _IM
    for name in ("copy", "crop", "transpose", "transform", "convert", "tobytes", "histogram", "point", "filter"):
        operation = getattr(operations, "blur" if name == "filter" else name)
        yield _attribute(Image.Image, name, operation, partial(trials.function_passes, operation))
    orders = trials.pass_orders()
    yield _attribute(Image.Image, "resize", partial(operations.resize, orders), lambda stock: bool(orders))
    yield _attribute(Image, "blend", operations.blend, lambda stock: trials.blend_passes())
    yield _attribute(Image, "fromarray", operations.fromarray, trials.fromarray_passes)
    yield _attribute(ImageOps, "equalize", operations.equalize, partial(trials.function_passes, operations.equalize))
    for kind, enhance in (
        (ImageEnhance.Brightness, _native.adjust_brightness),
        (ImageEnhance.Contrast, _native.adjust_contrast),
        (ImageEnhance.Color, _native.adjust_saturation),
    ):
        prepare = partial(operations.prepare_enhancer, enhance)
        yield _attribute(kind, "__init__", prepare, partial(trials.enhancer_passes, prepare, kind))


def _torchvision() -> Iterator[Patch | None]:
    from torchvision.transforms import Compose, functional, v2

    from feedline.image.lazy import conversion
    from feedline.image.translate.from_torchvision import Preset, pillow_kernels

    for owner, name in ((Compose, "__call__"), (v2.Compose, "forward")):
        yield _attribute(owner, name, conversion.compose, partial(trials.compose_passes, conversion.compose, owner))
    # TorchScript could not compile a patched `forward`, so the preset's class gets a `__call__` of its own instead.
    if _is_stock(Preset.forward, "torchvision."):
        preset = partial(conversion.preset, Preset.forward)
        if trials.preset_passes(preset, Preset):
            yield Preset, "__call__", None, _dispatcher(preset, Preset.__call__)
    for module, names in (
        (functional, ("to_tensor", "pil_to_tensor")),
        (pillow_kernels, ("adjust_hue", "to_grayscale")),
    ):
        for name in names:
            yield _code(getattr(module, name), getattr(conversion, name))


def _attribute(owner: Any, name: str, operation: Operation, passes: Callable[[Operation], bool]) -> Patch | None:
    stock = vars(owner).get(name)
    if not _is_stock(stock, ("PIL.", "torchvision.")):
        return None
    return owner, name, stock, _dispatcher(operation if passes(stock) else partial(_count_failed_trial, stock), stock)


def _code(function: Any, operation: Operation) -> Patch | None:
    """Patch a function's code and not its name, because scripts and torchvision v2 hold the function itself."""
    if not _is_stock(function, "torchvision.") or function.__closure__:
        return None
    stock = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    if not trials.function_passes(operation, stock):
        operation = partial(_count_failed_trial, stock)
    dispatcher, code = _dispatcher(operation, stock), _forward.__code__
    constants = tuple(dispatcher if each == "dispatcher" else each for each in code.co_consts)
    return function, "__code__", function.__code__, code.replace(co_consts=constants)


def _forward(*arguments: Any, **options: Any) -> Any:
    dispatcher: Any = "dispatcher"  # This code runs with torchvision's globals, so `_code` puts the function here.
    return dispatcher(*arguments, **options)


def _is_stock(function: Any, library: str | tuple[str, ...]) -> bool:
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith(library)


def _dispatcher(operation: Operation, stock: Operation) -> Operation:
    @functools.wraps(stock)
    def dispatch(*arguments: Any, **options: Any) -> Any:
        if (reading := current.reading) is not None:
            try:
                result = operation(reading, *arguments, **options)
            except TypeError as error:
                # Without a deeper frame, the operation does not have these parameters, and so was not run.
                if error.__traceback__ is None or error.__traceback__.tb_next:
                    raise
            else:
                if result is not None:
                    return result[0] if type(result) is tuple else result
        return stock(*arguments, **options)

    return dispatch


def _count_failed_trial(stock: Operation, reading: Reading, /, *arguments: Any, **options: Any) -> None:
    reading.count(f"the installed {stock.__qualname__} gives other results than Feedline's")


def _load(stock: Operation, opens_files: bool) -> Operation:
    """Patch `load`. It returns an object that reads and writes pixels, so it is lazy only if nobody takes that."""

    @functools.wraps(stock)
    def load(self: Any) -> Any:
        reading, is_unread_file = current.reading, opens_files and bool(getattr(self, "tile", None))
        if reading is None and current.notice is not None:
            reading = current.notice(self, is_unread_file)
        if reading is None:
            return stock(self)
        if is_unread_file:
            reason = _reason_to_decode(self, sys._getframe(1)) or operations.load_lazily(reading, self)
            reading.count(reason)
            return None if reason is None else stock(self)
        is_lazy = isinstance(self.__dict__.get(STORAGE), LazyPixels) and self.palette is None
        return None if is_lazy and _drops_result(sys._getframe(1)) else stock(self)

    return load


def _reason_to_decode(image: Image.Image, caller: FrameType) -> str | None:
    if image.width * image.height < operations.SMALLEST_AREA:
        return operations.TINY
    if image.format != "JPEG":
        return f"the format is {image.format}"
    if not _drops_result(caller):
        return "the code uses what load() returns"
    return None if trials.decoding_passes() else "the installed Pillow decodes JPEGs to other pixels"


def _drops_result(caller: FrameType) -> bool:
    """Tell whether the caller's next instruction throws the result away. Zeros are the caches between instructions."""
    code, call = caller.f_code, caller.f_lasti
    return code.co_code[call + 2 : call + 34 : 2].lstrip(b"\0")[:1] == _POP_TOP and "load" in code.co_names


def _after_fork() -> None:
    """A child reads no batch, but keeps the patches, since it may have inherited lazy images from any thread."""
    global _lock
    _lock = threading.RLock()
    current.reading = current.notice = None


os.register_at_fork(after_in_child=_after_fork)

_IM = pillow_internals.im_property()
FILE_LOAD, IMAGE_LOAD = (PatchGroup(partial(_load_of, owner)) for owner in (ImageFile.ImageFile, Image.Image))
PILLOW, TORCHVISION = PatchGroup(_pillow), PatchGroup(_torchvision)
