"""The form in which a row of an array reaches its transform."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.image.decoding import to_image
from feedline.sources.arrays.columns import Array

Form = Literal["ndarray", "tensor", "image"]

_TAKE_NDARRAYS = (v1.ToTensor, v1.ToPILImage, v1.Lambda, v2.ToTensor, v2.ToPILImage, v2.Lambda, v2.ToImage)
_NEED_TENSORS = (
    *(v1.Normalize, v1.ConvertImageDtype, v1.RandomErasing, v1.LinearTransformation),
    *(v2.Normalize, v2.ConvertImageDtype, v2.RandomErasing, v2.LinearTransformation, v2.ToDtype, v2.ToPureTensor),
)


def form_for(array: Array, transforms: Sequence[Any]) -> Form:
    """The array's own kind, unless the first transform is torchvision's or timm's and would refuse or ignore it."""
    if isinstance(array, torch.Tensor):
        return "tensor"
    first = transforms[0] if transforms else None
    if not type(first).__module__.startswith(("torchvision.", "timm.")) or isinstance(first, _TAKE_NDARRAYS):
        return "ndarray"
    is_image = array.dtype == np.uint8 and (array.ndim == 3 or (array.ndim == 4 and array.shape[3] in (1, 3, 4)))
    return "image" if is_image and not isinstance(first, _NEED_TENSORS) else "tensor"


def row_of(array: Array, index: int) -> Any:
    """A copy, so that code which works in place leaves the data alone, and in a form that torch can take."""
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
