"""Reads a dataset of the user's own, by the conventions that such datasets follow."""

from collections.abc import Callable
from typing import Any

from feedline.sources.protocol import Reader, digest


class OpaqueReader(Reader):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.reads_together = callable(getattr(dataset, "__getitems__", None))

    def together(self, indices: list[int]) -> Any:
        return self.dataset.__getitems__(indices)

    def fingerprint(self) -> str:
        ident = getattr(self.dataset, "ident", None)
        return "ident:" + digest(str(ident())) if callable(ident) else super().fingerprint()


def scaling_method(dataset: Any, name: str) -> Callable[..., Any] | None:
    """`collate` or `set_seed` of a Scaling-style dataset. Without `ident`, such a name may mean something else."""
    method = getattr(dataset, name, None) if callable(getattr(dataset, "ident", None)) else None
    return method if callable(method) else None
