"""torchvision's RandAugment, TrivialAugmentWide and AutoAugment, v1 and v2. The magnitudes are read from the object."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.image.augment import effects, warp
from feedline.image.augment.effects import Picture
from feedline.image.augment.operations import Policy, signed
from feedline.image.translate import settings
from feedline.image.translate.settings import Unsupported
from feedline.sampling.keys import Draws

POLICIES = (
    v1.RandAugment,
    v1.TrivialAugmentWide,
    v1.AutoAugment,
    v2.RandAugment,
    v2.TrivialAugmentWide,
    v2.AutoAugment,
)

_PLAIN = {"AutoContrast": effects.auto_contrast, "Equalize": effects.equalize, "Invert": effects.invert}
_LEVELS = {"Posterize": effects.posterize, "Solarize": effects.solarize}
_FACTORS = {
    "Brightness": effects.brightness,
    "Color": effects.saturation,
    "Contrast": effects.contrast,
    "Sharpness": effects.sharpness,
}
_SHIFTS = ("TranslateX", "TranslateY")
_NAMES = {"Identity", "Rotate", "ShearX", "ShearY", *_SHIFTS, *_PLAIN, *_LEVELS, *_FACTORS}
_AUTO_AUGMENT_BINS = 10
_TRIAL_SIZES = (224, 500), (97, 32)  # height and width


@dataclass(frozen=True)
class _Move:
    name: str
    probability: float
    magnitudes: tuple[float, ...] | None  # by bin; None for a shift that grows with the image
    bins: int
    bin: int | None  # None: any, as likely
    is_signed: bool
    resampling: Image.Resampling
    fill: warp.Colour

    def apply(self, picture: Picture, draws: Draws) -> Picture:
        if draws.uniform() >= self.probability or self.name == "Identity":
            return picture
        if self.name in _PLAIN:
            return _PLAIN[self.name](picture)
        magnitudes = self.magnitudes or _shifts(effects.size_of(picture)[_SHIFTS.index(self.name)], self.bins)
        magnitude = magnitudes[draws.below(self.bins) if self.bin is None else self.bin]
        if self.is_signed:
            magnitude = signed(magnitude, draws)
        if self.name in _LEVELS:
            return _LEVELS[self.name](picture, magnitude)
        if self.name in _FACTORS:
            return _FACTORS[self.name](picture, 1.0 + magnitude)
        if self.name == "Rotate":
            return warp.rotate(picture, magnitude, self.resampling, self.fill)
        return warp.affine(picture, _matrix(self.name, magnitude), self.resampling, self.fill)


def policy(transform: Any, channels: int, stream: int) -> Policy:
    is_v2 = isinstance(transform, v2.Transform)
    is_auto = isinstance(transform, v1.AutoAugment | v2.AutoAugment)
    bins = _AUTO_AUGMENT_BINS if is_auto else settings.whole("num_magnitude_bins", transform.num_magnitude_bins, 2)
    resampling, fill = settings.resampling(transform.interpolation), settings.fill_of(transform, channels)
    space = _checked_space(transform, bins)

    def move(name: str, probability: Any, number: Any) -> _Move:
        magnitudes, is_signed = space[name]
        if number is not None and magnitudes != ():
            number = settings.whole("magnitude", number, 0, bins - 1)
        return _Move(name, settings.probability(probability), magnitudes, bins, number, is_signed, resampling, fill)

    if is_auto:
        policies = transform._policies if is_v2 else transform.policies
        if not policies or any(
            len(each) > 2 or any(n is None and space[m][0] != () for m, _, n in each) for each in policies
        ):
            raise Unsupported("has policies of an unusual form; use one of torchvision's to run natively")
        return Policy(tuple(tuple(move(*entry) for entry in each) for each in policies), 1, None, stream)
    if isinstance(transform, v1.RandAugment | v2.RandAugment):
        count, number = settings.whole("num_ops", transform.num_ops, 0), transform.magnitude
        settings.whole("magnitude", number, 0, bins - 1)
        return Policy(tuple((move(name, 1, number),) for name in space), count, None, stream)
    return Policy(tuple((move(name, 1, None),) for name in space), 1, None, stream)


def _checked_space(transform: Any, bins: int) -> dict[str, tuple[tuple[float, ...] | None, bool]]:
    """Each operation's magnitudes and whether they take a sign. Two image sizes show which depend on the size."""
    one, other = (_space(transform, bins, *size) for size in _TRIAL_SIZES)
    space: dict[str, tuple[tuple[float, ...] | None, bool]] = {}
    for name, (magnitudes, is_signed) in one.items():
        needs_magnitudes = name != "Identity" and name not in _PLAIN
        if name in _NAMES and one[name] == other[name] and len(magnitudes) == bins * needs_magnitudes:
            space[name] = magnitudes, is_signed
        elif name in _SHIFTS and all(
            tuple(map(int, each[name][0])) == _shifts(size[1 - _SHIFTS.index(name)], bins)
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


@functools.lru_cache(maxsize=4096)
def _shifts(side: int, bins: int) -> tuple[int, ...]:
    """The whole part of torch.linspace(0, 150 / 331 * side, bins), which works in float32 and from both ends."""
    end = np.float32(150.0 / 331.0 * side)
    step = float(end / np.float32(bins - 1))
    exact = (step * n if n < bins // 2 else float(end) - step * (bins - 1 - n) for n in range(bins))
    return tuple(int(np.float32(value)) for value in exact)


def _matrix(name: str, magnitude: float) -> warp.Matrix:
    if name in _SHIFTS:
        across, down = (-int(magnitude), 0) if name == "TranslateX" else (0, -int(magnitude))
        return 1.0, 0.0, across, 0.0, 1.0, down
    angle = math.radians(math.degrees(math.atan(magnitude)))  # torchvision's detour, which moves the last bit
    if name == "ShearX":
        return 1.0, math.tan(angle), 0.0, 0.0, 1.0, 0.0
    return 1.0, 0.0, 0.0, math.sin(angle) / math.cos(angle), 1.0, 0.0
