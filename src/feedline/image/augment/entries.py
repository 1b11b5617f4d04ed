"""Defines the entries of a policy such as RandAugment. Each draws one effect, in timm's way or in torchvision's.

native/augment/entries.cpp repeats this arithmetic operation for operation, and native/python/augment.cpp reads the
entries by their class and field names. A released seed keeps its draws, so neither language may change them.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

from feedline.image import recipe
from feedline.image.augment import effects
from feedline.image.augment.effects import Picture
from feedline.sampling.keys import Draws

TIMM_FULL_MAGNITUDE = 10.0

# These stand in for timm's level functions. Each turns a share of the full magnitude into the effect's argument, and
# some use a lower and an upper bound for that.
_TIMM_LEVELS: dict[str, Callable[[float, float, float, Draws], float]] = {
    "_rotate_level_to_arg": lambda share, _, __, draws: _draw_sign(share * 30.0, draws),
    "_shear_level_to_arg": lambda share, _, __, draws: _draw_sign(share * 0.3, draws),
    "_translate_abs_level_to_arg": lambda share, _, most, draws: _draw_sign(share * most, draws),
    "_translate_rel_level_to_arg": lambda share, _, most, draws: _draw_sign(share * most, draws),
    "_enhance_level_to_arg": lambda share, *_: share * 1.8 + 0.1,
    "_enhance_increasing_level_to_arg": lambda share, _, __, draws: max(0.1, 1.0 + _draw_sign(share * 0.9, draws)),
    "_minmax_level_to_arg": lambda share, least, most, _: max(least, min(most, least + (most - least) * share)),
    "_posterize_level_to_arg": lambda share, *_: int(share * 4),
    "_posterize_increasing_level_to_arg": lambda share, *_: 4 - int(share * 4),
    "_posterize_original_level_to_arg": lambda share, *_: int(share * 4) + 4,
    "_solarize_level_to_arg": lambda share, *_: min(256, int(share * 256)),
    "_solarize_increasing_level_to_arg": lambda share, *_: 256 - min(256, int(share * 256)),
    "_solarize_add_level_to_arg": lambda share, *_: min(128, int(share * 110)),
}
TIMM_PLAIN = {"auto_contrast": effects.auto_contrast, "equalize": effects.equalize, "invert": effects.invert}
_TIMM_GRADED: dict[str, Callable[[Picture, float], Picture]] = {
    "posterize": effects.posterize,
    "solarize": effects.solarize,
    "solarize_add": effects.solarize_add,
    "color": effects.saturation,
    "contrast": effects.contrast,
    "brightness": effects.brightness,
    "sharpness": effects.sharpness,
    "gaussian_blur": effects.blur,
    "desaturate": lambda picture, amount: effects.saturation(picture, min(1.0, max(0.0, 1.0 - amount))),
}
TIMM_MATRICES: dict[str, Callable[[float, int, int], effects.Matrix]] = {
    "shear_x": lambda amount, width, height: (1, amount, 0, 0, 1, 0),
    "shear_y": lambda amount, width, height: (1, 0, 0, amount, 1, 0),
    "translate_x_abs": lambda amount, width, height: (1, 0, amount, 0, 1, 0),
    "translate_y_abs": lambda amount, width, height: (1, 0, 0, 0, 1, amount),
    "translate_x_rel": lambda amount, width, height: (1, 0, amount * width, 0, 1, 0),
    "translate_y_rel": lambda amount, width, height: (1, 0, 0, 0, 1, amount * height),
}

# These tables give the effect of each operation that one of torchvision's policies can name.
TORCHVISION_PLAIN = {"AutoContrast": effects.auto_contrast, "Equalize": effects.equalize, "Invert": effects.invert}
_TORCHVISION_LEVELS = {"Posterize": effects.posterize, "Solarize": effects.solarize}
_TORCHVISION_FACTORS = {
    "Brightness": effects.brightness,
    "Color": effects.saturation,
    "Contrast": effects.contrast,
    "Sharpness": effects.sharpness,
}
TORCHVISION_SHIFTS = ("TranslateX", "TranslateY")
TORCHVISION_NAMES = {
    "Identity",
    "Rotate",
    "ShearX",
    "ShearY",
    *TORCHVISION_SHIFTS,
    *TORCHVISION_PLAIN,
    *_TORCHVISION_LEVELS,
    *_TORCHVISION_FACTORS,
}


@dataclass(frozen=True)
class TimmEntry:
    """Stands in for an `AugmentOp`, which is known by its two functions, whatever name it was given."""

    effect: str
    level: str | None
    bounds: tuple[float, float]
    probability: float
    magnitude: float
    deviation: float  # If this is infinite, the draw is uniform from 0 to `magnitude`.
    ceiling: float
    resamplings: tuple[Image.Resampling, ...]
    fill: recipe.Colour

    def apply(self, picture: Picture, draws: Draws) -> Picture:
        if draws.uniform() >= self.probability:
            return picture
        if self.level is None:
            return TIMM_PLAIN[self.effect](picture)
        amount = _TIMM_LEVELS[self.level](self._magnitude(draws) / TIMM_FULL_MAGNITUDE, *self.bounds, draws)
        if self.effect in _TIMM_GRADED:
            return _TIMM_GRADED[self.effect](picture, amount)
        if self.effect == "gaussian_blur_rand":
            return effects.blur(picture, draws.uniform(0.1, 2.0 * amount))
        resampling = self.resamplings[draws.below(len(self.resamplings))]
        if self.effect == "rotate":
            return effects.rotate(picture, amount, resampling, self.fill)
        return effects.affine(
            picture, TIMM_MATRICES[self.effect](amount, *effects.size_of(picture)), resampling, self.fill
        )

    def _magnitude(self, draws: Draws) -> float:
        magnitude = self.magnitude
        if self.deviation == math.inf:
            magnitude = draws.uniform(0, magnitude)
        elif self.deviation > 0:
            magnitude += self.deviation * draw_normal(draws)
        return max(0.0, min(magnitude, self.ceiling))


@dataclass(frozen=True)
class TorchvisionEntry:
    name: str
    probability: float
    magnitudes: tuple[float, ...] | None  # There is one for each bin. It is None for a shift that grows with the image.
    bins: int
    bin: int | None  # If this is None, the bin is drawn uniformly.
    is_signed: bool
    resampling: Image.Resampling
    fill: recipe.Colour

    def apply(self, picture: Picture, draws: Draws) -> Picture:
        if draws.uniform() >= self.probability or self.name == "Identity":
            return picture
        if self.name in TORCHVISION_PLAIN:
            return TORCHVISION_PLAIN[self.name](picture)
        magnitudes = self.magnitudes or torchvision_shifts(
            effects.size_of(picture)[TORCHVISION_SHIFTS.index(self.name)], self.bins
        )
        magnitude = magnitudes[draws.below(self.bins) if self.bin is None else self.bin]
        if self.is_signed:
            magnitude = _draw_sign(magnitude, draws)
        if self.name in _TORCHVISION_LEVELS:
            return _TORCHVISION_LEVELS[self.name](picture, magnitude)
        if self.name in _TORCHVISION_FACTORS:
            return _TORCHVISION_FACTORS[self.name](picture, 1.0 + magnitude)
        if self.name == "Rotate":
            return effects.rotate(picture, magnitude, self.resampling, self.fill)
        return effects.affine(picture, _matrix(self.name, magnitude), self.resampling, self.fill)


PolicyEntry = TimmEntry | TorchvisionEntry


def draw_normal(draws: Draws) -> float:
    return math.sqrt(-2 * math.log(1 - draws.uniform())) * math.cos(math.tau * draws.uniform())


def _draw_sign(value: float, draws: Draws) -> float:
    return -value if draws.below(2) else value


@functools.lru_cache(maxsize=4096)
def torchvision_shifts(side: int, bins: int) -> tuple[int, ...]:
    """Return the whole part of torch.linspace(0, 150 / 331 * side, bins), which works in float32 and from both ends."""
    end = np.float32(150.0 / 331.0 * side)
    step = float(end / np.float32(bins - 1))
    exact = (step * n if n < bins // 2 else float(end) - step * (bins - 1 - n) for n in range(bins))
    return tuple(int(np.float32(value)) for value in exact)


def _matrix(name: str, magnitude: float) -> effects.Matrix:
    if name in TORCHVISION_SHIFTS:
        across, down = (-int(magnitude), 0) if name == "TranslateX" else (0, -int(magnitude))
        return 1.0, 0.0, across, 0.0, 1.0, down
    # torchvision goes through degrees and back, which can change the last bit.
    angle = math.radians(math.degrees(math.atan(magnitude)))
    if name == "ShearX":
        return 1.0, math.tan(angle), 0.0, 0.0, 1.0, 0.0
    return 1.0, 0.0, 0.0, math.sin(angle) / math.cos(angle), 1.0, 0.0
