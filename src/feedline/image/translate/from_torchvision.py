"""Translates torchvision's transforms, v1 and v2.

This is the only file that leans on torchvision's internals: the class of its presets, the names of the methods that a
transform calls, its module for PIL images, torch's hook dicts, and what v2 keeps in private attributes (`_fill`,
`_log_ratio`, `_policies` and the augmentation spaces). tests/image/test_library_internals.py fails when they change.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import _functional_pil, v2
from torchvision.transforms._presets import ImageClassification

from feedline.image import recipe
from feedline.image.augment import effects
from feedline.image.augment.entries import (
    TORCHVISION_NAMES,
    TORCHVISION_PLAIN,
    TORCHVISION_SHIFTS,
    TorchvisionEntry,
    torchvision_shifts,
)
from feedline.image.augment.erasing import Erasing
from feedline.image.augment.operations import Grayscale, Jitter, Operation, Policy, RandomChoice
from feedline.image.translate import settings
from feedline.image.translate.settings import Unsupported

# Both v1 and v2 call this module's functions for PIL images.
pillow_kernels = _functional_pil
Preset = ImageClassification
# Each result of these depends on one pixel value and its channel alone.
POINTWISE = (
    *(v1.ToTensor, v1.PILToTensor, v1.ConvertImageDtype, v1.Normalize),
    *(v2.ToTensor, v2.PILToTensor, v2.ConvertImageDtype, v2.Normalize, v2.ToImage, v2.ToDtype, v2.ToPureTensor),
)
# A transform no longer does what its class says if one of these is replaced on the object.
_METHODS = (
    *("forward", "transform", "get_params", "make_params"),
    *("_transform", "_get_params"),  # Before torchvision 0.21, v2 had these for `transform` and `make_params`.
    *("_generate_value", "_get_random_item", "_apply_image_or_video_transform"),
)
_POLICIES = (
    *(v1.RandAugment, v1.TrivialAugmentWide, v1.AutoAugment),
    *(v2.RandAugment, v2.TrivialAugmentWide, v2.AutoAugment),
)
_JITTERS = (
    ("brightness", effects.brightness),
    ("contrast", effects.contrast),
    ("saturation", effects.saturation),
    ("hue", effects.hue),
)

_AUTO_AUGMENT_BINS = 10
_TRIAL_SIZES = (224, 500), (97, 32)  # Each is a height and a width.


def is_altered(transform: Any) -> bool:
    """Tell whether the object has a hook or a replaced method, so that its class no longer says what it does."""
    attributes = getattr(transform, "__dict__", {})
    if attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"):
        return True
    is_replaced = not attributes.keys().isdisjoint(_METHODS)
    return is_replaced and type(transform).__module__.startswith(("torchvision.", "torch."))


def has_global_hooks() -> bool:
    """Tell whether there is a hook that torch calls for every module."""
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def is_preset(transform: Any) -> bool:
    """Tell whether this is what a pretrained classifier's `weights.transforms()` returns."""
    return type(transform) is ImageClassification and not is_altered(transform)


def preset_steps(preset: Any) -> Iterator[Any]:
    """Yield ordinary transforms that together do what a preset does to a PIL image."""
    yield v1.Resize(preset.resize_size, preset.interpolation)
    yield v1.CenterCrop(preset.crop_size)
    yield from (v1.PILToTensor(), v1.ConvertImageDtype(torch.float), v1.Normalize(preset.mean, preset.std))


def translate(transform: Any, channels: int, stream: int) -> recipe.GeometryStep | Operation | Erasing:
    kind = type(transform)
    if kind in (v1.Resize, v2.Resize):
        return _resize(transform)
    if kind in (v1.CenterCrop, v2.CenterCrop):
        return recipe.CenterCrop(*settings.size(transform.size))
    if kind in (v1.RandomCrop, v2.RandomCrop):
        return _random_crop(transform, channels, stream)
    if kind in (v1.RandomResizedCrop, v2.RandomResizedCrop):
        size, scale = settings.size(transform.size), settings.bounds("scale", transform.scale)
        return recipe.RandomResizedCrop(
            *size, scale, _ratio(transform), settings.resize_filter(transform.interpolation), stream
        )
    if kind in (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip, v1.RandomVerticalFlip, v2.RandomVerticalFlip):
        vertical = kind in (v1.RandomVerticalFlip, v2.RandomVerticalFlip)
        return recipe.RandomFlip(vertical, settings.probability(transform.p), stream)
    if kind in _POLICIES:
        return _policy(transform, channels, stream)
    if kind in (v1.ColorJitter, v2.ColorJitter):
        return _jitter(transform, stream)
    if kind in (v1.Grayscale, v2.Grayscale):
        if transform.num_output_channels != channels:
            raise settings.bad_value("num_output_channels", transform.num_output_channels, f"the image's {channels}")
        return Grayscale()
    if kind in (v1.RandomGrayscale, v2.RandomGrayscale):
        return sometimes((Grayscale(),), transform.p, stream)
    if kind in (v1.RandomErasing, v2.RandomErasing):
        return _erasing(transform, channels, stream)
    raise Unsupported(
        "is not a transform that Feedline knows, and only steps before it can be fused; do it last, or on the GPU"
    )


def sometimes(operations: tuple[Operation, ...], probability: Any, stream: int) -> RandomChoice:
    share = settings.probability(probability)
    return RandomChoice((operations, ()), (share, 1 - share), stream)


def _resize(transform: Any) -> recipe.GeometryStep:
    longest = 0 if transform.max_size is None else settings.whole("max_size", transform.max_size, 1)
    sides = [0] if transform.size is None and longest else settings.whole_numbers("size", transform.size, (1, 2), 1)
    if longest and (len(sides) == 2 or longest <= sides[0]):
        raise settings.bad_value("max_size", longest, "more than a size of one number")
    name = settings.resize_filter(transform.interpolation)
    if len(sides) == 2:
        return recipe.Resize(sides[0], sides[1], name)
    return recipe.ResizeKeepingAspect(sides[0], longest, name)


def _random_crop(transform: Any, channels: int, stream: int) -> recipe.GeometryStep:
    padding = [0] if transform.padding is None else settings.whole_numbers("padding", transform.padding, (1, 2, 4), 0)
    left, top, right, bottom = padding * (4 // len(padding))
    if isinstance(transform, v2.RandomCrop) and len(padding) == 4:
        top, right = right, top  # v2 keeps the padding as left, right, top, bottom.
    fill, mode = _fill(transform, channels), settings.pad_mode(transform.padding_mode)
    if mode in ("reflect", "symmetric") and transform.pad_if_needed and any(padding):
        raise Unsupported(f"pads twice in mode {mode!r}; use either padding or pad_if_needed to run natively")
    sides = (left, top, right, bottom)
    return recipe.RandomCrop(*settings.size(transform.size), sides, bool(transform.pad_if_needed), fill, mode, stream)


def _fill(transform: Any, channels: int) -> recipe.Colour:
    """Return the fill colour. v2 ignores its `fill` attribute, and uses a dict with a value for each type of input."""
    by_type = getattr(transform, "_fill", None)
    if by_type is None:
        return settings.colour(transform.fill, channels)
    return settings.colour(by_type["others"] if list(by_type) == ["others"] else by_type, channels)


def _ratio(transform: Any) -> tuple[float, float]:
    ratio = settings.positive_bounds("ratio", transform.ratio)
    if isinstance(transform, v2.Transform):
        # v2 draws from a copy that it took at construction, and so ignores a later change.
        drawn_from = transform._log_ratio.exp().tolist()
        if not all(math.isclose(a, b, rel_tol=1e-5) for a, b in zip(drawn_from, ratio, strict=True)):
            raise Unsupported("had its ratio changed after construction; make a new one to run natively")
    return ratio


def _jitter(transform: Any, stream: int) -> Jitter:
    ranges = []
    for name, effect in _JITTERS:
        if (value := getattr(transform, name)) is not None:
            low, high = settings.bounds(name, value, -0.5 if name == "hue" else 0.0)
            if name == "hue" and high > 0.5:
                raise settings.bad_value(name, value, "at most 0.5")
            ranges.append((effect, low, high))
    return Jitter(tuple(ranges), stream)


def _erasing(transform: Any, channels: int, stream: int) -> Erasing:
    value, (narrowest, widest) = transform.value, _ratio(transform)
    colour = None
    if value is not None and not isinstance(value, str):
        colour = tuple(
            settings.number("value", each) for each in (value if isinstance(value, list | tuple) else [value])
        )
        if len(colour) not in (1, channels):
            raise settings.bad_value("value", value, f"one number or {channels}")
    return Erasing(
        settings.probability(transform.p),
        settings.bounds("scale", transform.scale),
        (math.log(narrowest), math.log(widest)),
        (1, 1),
        "per pixel" if colour is None else colour * (channels // len(colour)),
        stream,
    )


def _policy(transform: Any, channels: int, stream: int) -> Policy:
    """Translate RandAugment, TrivialAugmentWide or AutoAugment. The magnitudes are read from the object."""
    is_v2 = isinstance(transform, v2.Transform)
    is_auto = isinstance(transform, v1.AutoAugment | v2.AutoAugment)
    bins = _AUTO_AUGMENT_BINS if is_auto else settings.whole("num_magnitude_bins", transform.num_magnitude_bins, 2)
    resampling, fill = settings.resampling(transform.interpolation), _fill(transform, channels)
    space = _checked_space(transform, bins)

    def entry(name: str, probability: Any, number: Any) -> TorchvisionEntry:
        magnitudes, is_signed = space[name]
        if number is not None and magnitudes != ():
            number = settings.whole("magnitude", number, 0, bins - 1)
        return TorchvisionEntry(
            name, settings.probability(probability), magnitudes, bins, number, is_signed, resampling, fill
        )

    if is_auto:
        policies = transform._policies if is_v2 else transform.policies
        if not policies or any(
            len(each) > 2 or any(n is None and space[m][0] != () for m, _, n in each) for each in policies
        ):
            raise Unsupported("has policies of an unusual form; use one of torchvision's to run natively")
        return Policy(tuple(tuple(entry(*fields) for fields in each) for each in policies), 1, None, stream)
    if isinstance(transform, v1.RandAugment | v2.RandAugment):
        count, number = settings.whole("num_ops", transform.num_ops, 0), transform.magnitude
        settings.whole("magnitude", number, 0, bins - 1)
        return Policy(tuple((entry(name, 1, number),) for name in space), count, None, stream)
    return Policy(tuple((entry(name, 1, None),) for name in space), 1, None, stream)


def _checked_space(transform: Any, bins: int) -> dict[str, tuple[tuple[float, ...] | None, bool]]:
    """Return each operation's magnitudes and whether they take a sign. Two sizes show which depend on the image."""
    one, other = (_space(transform, bins, *size) for size in _TRIAL_SIZES)
    space: dict[str, tuple[tuple[float, ...] | None, bool]] = {}
    for name, (magnitudes, is_signed) in one.items():
        needs_magnitudes = name != "Identity" and name not in TORCHVISION_PLAIN
        if name in TORCHVISION_NAMES and one[name] == other[name] and len(magnitudes) == bins * needs_magnitudes:
            space[name] = magnitudes, is_signed
        elif name in TORCHVISION_SHIFTS and all(
            tuple(map(int, each[name][0])) == torchvision_shifts(size[1 - TORCHVISION_SHIFTS.index(name)], bins)
            for each, size in zip((one, other), _TRIAL_SIZES, strict=True)
        ):
            space[name] = None, is_signed
        else:
            raise Unsupported(f"has an operation {name} that Feedline does not know; leave it out to run natively")
    return space


def _space(transform: Any, bins: int, height: int, width: int) -> dict[str, tuple[tuple[float, ...], bool]]:
    is_v2 = isinstance(transform, v2.Transform)
    if is_v2:
        space = {
            name: (make(bins, height, width), sign) for name, (make, sign) in transform._AUGMENTATION_SPACE.items()
        }
    elif isinstance(transform, v1.TrivialAugmentWide):
        space = transform._augmentation_space(bins)
    else:
        space = transform._augmentation_space(bins, (height, width))
    result = {}
    for name, (magnitudes, is_signed) in space.items():
        values = [] if magnitudes is None or magnitudes.ndim == 0 else magnitudes.tolist()
        unit = 255.0 if is_v2 and name == "Solarize" else 1.0
        result[name] = tuple(unit * value for value in values), bool(is_signed)
    return result
