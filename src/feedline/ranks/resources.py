"""How many cores, and how much memory, this process may fairly use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from feedline.ranks.topology import in_process_group

_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
)
_MEMORY_LIMITS = ("memory.max", "memory.limit_in_bytes")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def fair_share() -> int:
    """Return this rank's share of the cores."""
    own = _affinity(0)
    # A launcher that pins each rank has divided the cores already, so what the ranks share is the launcher's.
    shared = min([len(own | _affinity(os.getppid())), *_quotas()])
    return max(1, min(len(own), int(shared / _local_ranks())))


def memory_share() -> int:
    """Return this rank's share of the memory that is free now, in bytes."""
    available = re.search(r"MemAvailable:\s*(\d+) kB", _read(Path("/proc/meminfo")))
    free = int(available[1]) * 1024 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    limits = (_read(folder / name).strip() for folder in _cgroups("memory") for name in _MEMORY_LIMITS)
    return min([free, *(int(limit) for limit in limits if limit.isdecimal())]) // _local_ranks()


def _affinity(pid: int) -> set[int]:
    try:
        return set(os.sched_getaffinity(pid))
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1)) if pid == 0 else set()


def _local_ranks() -> int:
    for name in _LOCAL_RANK_COUNTS:
        count = os.environ.get(name, "").split("(")[0].split(",")[0]  # Slurm writes "4(x2),3".
        if count.isdecimal() and int(count) > 0:
            return int(count)
    if in_process_group():
        return min(dist.get_world_size(), torch.cuda.device_count() or dist.get_world_size())
    return 1


def _quotas() -> Iterator[float]:
    """Yield each cgroup's CPU limit, in cores."""
    for folder in _cgroups("cpu"):
        limit = _read(folder / "cpu.max").split() or [
            _read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(limit) == 2 and all(number.isdecimal() for number in limit):
            yield int(limit[0]) / int(limit[1])


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folder of each cgroup, v1 or v2, that this process is in or below."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
