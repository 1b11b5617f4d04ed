"""Real multi-process jobs, over gloo on loopback."""

import torch
from jobs import ddp_images
from support import TESTS, interleave, torchrun


def test_a_ddp_job_resumed_on_two_ranks_and_again_on_one_equals_one_unbroken_process(folder, tmp_path):
    unbroken = ddp_images.train(ddp_images.make_loader(folder), 12)
    torch.save(ddp_images.train(ddp_images.make_loader(folder), 2), tmp_path / "start")

    torchrun(2, TESTS / "jobs/ddp_images.py", folder, tmp_path / "rank", 7, tmp_path / "start")
    ranks = [torch.load(tmp_path / f"rank.{rank}") for rank in range(2)]
    assert [interleave(step) for step in zip(*(rank["seen"] for rank in ranks), strict=True)] == unbroken["seen"][2:9]
    assert ranks[0]["loader"] == ranks[1]["loader"]

    ending = ddp_images.train(ddp_images.make_loader(folder), 3, ranks[0])
    assert ending["seen"] == unbroken["seen"][9:]
    torch.testing.assert_close(ending["model"], unbroken["model"])
