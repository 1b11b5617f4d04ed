"""The geometry of a transform, as plain values that the reference and the native code both follow."""

from dataclasses import dataclass
from typing import Literal

Filter = Literal["bilinear", "bicubic"]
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
class CenterCrop:
    """Pads with black where the image is too small."""

    height: int
    width: int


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
    filter: Filter
    stream: int


@dataclass(frozen=True)
class RandomFlip:
    vertical: bool
    probability: float
    stream: int


Step = Resize | ResizeKeepingAspect | CenterCrop | RandomCrop | RandomResizedCrop | RandomFlip
Geometry = tuple[Step, ...]
