"""Runs torchvision's random crop and flip with the same draws from torch's generator, in fewer calls of torch.

Once decoding is cheap, their many small calls are a sixth of a sample's time. As in `operations`, a function returns
None to leave its step to torchvision, and does so before it has drawn anything.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torchvision import transforms as v1
from torchvision.transforms import functional

from feedline.image.lazy.reading import replaced
from feedline.image.translate.from_torchvision import is_altered

_ATTEMPTS = 10


class ScalarDraws:
    """Draws one number at a time into tensors that are used again. Each thread needs its own."""

    def __init__(self) -> None:
        self._real, self._whole = (torch.empty(1, dtype=dtype, device="cpu") for dtype in (torch.float32, torch.int64))

    def uniform(self, low: float, high: float) -> float:
        return self._real.uniform_(low, high).item()

    def log_uniform(self, low: float, high: float) -> float:
        return self._real.uniform_(*_logarithms(low, high)).exp_().item()

    def below(self, count: int) -> int:
        return int(self._whole.random_(0, count).item())


def run_step(draws: ScalarDraws, step: Any, image: Image.Image) -> Any:
    """`step` must be of one of the types in `STEPS`."""
    kind: Any = type(step)
    if is_altered(step) or torch.get_default_dtype() is not torch.float32:
        return None
    if torch.overrides.has_torch_function_unary(image) or not _passes(
        kind, kind.forward, getattr(kind, "get_params", None)
    ):
        return None
    return STEPS[kind](draws, step, image)


def _resized_crop(draws: ScalarDraws, step: Any, image: Image.Image) -> Any:
    scale, ratio, (width, height) = step.scale, step.ratio, image.size
    if not (_is_range(scale) and _is_range(ratio) and width and height) or "get_params" in vars(step):
        return None
    for _ in range(_ATTEMPTS):
        area, aspect = height * width * draws.uniform(*scale), draws.log_uniform(*ratio)
        columns, rows = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < columns <= width and 0 < rows <= height:
            top, left = draws.below(height - rows + 1), draws.below(width - columns + 1)
            break
    else:  # The largest central crop with an allowed aspect is taken instead.
        columns = round(height * ratio[1]) if width / height > ratio[1] else width
        rows = round(width / ratio[0]) if width / height < ratio[0] else height
        top, left = (height - rows) // 2, (width - columns) // 2
    return functional.resized_crop(
        image, top, left, rows, columns, step.size, step.interpolation, antialias=step.antialias
    )


def _flip(draws: ScalarDraws, step: Any, image: Image.Image) -> Any:
    if type(step.p) not in (int, float) or not 0 <= step.p <= 1:
        return None
    # torch rounds the probability to the precision of the draw.
    return functional.hflip(image) if draws.uniform(0.0, 1.0) < float(np.float32(step.p)) else image


STEPS: dict[type, Callable[[ScalarDraws, Any, Image.Image], Any]] = {
    v1.RandomResizedCrop: _resized_crop,
    v1.RandomHorizontalFlip: _flip,
}


def _is_range(pair: Any) -> bool:
    return (
        type(pair) in (tuple, list)
        and len(pair) == 2
        and {int, float}.issuperset(map(type, pair))
        and 1e-6 < pair[0] <= pair[1] < 1e6
    )


@functools.lru_cache(64)
def _logarithms(low: float, high: float) -> list[float]:
    return torch.tensor([low, high], dtype=torch.float32, device="cpu").log().tolist()


@functools.lru_cache(16)
def _passes(kind: type, *methods: Any) -> bool:
    """Try a step against torchvision's. The methods are part of the key, so that replacing one is noticed."""
    if any(getattr(each, "__globals__", {}).get("__name__") != kind.__module__ for each in methods if each):
        return False
    step = kind(4) if kind is v1.RandomResizedCrop else kind()
    # The crops of the long, thin images nearly all run out of attempts.
    images = [Image.frombytes("L", size, bytes(range(240))) for size in 4 * [(16, 15)] + [(120, 2), (2, 120)]]

    def results(apply: Callable[[Image.Image], Any]) -> list[bytes]:
        with _OwnGenerator() as mode:
            pixels = [apply(image).tobytes() for image in images]
        return [*pixels, mode.generator.get_state().numpy().tobytes()]

    try:
        with replaced(None):
            return results(step) == results(functools.partial(STEPS[kind], ScalarDraws(), step))
    except Exception:  # This is a release of torchvision that Feedline does not know.
        return False


class _OwnGenerator(TorchFunctionMode):
    """Sends this thread's draws to a generator of its own, so that a trial leaves the global one alone."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = func.__name__.startswith(("rand", "uniform", "normal", "bernoulli", "multinomial"))
        return func(*args, **(kwargs or {}) | ({"generator": self.generator} if is_random else {}))
