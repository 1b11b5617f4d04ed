"""Finds the reader for a dataset, through a table of adapters.

A known class is read natively only while it still does what its maker wrote. Anything else is read by its own code.
"""

import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torchvision
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import CIFAR10, MNIST
from torchvision.datasets.folder import DatasetFolder, default_loader, pil_loader

from feedline.errors import ConfigError
from feedline.sources import datasets_internals
from feedline.sources.arrays.columns import Column
from feedline.sources.arrays.dataset import ArrayReader, check_lengths, labelled_reader
from feedline.sources.combining import ConcatReader, RemappedReader, leaves_of
from feedline.sources.folder.dataset import ImageFileReader, ImageFolder, assigned_loader
from feedline.sources.folder.listing import Listing
from feedline.sources.protocol import BulkReader, Reader, Source, digest

_OWN_LOADER = "has a loader of its own; use torchvision's default one"
_OVERRIDES = "overrides how samples are read; put that code in its transform instead"

# For each torchvision folder, by its id, this holds the samples that were last packed and their listing.
_packed: dict[int, tuple[list[Any], Listing]] = {}


class OpaqueReader(Reader):
    """Reads a dataset through its own code. `why_slow` says what kept a known kind from its faster reader."""

    def __init__(self, dataset: Any, why_slow: str | None = None) -> None:
        super().__init__(dataset)
        if why_slow is not None:
            self.warning = f"Samples are read by Python code, which is slower: {type(dataset).__name__} {why_slow}."

    def bulk_reader(self) -> BulkReader | None:
        method = getattr(self.dataset, "__getitems__", None)
        return method if callable(method) else None

    def fingerprint(self) -> str:
        ident = getattr(self.dataset, "ident", None)
        return "ident:" + digest(str(ident())) if callable(ident) else super().fingerprint()


class DatasetsReader(OpaqueReader):
    """Reads a Hugging Face `Dataset` through its own code, and knows its contents."""

    is_anonymous = False  # It gives the fingerprint of an unknown dataset, as release 0.1 did.

    def __init__(self, dataset: Any, maker: type) -> None:
        super().__init__(dataset)
        self.is_as_made = reads_as(dataset, maker)

    def fingerprint(self) -> str:
        is_known = not self.is_anonymous and not hasattr(self.dataset, "ident")
        return datasets_internals.fingerprint_of(self.dataset) if is_known else super().fingerprint()


def fingerprint_for(state: Any, reader: Reader) -> str:
    """Return the reader's fingerprint. If `state` is from a release that knew less of the data, return that one's."""
    if isinstance(state, Mapping) and any(isinstance(leaf, DatasetsReader) for leaf in leaves_of(reader)):
        earlier = reader_for(reader.dataset)
        for leaf in leaves_of(earlier):
            if isinstance(leaf, DatasetsReader):
                leaf.is_anonymous = True
        if state.get("source") == earlier.fingerprint():
            return earlier.fingerprint()
    return reader.fingerprint()


def scaling_method(dataset: Any, name: str) -> Callable[..., Any] | None:
    """Find `collate` or `set_seed` of a Scaling-style dataset. Without `ident`, such a name may mean something else."""
    method = getattr(dataset, name, None) if callable(getattr(dataset, "ident", None)) else None
    return method if callable(method) else None


def check_dataset(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, IterableDataset):
        raise ConfigError(
            f"{kind} is an IterableDataset, which cannot be divided over ranks or resumed by position; write it as a "
            "Dataset with __len__ and __getitem__, or use feedline.DataLoader."
        )
    if isinstance(dataset, str | bytes | os.PathLike):
        raise ConfigError(  # The value is not quoted, since a URL may hold a credential.
            "The dataset is a path or URL; pass feedline.ImageFolder(path, transform), feedline.Tars for shards, "
            "feedline.Parquet or feedline.Tokens."
        )
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigError(
            f"{kind} is not a map-style dataset; give it __len__ and __getitem__, or use feedline.DataLoader."
        )


def reader_for(dataset: Any, dtype: torch.dtype | None = None) -> Reader:
    """Make a reader whose filler writes `dtype`, if that is given, in place of the inputs' floating type."""
    if (maker := datasets_internals.dataset_class()) is not None and isinstance(dataset, maker):
        return DatasetsReader(dataset, maker)  # Its class cannot stand in the table, since it is not imported.
    adapter = next((adapter for kind, adapter in _ADAPTERS.items() if isinstance(dataset, kind)), None)
    return (adapter(dataset, dtype) if adapter else None) or OpaqueReader(dataset)


def reads_as(dataset: Any, maker: type) -> bool:
    """Tell whether `dataset` is a `maker` whose class has not overridden how samples are read."""
    return isinstance(dataset, maker) and all(
        getattr(type(dataset), method, None) is getattr(maker, method, None)
        for method in ("__getitem__", "__getitems__", "__len__")
    )


def _own_source(dataset: Source, dtype: torch.dtype | None) -> Reader:
    if isinstance(dataset, ImageFolder) and assigned_loader(dataset) is not None:
        return OpaqueReader(dataset, _OWN_LOADER)
    maker = next(kind for kind in type(dataset).__mro__ if "_reader" in vars(kind))
    return dataset._reader(dtype) if reads_as(dataset, maker) else OpaqueReader(dataset, _OVERRIDES)


def _tensor_dataset(dataset: Any, dtype: torch.dtype | None) -> Reader | None:
    columns = [Column.of(tensor) for tensor in dataset.tensors] if reads_as(dataset, TensorDataset) else []
    if not columns or not all(columns):
        return None
    check_lengths(dataset.tensors)
    return ArrayReader(dataset, columns, bare=False)


def _subset(dataset: Any, dtype: torch.dtype | None) -> Reader | None:
    if not reads_as(dataset, Subset) or not hasattr(dataset.dataset, "__len__"):
        return None
    given = np.asarray(dataset.indices)
    if given.ndim != 1 or given.dtype.kind not in "iu":
        return None
    whole, chosen = reader_for(dataset.dataset, dtype), given.astype(np.int64)
    name = digest(chosen)
    if not isinstance(whole, OpaqueReader):  # The indices of a user's own dataset need not be positions.
        size = len(whole.dataset)
        if (outside := chosen[(chosen < -size) | (chosen >= size)]).size:
            raise ConfigError(f"The Subset has index {outside[0]} and its dataset has {size} samples; remove it.")
        chosen = np.where(chosen < 0, chosen + size, chosen)
    return RemappedReader(dataset, whole, chosen.__getitem__, name)


def _concat(dataset: Any, dtype: torch.dtype | None) -> Reader | None:
    if not reads_as(dataset, ConcatDataset):
        return None
    return ConcatReader(dataset, [reader_for(part, dtype) for part in dataset.datasets])


def _torchvision_folder(dataset: Any, dtype: torch.dtype | None) -> Reader | None:
    has_usual_loader = dataset.loader in (default_loader, pil_loader)
    if not isinstance(dataset, torchvision.datasets.ImageFolder) and not has_usual_loader:
        return None  # Its files may not be images at all.
    if not reads_as(dataset, DatasetFolder):
        return OpaqueReader(dataset, _OVERRIDES)
    if not has_usual_loader or torchvision.get_image_backend() != "PIL":
        return OpaqueReader(dataset, _OWN_LOADER)
    listing = _listing_of(dataset)
    if listing is None:
        return OpaqueReader(dataset, "has samples that are not (path, int); use whole numbers as labels")
    return ImageFileReader(dataset, listing, dtype)


def _torchvision_pixels(dataset: Any, dtype: torch.dtype | None) -> Reader:
    is_mnist = isinstance(dataset, MNIST)
    if not reads_as(dataset, MNIST if is_mnist else CIFAR10):
        return OpaqueReader(dataset, _OVERRIDES)
    reader = labelled_reader(dataset, dtype)
    # MNIST turns each label into an int. CIFAR hands it on as it is.
    if reader is None or not (is_mnist or set(map(type, dataset.targets)) <= {int, np.int64}):
        return OpaqueReader(
            dataset, "no longer has uint8 images and an int for each; use feedline.Arrays for other data"
        )
    return reader


def _listing_of(dataset: Any) -> Listing | None:
    samples = dataset.samples
    packed_samples, listing = _packed.get(id(dataset), (None, None))
    # Comparing is quick, since equal items are the same objects, and it notices a list that was edited in place.
    if type(samples) is list and packed_samples == samples:
        return listing
    if not all(len(each) == 2 and isinstance(each[0], str | os.PathLike) and type(each[1]) is int for each in samples):
        return None
    if listing is None:
        weakref.finalize(dataset, _packed.pop, id(dataset), None)
    listing = Listing.of_samples(dataset.root, samples)
    _packed[id(dataset)] = [tuple(each) for each in samples], listing
    return listing


# The first row that matches decides. An adapter returns None to have the dataset read by its own code.
_ADAPTERS: dict[type, Callable[[Any, torch.dtype | None], Reader | None]] = {
    Source: _own_source,
    DatasetFolder: _torchvision_folder,
    MNIST: _torchvision_pixels,
    CIFAR10: _torchvision_pixels,
    TensorDataset: _tensor_dataset,
    Subset: _subset,
    ConcatDataset: _concat,
}
