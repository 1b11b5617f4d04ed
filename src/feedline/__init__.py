"""Feedline: a fast, exactly resumable data loader for distributed PyTorch training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline.errors import (
    ConfigError,
    FeedlineError,
    FeedlineWarning,
    SampleError,
    StateError,
    StreamError,
    WorkerError,
)
from feedline.util import old_names as _old_names

if TYPE_CHECKING:
    from feedline.config import from_config
    from feedline.dropin import DataLoader, install
    from feedline.image.mixup import Mixup
    from feedline.loading.loader import Loader
    from feedline.ranks.topology import Topology
    from feedline.runtime.broadcast import broadcast, broadcast_batches
    from feedline.sources.arrays import Arrays
    from feedline.sources.arrays.fake import Fake
    from feedline.sources.arrays.mnist import MNIST, FashionMNIST
    from feedline.sources.cached import Cached
    from feedline.sources.folder import ImageFolder
    from feedline.sources.mixtures import Mix, Weighted
    from feedline.sources.parquet import Parquet
    from feedline.sources.tars import Tars
    from feedline.sources.text import Tokens
    from feedline.sources.text.packed import Packed
    from feedline.stream.redis import RedisStream
    from feedline.stream.smartredis import SmartRedisList
    from feedline.stream.writer import StreamWriter

__all__ = [
    "MNIST",
    "Arrays",
    "Cached",
    "ConfigError",
    "DataLoader",
    "Fake",
    "FashionMNIST",
    "FeedlineError",
    "FeedlineWarning",
    "ImageFolder",
    "Loader",
    "Mix",
    "Mixup",
    "Packed",
    "Parquet",
    "RedisStream",
    "SampleError",
    "SmartRedisList",
    "StateError",
    "StreamError",
    "StreamWriter",
    "Tars",
    "Tokens",
    "Topology",
    "Weighted",
    "WorkerError",
    "broadcast",
    "broadcast_batches",
    "from_config",
    "install",
]

# Imported on first use, so that `import feedline` does not import torch.
_HOMES = {
    "Arrays": "sources.arrays",
    "Cached": "sources.cached",
    "DataLoader": "dropin",
    "Fake": "sources.arrays.fake",
    "FashionMNIST": "sources.arrays.mnist",
    "ImageFolder": "sources.folder",
    "Loader": "loading.loader",
    "MNIST": "sources.arrays.mnist",
    "Mix": "sources.mixtures",
    "Mixup": "image.mixup",
    "Packed": "sources.text.packed",
    "Parquet": "sources.parquet",
    "RedisStream": "stream.redis",
    "SmartRedisList": "stream.smartredis",
    "StreamWriter": "stream.writer",
    "Tars": "sources.tars",
    "Tokens": "sources.text",
    "Topology": "ranks.topology",
    "Weighted": "sources.mixtures",
    "broadcast": "runtime.broadcast",
    "broadcast_batches": "runtime.broadcast",
    "from_config": "config",
    "install": "dropin",
}

_old_names.install()


def __getattr__(name: str) -> Any:
    if name in ("lightning", "transformers"):
        return import_module(f"feedline.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    return getattr(import_module(f"feedline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
