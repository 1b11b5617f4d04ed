"""Names the job that a loader belongs to, so that its ranks share their cuts and no other job does."""

import os
import secrets

import torch.distributed as dist
from torch.utils.data import get_worker_info

from feedline.errors import ConfigError
from feedline.ranks.topology import Topology, in_process_group


def fresh_name() -> str:
    return f"job-{secrets.token_hex(8)}"


def shared_name(topology: Topology, loader: str) -> str:
    """A fresh name, the same for `loader` on all ranks. Whichever asks first chooses it, so none waits for another."""
    if topology.world_size == 1:
        return fresh_name()
    if not _has_peers():
        raise ConfigError(
            f"The job has {topology.world_size} ranks, which must agree on each epoch's samples, but no process group "
            "to share a name through; call init_process_group before the loader is first used, or pass reader= with a "
            "name for this run."
        )
    return first_proposed(loader, fresh_name())


def first_proposed(purpose: str, name: str) -> str:
    """The first name that any rank proposed for `purpose`."""
    if not _has_peers() or get_worker_info() is not None:  # a forked worker must keep off its parent's connection
        return name
    store = dist.distributed_c10d._get_default_store()
    return str(store.compare_set(f"feedline/reader/{_attempt()}/{purpose}", "", name).decode())


def _has_peers() -> bool:
    return in_process_group() and dist.get_world_size() > 1


def _attempt() -> str:
    """torchrun's store can outlive a restart. Each node counts only its own, so only a single node's count is usable.

    Ranks on several nodes then find the name from before the restart, and go on as with `reader=`.
    """
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if is_one_node else ""
