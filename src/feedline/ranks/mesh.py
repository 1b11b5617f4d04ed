"""Reads the layout of a torch `DeviceMesh` from the names of its axes."""

import math
from typing import Any

from feedline.errors import ConfigError

# In Topology's order, slowest first.
_NAMES = {
    "pipeline": ("pp", "pipe", "pipeline", "pipeline_parallel"),
    "data": ("dp", "data", "data_parallel", "batch", "dp_replicate", "dp_shard", "replicate", "shard", "ddp"),
    "context": ("cp", "context", "context_parallel", "sp", "sequence_parallel"),
    "tensor": ("tp", "tensor", "tensor_parallel", "mp", "model", "model_parallel"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_MIXED = ("fsdp", "efsdp", "dp_cp", "dp_shard_cp", "loss", "ep")


def read_mesh(mesh: Any) -> tuple[dict[str, int], tuple[int, ...]]:
    """The size of each kind of parallelism, and the mesh's ranks in Topology's order."""
    if not hasattr(mesh, "mesh_dim_names"):
        raise ConfigError(f"mesh={mesh!r} is not a DeviceMesh; pass what init_device_mesh returned.")
    ranks = mesh.mesh
    if mesh.mesh_dim_names is None and ranks.ndim > 1:
        raise ConfigError(
            f"The mesh of shape {tuple(ranks.shape)} has no axis names, so its data axis is unknown; make it with "
            'mesh_dim_names such as ("dp", "tp").'
        )
    names = [name.lower() for name in mesh.mesh_dim_names or ["dp"]]
    roles = [_role(name, size, names) for name, size in zip(names, ranks.shape, strict=True)]
    axes = {role: [axis for axis, its in enumerate(roles) if its == role] for role in _NAMES}
    sizes = {role: math.prod(ranks.shape[axis] for axis in axes[role]) for role in _NAMES}
    return sizes, tuple(ranks.permute([axis for role in _NAMES for axis in axes[role]]).flatten().tolist())


def _role(name: str, size: int, names: list[str]) -> str:
    if name in _ROLES:
        return _ROLES[name]
    if size == 1 or (name == "fsdp" and any(_ROLES.get(other) == "context" for other in names)):
        return "data"
    rule = "may mix ranks that must read the same samples with ranks that must not" if name in _MIXED else "is unknown"
    known = "; ".join(f"{role}: {', '.join(its)}" for role, its in _NAMES.items())
    raise ConfigError(f"The mesh axis {name!r} {rule}; pass a view of the mesh whose axes have these names ({known}).")
