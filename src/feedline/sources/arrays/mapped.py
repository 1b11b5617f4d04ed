"""Memory-mapped arrays, which are pickled as their place in a file instead of their contents."""

import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ConfigError


@dataclass(frozen=True)
class FileView:
    path: str
    offset: int  # of the first element, in bytes
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    writable: bool

    @staticmethod
    def of(array: Any) -> "FileView | None":
        """None unless another process would find the same values in a file."""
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
    """The device and inode that a memmap's path leads to now, which change if the file is replaced."""
    try:
        status = os.stat(getattr(_mapping_of(array), "filename", None) or "")
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_mapped(array: Any) -> bool:
    return _mapping_of(array) is not None


def _mapping_of(array: Any) -> NDArray[Any] | None:
    """The array, among those that `array` is a view of, that lies directly on a mapping."""
    while isinstance(array, np.ndarray):
        if isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None
