"""What the tests' configs name: code as users write it."""

from dataclasses import dataclass
from pathlib import Path

import objectory
import torch


@dataclass
class Engine:
    epoch: int = 0


class Numbers(torch.utils.data.Dataset):
    def __init__(self, length=12, **extras):
        self.length, self.extras = length, extras

    @classmethod
    def dozens(cls, count: int):
        return cls(12 * count)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class Annotated(Numbers):
    def __init__(self, name: "str" = "", path: Path | None = None, rate: float = 0, other: "Unknown" = None):  # noqa: F821
        super().__init__(name=name, path=path, rate=rate, other=other)


class Creator:
    """Builds its own nested config, as gravitorch's creators do."""

    def __init__(self, config: dict):
        self.config = config

    def create(self, engine=None):
        return objectory.factory(**self.config, engine=engine)


def scaled(samples, factor):
    return torch.tensor(samples) * factor


def refuse():
    raise OSError("the disk is away")
