"""Samples that are made on demand, for trying a model or a machine without any data."""

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import ConfigError, whole_number
from feedline.sampling.keys import derive, words
from feedline.sampling.order import Indices
from feedline.sources.protocol import Field, Filler, Layout, Reader, Source, as_array, digest

# How a seed becomes values is part of the meaning of a checkpoint; golden tests pin it.
# These dtypes draw this many bytes for each real number. All others draw one byte for each value.
_PRECISE = {torch.float32: 4, torch.complex64: 4, torch.float64: 8, torch.complex128: 8}
_WORDS_AT_ONCE = 1 << 15  # Drawing no more than this keeps the hash's passes in the CPU's cache.
_LONGEST = 2**62


class Fake(Source):
    """`length` tensors of one shape, each with a label below `num_classes` if that is given.

    Without a `seed` all are zero. With one they depend on it and the index alone: floats are uniform in [0, 1), and
    integers in 0 to 255 (int8: to 127).
    """

    def __init__(
        self,
        length: int,
        shape: int | Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        num_classes: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.length = whole_number("length", length, 0)
        sides = shape if isinstance(shape, Sequence) else [shape]
        self.shape = tuple(whole_number(f"shape[{axis}]", side, 0) for axis, side in enumerate(sides))
        self.num_classes = None if num_classes is None else whole_number("num_classes", num_classes, 1)
        self.seed = None if seed is None else whole_number("seed", seed)
        self.dtype = dtype
        for name, value in ("length", self.length), ("num_classes", self.num_classes or 0):
            if value > _LONGEST:
                raise ConfigError(f"{name}={value} is too large; use 2**62 or less.")
        try:
            _values_of_bytes(dtype)
        except (AttributeError, TypeError, RuntimeError):
            raise ConfigError(f"dtype={dtype!r} is not a plain dtype of torch; use one like torch.float32.") from None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if not -self.length <= operator.index(index) < self.length:
            raise IndexError(f"index {index} is out of range for {self.length} samples")
        sample, label = torch.empty(self.shape, dtype=self.dtype, device="cpu"), np.empty(1, np.int64)
        indices = np.array([operator.index(index) % self.length], np.int64)
        _FakeReader(self).write([as_array(sample)[np.newaxis], label], np.zeros(1, np.int64), indices)
        return sample if self.num_classes is None else (sample, int(label[0]))

    def __repr__(self) -> str:
        options = f"dtype={self.dtype}, num_classes={self.num_classes}, seed={self.seed}"
        return f"{type(self).__name__}({self.length}, {self.shape}, {options})"

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return _FakeReader(self)


class _FakeReader(Reader):
    def __init__(self, fake: Fake) -> None:
        super().__init__(fake)
        self._length, self._shape, self._dtype = fake.length, fake.shape, fake.dtype
        self._classes, self._seed = fake.num_classes, fake.seed
        self._table = _values_of_bytes(fake.dtype)
        # Each sample draws this many random bytes.
        self._bytes = math.prod(fake.shape) * (fake.dtype.itemsize if fake.dtype in _PRECISE else 1)
        labels = () if fake.num_classes is None else (Field((), torch.int64),)
        self._layout = Layout((Field(fake.shape, fake.dtype), *labels), bare=not labels)

    def filler(self) -> Filler:
        return Filler(
            self._layout, lambda run: self.write(run.columns, run.rows, run.indices), is_constant=True, in_memory=True
        )

    def write(self, columns: list[NDArray[Any]], rows: Indices, indices: Indices) -> None:
        if self._seed is None:
            for column in columns:
                column[rows] = 0
            return
        together = max(1, 8 * _WORDS_AT_ONCE // max(self._bytes, 8))
        for start in range(0, len(rows), together):
            some = slice(start, start + together)
            columns[0][rows[some]] = self._draw(self._seed, indices[some])
        if self._classes is not None:
            columns[1][rows] = words(derive(self._seed, "fake label"), indices) % np.uint64(self._classes)

    def fingerprint(self) -> str:
        settings = self._length, self._dtype, self._classes, self._seed, *self._shape
        return "fake:" + digest(*map(str, settings))

    def signature(self) -> Any:
        return self.fingerprint()

    def explain(self) -> list[str]:
        return [f"Native: {'zeros' if self._seed is None else 'random values'}, made a batch at a time."]

    def _draw(self, seed: int, indices: Indices) -> NDArray[Any]:
        keys = words(derive(seed, "fake"), indices)[:, np.newaxis]
        count = -(-self._bytes // 8)
        drawn = np.empty((len(indices), count), "<u8")
        for start in range(0, count, _WORDS_AT_ONCE):
            stop = min(start + _WORDS_AT_ONCE, count)
            drawn[:, start:stop] = words(keys, np.arange(start, stop))
        if (width := _PRECISE.get(self._dtype)) is None:
            values = self._table.take(drawn.view(np.uint8)[:, : self._bytes])
        else:
            digits = np.finfo(f"f{width}").nmant + 1
            bits = drawn.view(f"<u{width}")
            bits >>= 8 * width - digits
            values = bits.view(f"<i{width}")[:, : self._bytes // width].astype(f"f{width}")
            values *= 2.0**-digits
            values = values.view(self._table.dtype)
        return values.reshape(len(indices), *self._shape)


@cache
def _values_of_bytes(dtype: torch.dtype) -> NDArray[Any]:
    """Return the value that each random byte stands for. Fractions are as fine as the dtype holds exactly."""
    ramp = torch.arange(256, device="cpu")
    if dtype.is_floating_point:
        levels = 8 if dtype.itemsize == 1 else 256
        ramp = (ramp * levels // 256).float() / levels
    elif dtype in (torch.bool, torch.int8):
        ramp = ramp // (128 if dtype == torch.bool else 2)
    return as_array(ramp.to(dtype))
