"""Gives the large tensors that a user's own collate_fn makes their memory from a pool.

Fresh pages cost several times as much as filling them. So `torch.stack`, `torch.zeros` and their like are run with an
`out=` from the pool, wherever that is sure to give the same tensor. Any other call is left as it is.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from feedline.image.lazy import Allocate
from feedline.util.torch_internals import innermost_function_mode

_SMALLEST_POOLED = 1 << 20
_BYTES_THAT_REPAY_A_CALL = 1 << 14  # Looking at one call of torch takes as long as getting this many fresh bytes.
_BATCHES_BETWEEN_TRIES = 64
_ATTENTION = torch.nn.MultiheadAttention, torch.nn.TransformerEncoder, torch.nn.TransformerEncoderLayer


class PooledCollateFn:
    """Calls `collate_fn` with the pool at hand, for as long as that saves more time than it takes."""

    def __init__(self, collate_fn: Callable[[Any], Any], allocate: Allocate) -> None:
        self._collate_fn, self._allocate = collate_fn, allocate
        self._pause = 0

    def __call__(self, samples: Any) -> Any:
        if self._pause:
            self._pause -= 1
            return self._collate_fn(samples)
        pooling = _Pooling(self._allocate)
        try:
            with register_module_forward_pre_hook(pooling.end_before_attention):
                pooling.begin()
                batch = self._collate_fn(samples)
        finally:
            pooling.end()
        if pooling.pooled_bytes <= pooling.calls * _BYTES_THAT_REPAY_A_CALL:
            self._pause = _BATCHES_BETWEEN_TRIES
        return batch


class _Pooling(TorchFunctionMode):
    """torch shows this mode every call that this thread makes of it."""

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate
        self.calls = self.pooled_bytes = 0

    def begin(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def end(self) -> None:
        if innermost_function_mode() is self:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def end_before_attention(self, module: torch.nn.Module, inputs: Any) -> None:
        """Under any mode, these modules leave their fused kernels for others that round differently."""
        if isinstance(module, _ATTENTION):
            self.end()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        self.calls += 1
        if (rule := _RULES.get(func)) is not None and (plan := rule(func, args, kwargs)) is not None:
            shape, dtype, fill = plan
            size = math.prod(shape) * dtype.itemsize
            if size >= _SMALLEST_POOLED and torch.get_default_device().type == "cpu":
                # `out=` is refused under vmap and the like. A real error comes again from the plain call.
                with contextlib.suppress(RuntimeError):
                    result = fill(self._allocate(shape, dtype))
                    self.pooled_bytes += size
                    return result
        return func(*args, **kwargs)


# A plan is the shape and dtype of a call's result, and a function that writes the result into such a tensor.
_Plan = tuple[tuple[int, ...], torch.dtype, Callable[[torch.Tensor], torch.Tensor]]
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def is_row_major(tensor: torch.Tensor) -> bool:
    """This is stricter than `is_contiguous`, since torch infers a layout even from the strides of axes of length 1."""
    return tensor.stride() == tuple(tensor.shape[axis + 1 :].numel() for axis in range(tensor.ndim))


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.is_nested


def _joined(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> _Plan | None:
    """Plan `stack` or `cat` along the first axis."""
    if not arguments or options.keys() - {"dim"}:
        return None
    tensors, *axis = *arguments, *options.values()
    if len(axis) > 1 or any(type(each) is not int or each for each in axis):
        return None
    if type(tensors) not in (list, tuple) or not tensors or not _is_plain(first := tensors[0]):
        return None
    if first.nbytes * len(tensors) < _SMALLEST_POOLED // 4 or first.dtype not in _DTYPES or not is_row_major(first):
        return None
    skipped = int(function is not torch.stack)  # The tensors that `cat` joins may differ in their first axis.
    if not all(
        _is_plain(each)
        and (each.dtype, each.ndim, each.shape[skipped:]) == (first.dtype, first.ndim, first.shape[skipped:])
        and each.ndim >= skipped
        and not each.requires_grad
        for each in tensors
    ):
        return None
    length = sum(each.shape[0] for each in tensors) if skipped else len(tensors)
    return (length, *first.shape[skipped:]), first.dtype, lambda out: function(tensors, out=out)


def _filled(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> _Plan | None:
    """Plan `zeros`, `ones` or `full`, or the method of a tensor that has `new_` before that name."""
    name, dtype = function.__name__.removeprefix("new_"), options.get("dtype")
    if name != function.__name__:
        like, *rest = arguments
        if not _is_plain(like):
            return None
        arguments, dtype = tuple(rest), like.dtype if dtype is None else dtype
    value: Any = int(name == "ones")
    if name == "full":
        if len(arguments) != 2 or type(arguments[0]) is int or type(value := arguments[1]) not in (bool, int, float):
            return None
        arguments = arguments[:1]
    if dtype is None and type(value) is (float if name == "full" else int):
        dtype = torch.get_default_dtype()
    shape = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments
    if options.keys() - {"dtype", "device"} or str(options.get("device")) not in ("None", "cpu"):
        return None
    if dtype not in _DTYPES or not all(type(size) is int and size > 0 for size in shape):
        return None
    return tuple(shape), dtype, lambda out: torch.full(out.shape, value, out=out)


_RULES: dict[Any, Callable[[Any, tuple[Any, ...], dict[str, Any]], _Plan | None]] = {
    **dict.fromkeys((torch.stack, torch.cat, torch.concat), _joined),
    **dict.fromkeys((torch.zeros, torch.ones, torch.full), _filled),
    **dict.fromkeys((torch.Tensor.new_zeros, torch.Tensor.new_ones, torch.Tensor.new_full), _filled),
}
