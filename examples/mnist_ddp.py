"""Trains a classifier on Fashion-MNIST with DDP. Kill it at any moment and run it again: it ends with the same weights.

torchrun --nproc-per-node=2 examples/mnist_ddp.py /usr/share/datasets/fashion-mnist --checkpoint run.pt
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision import transforms as T

import feedline


def save(parts: dict[str, Any], path: Path) -> None:
    """The loader's state is the same on all ranks, so one of them writes everything."""
    if dist.get_rank() == 0:
        partial = path.with_name(path.name + ".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(path)  # so that a kill never leaves half a checkpoint


@torch.no_grad()
def accuracy(model: nn.Module, loader: feedline.Loader[Any]) -> float:
    """Each sample is on exactly one rank, with no padding, so the counts simply add up."""
    counts = torch.zeros(2, dtype=torch.int64)
    for images, labels in loader:
        counts[0] += (model(images).argmax(1) == labels).sum()
        counts[1] += len(labels)
    dist.all_reduce(counts)
    return int(counts[0]) / int(counts[1])


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a folder with Fashion-MNIST's IDX files")
    parser.add_argument("--download", action="store_true", help="fetch the files if they are missing")
    parser.add_argument("--checkpoint", type=Path, default=Path("mnist_ddp.pt"), help="resumed from, if it exists")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    options = parser.parse_args()
    dist.init_process_group("gloo")

    plain = T.Compose([T.ToTensor(), T.Normalize([0.2860], [0.3530])])
    augment = T.Compose([T.RandomHorizontalFlip(), plain])
    train_set = feedline.FashionMNIST(options.data, transform=augment, download=options.download)
    test_set = feedline.FashionMNIST(options.data, train=False, transform=plain, download=options.download)
    train = feedline.Loader(train_set, global_batch_size=256, shuffle=True, drop_last=True)
    test = feedline.Loader(test_set, batch_size=500)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=options.epochs * len(train))
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": train}
    if options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
        report(f"resumed after step {schedule.last_epoch}")
    replicas = DistributedDataParallel(model)

    for epoch in range(train.epoch, options.epochs):
        train.set_epoch(epoch)  # keeps the position that was just loaded
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(replicas(images), labels).backward()
            optimizer.step()
            schedule.step()
            if schedule.last_epoch % options.save_every == 0:
                save(parts, options.checkpoint)
        save(parts, options.checkpoint)
        report(f"epoch {epoch}: test accuracy {accuracy(model, test):.2%}")
    del replicas  # if it outlives the process group, gloo's teardown can deadlock on the GIL
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
