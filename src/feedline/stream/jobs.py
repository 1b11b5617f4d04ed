"""Names the job that a loader belongs to, so that its ranks share their epoch ranges and no other job does."""

import os
import secrets

import torch.distributed as dist
from torch.utils.data import get_worker_info

from feedline.errors import ConfigError
from feedline.ranks.topology import Topology, in_process_group
from feedline.util.torch_internals import default_store


def fresh_name() -> str:
    return f"job-{secrets.token_hex(8)}"


def shared_name(topology: Topology, loader_name: str) -> str:
    """Return a fresh name that this loader gets on all ranks. The first to ask chooses it, so no rank waits."""
    if topology.world_size == 1:
        return fresh_name()
    if not _has_peers():
        raise ConfigError(
            f"The job has {topology.world_size} ranks, which must agree on each epoch's samples, but no process group "
            "to share a name through; call init_process_group before the loader is first used, or pass reader= with a "
            "name for this run."
        )
    return first_proposed(loader_name, fresh_name())


def first_proposed(purpose: str, name: str) -> str:
    """Propose a name for `purpose`, and return the first one that any rank proposed."""
    if not _has_peers() or get_worker_info() is not None:  # A forked worker must not use its parent's connection.
        return name
    # torchrun's store can outlive a restart, so the key holds the restart count. Each node counts only its own
    # restarts, though. A job on several nodes therefore finds its earlier name, and goes on as it would with `reader=`.
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if is_one_node else ""
    store = default_store()
    return str(store.compare_set(f"feedline/reader/{attempt}/{purpose}", "", name).decode())


def _has_peers() -> bool:
    return in_process_group() and dist.get_world_size() > 1
