"""Applies a transform to the rows of an array: one row at a time, or in NumPy to a whole block, with the same bits."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.image.decoding import to_image
from feedline.image.translate.from_torchvision import is_altered
from feedline.sources.arrays.columns import Array
from feedline.sources.protocol import Field
from feedline.util.timing import TRANSFORM, spent_on

Form = Literal["ndarray", "tensor", "image"]
Operation = Callable[[NDArray[Any]], NDArray[Any]]  # An operation may overwrite the block that it is given.

_TAKE_NDARRAYS = (v1.ToTensor, v1.ToPILImage, v1.Lambda, v2.ToTensor, v2.ToPILImage, v2.Lambda, v2.ToImage)
_NEED_TENSORS = (
    *(v1.Normalize, v1.ConvertImageDtype, v1.RandomErasing, v1.LinearTransformation),
    *(v2.Normalize, v2.ConvertImageDtype, v2.RandomErasing, v2.LinearTransformation, v2.ToDtype, v2.ToPureTensor),
)
_FLOATS = {torch.float16: np.float16, torch.float32: np.float32, torch.float64: np.float64}
_CASTS = (v2.ToDtype, v1.ConvertImageDtype, v2.ConvertImageDtype)
_TO_CHANNELS_FIRST = (v1.ToTensor, v2.ToTensor, v2.ToImage)
_KNOWN = (*_CASTS, *_TO_CHANNELS_FIRST, v1.Normalize, v2.Normalize, v2.ToPureTensor)


def form_for(array: Array, transforms: Sequence[Any]) -> Form:
    """Choose the form in which a row reaches its transform.

    It is the array's own, unless the first transform is torchvision's or timm's and would refuse or ignore that.
    """
    if isinstance(array, torch.Tensor):
        return "tensor"
    first = transforms[0] if transforms else None
    if not type(first).__module__.startswith(("torchvision.", "timm.")) or isinstance(first, _TAKE_NDARRAYS):
        return "ndarray"
    is_image = array.dtype == np.uint8 and (array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (1, 3, 4)))
    return "image" if is_image and not isinstance(first, _NEED_TENSORS) else "tensor"


def row_of(array: Array, index: int) -> Any:
    """Copy a row, in a form that torch can take, so that code which works in place leaves the data alone."""
    row = array[index]
    if isinstance(row, torch.Tensor):
        return row.clone()
    if not isinstance(row, np.ndarray) or row.dtype.hasobject:
        return copy.deepcopy(row)
    return np.array(row, row.dtype.newbyteorder("="), order="C")


def in_form(row: Any, form: Form) -> Any:
    if form == "image":
        return to_image(np.atleast_3d(row))
    return torch.from_numpy(np.asarray(row)) if form == "tensor" and not isinstance(row, torch.Tensor) else row


class Arithmetic(NamedTuple):
    """Does the work of torchvision's conversions and `Normalize` on a block of samples."""

    operations: tuple[Operation, ...]
    result: Field

    @spent_on(TRANSFORM)
    def apply(self, block: NDArray[Any]) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # torch is silent about overflow and NaN too.
            for operation in self.operations:
                block = operation(block)
        return block


def arithmetic_for(transforms: Sequence[Any], sample: Any) -> Arithmetic | None:
    """Translate what `transforms` do to samples like this one into operations on a block, or return None."""
    operations = []
    for transform in transforms:
        if type(transform) not in _KNOWN or is_altered(transform):
            return None
        try:
            # Running it lets torchvision check the arguments, and settle the shape and the dtype.
            result = transform(sample)
        except Exception:
            return None  # The same error is raised later, with the name of the sample that meets it.
        if not isinstance(result, torch.Tensor) or (operation := _operation(transform, sample, result)) is None:
            return None
        operations.append(operation)
        sample = result
    return Arithmetic(tuple(operations), Field(tuple(sample.shape), sample.dtype))


def _operation(transform: Any, sample: Any, result: torch.Tensor) -> Operation | None:
    if isinstance(sample, np.ndarray):
        if type(transform) not in _TO_CHANNELS_FIRST or sample.dtype.kind != "f" or sample.ndim not in (2, 3):
            return None
        return lambda block: block[:, np.newaxis] if block.ndim == 3 else block.transpose(0, 3, 1, 2)
    if result.dtype not in _FLOATS or result.shape != sample.shape:
        return None
    kind = _FLOATS[result.dtype]
    if type(transform) in (v1.Normalize, v2.Normalize):
        mean, std = (torch.as_tensor(each, dtype=result.dtype).detach() for each in (transform.mean, transform.std))
        return _normalize(*(each.cpu().numpy().copy() for each in (mean, std)))
    if sample.dtype == torch.uint8:
        ramp = torch.arange(256, dtype=torch.uint8, device="cpu").view(1, 1, 256).as_subclass(type(sample))
        table = transform(ramp).as_subclass(torch.Tensor).flatten().numpy()
        return lambda block: table.take(block)
    # torch rounds float64 to float16 in two steps, and NumPy in one.
    if sample.dtype in _FLOATS and (sample.dtype, result.dtype) != (torch.float64, torch.float16):
        return lambda block: block.astype(kind, copy=False)
    return None


def _normalize(mean: NDArray[Any], std: NDArray[Any]) -> Operation:
    mean, std = (each.reshape(-1, 1, 1) if each.ndim == 1 else each for each in (mean, std))

    def normalize(block: NDArray[Any]) -> NDArray[Any]:
        block -= mean
        block /= std
        return block

    return normalize
