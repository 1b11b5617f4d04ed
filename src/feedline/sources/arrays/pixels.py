"""Reads images that are held as one array of pixels, as MNIST's and CIFAR's are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.image.decoding import to_image
from feedline.image.translate.recognize import Translation
from feedline.sources.arrays.columns import Column, fingerprint_of
from feedline.sources.images import ImageReader, as_bits
from feedline.sources.protocol import Filler, Layout, Run


class PixelReader(ImageReader):
    """`pixels` is the first column seen as (N, H, W, C). The other columns are copied as they are."""

    def __init__(
        self,
        dataset: Any,
        columns: Sequence[Column],
        pixels: NDArray[np.uint8],
        dtype: torch.dtype | None,
        translation: Translation | None = None,
    ) -> None:
        _, height, width, channels = pixels.shape
        super().__init__(dataset, channels, dtype, translation, (height, width))
        self._columns, self._pixels = columns, pixels
        self._fingerprint: str | None = None
        if self.layout is not None:
            self.layout = Layout((self.layout.fields[0], *(each.field for each in columns[1:])), len(columns) == 1)

    def sample(self, index: int, key: int) -> Any:
        return self._finish(self._image(index, key), int(self._columns[1].values[index]))

    def filler(self) -> Filler | None:
        if self.layout is None:
            return None
        in_memory = all(column.in_memory for column in self._columns)
        return Filler(self.layout, self._fill, self._shape_of, in_memory=in_memory, pixel_table=self._pixel_table)

    def _fill(self, run: Run) -> None:
        pixels, indices = self._pixels, run.indices
        if not pixels.flags.c_contiguous:
            pixels, indices = _interleaved(pixels[indices]), np.arange(len(indices), dtype=np.int64)
        self._batch_renderer.arrays(pixels, indices, run.keys, as_bits(run.columns[0]), run.rows)
        for column, out in zip(self._columns[1:], run.columns[1:], strict=True):
            column.gather(run.indices, out, run.rows)

    def _shape_of(self, index: int, key: int) -> tuple[int, ...]:
        return self._batch_renderer.array(np.ascontiguousarray(self._pixels[index]), key).shape

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or fingerprint_of(self._columns)
        return self._fingerprint

    def signature(self) -> Any:
        return super().signature(), id(self.dataset), self._columns[0].signature(), self.fingerprint()

    def _image(self, index: int, key: int) -> Any:
        """The image after the known transforms."""
        pixels = self._pixels[index].copy()
        return self._wrap(self._renderer.array(pixels, key)) if self.translation.known else to_image(pixels)


def as_pixels(column: Column) -> NDArray[np.uint8] | None:
    """(N, H, W, C), if the samples are uint8 images, HW or HWC, with 1 or 3 channels."""
    values = column.values[..., np.newaxis] if column.values.ndim == 3 else column.values
    is_image = column.field.dtype == torch.uint8 and values.ndim == 4 and values.shape[3] in (1, 3)
    return values if is_image and 0 not in values.shape[1:] else None


def labelled_reader(dataset: Any, dtype: torch.dtype | None) -> PixelReader | None:
    """For a dataset whose `data` is uint8 images and whose `targets` is a whole number for each; else None."""
    images = Column.of(dataset.data)
    pixels = None if images is None else as_pixels(images)
    try:
        targets = dataset.targets
        labels = targets.numpy() if isinstance(targets, torch.Tensor) else np.asarray(targets)
    except (TypeError, ValueError, RuntimeError):
        return None
    if images is None or pixels is None or labels.shape != (len(pixels),) or labels.dtype.kind not in "iub":
        return None
    return PixelReader(dataset, [images, Column(labels.astype(np.int64, copy=False), torch.int64)], pixels, dtype)


def _interleaved(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    if pixels.flags.c_contiguous:
        return pixels
    result = np.empty(pixels.shape, np.uint8)
    for channel in range(pixels.shape[3]):  # one copy of the whole would run an inner loop of three bytes
        result[..., channel] = pixels[..., channel]
    return result
