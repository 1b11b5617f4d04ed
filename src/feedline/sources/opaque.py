"""Reads a dataset of the user's own, by the conventions that such datasets follow."""

from collections.abc import Callable
from typing import Any

from feedline.sources.protocol import Reader, digest

_SCALING_METHODS = ("collate", "ident", "set_seed")


class OpaqueReader(Reader):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.reads_together = callable(getattr(dataset, "__getitems__", None))

    def sample(self, index: int, key: int) -> Any:
        return self.dataset.__getitems__([index])[0] if self.reads_together else self.dataset[index]

    def together(self, indices: list[int]) -> Any:
        return self.dataset.__getitems__(indices)

    def fingerprint(self) -> str:
        ident = getattr(self.dataset, "ident", None)
        return "ident:" + digest(str(ident())) if callable(ident) else super().fingerprint()


def scaling_method(dataset: Any, name: str) -> Callable[..., Any] | None:
    """`collate` or `set_seed` of a Scaling-style dataset. One such name alone may mean something else."""
    methods = {each: method for each in _SCALING_METHODS if callable(method := getattr(dataset, each, None))}
    return methods.get(name) if len(methods) > 1 else None
