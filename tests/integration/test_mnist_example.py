"""examples/mnist_ddp.py, as a real job on the real data."""

import re
import subprocess

import psutil
import pytest
import torch
from support.arrays import fashion_mnist
from support.common import TESTS, eventually, job_environment, torchrun, torchrun_command

pytestmark = pytest.mark.slow


EXAMPLE = TESTS.parent / "examples/mnist_ddp.py"
STEPS_PER_EPOCH = 60_000 // 256


def test_it_learns_and_ends_with_the_same_weights_after_a_sigkill(tmp_path):
    arguments = fashion_mnist(), "--epochs=2", "--save-every=50", "--checkpoint"
    unbroken, broken = tmp_path / "unbroken.pt", tmp_path / "broken.pt"
    output = torchrun(2, EXAMPLE, *arguments, unbroken, forked=True)
    assert "FeedlineWarning" not in output
    assert float(re.search(r"epoch 1: test accuracy ([\d.]+)%", output)[1]) >= 85

    with subprocess.Popen(torchrun_command(2, EXAMPLE, *arguments, broken), env=job_environment()) as job:
        try:
            eventually(lambda: broken.exists() or job.poll() is not None, 200)
            for process in [launcher := psutil.Process(job.pid), *launcher.children(recursive=True)]:
                process.kill()
        finally:
            job.terminate()
    output = torchrun(2, EXAMPLE, *arguments, broken, forked=True)
    assert 0 < int(re.search(r"resumed after step (\d+)", output)[1]) < 2 * STEPS_PER_EPOCH
    torch.testing.assert_close(torch.load(broken)["model"], torch.load(unbroken)["model"], rtol=0, atol=0)
