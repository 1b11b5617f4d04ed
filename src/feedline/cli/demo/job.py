"""A data-parallel job in which this one process plays every rank."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from feedline.loading.loader import Loader
from feedline.ranks.topology import Topology

Batch = tuple[torch.Tensor, torch.Tensor]


class Job:
    def __init__(self, dataset: Any, global_batch_size: int, ranks: int) -> None:
        self._loaders: list[Loader[Any]] = [
            Loader(
                dataset,
                global_batch_size=global_batch_size,
                shuffle=True,
                drop_last=True,
                num_workers=2,
                topology=Topology(rank, ranks),
            )
            for rank in range(ranks)
        ]

    def global_batches(self) -> Iterator[Batch]:
        """Epoch after epoch, without end."""
        while True:
            for shares in zip(*self._loaders, strict=True):
                images, labels = zip(*shares, strict=True)
                # Rank r of W holds every W-th sample, starting at r.
                yield torch.stack(images, 1).flatten(0, 1), torch.stack(labels, 1).flatten()

    def save(self) -> str:
        return json.dumps(self._loaders[0].state_dict())

    def load(self, saved: str) -> None:
        for loader in self._loaders:
            loader.load_state_dict(json.loads(saved))

    def close(self) -> None:
        for loader in self._loaders:
            loader.close()


def digest(batch: Batch) -> bytes:
    """Of every pixel and label."""
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in batch)).digest()
