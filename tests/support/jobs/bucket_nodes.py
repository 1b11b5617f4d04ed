"""Trains from a bucket, from the last checkpoint if there is one. Arguments: storage options, folder, this node's name.

The node called "doomed" stops before one step, and waits there to be killed.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support.common import augment, rows

import feedline

STEPS, FATAL_STEP, CHECKPOINT_EVERY = 12, 7, 3


def make_loader(pattern, **options):
    dataset = feedline.Tars(pattern, augment(), **options)
    return feedline.Loader(dataset, global_batch_size=6, shuffle="blocks", lanes=2, drop_last=True)


def train(loader, folder, before_step=lambda step: None):
    """Saves each step's batch as STEP.RANKS.RANK, and at the end the model."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    model, first = torch.nn.Linear(3 * 16 * 16, 29).double(), 0
    if (folder / "checkpoint").exists():
        weights, state, first = torch.load(folder / "checkpoint")
        model.load_state_dict(weights)
        loader.load_state_dict(state)
    batches = (batch for _ in itertools.count() for batch in loader)
    for step, (images, labels) in zip(range(first, STEPS), batches, strict=False):
        before_step(step)
        torch.save(rows([images, labels]), folder / f"{step}.{ranks}.{rank}")
        loss = torch.nn.functional.cross_entropy(model(images.flatten(1).double()), labels)
        for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            if ranks > 1:
                dist.all_reduce(gradient)
            weight.data -= 0.01 * gradient / ranks
        if rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0:
            torch.save((model.state_dict(), loader.state_dict(), step + 1), folder / "draft")
            os.replace(folder / "draft", folder / "checkpoint")


if __name__ == "__main__":
    options, folder, node = json.loads(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    if os.environ["WORLD_SIZE"] == "1" and not (folder / "stopped").exists():
        signal.pause()  # the other node is late; torchrun starts this one again when it comes

    def stop_if_doomed(step):
        if node == "doomed" and step == FATAL_STEP:
            (folder / "stopped").touch()
            signal.pause()

    dist.init_process_group("gloo")
    train(make_loader("s3://job/*.tar", cache_bytes=1e8, storage_options=options), folder, stop_if_doomed)
    dist.destroy_process_group()
