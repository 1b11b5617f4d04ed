import socket
import subprocess
import sys

import pytest
import torch
from support.common import TESTS, job_environment

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.slow
@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), pytest.param("cuda", "nccl", marks=needs_gpu)])
def test_one_rank_trains_resumes_and_holds_batches_behind_a_slow_kernel(tmp_path, device, backend):
    command = [sys.executable, TESTS / "support/jobs/one_device.py", device, tmp_path]
    environment = job_environment() | {"NCCL_SOCKET_IFNAME": socket.if_indextoname(1)}
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert job.returncode == 0, job.stderr
    assert f"passed on {backend}" in job.stdout
