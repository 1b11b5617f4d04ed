"""Reads `Arrays` and torch's `TensorDataset` a batch at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.image.translate.recognize import flatten, is_altered, name_of, recognize
from feedline.sources.arrays.arithmetic import Arithmetic, translate
from feedline.sources.arrays.array_forms import Form, form_for, in_form, row_of
from feedline.sources.arrays.columns import Array, Column, fingerprint_of
from feedline.sources.arrays.pixels import PixelReader, as_pixels
from feedline.sources.protocol import Filler, Layout, Reader, Run
from feedline.util.timing import TRANSFORM, spent_on


class ArrayReader(Reader):
    """Gathers rows. `arithmetic` does the work of `transforms`; without it they run sample by sample."""

    def __init__(
        self,
        dataset: Any,
        columns: Sequence[Column | None],
        *,
        bare: bool,
        transforms: Sequence[Any] = (),
        arithmetic: Arithmetic | None = None,
    ) -> None:
        super().__init__(dataset)
        self._all_columns, self._transforms, self._arithmetic = columns, transforms, arithmetic
        self._columns = [column for column in columns if column is not None]
        self._fingerprint: str | None = None
        self._obstacle = None
        self._layout: Layout | None = None
        if len(self._columns) < len(columns):
            self._obstacle = f"array {columns.index(None)} is not a dense block of numbers; encode it as one"
        elif transforms and arithmetic is None:
            self._obstacle = "the transform is not one that Feedline knows for these arrays; apply it to the batch"
        if self._obstacle is not None:
            self.warning = f"Samples are read by Python code, which is slower: {self._obstacle}."
            return
        first, *others = (column.field for column in self._columns)
        self._layout = Layout((first if arithmetic is None else arithmetic.result, *others), bare)

    def filler(self) -> Filler | None:
        if self._layout is None:
            return None
        return Filler(self._layout, self._fill, in_memory=all(column.in_memory for column in self._columns))

    def _fill(self, run: Run) -> None:
        for number, (column, out) in enumerate(zip(self._columns, run.columns, strict=True)):
            if number or self._arithmetic is None:
                column.gather(run.indices, out, run.rows)
                continue
            block = column.values[run.indices].astype(column.values.dtype.newbyteorder("="), copy=False)
            out[run.rows] = _computed(self._arithmetic, block)

    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or fingerprint_of(self._all_columns)
        return self._fingerprint

    def signature(self) -> Any:
        columns = [column.signature() for column in self._columns]
        return id(self.dataset), columns, [id(each) for each in self._transforms], self._arithmetic, self._layout

    def explain(self) -> list[str]:
        names = [name_of(each) for each in self._transforms]
        if self._obstacle is None:
            return [f"Native: {', '.join(['gathering rows', *names])}."]
        return [f"Not native: {', '.join(['reading rows', *names])}.", f"Why: {self._obstacle}."]


@spent_on(TRANSFORM)
def _computed(arithmetic: Arithmetic, block: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):  # torch is silent about overflow and NaN
        for operation in arithmetic.operations:
            block = operation(block)
    return block


class _ImageArrayReader(PixelReader):
    def sample(self, index: int, key: int) -> Any:
        image, _ = self._finish(self._image(index, key), 0)
        others = [row_of(array, index) for array in self.dataset.arrays[1:]]
        return (image, *others) if others else image

    def signature(self) -> Any:
        return super().signature(), [column.signature() for column in self._columns]


def array_reader(dataset: Any, dtype: torch.dtype | None) -> Reader:
    """The reader for an `Arrays`."""
    arrays: Sequence[Array] = dataset.arrays
    transforms = flatten(dataset.transform)
    found = [Column.of(array) for array in arrays]
    columns = [column for column in found if column is not None]
    arithmetic = None
    if transforms and len(columns) == len(found) and len(dataset):
        form = form_for(arrays[0], transforms)
        images = _image_reader(dataset, columns, transforms, form, dtype)
        if images is not None and images.layout is not None:
            return images
        if form != "image":
            arithmetic = translate(transforms, in_form(row_of(arrays[0], 0), form))
        if images is not None and arithmetic is None:
            return images
    return ArrayReader(dataset, found, bare=len(arrays) == 1, transforms=transforms, arithmetic=arithmetic)


def _image_reader(
    dataset: Any, columns: Sequence[Column], transforms: Sequence[Any], form: Form, dtype: torch.dtype | None
) -> PixelReader | None:
    """None unless the first array holds uint8 images and the transform begins with something known."""
    images, first = columns[0], transforms[0]
    if form == "tensor":
        if images.values.ndim != 4:
            return None
        images = Column(images.values.transpose(0, 2, 3, 1), images.field.dtype)
    if (pixels := as_pixels(images)) is None:
        return None
    if type(first) in (v1.ToPILImage, v2.ToPILImage) and first.mode is None and not is_altered(first):
        translation = recognize(v1.Compose(transforms[1:]), pixels.shape[3])
        translation = replace(translation, known=(name_of(first), *translation.known))
    elif form == "ndarray" and type(first) not in (v1.ToTensor, v2.ToTensor, v2.ToImage):
        return None
    else:
        translation = recognize(dataset.transform, pixels.shape[3], tensors=form == "tensor")
    return _ImageArrayReader(dataset, columns, pixels, dtype, translation) if translation.known else None
