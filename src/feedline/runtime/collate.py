"""torch's `default_collate`, stacking into pooled memory and extended to dataclasses, plain objects and None."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from feedline.errors import ConfigError
from feedline.runtime.buffers import Buffers
from feedline.runtime.structure import attributes, with_attributes

_LARGEST_UNPOOLED = 1 << 17


def stacker(buffers: Buffers) -> Callable[..., torch.Tensor]:
    """What collates tensors. torch's own would use /dev/shm in a worker, which is often too small."""

    def stack(tensors: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
        first = tensors[0]
        if (
            first.layout == torch.strided
            and first.nbytes * len(tensors) > _LARGEST_UNPOOLED
            and first.is_cpu
            and not first.is_quantized
            and all(each.dtype == first.dtype and not each.requires_grad for each in tensors)
        ):
            stacked = buffers.empty((len(tensors), *first.shape), first.dtype)
            torch.stack(tuple(tensors), out=stacked)
            return stacked
        return torch.stack(tuple(tensors))

    return stack


def default_collator(buffers: Buffers) -> Callable[[Sequence[Any]], Any]:
    rules = {
        **default_collate_fn_map,
        torch.Tensor: stacker(buffers),
        type(None): _collate_none,
        Image.Image: _refuse_images,
        _Record: _collate_records,
    }
    return lambda samples: collate(samples, collate_fn_map=rules)


class _HasAttributes(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return bool(attributes(value))


class _Record(metaclass=_HasAttributes):
    """Matches any dataclass or plain object."""


def _collate_records(records: Sequence[Any], *, collate_fn_map: Any) -> Any:
    fields = {
        name: collate([getattr(record, name) for record in records], collate_fn_map=collate_fn_map)
        for name in attributes(records[0])
    }
    return with_attributes(records[0], fields)


def _collate_none(values: Sequence[Any], *, collate_fn_map: Any) -> None:
    if any(value is not None for value in values):
        raise ConfigError("Some samples have None where others have a value; pass a collate_fn that handles that")


def _refuse_images(images: Sequence[Any], *, collate_fn_map: Any) -> None:
    raise ConfigError("The samples hold PIL images, which cannot be batched; end the transform with ToTensor()")
