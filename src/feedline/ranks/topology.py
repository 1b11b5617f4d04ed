"""How a job's ranks are laid out, and which share of the data this one reads."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from feedline.errors import ConfigError, whole_number
from feedline.ranks.trainer_meshes import accelerate_mesh, lightning_meshes

_MODEL_SIZES = ("tensor_parallel", "pipeline_parallel", "context_parallel")
# These are the names that a mesh may give its axes, in Topology's order, slowest first.
_NAMES = {
    "pipeline": ("pp", "pipe", "pipeline", "pipeline_parallel"),
    "data": ("dp", "data", "data_parallel", "batch", "dp_replicate", "dp_shard", "replicate", "shard", "ddp"),
    "context": ("cp", "context", "context_parallel", "sp", "sequence_parallel"),
    "tensor": ("tp", "tensor", "tensor_parallel", "mp", "model", "model_parallel"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_AMBIGUOUS = ("fsdp", "efsdp", "dp_cp", "dp_shard_cp", "loss", "ep")


@dataclass(frozen=True)
class Topology:
    """This process's rank among `world_size`. It needs no process group; `Topology()` is a job of one rank.

    Ranks count through tensor fastest, then context, then data, then pipeline. Those that differ only in tensor,
    context or pipeline rank read the same batches.
    """

    __module__ = "feedline.topology"  # Checkpoints and torch's `safe_globals` know the class by its released name.

    rank: int = 0
    world_size: int = 1
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    context_parallel: int = 1
    _ranks: Sequence[int] = field(default=(), init=False, repr=False)  # A mesh may order its ranks differently.

    def __post_init__(self) -> None:
        for name in ("rank", "world_size", *_MODEL_SIZES):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 0 if name == "rank" else 1))
        object.__setattr__(self, "_ranks", range(self.world_size))
        if self.rank >= self.world_size:
            raise ConfigError(
                f"rank={self.rank} does not exist with world_size={self.world_size}; use 0 to {self.world_size - 1}."
            )
        if self.world_size % self._replica_size:
            sizes = " x ".join(f"{name}={getattr(self, name)}" for name in _MODEL_SIZES)
            raise ConfigError(
                f"world_size={self.world_size} does not divide into replicas of {sizes} = {self._replica_size} ranks; "
                f"use a multiple of {self._replica_size}, or other sizes."
            )

    @classmethod
    def from_mesh(cls, mesh: Any) -> "Topology":
        """Read the layout of a `DeviceMesh` whose axes have the usual names, in any order."""
        sizes, ranks = _read_mesh(mesh)
        rank = mesh.get_rank()
        if rank not in ranks:
            raise ConfigError(f"Rank {rank} is not in the mesh, which holds {sorted(ranks)}; pass this rank's mesh.")
        if sizes["data"] == 1 and in_process_group() and len(ranks) < dist.get_world_size():
            raise ConfigError(
                f"The mesh holds {len(ranks)} of the job's {dist.get_world_size()} ranks and no data axis, so every "
                "replica would read the same samples; pass the whole mesh."
            )
        topology = cls(0, len(ranks), sizes["tensor"], sizes["pipeline"], sizes["context"])
        object.__setattr__(topology, "rank", rank)
        if ranks != tuple(topology._ranks):
            object.__setattr__(topology, "_ranks", ranks)
        return topology

    @property
    def data_parallel(self) -> int:
        """Into how many shares the data is divided."""
        return self.world_size // self._replica_size

    @property
    def data_rank(self) -> int:
        """Which share this rank reads."""
        return self._index // (self.tensor_parallel * self.context_parallel) % self.data_parallel

    @property
    def tensor_rank(self) -> int:
        return self._index % self.tensor_parallel

    @property
    def context_rank(self) -> int:
        return self._index // self.tensor_parallel % self.context_parallel

    @property
    def pipeline_rank(self) -> int:
        return self._index // (self.world_size // self.pipeline_parallel)

    @property
    def _replica_size(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.context_parallel

    @property
    def _index(self) -> int:
        return self._ranks.index(self.rank)


def tensor_group(topology: Topology) -> tuple[int, ...]:
    """List the ranks that share this one's layers, and so its batches."""
    first = topology._index - topology.tensor_rank
    return tuple(topology._ranks[first : first + topology.tensor_parallel])


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def detect() -> tuple[Topology, str] | None:
    """Return the layout that the launcher set up and where it was found, or None if there is no sign of one."""
    if in_process_group():
        flat = Topology(dist.get_rank(), dist.get_world_size())
        return _trainers_layout(flat) or (flat, "the process group")
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not world_size:
        return None
    try:
        return Topology(int(rank), int(world_size)), "RANK and WORLD_SIZE"
    except ValueError:
        raise ConfigError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}, but they must be whole numbers with "
            "0 <= RANK < WORLD_SIZE; correct them, or pass topology=."
        ) from None


def _trainers_layout(flat: Topology) -> tuple[Topology, str] | None:
    """Return the layout by which accelerate or Lightning would divide a `DataLoader`, if it has made a mesh."""
    if flat.world_size == 1:
        return None
    if (mesh := accelerate_mesh("ds_device_mesh")) is not None:  # This holds only one group's tensor axis.
        return Topology(flat.rank, flat.world_size, tensor_parallel=mesh.size()), "accelerate's mesh for DeepSpeed"
    if (mesh := accelerate_mesh("device_mesh")) is not None:
        return Topology.from_mesh(mesh), "accelerate's mesh"
    layouts = {Topology.from_mesh(mesh) for mesh in lightning_meshes()}
    if len(layouts) > 1:
        raise ConfigError(
            f"This process has launched {len(layouts)} ModelParallelStrategy objects with different meshes; pass "
            "topology=feedline.Topology.from_mesh(fabric.strategy.device_mesh) to say which the loader serves."
        )
    return (layouts.pop(), "Lightning's mesh") if layouts else None


def _read_mesh(mesh: Any) -> tuple[dict[str, int], tuple[int, ...]]:
    """Return the size of each kind of parallelism, and the mesh's ranks in Topology's order."""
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
    rule = (
        "may mix ranks that must read the same samples with ranks that must not" if name in _AMBIGUOUS else "is unknown"
    )
    known = "; ".join(f"{role}: {', '.join(its)}" for role, its in _NAMES.items())
    raise ConfigError(f"The mesh axis {name!r} {rule}; pass a view of the mesh whose axes have these names ({known}).")
