"""Holds many large batches under a low limit on open files, and prints their sum."""

import resource
import sys

import torch

import feedline


def collate(samples):
    return torch.utils.data.default_collate(samples)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    samples = [{"large": torch.ones(2**18 + 1), "small": torch.ones(1)} for _ in range(100)] * 2
    loader = feedline.Loader(samples, 2, num_workers=2, collate_fn=collate, multiprocessing_context=sys.argv[1])
    print(sum(int(tensor.sum()) for batch in list(loader) for tensor in batch.values()))
