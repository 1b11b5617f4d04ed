"""A network small enough to train in seconds on one core."""

import itertools

import torch
from torch import nn

_WIDTHS = 3, 16, 32, 64, 64


class Learner:
    """Learns to tell the sorted `labels` apart in `steps` steps."""

    def __init__(self, labels: list[int], steps: int) -> None:
        torch.default_generator.manual_seed(0)
        self._labels = torch.tensor(labels)
        self._network = nn.Sequential()
        for inputs, outputs in itertools.pairwise(_WIDTHS):
            self._network += nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
        self._network += nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_WIDTHS[-1], len(labels)))
        self._optimizer = torch.optim.AdamW(self._network.parameters())
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(self._optimizer, max_lr=0.01, total_steps=steps)

    def learn(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self._network.train()
        loss = nn.functional.cross_entropy(self._network(images), torch.searchsorted(self._labels, labels))
        self._optimizer.zero_grad()
        torch.autograd.backward(loss)
        self._optimizer.step()
        self._schedule.step()

    def predict(self, images: torch.Tensor) -> torch.Tensor:
        self._network.eval()
        with torch.no_grad():
            return self._labels[self._network(images).argmax(1)]
