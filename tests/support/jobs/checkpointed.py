"""Evaluates, then takes three training steps after the checkpoint in the first argument, if any, and saves another."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.common import rows
from support.user_code import Calls, draws

import feedline


def evaluate(count, **options):
    """The mean of the squared indices, with an all-reduce at every step."""
    total = torch.zeros(2, dtype=torch.float64)
    for batch in feedline.Loader(range(count), 4, num_workers=1, **options):
        indices = batch[0][batch[1]] if options else batch
        step = torch.tensor([indices.square().sum(), len(indices)], dtype=torch.float64)
        if dist.is_initialized():
            dist.all_reduce(step)
        total += step
    return (total[0] / total[1]).item()


def metrics():
    return [*(evaluate(count, pad="mask") for count in (3, 17, 21)), evaluate(17), evaluate(21)]


def make_loader():
    return feedline.Loader(Calls(100, draws), global_batch_size=24, shuffle=True, drop_last=True, num_workers=1)


def take(loader, steps):
    return [rows(batch) for batch in itertools.islice((batch for _ in range(9) for batch in loader), steps)]


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    dist.init_process_group("gloo")
    loader = make_loader()
    if source.exists():
        dcp.load({"loader": loader}, checkpoint_id=source)
    result = {"metrics": metrics(), "seen": take(loader, 3)}
    dcp.save({"loader": loader}, checkpoint_id=target)
    torch.save(result, f"{target}.{dist.get_rank()}")
    dist.destroy_process_group()
