"""Names the present contents of a user's own dataset, so that what was measured on it is not used for other data."""

import contextlib
import hashlib
import io
import os
import pickle
import stat
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from feedline.sources import datasets_internals
from feedline.sources.adapters import reader_for
from feedline.sources.parquet import Parquet, ParquetReader
from feedline.sources.text.dataset import DocumentReader, Tokens


class Identity:
    """`name` hashes the dataset's attributes and the code of its classes. `stamps` describes the files it names."""

    def __init__(self, dataset: Any) -> None:
        hasher = _Hasher()
        hasher.dump(dataset)
        self.name, self._paths = hasher.hashed.hexdigest(), sorted(hasher.paths)

    def stamps(self) -> list[int]:
        """Return a number for each file, which changes when the file does."""
        return [_stamp(path) for path in self._paths]


class _Hasher(pickle.Pickler):
    """Pickles into a hash. What cannot be pickled, or is not the same in every process, is described instead."""

    def __init__(self) -> None:
        self.hashed = hashlib.blake2b(digest_size=16)
        self.paths: set[str] = set()
        super().__init__(types.SimpleNamespace(write=self.hashed.update), protocol=5)

    def reducer_override(self, value: Any) -> Any:
        if value is tuple or (isinstance(value, type) and value.__module__ == "builtins"):
            return NotImplemented
        if (description := self._describe(value)) is not None:
            return tuple, (), description  # As a state, it may refer back to the value.
        with contextlib.suppress(TypeError):
            self.paths.update(_files_among(vars(value).values()))
        try:
            reduced = value.__reduce_ex__(5)
        except Exception:
            reduced = None
        if not isinstance(reduced, tuple):
            self.paths.update(_files_among([getattr(value, "filename", None)]))
            return tuple, (), [type(value), reduced, getattr(value, "__dict__", None)]
        return tuple, (), [*map(_ordered, reduced[:3]), *(list(items or ()) for items in reduced[3:5])]

    def _describe(self, value: Any) -> list[Any] | None:
        if isinstance(value, type):
            # The methods that decide what a sample is are part of the identity of the data.
            methods = [vars(kind) for kind in value.__mro__] if hasattr(value, "__getitem__") else []
            functions = [each for own in methods for each in own.values() if isinstance(each, types.FunctionType)]
            return [value.__qualname__, *(each.__code__ for each in functions)]
        if isinstance(value, types.FunctionType):
            return [
                value.__code__,
                value.__defaults__,
                value.__kwdefaults__,
                [cell.cell_contents for cell in value.__closure__ or ()],
            ]
        if isinstance(value, types.CodeType):
            return [value.co_code, list(map(_ordered, value.co_consts)), value.co_names]
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, np.memmap) and value.filename is not None:
            self.paths.add(os.path.abspath(value.filename))
            return [value.shape, value.dtype.str, value.offset, value.flat[:64].tobytes()]
        if isinstance(value, io.IOBase) and hasattr(value, "name"):
            self.paths.update(_files_among([value.name]))
            return ["file"]
        if isinstance(value, torch.Tensor) and value.is_cpu and not value.is_floating_point():
            return [value.shape, value.numpy().tobytes()]
        if isinstance(value, datasets_internals.dataset_class() or ()):
            return [type(value), datasets_internals.fingerprint_of(value), datasets_internals.history_of(value)]
        if isinstance(value, Tokens) and isinstance(reader := reader_for(value), DocumentReader):
            return [reader.cache_key()]
        if isinstance(value, Parquet):
            own = {name: each for name, each in vars(value).items() if name not in ("_rows", "_columns", "targets")}
            return [type(value), ParquetReader(value).identity(), own]
        return None


def _ordered(value: Any) -> Any:
    """Sort a set, and those among an object's attributes, since each process has its own order for them."""
    if type(value) is dict:
        return {name: _ordered(each) if isinstance(each, set | frozenset) else each for name, each in value.items()}
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value


def _files_among(values: Any) -> Iterator[str]:
    """Yield the paths among attributes, and within their lists."""
    for value in values:
        if isinstance(value, list | tuple):
            if value and any(_files_among(value[:1])):
                yield from _files_among(value)
        elif isinstance(value, str | os.PathLike) and os.path.exists(value):
            yield os.path.abspath(value)


def _stamp(path: str) -> int:
    """A folder stands for the files in it."""
    found = []
    with contextlib.suppress(OSError):
        statuses = {path: os.stat(path)}
        if stat.S_ISDIR(statuses[path].st_mode):
            statuses = {entry.path: entry.stat() for entry in os.scandir(path) if entry.is_file()}
        found = sorted((name, status.st_size, status.st_mtime_ns) for name, status in statuses.items())
    return int.from_bytes(hashlib.blake2b(ascii(found).encode(), digest_size=7).digest(), "little")
