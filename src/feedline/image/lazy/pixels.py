"""Describes pixels by where they come from, and works them out when they are asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from feedline import _native

Planes = NDArray[np.uint8]  # The shape is (channels, height, width). One plane may stand for three equal ones.
Edit = tuple[Any, ...]  # The extension's type stub lists the forms.
Size = tuple[int, int]  # As in Pillow, the width comes first.

# Once an image's views cover this many times its area, it is cheaper to decode it whole and cut them from that.
_WORTH_SHARING = 1.1
_WEIGHT_OF_LATEST = 0.25


class LazyPixels:
    """The pixels of a lazy image. They never change, so images and threads may share them."""

    __slots__ = ("_planes", "mode", "size")
    readonly = 0  # Pillow asks this of whatever holds an image's pixels.

    def __init__(self, mode: str, size: Size, planes: Planes | None = None) -> None:
        self.mode, self.size, self._planes = mode, size, planes

    def planes(self) -> Planes:
        if self._planes is None:
            self._planes = self._work_out()
        return self._planes

    def all_planes(self) -> Planes:
        """Return one plane for each band, even if they are equal."""
        planes = self.planes()
        return planes if len(planes) == 3 or self.mode == "L" else np.broadcast_to(planes, (3, *planes.shape[1:]))

    def interleaved(self) -> NDArray[np.uint8]:
        """Return an array of shape (height, width, bands), which must not be changed."""
        return _native.interleave(self.planes(), len(self.mode))

    def edited(self, edits: list[Edit]) -> Planes:
        """Return the planes that `edits` make of these pixels, doing no more work than they need."""
        return _or_out_of_memory(_native.edit_pixels(self.planes(), edits))

    def to_pillow(self) -> Image.Image:
        """Return an ordinary image with a copy of the pixels."""
        image = Image.new(self.mode, self.size, None)
        # Pillow keeps RGB in four bytes, and so only copies RGBX.
        layout = "RGBX" if self.mode == "RGB" else self.mode
        image.frombytes(_native.interleave(self.planes(), len(layout)).data, "raw", layout)
        return image

    def _work_out(self) -> Planes:
        return self.edited([])


class EditedPixels(LazyPixels):
    """Pixels that geometric edits make of others. Without edits, they are grey pixels that count as RGB."""

    __slots__ = ("_edits", "_is_wanted_twice", "_parent", "depth")

    def __init__(self, parent: LazyPixels, mode: str, size: Size, edits: list[Edit]) -> None:
        self.mode, self.size, self._planes = mode, size, None
        self._parent, self._edits, self._is_wanted_twice = parent, edits, False
        self.depth: int = parent.depth + 1 if type(parent) is EditedPixels else 1

    def edited(self, edits: list[Edit]) -> Planes:
        if self._planes is not None or (self._is_wanted_twice and edits):
            return super().edited(edits) if edits else self.planes()
        # A resize is costly, so it is kept when a second view is cut from it.
        self._is_wanted_twice = bool(self._edits) and self._edits[0][0] == "resize"
        return self._parent.edited(self._edits + edits)


class InterleavedPixels(LazyPixels):
    """Pixels in an array of shape (height, width, depth) that nobody else has. RGB may have a fourth byte."""

    __slots__ = ("_pixels",)

    def __init__(self, mode: str, pixels: NDArray[np.uint8]) -> None:
        super().__init__(mode, (pixels.shape[1], pixels.shape[0]))
        self._pixels = pixels

    @staticmethod
    def copied_from(image: Image.Image) -> "InterleavedPixels":
        data = image.tobytes("raw", "RGBX" if image.mode == "RGB" else image.mode)
        return InterleavedPixels(image.mode, np.frombuffer(data, np.uint8).reshape(image.height, image.width, -1))

    def interleaved(self) -> NDArray[np.uint8]:
        return self._pixels if self._pixels.shape[2] == len(self.mode) else super().interleaved()

    def edited(self, edits: list[Edit]) -> Planes:
        return _or_out_of_memory(_native.edit_interleaved(self._pixels, edits))


class EnhancerPixels(LazyPixels):
    """What one of Pillow's enhancers blends `source` with. `enhance` does that blend without these pixels."""

    __slots__ = ("enhance", "source")

    def __init__(self, source: LazyPixels, enhance: Callable[[Planes, float], Planes]) -> None:
        super().__init__(source.mode, source.size)
        self.source, self.enhance = source, enhance

    def _work_out(self) -> Planes:
        return self.enhance(self.source.all_planes(), 0.0)


class Demand:
    """Learns what a dataset's code does with its JPEGs. This only ever chooses between ways to the same pixels."""

    def __init__(self) -> None:
        self.usual_share = 0.0  # This is how much of its area the views of one image usually cover together.
        self.latest_share = 0.0
        self.unedited_in_a_row = 0  # This many JPEGs in a row were wanted by Pillow before any edit.

    def next_image(self) -> None:
        self.usual_share += _WEIGHT_OF_LATEST * (self.latest_share - self.usual_share)
        self.latest_share, self.unedited_in_a_row = 0.0, 0


class JpegPixels(LazyPixels):
    """The pixels of a JPEG file whose scan is known to be sound."""

    __slots__ = ("_data", "_demand", "_jpeg", "_share")

    def __init__(self, mode: str, size: Size, data: bytes, jpeg: "_native.Jpeg", demand: Demand) -> None:
        self.mode, self.size, self._planes = mode, size, None
        self._data, self._jpeg, self._demand, self._share = data, jpeg, demand, 0.0

    def edited(self, edits: list[Edit]) -> Planes:
        demand, share = self._demand, 1.0
        if not self._share:
            demand.next_image()
        for edit in edits:
            if edit[0] == "crop":
                share = min((edit[3] - edit[1]) * (edit[4] - edit[2]) / (self.size[0] * self.size[1]), 1.0)
            if edit[0] != "flip":
                break
        self._share += share
        demand.latest_share += share
        if self._planes is None and edits and max(self._share, demand.usual_share) < _WORTH_SHARING:
            planes = self._jpeg.edit(edits)
            if planes is not None:
                return planes
        return super().edited(edits) if edits else self.planes()

    def to_pillow(self) -> Image.Image:
        if self._planes is not None:
            return super().to_pillow()
        self._demand.unedited_in_a_row += 1
        return self._decode_with_pillow()

    def _work_out(self) -> Planes:
        self._demand.unedited_in_a_row = 0
        planes = self._jpeg.edit([])
        return InterleavedPixels.copied_from(self._decode_with_pillow()).planes() if planes is None else planes

    def _decode_with_pillow(self) -> Image.Image:
        image = Image.new(self.mode, self.size, None)
        image.frombytes(self._data, "jpeg", self.mode, "")
        return image


def _or_out_of_memory(planes: Planes | None) -> Planes:
    if planes is None:  # The sizes were checked when the edits were noted, which leaves this one reason.
        raise MemoryError
    return planes
