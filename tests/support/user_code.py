"""Datasets as users write them. They live in a module so that spawned workers can import them."""

import ctypes
import dataclasses
import os
import random
import signal
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset


class Calls(Dataset):
    """Sample `index` is `function(index)`."""

    def __init__(self, length, function):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def draws(index):
    return torch.tensor([torch.rand((), dtype=torch.float64), np.random.rand(), random.random()], dtype=torch.float64)


def at_five(action, index):
    if index == 5:
        action()
    return index


def stall():
    ctypes.PyDLL(None).sleep(600)  # holding the GIL, as some libraries do


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Pair(NamedTuple):
    image: torch.Tensor
    label: int


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    tokens: torch.Tensor
    weight: float
    note: str | None = None


class TokenBatch:
    def __init__(self, inputs=None, targets=None, weights=None):
        self.inputs, self.targets, self.weights = inputs, targets, weights

    def only_inputs(self):
        return TokenBatch(inputs=self.inputs)

    def only_targets(self):
        return TokenBatch(targets=self.targets, weights=self.weights)


class TokenItem:
    def __init__(self, index):
        self.index, self.noise = index, torch.rand(3)


class ScalingStyle:
    """The interface of Aleph Alpha Scaling's datasets."""

    def __init__(self, length=24, name="tokens"):
        self.length, self.name, self.seeds = length, name, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return TokenItem(index)

    def ident(self):
        return self.name

    def set_seed(self, seed, shuffle=True):
        self.seeds.append((seed, shuffle))

    def collate(self, items):
        labels = torch.tensor([2049 + 2**40 * item.index for item in items])
        return TokenBatch(torch.stack([item.noise for item in items]).half(), labels, labels % 2 == 1)
