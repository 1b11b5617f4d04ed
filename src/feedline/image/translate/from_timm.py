"""Translates timm's transforms, without importing timm.

This is the only file that leans on timm's internals: the attributes of its transforms, and the code of its functions. A
version number would not show a patched function, and would shut out releases that changed nothing here. So each
function is known by a digest of its syntax tree, and of the functions and numbers of timm's that it names. The digests
are in `timm_digests`, and tests/image/test_library_internals.py fails when one changes.
"""

import ast
import functools
import hashlib
import inspect
import math
import textwrap
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from feedline.image import recipe
from feedline.image.augment.entries import TIMM_FULL_MAGNITUDE, TIMM_MATRICES, TIMM_PLAIN, TimmEntry
from feedline.image.augment.erasing import Erasing
from feedline.image.augment.operations import Operation, Policy
from feedline.image.translate import settings
from feedline.image.translate.settings import Unsupported
from feedline.image.translate.timm_digests import DIGESTS

POINTWISE = ("ToNumpy", "ToTensor", "MaybeToTensor", "MaybePILToTensor")

_MODULES = ("timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing")
_WITHOUT_EFFECT = ("annotation", "returns", "type_comment", "kind", "ctx")

# An effect is exact only for the arguments that its usual level functions give, whose names begin like this.
_LEVEL_PREFIXES = {
    **dict.fromkeys(["color", "contrast", "brightness", "sharpness"], "_enhance"),
    **dict.fromkeys(["gaussian_blur", "gaussian_blur_rand", "desaturate"], "_minmax"),
    **{name: "_" + name.replace("_x", "").replace("_y", "") for name in TIMM_MATRICES},
    **{name: "_" + name for name in ("rotate", "posterize", "solarize", "solarize_add")},
}


def translate(name: str, transform: Any, channels: int, stream: int) -> recipe.GeometryStep | Operation | Erasing:
    """Translate one transform. `name` is what `class_name` returns for it."""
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
            return _rand_augment(transform, channels, stream)
        case "AutoAugment":
            return _auto_augment(transform, channels, stream)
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
        raise settings.bad_value("interpolation", transform.interpolation, "bilinear, bicubic or 'random'")
    return "random"


def _resize(transform: Any, stream: int) -> recipe.GeometryStep:
    size, name, longest = _size(transform), _filter(transform), settings.number("longest", transform.longest)
    if not 0 <= longest <= 1:
        raise settings.bad_value("longest", longest, "a number from 0 to 1")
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


def _rand_augment(transform: Any, channels: int, stream: int) -> Policy:
    options = tuple((_entry(each, channels),) for each in transform.ops)
    count, weights = settings.whole("num_layers", transform.num_layers, 0), None
    if transform.choice_weights is not None:
        weights = settings.weights("choice_weights", transform.choice_weights, len(options))
        if count > sum(weight > 0 for weight in weights) or not math.isclose(sum(weights), 1, abs_tol=1e-6):
            raise settings.bad_value("choice_weights", weights, f"{count} or more positive weights that sum to 1")
    if not options:
        raise settings.bad_value("ops", transform.ops, "at least one operation")
    return Policy(options, count, weights, stream)


def _auto_augment(transform: Any, channels: int, stream: int) -> Policy:
    if not transform.policy:
        raise settings.bad_value("policy", transform.policy, "at least one sub-policy")
    return Policy(
        tuple(tuple(_entry(each, channels) for each in entries) for entries in transform.policy), 1, None, stream
    )


def _entry(operation: Any, channels: int) -> TimmEntry:
    if class_name(operation) != "AugmentOp":
        raise Unsupported(f"holds a {type(operation).__name__}; use timm's AugmentOp to run natively")
    effect = _function_name(operation.aug_fn)
    level, bounds = _level(operation.level_fn, operation.hparams)
    if not (effect in TIMM_PLAIN if level is None else level.startswith(_LEVEL_PREFIXES[effect])) or (
        effect == "solarize_add" and level != "_solarize_add_level_to_arg"
    ):
        raise Unsupported(f"pairs {effect} with {level}; keep timm's own pairs to run natively")
    if operation.kwargs.keys() != {"fillcolor", "resample"}:
        raise settings.bad_value("kwargs", operation.kwargs, "fillcolor and resample alone")
    resample, fill = operation.kwargs["resample"], operation.kwargs["fillcolor"]
    resamplings = tuple(map(settings.resampling, resample if isinstance(resample, list | tuple) else [resample]))
    if not resamplings or (channels == 3 and not (isinstance(fill, tuple) and len(fill) == 3)):
        # Pillow reads a single number as packed RGB.
        raise settings.bad_value(
            "kwargs", operation.kwargs, "an interpolation, and a fill with a number for each channel,"
        )
    return TimmEntry(
        effect,
        level,
        bounds,
        settings.probability(operation.prob),
        settings.number("magnitude", operation.magnitude),
        math.inf if operation.magnitude_std == math.inf else settings.number("magnitude_std", operation.magnitude_std),
        settings.number("magnitude_max", operation.magnitude_max or TIMM_FULL_MAGNITUDE),
        resamplings,
        settings.colour(fill, channels),
    )


def _level(function: Any, hparams: Any) -> tuple[str | None, tuple[float, float]]:
    if function is None:
        return None, (0.0, 0.0)
    bounds = {"min_val": 0.0, "max_val": 1.0}
    if type(function) is partial and not function.args and function.keywords.keys() <= bounds.keys():
        function, bounds = function.func, bounds | function.keywords
    name = _function_name(function)
    if name == "_translate_abs_level_to_arg":
        bounds["max_val"] = hparams["translate_const"]
    elif name == "_translate_rel_level_to_arg":
        bounds["max_val"] = hparams.get("translate_pct", 0.45)
    least, most = (settings.number("a bound", value) for value in bounds.values())
    return name, (least, most)


def class_name(transform: Any) -> str | None:
    """Return the class's name if it is one of timm's that Feedline knows. Raise if its code is not the known code."""
    kind = type(transform)
    if kind.__module__ not in _MODULES:
        return None
    methods = [name.partition(".")[2] for name in DIGESTS if name.startswith(f"{kind.__qualname__}.")]
    for method in methods:
        function = inspect.getattr_static(transform, method, None)
        _check(f"{kind.__qualname__}.{method}", function.__func__ if isinstance(function, staticmethod) else function)
    return kind.__qualname__ if methods else None


def _function_name(function: Any) -> str:
    name = getattr(function, "__qualname__", type(function).__name__)
    _check(name, function)
    return name


def digest(function: FunctionType) -> str:
    return hashlib.blake2b(_described(function, ()).encode(), digest_size=6).hexdigest()


def _check(name: str, function: Any) -> None:
    try:
        if isinstance(function, FunctionType) and digest(function) in DIGESTS.get(name, ()):
            return
    except (OSError, SyntaxError):  # The function's source is not available.
        pass
    raise Unsupported(
        f"has a {name} that Feedline does not know; use timm's own, from 0.9.16 to 1.0.32, to run natively"
    )


def _described(function: FunctionType, callers: tuple[FunctionType, ...]) -> str:
    text, names = _syntax(function.__code__)
    parts = [text, repr(function.__defaults__)]
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, float):
            parts.append(repr(value))
        elif isinstance(value, FunctionType) and function.__module__ in _MODULES and value not in callers:
            parts.append(_described(value, (*callers, function)))
    return "\n".join(parts)


@functools.cache
def _syntax(code: CodeType) -> tuple[str, list[str]]:
    """Return the code as text that is the same in every version of Python, and the names that it uses."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    return _text(tree), sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})


def _text(node: Any) -> str:
    if isinstance(node, list):
        return ",".join(_text(each) for each in node if not _is_docstring(each))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _WITHOUT_EFFECT]
    parts = [f"{name}={_text(value)}" for name, value in fields if value is not None and value != []]
    return f"{type(node).__name__}({' '.join(parts)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
