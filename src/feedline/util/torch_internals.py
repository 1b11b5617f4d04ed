"""All that Feedline uses of torch's private modules and attributes. tests/util/test_torch_internals.py guards it."""

import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

__all__ = [
    "collate",
    "collate_tensor_fn",
    "default_collate_fn_map",
    "default_store",
    "edit_count",
    "free_shared_memory",
    "innermost_function_mode",
    "pose_as_worker",
    "stack_in_workers_with",
    "storage_of",
]


def pose_as_worker(number: int, count: int, seed: int, dataset: Any, stack: Callable[..., torch.Tensor]) -> None:
    """Make `get_worker_info()` describe this process, and make `default_collate` stack tensors with `stack`."""
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)
    default_collate_fn_map[torch.Tensor] = stack


def stack_in_workers_with(new_storage: Callable[[int], torch.UntypedStorage]) -> None:
    """Make `default_collate` do as it does in a worker, but in `new_storage(bytes)`. A user's own rule is kept."""

    def stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if first.is_nested or first.layout != torch.strided or not first.is_cpu or first.is_quantized:
            return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        memory = new_storage(sum(each.numel() for each in batch) * first.itemsize)
        storage = torch.TypedStorage(wrap_storage=memory, dtype=first.dtype, _internal=True)  # type: ignore[no-untyped-call]
        return torch.stack(batch, 0, out=first.new(storage).resize_(len(batch), *first.size()))

    if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = stack


def innermost_function_mode() -> object:
    """Return the `TorchFunctionMode` that this thread entered last, or None."""
    return torch.overrides._get_current_function_mode()  # type: ignore[no-untyped-call]


def edit_count(tensor: torch.Tensor) -> int:
    """Return a number that grows when the tensor, or a view of it, is edited in place."""
    return 0 if tensor.is_inference() else tensor._version


def free_shared_memory() -> int:
    """Return the room that is left where torch keeps its shared tensors."""
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 1 << 62  # A system without that folder has no such limit.


def default_store() -> Any:
    """Return the key-value store that the ranks of the default process group share."""
    return torch.distributed.distributed_c10d._get_default_store()


def storage_of(value: Any) -> torch.UntypedStorage | None:
    """Find the memory behind a dense CPU tensor, or behind the storage object that its pickle refers to."""
    if isinstance(value, torch.Tensor) and value.is_cpu and value.layout == torch.strided:
        return value.untyped_storage()
    return value._untyped_storage if isinstance(value, torch.TypedStorage) else None
