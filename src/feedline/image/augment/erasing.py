"""Erases random boxes of a finished sample.

native/augment/erasing.cpp repeats these draws, and native/python/augment.cpp reads the attributes by their names. A
released seed keeps its boxes and its noise.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.sampling.keys import Draws, word, words

Noise = Literal["per pixel", "per channel"]

_ERASING_ATTEMPTS = 10
_ANGLE_BITS = 12
_TURN = np.arange(1 << _ANGLE_BITS) * math.tau / (1 << _ANGLE_BITS) + math.pi / (1 << _ANGLE_BITS)
_DIRECTIONS = np.stack([np.cos(_TURN), np.sin(_TURN)])
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Erasing:
    probability: float
    area: tuple[float, float]  # This bounds the share of the image that all boxes cover together.
    log_aspect: tuple[float, float]  # The aspect is height over width.
    count: tuple[int, int]
    fill: Noise | tuple[float, ...]  # This is standard normal noise, or a value for each channel.
    stream: int

    def boxes(self, height: int, width: int, key: int) -> Iterator[tuple[slice, slice]]:
        draws = Draws(key, self.stream)
        if draws.uniform() >= self.probability:
            return
        count = self.count[0] + draws.below(self.count[1] - self.count[0] + 1)
        for _ in range(count):
            for _ in range(_ERASING_ATTEMPTS):
                area = draws.uniform(*self.area) * height * width / count
                aspect = math.exp(draws.uniform(*self.log_aspect))
                down, across = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
                if down < height and across < width:
                    top, left = draws.below(height - down + 1), draws.below(width - across + 1)
                    yield slice(top, top + down), slice(left, left + across)
                    break


class Eraser:
    """Writes what erasing a tensor of dtype `made` and then casting it to `wanted` would give.

    Only the constructor uses torch, because the threads that erase must not.
    """

    directions = _DIRECTIONS

    def __init__(self, erasings: tuple[Erasing, ...], made: torch.dtype, wanted: torch.dtype) -> None:
        self.erasings, self.dtype = erasings, wanted
        self.colours = {
            each: bits_of(torch.tensor(each.fill, dtype=made, device="cpu").to(wanted)).reshape(-1, 1, 1)
            for each in erasings
            if not isinstance(each.fill, str)
        }

    def erase(self, sample: NDArray[Any], key: int) -> None:
        """Erase in place. `sample` holds the bits of a (C, H, W) tensor, with any strides."""
        for erasing in self.erasings:
            for number, (rows, columns) in enumerate(erasing.boxes(sample.shape[1], sample.shape[2], key)):
                box = sample[:, rows, columns]
                if isinstance(erasing.fill, str):
                    shape = box.shape if erasing.fill == "per pixel" else (len(box), 1, 1)
                    # The noise is seeded from the far end of the stream, which the boxes' draws never reach.
                    seed = word(key, ((erasing.stream + 1) << 32) - 1 - number)
                    box[...] = _cast(standard_normal(seed, math.prod(shape)), self.dtype).reshape(shape)
                else:
                    box[...] = self.colours[erasing]


def standard_normal(key: int, count: int) -> NDArray[np.float32]:
    """Draw by the Box-Muller method. Each word gives two values, from a radius of 52 bits and an angle of 12."""
    bits = words(key, np.arange((count + 1) // 2))
    uniform = ((bits >> np.uint64(_ANGLE_BITS)).view(np.int64) + 0.5) * 2.0 ** (_ANGLE_BITS - 64)
    pairs = _DIRECTIONS.take(bits.view(np.int64) & (len(_TURN) - 1), axis=1)
    pairs *= np.sqrt(-2 * np.log(uniform))
    return pairs.reshape(-1)[:count].astype(np.float32)


def bits_of(tensor: torch.Tensor) -> NDArray[Any]:
    """View a tensor as unsigned integers, since NumPy lacks some of torch's dtypes."""
    return tensor.view(_BITS[tensor.dtype.itemsize]).numpy().view(f"u{tensor.dtype.itemsize}")


def _cast(values: NDArray[np.float32], dtype: torch.dtype) -> NDArray[Any]:
    if dtype == torch.bfloat16:
        bits = values.view(np.uint32)
        return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)  # This rounds to nearest, ties to even.
    return values.astype(f"f{dtype.itemsize}", copy=False).view(f"u{dtype.itemsize}")
