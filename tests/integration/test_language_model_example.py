"""examples/language_model.py, as real jobs."""

import re
import subprocess
import sys

import psutil
import pytest
import torch
from support.common import TESTS, eventually, job_environment, torchrun_command

pytestmark = pytest.mark.slow

EXAMPLE = TESTS.parent / "examples/language_model.py"


def steps_in(output):
    found = re.findall(r"step (\d+): loss ([\d.]+), global batch (\w+)", output)
    return [(int(step), batch) for step, _, batch in found], [float(loss) for _, loss, _ in found]


def test_killed_on_two_ranks_and_resumed_on_one_it_follows_the_unbroken_run(tmp_path):
    broken, log = tmp_path / "broken.pt", tmp_path / "log"
    command = torchrun_command(2, EXAMPLE, "--save-every=10", "--checkpoint", broken, forked=True)
    with log.open("w") as file, subprocess.Popen(command, env=job_environment(), stdout=file) as job:
        try:
            eventually(lambda: broken.exists() or job.poll() is not None, 200)
            for process in [launcher := psutil.Process(job.pid), *launcher.children(recursive=True)]:
                process.kill()
        finally:
            job.terminate()
    saved = torch.load(broken)["step"]

    def on_one_rank(checkpoint):
        command = [sys.executable, EXAMPLE, f"--steps={saved + 15}", "--checkpoint", checkpoint]
        return subprocess.check_output(command, env=job_environment(), text=True, timeout=200)

    (batches, losses), (later_batches, later_losses) = steps_in(log.read_text()), steps_in(on_one_rank(broken))
    unbroken_batches, unbroken_losses = steps_in(on_one_rank(tmp_path / "unbroken.pt"))
    assert len(later_batches) == 15
    assert batches[:saved] + later_batches == unbroken_batches
    assert losses[:saved] + later_losses == pytest.approx(unbroken_losses, abs=1e-3)
    assert unbroken_losses[-1] < 0.7 * unbroken_losses[0]
