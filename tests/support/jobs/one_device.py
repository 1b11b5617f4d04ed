"""One rank's checks of delivery to the device in the first argument: "cuda" runs on NCCL, and "cpu" on gloo."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.common import augment, rows, write_folder
from torch import nn
from torchvision import datasets
from torchvision import transforms as T

import feedline


def slow_kernel(device):
    """Keep a GPU busy for about 50 ms, while the loop runs ahead of it."""
    if device.type == "cuda":
        torch.cuda._sleep(10**8)


def seen_behind_a_slow_kernel(loader, device):
    """Every second batch is held to the end. The others are dropped while the device has yet to read them."""
    torch.manual_seed(0)
    seen = []
    for _ in range(2):
        for images, _ in loader:
            slow_kernel(device)
            images = images.to(device, non_blocking=True)
            seen.append(images if len(seen) % 2 else images.clone())
    return [rows(images.cpu()) for images in seen]


def check_held_batches(root, device):
    cpu, pin = torch.device("cpu"), device.type == "cuda"
    for transform in augment(128), T.Compose([augment(128), abs]):
        source = feedline.ImageFolder(root, transform)
        expected = seen_behind_a_slow_kernel(feedline.Loader(source, 2, num_workers=0), cpu)
        for options in {"device": device}, {"pin_memory": pin}:
            loader = feedline.Loader(source, 2, num_workers=2, **options)
            assert seen_behind_a_slow_kernel(loader, device) == expected, (transform, options)
    source = datasets.ImageFolder(root, augment(128))
    for workers in 0, 2:
        expected = seen_behind_a_slow_kernel(torch.utils.data.DataLoader(source, 2, num_workers=workers), cpu)
        for pin_memory in {False, pin}:
            loader = feedline.DataLoader(source, 2, num_workers=workers, pin_memory=pin_memory)
            assert next(iter(loader))[0].is_pinned() == pin_memory
            assert seen_behind_a_slow_kernel(loader, device) == expected, (workers, pin_memory)


def check_a_resumed_training(root, checkpoint, device):
    def make_loader():
        return feedline.Loader(feedline.ImageFolder(root, augment()), 2, shuffle=True, device=device)

    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 12)).to(device))
    loader, seen = make_loader(), []
    loader.check_ranks()
    for images, labels in loader:
        nn.functional.cross_entropy(model(images), labels).backward()
        seen.append(rows([images.cpu(), labels.cpu()]))
        if len(seen) == 2:
            dcp.save({"loader": loader}, checkpoint_id=checkpoint)
    resumed = make_loader()
    dcp.load({"loader": resumed}, checkpoint_id=checkpoint)
    assert len(seen) == 6
    assert [rows([images.cpu(), labels.cpu()]) for images, labels in resumed] == seen[2:]


if __name__ == "__main__":
    device, scratch = torch.device(sys.argv[1]), Path(sys.argv[2])
    root = write_folder(scratch / "images", 12, size=(160, 140))
    list(feedline.Loader(feedline.ImageFolder(root, augment()), 4))
    assert not torch.cuda.is_initialized()
    if device.type == "cuda":
        torch.cuda.set_device(0)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=(scratch / "store").as_uri(), rank=0, world_size=1)
    check_a_resumed_training(root, scratch / "checkpoint", device)
    check_held_batches(root, device)  # These workers are forked from a process that already uses the device.
    dist.destroy_process_group()
    print(f"passed on {backend}")
