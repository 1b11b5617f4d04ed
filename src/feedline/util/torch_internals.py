"""All that Feedline uses of torch's private modules and attributes. tests/util/test_torch_internals.py guards it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import collate, default_collate_fn_map

__all__ = ["collate", "default_collate_fn_map", "default_store", "pose_as_worker", "storage_of"]


def pose_as_worker(number: int, count: int, seed: int, dataset: Any, stack: Callable[..., torch.Tensor]) -> None:
    """Make `get_worker_info()` describe this process, and make `default_collate` stack tensors with `stack`."""
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)
    default_collate_fn_map[torch.Tensor] = stack


def default_store() -> Any:
    """Return the key-value store that the ranks of the default process group share."""
    return torch.distributed.distributed_c10d._get_default_store()


def storage_of(value: Any) -> torch.UntypedStorage | None:
    """Find the memory behind a dense CPU tensor, or behind the storage object that its pickle refers to."""
    if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
        return value.untyped_storage()
    return value._untyped_storage if isinstance(value, torch.TypedStorage) else None
