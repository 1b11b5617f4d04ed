"""How many cores, and how much memory, this process may fairly use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from feedline.ranks.topology import in_process_group

_SLURM_TASK_COUNTS = "SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"
_LOCAL_RANK_COUNTS = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", *_SLURM_TASK_COUNTS
_LOCAL_RANKS = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"
_PROCESSES = Path("/proc")
_MEMORY_LIMITS = ("memory.max", "memory.limit_in_bytes")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def fair_share() -> int:
    """Return this rank's share of the cores."""
    own, ranks = _affinity(0), _local_ranks()
    # A launcher that pins each rank has divided the cores already, so what the ranks share is the launcher's.
    if ranks > 1 and ranks == _count(*_SLURM_TASK_COUNTS) and "TORCHELASTIC_RUN_ID" not in os.environ:
        # Each rank is a task of Slurm's, whose launcher may be out of sight from a container.
        allotted = ranks * _count("SLURM_CPUS_PER_TASK") or _count("SLURM_CPUS_ON_NODE")
        cores = max(allotted, len(own | _affinity(_launcher("SLURM_LOCALID"))))
    else:
        cores = len(own | _affinity(_launcher(*_LOCAL_RANKS)))
    return max(1, min(len(own), int(min([cores, *_quotas()]) / ranks)))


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


def _launcher(*rank_variables: str) -> int:
    """Return the process that started the ranks. Wrapper scripts below it were started with this rank's number."""
    marks = {f"{name}={os.environ[name]}" for name in rank_variables if name in os.environ}
    pid = os.getppid()
    while marks and marks <= set(_read(_PROCESSES / f"{pid}/environ").split("\0")):
        if not (parent := re.search(r"^PPid:\s*([1-9]\d*)", _read(_PROCESSES / f"{pid}/status"), re.MULTILINE)):
            break
        pid = int(parent[1])
    return pid


def _local_ranks() -> int:
    if count := _count(*_LOCAL_RANK_COUNTS):
        return count
    if not in_process_group():
        return 1
    gpus = torch.cuda.device_count() if "nccl" in dist.get_backend_config() else 0
    return min(dist.get_world_size(), gpus or dist.get_world_size())


def _count(*variables: str) -> int:
    """Return the first count that these variables give, or 0."""
    for name in variables:
        count = os.environ.get(name, "").split("(")[0].split(",")[0]  # Slurm writes "4(x2),3".
        if count.isdecimal() and int(count) > 0:
            return int(count)
    return 0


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
        return path.read_text(errors="replace")
    except OSError:
        return ""
