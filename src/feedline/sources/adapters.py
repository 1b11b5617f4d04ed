"""Picks the reader for a dataset. A class is read natively only while it still does what its maker wrote."""

import os
import weakref
from typing import Any

import numpy as np
import torch
import torchvision
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset
from torchvision.datasets import CIFAR10, MNIST
from torchvision.datasets.folder import DatasetFolder, default_loader, pil_loader

from feedline.errors import ConfigError
from feedline.sources.arrays import check_lengths
from feedline.sources.arrays.array_reader import ArrayReader
from feedline.sources.arrays.columns import Column
from feedline.sources.arrays.pixels import labelled_reader
from feedline.sources.combining import ConcatReader, subset_reader
from feedline.sources.folder.image_files import ImageFileReader
from feedline.sources.folder.listing import Listing
from feedline.sources.opaque import OpaqueReader
from feedline.sources.protocol import Reader, Source

# For each torchvision folder, by id: the samples that were packed, and the result.
_packed: dict[int, tuple[list[Any], Listing]] = {}


def check_dataset(dataset: Any) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, IterableDataset):
        raise ConfigError(
            f"{kind} is an IterableDataset, which cannot be divided over ranks or resumed by position; write it as a "
            "Dataset with __len__ and __getitem__."
        )
    if isinstance(dataset, str | bytes | os.PathLike):
        raise ConfigError(  # not quoted, since a URL may hold a credential
            "The dataset is a path or URL; pass feedline.ImageFolder(path, transform), or feedline.Tars for shards."
        )
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ConfigError(f"{kind} is not a map-style dataset; give it __len__ and __getitem__.")


def reader_for(dataset: Any, dtype: torch.dtype | None = None) -> Reader:
    """`dtype`, if given, is what the reader should fill in place of the inputs' floating type."""
    if isinstance(dataset, Source):
        maker = next(kind for kind in type(dataset).__mro__ if "_reader" in vars(kind))
        return dataset._reader(dtype) if _reads_as(dataset, maker) else _overridden(dataset)
    if isinstance(dataset, DatasetFolder):
        return _torchvision_folder(dataset, dtype)
    if isinstance(dataset, MNIST | CIFAR10):
        return _torchvision_pixels(dataset, dtype)
    if _reads_as(dataset, TensorDataset):
        columns = [Column.of(tensor) for tensor in dataset.tensors]
        if columns and all(columns):
            check_lengths(dataset.tensors)
            return ArrayReader(dataset, columns, bare=False)
    if _reads_as(dataset, Subset) and hasattr(dataset.dataset, "__len__"):
        chosen = np.asarray(dataset.indices)
        if chosen.ndim == 1 and chosen.dtype.kind in "iu":
            return subset_reader(dataset, reader_for(dataset.dataset, dtype), chosen.astype(np.int64))
    if _reads_as(dataset, ConcatDataset):
        return ConcatReader(dataset, [reader_for(part, dtype) for part in dataset.datasets])
    return OpaqueReader(dataset)


def _reads_as(dataset: Any, maker: type) -> bool:
    return isinstance(dataset, maker) and all(
        getattr(type(dataset), method, None) is getattr(maker, method, None)
        for method in ("__getitem__", "__getitems__", "__len__")
    )


def _overridden(dataset: Any) -> Reader:
    return _not_native(dataset, "overrides how samples are read; put that code in its transform instead")


def _not_native(dataset: Any, reason: str) -> Reader:
    reader = OpaqueReader(dataset)
    reader.warning = f"Samples are read by Python code, which is slower: {type(dataset).__name__} {reason}."
    return reader


def _torchvision_folder(dataset: Any, dtype: torch.dtype | None) -> Reader:
    if not isinstance(dataset, torchvision.datasets.ImageFolder) and dataset.loader not in (default_loader, pil_loader):
        return OpaqueReader(dataset)  # not images, for all that is known
    if not _reads_as(dataset, DatasetFolder):
        return _overridden(dataset)
    if dataset.loader not in (default_loader, pil_loader) or torchvision.get_image_backend() != "PIL":
        return _not_native(dataset, "has a loader of its own; use torchvision's default one")
    listing = _listing_of(dataset)
    if listing is None:
        return _not_native(dataset, "has samples that are not (path, int); use whole numbers as labels")
    return ImageFileReader(dataset, listing, dtype)


def _torchvision_pixels(dataset: Any, dtype: torch.dtype | None) -> Reader:
    is_mnist = isinstance(dataset, MNIST)
    if not _reads_as(dataset, MNIST if is_mnist else CIFAR10):
        return _overridden(dataset)
    reader = labelled_reader(dataset, dtype)
    # MNIST turns each label into an int. CIFAR hands it on as it is.
    if reader is None or not (is_mnist or set(map(type, dataset.targets)) <= {int, np.int64}):
        return _not_native(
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
