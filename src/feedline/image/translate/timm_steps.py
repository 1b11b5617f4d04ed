"""Reads the parameters of timm's transforms, without importing timm."""

from typing import Any

from feedline.image import recipe
from feedline.image.augment.erasing import Erasing
from feedline.image.augment.operations import Operation
from feedline.image.translate import settings, timm_policies
from feedline.image.translate.settings import Unsupported

POINTWISE = ("ToNumpy", "ToTensor", "MaybeToTensor", "MaybePILToTensor")


def timm_step(name: str, transform: Any, channels: int, stream: int) -> recipe.Step | Operation | Erasing:
    """`name` is what `timm_code.class_name` says of `transform`."""
    match name:
        case "RandomResizedCropAndInterpolation":
            scale, ratio = settings.bounds("scale", transform.scale), settings.positive_bounds("ratio", transform.ratio)
            return recipe.RandomResizedCrop(*_size(transform), scale, ratio, _filter(transform), stream)
        case "ResizeKeepRatio":
            return _resize(transform, stream)
        case "CenterCropOrPad" | "RandomCropOrPad":
            size = _size(transform)
            fill, mode = settings.colour(transform.fill, channels), settings.pad_mode(transform.padding_mode)
            if name == "CenterCropOrPad":
                return recipe.CenterCrop(*size, fill, mode)
            return recipe.RandomCropOrPad(*size, fill, mode, stream)
        case "RandAugment":
            return timm_policies.rand_augment(transform, channels, stream)
        case "AutoAugment":
            return timm_policies.auto_augment(transform, channels, stream)
        case "RandomErasing":
            return _erasing(transform, channels, stream)
    raise Unsupported("stands outside a policy; put it in timm's RandAugment or AutoAugment to run natively")


def _size(transform: Any) -> tuple[int, int]:
    height, width = settings.whole_numbers("size", transform.size, (2,), 1)
    return height, width


def _filter(transform: Any) -> recipe.DrawnFilter:
    if not isinstance(transform.interpolation, list | tuple):
        return settings.resize_filter(transform.interpolation)
    if sorted(map(settings.resize_filter, transform.interpolation)) != ["bicubic", "bilinear"]:
        raise settings.odd("interpolation", transform.interpolation, "bilinear, bicubic or 'random'")
    return "random"


def _resize(transform: Any, stream: int) -> recipe.Step:
    size, name, longest = _size(transform), _filter(transform), settings.number("longest", transform.longest)
    if not 0 <= longest <= 1:
        raise settings.odd("longest", longest, "a number from 0 to 1")
    scales, stretches = map(settings.probability, (transform.random_scale_prob, transform.random_aspect_prob))
    if name != "random" and not scales and not stretches:
        return recipe.ResizeToFit(*size, longest, name)
    return recipe.RandomResizeToFit(
        *size,
        longest,
        name,
        scales,
        settings.positive_bounds("random_scale_range", transform.random_scale_range),
        bool(transform.random_scale_area),
        stretches,
        settings.positive_bounds("random_aspect_range", transform.random_aspect_range),
        stream,
    )


def _erasing(transform: Any, channels: int, stream: int) -> Erasing:
    fewest = settings.whole("min_count", transform.min_count, 0)
    return Erasing(
        settings.probability(transform.probability),
        settings.bounds("min_area and max_area", (transform.min_area, transform.max_area)),
        settings.bounds("log_aspect_ratio", transform.log_aspect_ratio, -100.0),
        (fewest, settings.whole("max_count", transform.max_count, fewest)),
        "per pixel" if transform.per_pixel else "per channel" if transform.rand_color else (0.0,) * channels,
        stream,
    )
