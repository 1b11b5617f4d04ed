"""The geometry of a transform, as plain values that the reference and the native code both follow."""

from dataclasses import dataclass
from typing import Literal

Filter = Literal["bilinear", "bicubic"]
DrawnFilter = Filter | Literal["random"]  # either of the two, as likely
PadMode = Literal["constant", "edge", "reflect", "symmetric"]


@dataclass(frozen=True)
class Resize:
    height: int
    width: int
    filter: Filter


@dataclass(frozen=True)
class ResizeKeepingAspect:
    """The short side becomes `short`, unless the long one would pass `longest`. Zero leaves either one free."""

    short: int
    longest: int
    filter: Filter


@dataclass(frozen=True)
class ResizeToFit:
    """Keeps the aspect. The result just covers height x width if `longest` is 0, and just fits into it if that is 1."""

    height: int
    width: int
    longest: float
    filter: Filter


@dataclass(frozen=True)
class RandomResizeToFit:
    """`ResizeToFit`, then perhaps scaled and perhaps stretched, in one resize."""

    height: int
    width: int
    longest: float
    filter: DrawnFilter
    scale_probability: float
    scale: tuple[float, float]
    scales_area: bool  # `scale` is the share of the area that stays in view, and not a factor for the sides
    ratio_probability: float
    ratio: tuple[float, float]
    stream: int


@dataclass(frozen=True)
class CenterCrop:
    """Pads where the image is too small."""

    height: int
    width: int
    fill: tuple[int, int, int] = (0, 0, 0)
    mode: PadMode = "constant"


@dataclass(frozen=True)
class RandomCropOrPad:
    """Along each axis, the smaller of the image and the result lies anywhere within the other."""

    height: int
    width: int
    fill: tuple[int, int, int]
    mode: PadMode
    stream: int


@dataclass(frozen=True)
class RandomCrop:
    height: int
    width: int
    padding: tuple[int, int, int, int]  # left, top, right, bottom; none negative
    pad_if_needed: bool
    fill: tuple[int, int, int]  # a one-channel image takes the first
    mode: PadMode
    stream: int


@dataclass(frozen=True)
class RandomResizedCrop:
    height: int
    width: int
    scale: tuple[float, float]
    ratio: tuple[float, float]
    filter: DrawnFilter
    stream: int


@dataclass(frozen=True)
class RandomFlip:
    vertical: bool
    probability: float
    stream: int


AspectStep = ResizeKeepingAspect | ResizeToFit | RandomResizeToFit
Step = Resize | AspectStep | CenterCrop | RandomCrop | RandomCropOrPad | RandomResizedCrop | RandomFlip
Geometry = tuple[Step, ...]
