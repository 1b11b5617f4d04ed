"""Cores that a launcher has divided are not divided again, whatever stands between it and the rank."""

import os

import pytest

from feedline.ranks import resources

SRUN = {"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_LOCALID": "3"}
MPIRUN = {"OMPI_COMM_WORLD_LOCAL_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_RANK": "3"}
TORCHRUN = {"LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "3", "TORCHELASTIC_RUN_ID": "job"}
ONE_TASK = {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_LOCALID": "0", "SLURM_CPUS_PER_TASK": "48"}
EXPORTED = {"LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "3"}

# Each is the expected share, then the cores and the environment of the rank and of its ancestors.
CASES = {
    "srun": (12, [(12, SRUN), (96, {})]),
    "srun, two wrappers": (12, [(12, SRUN), (12, SRUN), (12, SRUN), (96, {})]),
    "srun, a launcher that is hidden": (12, [(12, SRUN | {"SLURM_CPUS_PER_TASK": "12"}), (12, {})]),
    "srun, no count for a task": (12, [(12, SRUN | {"SLURM_CPUS_ON_NODE": "96"}), (12, {})]),
    "srun, a wrapper that exports ranks": (12, [(12, SRUN | EXPORTED), (12, SRUN), (96, {})]),
    "srun, unbound": (12, [(96, SRUN | {"SLURM_CPUS_PER_TASK": "12"}), (96, SRUN), (96, {})]),
    "mpirun, a wrapper": (12, [(12, MPIRUN), (12, MPIRUN), (96, {})]),
    "torchrun, a wrapper that pins": (12, [(12, TORCHRUN), (12, TORCHRUN), (96, {})]),
    "torchrun under taskset": (2, [(16, TORCHRUN), (16, {}), (96, {})]),
    "torchrun in a task": (6, [(48, ONE_TASK | TORCHRUN), (48, ONE_TASK), (48, ONE_TASK), (96, {})]),
    "own ranks in a task": (6, [(48, ONE_TASK | EXPORTED), (48, ONE_TASK), (96, {})]),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rank_gets_its_share_of_the_launchers_cores(case, monkeypatch, tmp_path):
    share, processes = CASES[case]
    for pid, (_, environment) in enumerate(processes):
        (tmp_path / str(pid)).mkdir()
        (tmp_path / f"{pid}/status").write_text(f"Name:\tsh\nPPid:\t{pid + 1}\n")
        variables = "".join(f"{name}={value}\0" for name, value in environment.items())
        (tmp_path / f"{pid}/environ").write_bytes(b"ODD=\xff\0" + variables.encode())
    monkeypatch.setattr(resources, "_PROCESSES", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "none")
    monkeypatch.setattr(os, "getppid", lambda: 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(processes[pid][0]), raising=False)
    for name, value in processes[0][1].items():
        monkeypatch.setenv(name, value)
    assert resources.fair_share() == share
