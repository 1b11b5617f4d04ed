"""Feedline: a fast, exactly resumable data loader for distributed PyTorch training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline.errors import ConfigError, FeedlineError, FeedlineWarning, SampleError, StateError, WorkerError

if TYPE_CHECKING:
    from feedline.loader import Loader
    from feedline.sources.folder import ImageFolder
    from feedline.topology import Topology

__all__ = [
    "ConfigError",
    "FeedlineError",
    "FeedlineWarning",
    "ImageFolder",
    "Loader",
    "SampleError",
    "StateError",
    "Topology",
    "WorkerError",
]

# Imported on first use, so that `import feedline` does not import torch.
_HOMES = {
    "ImageFolder": "sources.folder",
    "Loader": "loader",
    "Topology": "topology",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    return getattr(import_module(f"feedline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
