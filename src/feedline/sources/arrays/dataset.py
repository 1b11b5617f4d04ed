"""`Arrays`, and the readers that gather rows for it, for `TensorDataset`, and for MNIST and CIFAR."""

import itertools
import operator
from collections.abc import MutableSequence, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.errors import ConfigError, warn
from feedline.image.decoding import to_image
from feedline.image.random_geometry import random_geometry_in
from feedline.image.translate.from_torchvision import is_altered
from feedline.image.translate.recognize import Transform, Translation, check_callable, flatten, name_of, recognize
from feedline.sources.arrays.columns import Array, Column, FileView, file_behind, fingerprint_of
from feedline.sources.arrays.transforms import Arithmetic, Form, arithmetic_for, form_for, in_form, row_of
from feedline.sources.images import ImageReader, as_bits
from feedline.sources.protocol import Filler, Layout, Reader, Run, Source

_MOST_CHANNELS = 4


class Arrays(Source):
    """Sample i is row i of each array (NumPy's, a memmap or a tensor): a tuple, or the bare row if there is one array.

    `transform` is applied to the first array's row. The arrays are neither copied nor changed.
    """

    def __init__(self, *arrays: Any, transform: Transform | None = None) -> None:
        if not arrays:
            raise ConfigError("Arrays() has no arrays; pass one or more, as in Arrays(inputs, labels).")
        check_callable(transform=transform)
        self.arrays = tuple(_checked(number, array) for number, array in enumerate(arrays))
        self._files = {file_behind(array) for array in self.arrays}
        self.transform = transform
        check_lengths(self.arrays)
        _warn_if_left_behind(self.arrays, transform)

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int) -> Any:
        first, *others = (row_of(array, operator.index(index)) for array in self.arrays)
        if self.transform is not None:
            first = self.transform(in_form(first, form_for(self.arrays[0], flatten(self.transform))))
        return (first, *others) if others else first

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{each.dtype}{list(each.shape)}' for each in self.arrays)})"

    def __getstate__(self) -> tuple[dict[str, Any], dict[int, str]]:
        arrays = [(file_behind(array) in self._files and FileView.of(array)) or array for array in self.arrays]
        mapped = {n: _fingerprint(self.arrays[n]) for n, each in enumerate(arrays) if isinstance(each, FileView)}
        return {**vars(self), "arrays": arrays}, mapped

    def __setstate__(self, state: tuple[dict[str, Any], dict[int, str]]) -> None:
        attributes, mapped = state
        arrays = list(attributes["arrays"])
        for number, fingerprint in mapped.items():
            path, arrays[number] = arrays[number].path, arrays[number].open()
            if _fingerprint(arrays[number]) != fingerprint:
                raise ConfigError(f"{path!r} has changed since it was mapped; make a new Arrays from it.")
        vars(self).update(attributes, arrays=tuple(arrays), _files={file_behind(array) for array in arrays})

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        check_lengths(self.arrays)
        return _reader_of(self, dtype)


def check_lengths(arrays: tuple[Array, ...]) -> None:
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) > 1:
        raise ConfigError(f"The arrays have lengths {lengths}; each needs one row per sample, so make them equal.")


def _warn_if_left_behind(arrays: tuple[Array, ...], transform: Transform | None) -> None:
    """Warn if `transform` moves the images at random, and another array has their height and width."""
    sides = [{pair for pair in itertools.pairwise(each.shape[1:]) if min(pair) > _MOST_CHANNELS} for each in arrays]
    beside = [number for number in range(1, len(arrays)) if sides[number] & sides[0]]
    if beside and (step := random_geometry_in(transform)):
        warn(
            f"{step} in transform= moves the images of array 0 and not array {beside[0]}, which has their height and "
            "width, so the two no longer fit; to move both, call torchvision's v2 transforms on them in a dataset "
            "class of your own."
        )


def _checked(number: int, array: Any) -> Array:
    kind = type(array).__name__
    if isinstance(array, MutableSequence | range):
        try:
            array = np.asarray(array)
        except ValueError:
            raise ConfigError(f"Array {number} has rows of several shapes; pad them to one.") from None
    if isinstance(array, np.ma.MaskedArray):
        raise ConfigError(f"Array {number} is masked, and a batch has no mask; pass array.filled(value).")
    if not isinstance(array, np.ndarray | torch.Tensor):
        raise ConfigError(f"Array {number} is a {kind}; pass NumPy arrays or tensors, and a transform as transform=.")
    if array.ndim == 0:
        raise ConfigError(f"Array {number} is a single value; it needs one row per sample.")
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if not array.is_cpu:
        raise ConfigError(f"Array {number} is on {array.device}; pass array.cpu(), and device= to the Loader.")
    return array.detach()


def _fingerprint(array: Array) -> str:
    return fingerprint_of([Column.of(array)])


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
            out[run.rows] = self._arithmetic.apply(block)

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


class PixelReader(ImageReader):
    """Reads images that are held as one array of pixels, as MNIST's and CIFAR's are.

    `pixels` is the first column, seen as (N, H, W, C). The other columns are copied as they are.
    """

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
        return self._run_python_steps(self._image(index, key), int(self._columns[1].values[index]))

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
        """Return the image as it is after the known transforms."""
        pixels = self._pixels[index].copy()
        return self._as_result(self._renderer.array(pixels, key)) if self.translation.known else to_image(pixels)


class _ImageArrayReader(PixelReader):
    """Reads an `Arrays` whose first array holds images."""

    def sample(self, index: int, key: int) -> Any:
        image, _ = self._run_python_steps(self._image(index, key), 0)
        others = [row_of(array, index) for array in self.dataset.arrays[1:]]
        return (image, *others) if others else image

    def signature(self) -> Any:
        return super().signature(), [column.signature() for column in self._columns]


def _reader_of(dataset: Any, dtype: torch.dtype | None) -> Reader:
    """Choose the fastest reader for an `Arrays` and its transform."""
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
            arithmetic = arithmetic_for(transforms, in_form(row_of(arrays[0], 0), form))
        if images is not None and arithmetic is None:
            return images
    return ArrayReader(dataset, found, bare=len(arrays) == 1, transforms=transforms, arithmetic=arithmetic)


def _image_reader(
    dataset: Any, columns: Sequence[Column], transforms: Sequence[Any], form: Form, dtype: torch.dtype | None
) -> PixelReader | None:
    """Return None unless the first array holds uint8 images and the transform begins with a known step."""
    images, first = columns[0], transforms[0]
    if form == "tensor":
        if images.values.ndim != 4:
            return None
        images = Column(images.values.transpose(0, 2, 3, 1), images.field.dtype)
    if (pixels := _as_pixels(images)) is None:
        return None
    if type(first) in (v1.ToPILImage, v2.ToPILImage) and first.mode is None and not is_altered(first):
        translation = recognize(v1.Compose(transforms[1:]), pixels.shape[3])
        translation = replace(translation, known=(name_of(first), *translation.known))
    elif form == "ndarray" and type(first) not in (v1.ToTensor, v2.ToTensor, v2.ToImage):
        return None
    else:
        translation = recognize(dataset.transform, pixels.shape[3], tensors=form == "tensor")
    return _ImageArrayReader(dataset, columns, pixels, dtype, translation) if translation.known else None


def _as_pixels(column: Column) -> NDArray[np.uint8] | None:
    """View a column of uint8 images (HW or HWC, with 1 or 3 channels) as (N, H, W, C), or return None."""
    values = column.values[..., np.newaxis] if column.values.ndim == 3 else column.values
    is_image = column.field.dtype == torch.uint8 and values.ndim == 4 and values.shape[3] in (1, 3)
    return values if is_image and 0 not in values.shape[1:] else None


def labelled_reader(dataset: Any, dtype: torch.dtype | None) -> PixelReader | None:
    """Make a reader if the dataset's `data` is uint8 images and its `targets` has a whole number for each."""
    images = Column.of(dataset.data)
    pixels = None if images is None else _as_pixels(images)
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
    for channel in range(pixels.shape[3]):  # Copying all channels at once would run an inner loop of only three bytes.
        result[..., channel] = pixels[..., channel]
    return result
