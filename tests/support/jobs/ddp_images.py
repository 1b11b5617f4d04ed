"""Trains on a folder under DDP, noting each batch. Arguments: folder, output, steps, checkpoint to start from."""

import itertools
import sys

import torch
import torch.distributed as dist
from support.common import augment, rows

import feedline


def train(loader, steps, checkpoint=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(3 * 16 * 16, 29).double()
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    seen = []
    for images, labels in itertools.islice((batch for _ in itertools.count() for batch in loader), steps):
        seen.append(rows([images, labels]))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(wrapped(images.flatten(1).double()), labels).backward()
        optimizer.step()
    return {"model": model.state_dict(), "loader": loader.state_dict(), "seen": seen}


def make_loader(folder):
    return feedline.Loader(feedline.ImageFolder(folder, augment()), global_batch_size=6, shuffle=True, drop_last=True)


if __name__ == "__main__":
    folder, output, steps, *resume = sys.argv[1:]
    loader = make_loader(folder)
    dist.init_process_group("gloo")
    result = train(loader, int(steps), torch.load(resume[0]) if resume else None)
    torch.save(result, f"{output}.{dist.get_rank()}")
    dist.destroy_process_group()
