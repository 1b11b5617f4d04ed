"""Scales grey images of more than 8 bits, which Pillow's `convert` would clip to white."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_WHITE_IS_ZERO, _UNSIGNED = 0, (1,)
_VALUES_AT_ONCE = 1 << 20


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def to_eight_bits(image: Image.Image) -> Image.Image:
    """The usual range of the values, widened to hold those outside it, becomes 0 to 255. The result is in mode L."""
    tags = getattr(image, "tag_v2", {})
    values = np.asarray(image)
    bits, unsigned = tags.get(_BITS_PER_SAMPLE, (16,))[0], tags.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED
    if values.dtype.kind == "f":
        grey = _scaled(values, 1)
    elif unsigned and bits <= 16:
        grey = (values >> (bits - 8)).astype(np.uint8)  # the high byte, which is what Pillow keeps of 16-bit colour
    else:
        grey = _scaled(values.view(np.uint32) if unsigned else values, 2**15 - 1 if bits == 16 else 2**16 - 1)
    result = Image.fromarray(255 - grey if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else grey)
    result.info = {name: value for name, value in image.info.items() if name != "transparency"}
    return result


def _scaled(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    finite = np.isfinite(values)
    low, high = float(values.min(initial=0, where=finite)), float(values.max(initial=white, where=finite))
    flat, grey = values.reshape(-1), np.empty(values.size, np.uint8)
    for start in range(0, len(flat), _VALUES_AT_ONCE):
        part = slice(start, start + _VALUES_AT_ONCE)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            shares = (flat[part].astype(np.float64) - low) / (high - low)
        grey[part] = np.rint(255 * np.nan_to_num(shares, nan=0, posinf=1, neginf=0))
    return grey.reshape(values.shape)
