"""Real multi-process jobs, over gloo on loopback."""

import re

import pytest
import torch
from support.common import TESTS, interleave, torchrun
from support.jobs import checkpointed, ddp_images

pytestmark = pytest.mark.slow


def test_a_ddp_job_resumed_on_two_ranks_and_again_on_one_equals_one_unbroken_process(folder, tmp_path):
    unbroken = ddp_images.train(ddp_images.make_loader(folder), 12)
    torch.save(ddp_images.train(ddp_images.make_loader(folder), 2), tmp_path / "start")

    torchrun(2, TESTS / "support/jobs/ddp_images.py", folder, tmp_path / "rank", 7, tmp_path / "start")
    ranks = [torch.load(tmp_path / f"rank.{rank}") for rank in range(2)]
    assert [interleave(step) for step in zip(*(rank["seen"] for rank in ranks), strict=True)] == unbroken["seen"][2:9]
    assert ranks[0]["loader"] == ranks[1]["loader"]

    ending = ddp_images.train(ddp_images.make_loader(folder), 3, ranks[0])
    assert ending["seen"] == unbroken["seen"][9:]
    torch.testing.assert_close(ending["model"], unbroken["model"])


def test_eight_ranks_share_typed_batches_errors_and_checks():
    assert torchrun(8, TESTS / "support/jobs/eight_ranks.py", forked=True).count("rank passed") == 8


def test_evaluation_is_exact_and_a_distributed_checkpoint_moves_from_four_ranks_to_three(tmp_path):
    seen = []
    for ranks, source, target in (4, "none", "four"), (3, "four", "three"):
        torchrun(ranks, TESTS / "support/jobs/checkpointed.py", tmp_path / source, tmp_path / target, forked=True)
        results = [torch.load(tmp_path / f"{target}.{rank}") for rank in range(ranks)]
        assert [result["metrics"] for result in results] == [checkpointed.metrics()] * ranks
        seen += [interleave(step) for step in zip(*(result["seen"] for result in results), strict=True)]
    assert seen == checkpointed.take(checkpointed.make_loader(), 6)


def test_the_model_parallel_example_learns():
    output = torchrun(4, TESTS.parent / "examples/model_parallel.py", forked=True)
    assert "FeedlineWarning" not in output
    losses = re.findall(r"loss ([\d.]+)", output)
    assert float(losses[-1]) < 0.2  # inputs paired with the wrong targets would stay at 1.39
