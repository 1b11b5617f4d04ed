"""Lets torchvision's `ImageFolder`, and Feedline's, have a batch's files read side by side when the storage is slow.

Only a dataset that still reads as its maker wrote is served, because other code may do anything before it opens a file.
"""

import builtins
import contextlib
import io
import os
import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.data import ConcatDataset, Subset

from feedline.sources.protocol import reads_as
from feedline.storage.local_prefetch import LocalRead, take_local

if TYPE_CHECKING:
    from feedline._native import Catalogue

_PathOf = Callable[[Any], Any]
_TORCHVISION = "torchvision.datasets.folder"
# Pillow reads these through `read` and `seek` alone. For some other formats it asks for the file's descriptor.
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF")


def file_finder(dataset: Any, catalogue: Callable[[], "Catalogue | None"]) -> Callable[[Any], list[LocalRead]] | None:
    """Return a function that lists the files of a batch's indices, if the dataset is of a known kind."""
    if _TORCHVISION not in sys.modules or (path_of := _paths(dataset)) is None:
        return None

    def find(indices: Sequence[Any]) -> list[LocalRead]:
        paths = [os.fspath(path) for path in map(path_of, indices) if path is not None]
        seek_points = catalogue() if any(str(path).lower().endswith((".jpg", ".jpeg")) for path in paths) else None
        return [LocalRead(path, None, seek_points) for path in paths]

    return find


def _paths(dataset: Any) -> _PathOf | None:
    # A class whose module has not been imported has no instances, and importing it would delay every new worker.
    module: Any = sys.modules[_TORCHVISION]
    own = sys.modules.get("feedline.sources.folder.dataset")
    if reads_as(dataset, Subset) and (whole := _paths(dataset.dataset)):
        return lambda index: whole(dataset.indices[index])
    if reads_as(dataset, ConcatDataset) and any(parts := [_paths(part) for part in dataset.datasets]):

        def in_part(index: int) -> Any:
            number = bisect_right(dataset.cumulative_sizes, index)
            part = parts[number]
            return part and part(index - (dataset.cumulative_sizes[number - 1] if number else 0))

        return in_part
    stock = module.default_loader, module.pil_loader
    if reads_as(dataset, module.DatasetFolder) and dataset.loader in stock:
        if vars(module).setdefault("open", _open) is not _open:
            return None
    elif own is None or not reads_as(dataset, own.ImageFolder) or getattr(dataset, "loader", stock[0]) not in stock:
        return None
    return lambda index: dataset.samples[index][0]


def _open(file: Any, *arguments: Any, **options: Any) -> Any:
    """Stands in for `open` within torchvision's module. Outside a batch of Feedline's, it only passes the call on."""
    with contextlib.suppress(TypeError):
        data = take_local(os.fspath(file)) if arguments == ("rb",) and not options else None
        if data is not None and bytes(data[:4]).startswith(_SIGNATURES):
            contents = io.BytesIO(data)
            contents.name = os.fspath(file)  # Pillow's errors show it.
            return io.BufferedReader(contents)
    return builtins.open(file, *arguments, **options)
