"""One array of samples: how rows are gathered from it, how it is identified, and which file it is mapped from."""

import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import ConfigError
from feedline.sampling.order import Indices
from feedline.sources.protocol import Field, as_array, digest

Array = NDArray[Any] | torch.Tensor

# Fingerprints are saved in checkpoints, so these must never change.
_ROWS_HASHED, _VALUES_HASHED = 32, 1024
# For smaller rows, checking whether a second copy can be avoided costs more than the copy.
_SMALLEST_DIRECT_ROW = 1024


class Column:
    def __init__(self, values: NDArray[Any], dtype: torch.dtype) -> None:
        # This is a view of the user's memory. Where NumPy lacks the dtype, it shows the bits as integers.
        self.values = values
        self.field = Field(values.shape[1:], dtype)
        self.in_memory = not is_mapped(values)
        # `take` would first copy the whole of any other array.
        is_plain = values.flags.c_contiguous and values.flags.aligned and values.dtype.isnative
        self._is_direct = is_plain and values[:1].nbytes >= _SMALLEST_DIRECT_ROW

    @staticmethod
    def of(array: Any) -> "Column | None":
        """Wrap a dense block of numbers on the CPU that indexes in the usual way. Return None for anything else."""
        try:
            if type(array) is torch.Tensor and array.ndim:
                return Column(as_array(array), array.dtype)
            if type(array) in (np.ndarray, np.memmap) and array.ndim:
                return Column(np.asarray(array), torch.from_numpy(np.empty(0, array.dtype.newbyteorder("="))).dtype)
        except (TypeError, RuntimeError):
            pass  # The array holds strings or objects, or is a tensor that is sparse, on a GPU or needs gradients.
        return None

    def gather(self, indices: Indices, out: NDArray[Any], rows: Indices) -> None:
        """Copy sample `indices[k]` to `out[rows[k]]`."""
        if self._is_direct and out.flags.c_contiguous and (np.diff(rows) == 1).all() and self._has(indices):
            # The default mode would check the indices too, but through a buffer.
            self.values.take(indices, 0, out[rows[0] : rows[-1] + 1], "clip")
        else:
            out[rows] = self.values[indices]

    def signature(self) -> Any:
        return self.values.ctypes.data, self.values.shape, self.values.strides, self.values.dtype, self.field

    def fingerprint(self) -> str:
        """Hash the shape, the dtype and an even spread of values, whatever the array's kind or order in memory."""
        shape = self.values.shape
        offsets = _spread(math.prod(shape[1:]), _VALUES_HASHED)
        rows = [self.values[row : row + 1].flat[offsets] for row in _spread(shape[0], _ROWS_HASHED)]
        return digest(np.array(shape, np.int64), str(self.field.dtype), *rows)

    def _has(self, indices: Indices) -> bool:
        return len(indices) > 0 and indices.min() >= 0 and indices.max() < len(self.values)


def fingerprint_of(columns: Sequence[Column | None]) -> str:
    return "arrays:" + digest(*("other" if column is None else column.fingerprint() for column in columns))


def _spread(size: int, most: int) -> Indices:
    count = min(size, most)
    return np.arange(count, dtype=np.int64) * (size - 1) // max(count - 1, 1)


@dataclass(frozen=True)
class FileView:
    """Where a memory-mapped array lies in its file. This is pickled in place of the array's contents."""

    path: str
    offset: int  # The first element lies this many bytes into the file.
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writable: bool

    @staticmethod
    def of(array: Any) -> "FileView | None":
        """Describe an array if another process would find the same values in its file, and else return None."""
        whole = _mapping_of(array)
        # A copy-on-write mapping may hold edits that its file lacks.
        if not isinstance(whole, np.memmap) or whole.mode == "c" or not os.path.isfile(whole.filename or ""):
            return None
        offset = whole.offset + array.ctypes.data - whole.ctypes.data
        path = os.path.abspath(whole.filename or "")
        return FileView(path, offset, array.dtype, array.shape, array.strides, array.flags.writeable)

    def open(self) -> NDArray[Any]:
        try:
            whole = np.memmap(self.path, np.uint8, "r+" if self.writable and os.access(self.path, os.W_OK) else "r")
            return np.ndarray(self.shape, self.dtype, whole, self.offset, self.strides)
        except (OSError, TypeError, ValueError) as error:
            raise ConfigError(f"Cannot map {self.path!r} again ({error}); keep the file while it is in use.") from None


def file_behind(array: Any) -> tuple[int, int] | None:
    """Return the device and inode that a memmap's path leads to now. They change if the file is replaced."""
    try:
        status = os.stat(getattr(_mapping_of(array), "filename", None) or "")
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_mapped(array: Any) -> bool:
    return _mapping_of(array) is not None


def _mapping_of(array: Any) -> NDArray[Any] | None:
    """Among the arrays that `array` is a view of, find the one that lies directly on a mapping."""
    while isinstance(array, np.ndarray):
        if isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None
