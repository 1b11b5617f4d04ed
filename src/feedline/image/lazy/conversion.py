"""Does torchvision's calls on lazy images, above all the closing conversion to a tensor.

As in `operations`, a function returns None to leave its call to torchvision. The conversion is not imitated: the real
transforms are run once on a ramp of all 256 levels, which gives a table, a type and a layout.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import functional, v2
from torchvision.transforms.functional import pil_to_tensor as _pil_to_tensor
from torchvision.transforms.functional import to_tensor as _to_tensor

from feedline import _native
from feedline.image.lazy import random_steps
from feedline.image.lazy.operations import any_pixels, from_planes, lazy_pixels
from feedline.image.lazy.pixels import LazyPixels
from feedline.image.lazy.reading import Reading, replaced
from feedline.image.translate import from_timm, from_torchvision
from feedline.image.translate.settings import Unsupported

_RAMP_HEIGHT, _RAMP_WIDTH = 8, 32
_MOST_TABLES = 256
# A tensor of this size would only push code and pixels out of the cache before it is collated.
_BYPASS_CACHE_FROM_BYTES = 2**18
_POINTWISE = frozenset(from_torchvision.POINTWISE)
_COMPOSE = (v1.Compose, v2.Compose)
_NORMALIZE = (v1.Normalize, v2.Normalize)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_METHODS = ("__call__", "forward", "transform")
_LIBRARIES = ("torch.", "torchvision.", "timm.")
_PLAIN_NUMBERS = {int, float, np.float32, np.float64}
_PLAIN_SETTINGS = {type(None), bool, torch.dtype}


@dataclass(frozen=True, slots=True)
class _Conversion:
    """What the first `steps` transforms of a sequence make of an image."""

    steps: int
    table: NDArray[Any] | None  # Its items are integers with the bits of `dtype`. None leaves the pixels as they are.
    dtype: torch.dtype
    tensor_type: type[torch.Tensor]
    is_channels_last: bool

    def apply(self, reading: Reading, pixels: LazyPixels) -> torch.Tensor:
        (width, height), channels = pixels.size, len(pixels.mode)
        shape = (height, width, channels) if self.is_channels_last else (channels, height, width)
        tensor = reading.allocate(shape, self.dtype) if reading.allocate else torch.empty(shape, dtype=self.dtype)
        if self.is_channels_last:
            tensor = tensor.permute(2, 0, 1)
        out = _bits(tensor)
        _native.look_up(pixels.planes(), self.table, out, out.nbytes >= _BYPASS_CACHE_FROM_BYTES)
        return tensor if self.tensor_type is torch.Tensor else tensor.as_subclass(self.tensor_type)


# The keys hold the transforms' settings and not the transforms, so that a changed setting gets a table of its own.
_conversions: dict[Hashable, _Conversion | None] = {}


def compose(reading: Reading, container: Any, value: Any, /) -> tuple[Any] | None:
    """Run a `Compose` on one input."""
    if type(container.transforms) not in (list, tuple) or from_torchvision.has_global_hooks():
        return None
    steps = _flatten(container.transforms)
    position = 0
    while position < len(steps):
        step = steps[position]
        if _may_be_pointwise(type(step)) and isinstance(value, Image.Image):
            tensor, count = _convert_by_steps(reading, value, steps[position:])
            if count:
                value, position = tensor, position + count
                continue
        result = None
        if type(step) in random_steps.STEPS and isinstance(value, Image.Image):
            reading.draws = reading.draws or random_steps.ScalarDraws()
            result = random_steps.run_step(reading.draws, step, value)
        value, position = step(value) if result is None else result, position + 1
    return (value,) if steps else None


def preset(forward: Callable[..., Any], reading: Reading, transform: Any, /, img: Any) -> torch.Tensor | None:
    """Do what a pretrained classifier's `weights.transforms()` does, as long as its method is `forward`."""
    if not (isinstance(img, Image.Image) and from_torchvision.is_preset(transform)):
        return None
    if type(transform).forward is not forward or from_torchvision.has_global_hooks():
        return None
    img = functional.resize(img, transform.resize_size, transform.interpolation, antialias=transform.antialias)
    img = functional.center_crop(img, transform.crop_size)
    mean, std = _numbers(transform.mean), _numbers(transform.std)
    steps = [_pil_to_tensor, _to_float, lambda tensor: functional.normalize(tensor, transform.mean, transform.std)]
    value, count = _convert(reading, img, steps, (mean, std)) if mean and std else (None, 0)
    return functools.reduce(lambda value, step: step(value), steps[count:], value if count else img)


def to_tensor(reading: Reading, /, pic: Any) -> torch.Tensor | None:
    return _convert(reading, pic, [_to_tensor], "to_tensor")[0]


def pil_to_tensor(reading: Reading, /, pic: Any) -> torch.Tensor | None:
    # No arithmetic is saved here, so an ordinary image would gain nothing.
    return None if lazy_pixels(pic) is None else _convert(reading, pic, [_pil_to_tensor], "pil_to_tensor")[0]


def adjust_hue(reading: Reading, /, img: Any, hue_factor: Any) -> Image.Image | None:
    if not (isinstance(hue_factor, float) and -0.5 <= hue_factor <= 0.5 and isinstance(img, Image.Image)):
        return None
    if "transparency" in img.info or (pixels := any_pixels(img, ("RGB",), smallest_area=1)) is None:
        return None
    return reading.new_image(from_planes("RGB", _native.shift_hue(pixels.all_planes(), int(hue_factor * 255) % 256)))


def to_grayscale(reading: Reading, /, img: Any, num_output_channels: Any) -> Image.Image | None:
    if type(num_output_channels) is not int or num_output_channels != 3 or not isinstance(img, Image.Image):
        return None
    if "transparency" in img.info or (pixels := any_pixels(img)) is None:
        return None
    return reading.new_image(from_planes("RGB", _native.to_grey(pixels.planes())))


def _to_float(tensor: torch.Tensor) -> Any:
    return functional.convert_image_dtype(tensor, torch.float)


def _flatten(transforms: Sequence[Any]) -> list[Any]:
    """Unpack each nested `Compose`, so that a conversion that spans two of them is still one look-up."""
    steps = []
    for step in transforms:
        is_plain = type(step) in _COMPOSE and type(step.transforms) is list and not from_torchvision.is_altered(step)
        if is_plain and step.transforms:
            steps += _flatten(step.transforms)
        else:
            steps.append(step)
    return steps


def _may_be_pointwise(kind: type) -> bool:
    return kind in _POINTWISE or (kind.__name__ in from_timm.POINTWISE and kind.__module__.startswith("timm."))


def _convert_by_steps(reading: Reading, image: Image.Image, steps: list[Any]) -> tuple[torch.Tensor | None, int]:
    key = []
    for step in steps:
        if not _may_be_pointwise(type(step)) or (settings := _settings(step)) is None:
            break
        key.append(settings)
    return _convert(reading, image, steps[: len(key)], tuple(key))


def _convert(reading: Reading, image: Any, steps: list[Any], settings: Hashable) -> tuple[torch.Tensor | None, int]:
    """Return the tensor that some of `steps` make of `image`, and how many of them that took."""
    # A side of one pixel leaves its stride open, and a mode of torch's, such as a default device, may change anything.
    if not isinstance(image, Image.Image) or min(image.size) < 2 or torch.overrides.has_torch_function_unary(image):
        return None, 0
    key = (settings, image.mode, torch.get_default_dtype())
    try:
        conversion = _conversions[key]
    except KeyError:
        if len(_conversions) >= _MOST_TABLES:
            _conversions.clear()
        with replaced(None):
            conversion = _conversions[key] = _learn(steps, image.mode)
    if conversion is None or (pixels := any_pixels(image, smallest_area=1)) is None:
        return None, 0
    return conversion.apply(reading, pixels), conversion.steps


def _settings(step: Any) -> tuple[Any, ...] | None:
    """Return all that decides what a pointwise transform does, or None if some of that cannot be told."""
    kind, attributes = type(step), step.__dict__
    if from_torchvision.is_altered(step):
        return None
    methods = tuple(map(kind.__dict__.get, _METHODS))
    if kind in _NORMALIZE:
        mean, std = _numbers(attributes.get("mean")), _numbers(attributes.get("std"))
        return None if mean is None or std is None else (kind, methods, mean, std, bool(attributes.get("inplace")))
    dtype, scale = attributes.get("dtype"), attributes.get("scale")
    return (kind, methods, dtype, scale) if {type(dtype), type(scale)} <= _PLAIN_SETTINGS else None


def _numbers(values: Any) -> tuple[Any, ...] | None:
    """Describe a mean or a deviation that has one number for each channel. How it is held can change its rounding."""
    kind, dtype = type(values), None
    if kind is np.ndarray or (kind is torch.Tensor and values.is_cpu and not values.requires_grad):
        values, dtype = values.tolist(), values.dtype
    if type(values) not in (list, tuple):
        values = (values,)
    return (kind, dtype, *values) if _PLAIN_NUMBERS.issuperset(map(type, values)) else None


def _learn(steps: list[Any], mode: str) -> _Conversion | None:
    """Run the steps on a ramp, as far as they give a tensor that a table can give too."""
    if mode not in ("RGB", "L"):
        return None
    probe: Any = Image.frombytes("L", (_RAMP_WIDTH, _RAMP_HEIGHT), bytes(range(256))).convert(mode)
    conversion = None
    for count, step in enumerate(steps, 1):
        # What v1 makes of a tensor's subclass depends on a global setting.
        is_subclass = isinstance(probe, torch.Tensor) and type(probe) is not torch.Tensor
        if not _is_the_librarys_own(step) or (is_subclass and not isinstance(step, v2.Transform)):
            break
        try:
            probe = step(probe)
        except Exception:  # The step raises this again when it is given the real image.
            break
        conversion = _describe(probe, len(mode), count) or conversion
    return conversion


def _is_the_librarys_own(step: Callable[..., Any]) -> bool:
    """Tell whether a transform's methods are those that its class came with."""
    if inspect.isfunction(step):
        return True
    try:
        from_timm.class_name(step)
    except Unsupported:
        return False
    methods = (getattr(type(step), name, None) for name in _METHODS)
    return all(
        method is None or getattr(method, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES)
        for method in methods
    )


def _describe(probe: Any, channels: int, steps: int) -> _Conversion | None:
    if not isinstance(probe, torch.Tensor) or probe.shape != (channels, _RAMP_HEIGHT, _RAMP_WIDTH):
        return None
    is_channels_last = probe.stride() == (1, _RAMP_WIDTH * channels, channels)
    if not (is_channels_last or probe.stride() == (256, _RAMP_WIDTH, 1)) or probe.dtype.itemsize not in _INTEGERS:
        return None
    table = _bits(probe.as_subclass(torch.Tensor).reshape(channels, 256).contiguous()).copy()
    is_identity = probe.dtype.itemsize == 1 and bool((table == np.arange(256)).all())
    return _Conversion(steps, None if is_identity else table, probe.dtype, type(probe), is_channels_last)


def _bits(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a tensor's memory as an array, also if NumPy lacks its dtype."""
    dtype = tensor.dtype
    return (
        tensor if dtype is torch.float32 or dtype is torch.uint8 else tensor.view(_INTEGERS[dtype.itemsize])
    ).numpy()
