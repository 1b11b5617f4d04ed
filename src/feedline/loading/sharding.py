"""Settles the ranks and the batch size, as late as possible: a trainer may start its processes after the loader."""

import logging
import os
from typing import Any

from feedline.errors import ConfigError, warn, whole_number
from feedline.ranks.topology import Topology, detect, in_process_group
from feedline.sampling.order import Order
from feedline.sampling.plan import Plan, Tail

_log = logging.getLogger("feedline")


class Sharding:
    _is_provisional = False  # The environment does not tell of a mesh, which a trainer makes with its process group.

    def __init__(
        self,
        batch_size: int | None,
        global_batch_size: int | None,
        drop_last: bool,
        pad: str | None,
        topology: Topology | None,
        distributed_sampler: Any,
    ) -> None:
        if (batch_size is None) == (global_batch_size is None):
            raise ConfigError(
                f"batch_size={batch_size} and global_batch_size={global_batch_size}: pass exactly one, batch_size for "
                "each data-parallel rank or global_batch_size for all of them together."
            )
        self._is_global = batch_size is None
        name = "global_batch_size" if self._is_global else "batch_size"
        self._size = whole_number(name, global_batch_size if self._is_global else batch_size, 1)
        self.tail = _choose_tail(drop_last, pad, distributed_sampler)
        self._topology = _given_topology(topology, distributed_sampler)
        self._reported: Topology | None = None

    @property
    def is_settled(self) -> bool:
        """Whether `plan` can be checked now, without looking at a job that may not have started."""
        return self._topology is not None

    def topology(self) -> Topology:
        if self._topology is not None and not (self._is_provisional and in_process_group()):
            return self._topology
        found = detect()
        topology, origin = found or (Topology(), "no process group, RANK or WORLD_SIZE")
        # The fallback to one rank is not kept, or an early len() would stop the job from ever sharding.
        self._topology = topology if found else None
        self._is_provisional = not in_process_group()
        if topology != self._reported:
            self._reported = topology
            _log.info("Reading as rank %d of %d (%s).", topology.rank, topology.world_size, origin)
            if not found and os.environ.get("WORLD_SIZE", "") not in ("", "1"):
                warn(
                    f"WORLD_SIZE={os.environ['WORLD_SIZE']} is set, but there is no RANK and no process group, so this "
                    "process reads all the data for now; call init_process_group first, or pass topology=."
                )
        return topology

    def batch_size(self) -> int:
        if not self._is_global:
            return self._size
        ranks = self.topology().data_parallel
        share, rest = divmod(self._size, ranks)
        if rest:
            choices = " or ".join(str(size) for size in (share * ranks, (share + 1) * ranks) if size)
            raise ConfigError(
                f"global_batch_size={self._size} does not divide over {ranks} data-parallel ranks; use {choices}."
            )
        return share

    def use_one_rank(self, batch_size: int | None, largest_guess: int) -> None:
        """A global batch is cut to `largest_guess`, since the number of ranks that would share it is unknown."""
        own = min(self._size, largest_guess) if self._is_global else self._size
        self._size, self._is_global, self._topology = batch_size or own, False, Topology()
        self._is_provisional = False

    def plan(self, order: Order) -> Plan:
        topology = self.topology()
        return Plan(order, self.batch_size(), topology.data_rank, topology.data_parallel, self.tail)


def _choose_tail(drop_last: bool, pad: str | None, distributed_sampler: Any) -> Tail:
    if drop_last not in (True, False):
        raise ConfigError(f"drop_last={drop_last!r} is not a truth value; use True or False.")
    sampler_drops = distributed_sampler is not None and distributed_sampler.drop_last
    if pad is None:
        return "drop" if drop_last else "even" if sampler_drops else "exact"
    if pad not in ("repeat", "mask"):
        raise ConfigError(f'pad={pad!r} is not a way to pad; use "repeat", "mask" or None.')
    if drop_last or sampler_drops:
        raise ConfigError(f"pad={pad!r} fills the last batch and drop_last=True drops it; choose one.")
    return "mask" if pad == "mask" else "repeat"


def _given_topology(topology: Topology | None, sampler: Any) -> Topology | None:
    if topology is not None and not isinstance(topology, Topology):
        raise ConfigError(f"topology={topology!r} is not a Topology; pass feedline.Topology(rank, world_size).")
    if sampler is None:
        return topology
    if topology is None:
        return Topology(sampler.rank, sampler.num_replicas)
    if (sampler.rank, sampler.num_replicas) != (topology.data_rank, topology.data_parallel):
        raise ConfigError(
            f"The sampler is for rank {sampler.rank} of {sampler.num_replicas} and the topology for data-parallel rank "
            f"{topology.data_rank} of {topology.data_parallel}; leave the sampler out and pass shuffle=."
        )
    return topology
