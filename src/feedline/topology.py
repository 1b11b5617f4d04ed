"""How a job's ranks are laid out, and which share of the data this one reads."""

import os
from dataclasses import dataclass

import torch.distributed as dist

from feedline.errors import ConfigError, whole_number


@dataclass(frozen=True)
class Topology:
    """This process's rank among `world_size`. It needs no process group; `Topology()` is a job of one rank."""

    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        for name, minimum in ("rank", 0), ("world_size", 1):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), minimum))
        if self.rank >= self.world_size:
            raise ConfigError(
                f"rank={self.rank} does not exist with world_size={self.world_size}; use 0 to {self.world_size - 1}."
            )

    @property
    def data_parallel(self) -> int:
        """Into how many shares the data is divided."""
        return self.world_size

    @property
    def data_rank(self) -> int:
        """Which share this rank reads."""
        return self.rank


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def detect() -> tuple[Topology, str] | None:
    """The layout that the launcher set up, and where it was found; None if nothing tells."""
    if in_process_group():
        return Topology(dist.get_rank(), dist.get_world_size()), "the process group"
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
