"""Lightning and Accelerate on two real ranks."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.common import TESTS, job_environment, torchrun, write_imagenet
from support.jobs import accelerated
from support.jobs import lightning_runs as runs
from support.jobs.lightning_runs import SETTINGS, assert_resumes, fit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


def test_lightning_and_accelerate_resume_on_two_ranks_and_between_one_and_two(folder, tmp_path):
    (tmp_path / "images").mkdir()
    for split in ("train", "val"):
        (tmp_path / "images" / split).symlink_to(folder)
    makers = runs.makers(tmp_path)
    cases = [("module", name) for name in SETTINGS] + [("bare", "plain"), ("bare", "limited"), ("images", "plain")]
    alone = {case: fit(makers[case[0]](), folder=Path(tmp_path, "one", *case), **SETTINGS[case[1]]) for case in cases}
    torch.save(alone, tmp_path / "one-rank")
    accelerated_alone = accelerated.train(tmp_path / "accelerate-one")
    torch.save(accelerated_alone, tmp_path / "accelerate-one-rank")

    assert torchrun(2, TESTS / "support/jobs/lightning_runs.py", tmp_path).count("rank passed") == 2

    for (kind, name), together in torch.load(tmp_path / "two-ranks").items():
        assert_resumes(alone[kind, name], makers[kind], runs.second_epoch(together), **SETTINGS[name])
    for saved_by in ("accelerate-one", "accelerate-two"):
        accelerated.assert_resumes(accelerated_alone, tmp_path / saved_by)
    assert accelerated.evaluated(9) == list(range(9))


def test_a_module_that_was_used_is_pickled_to_spawned_ranks(tmp_path):
    root = write_imagenet(tmp_path / "images")
    command = [sys.executable, TESTS / "support/jobs/lightning_spawn.py", root, tmp_path]
    job = subprocess.run(command, env=job_environment(), capture_output=True, text=True, timeout=200)
    assert job.returncode == 0, job.stderr


def test_tensor_parallel_peers_share_their_batches_under_fabric_and_accelerate():
    job = TESTS / "support/jobs/tensor_parallel.py"
    assert torchrun(4, job, forked=True, preloaded="accelerate, lightning").count("rank passed") == 4
