"""Looks into the user's dataset: through its mixtures, caches and subsets, and at its classes and samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset, Subset, get_worker_info

from feedline.image.translate.recognize import flatten, name_of
from feedline.loading.loader import Loader
from feedline.sources.adapters import reads_as
from feedline.sources.cached import Cached, cached_source
from feedline.sources.mixtures import DrawnSource, is_drawn, pool_of, pool_within
from feedline.sources.text.packed import Packed, packed_source


def parts_of(dataset: Any) -> list[Any]:
    """Return datasets that together hold every sample that any epoch could draw."""
    if is_drawn(dataset):
        return parts_of(pool_of(dataset))
    if reads_as(dataset, Cached):
        return parts_of(cached_source(dataset))
    if reads_as(dataset, ConcatDataset):
        return [part for each in dataset.datasets for part in parts_of(each)]
    return [dataset]


def layers_of(dataset: Any) -> Iterator[Any]:
    """Yield `dataset` and every dataset within it."""
    yield dataset
    for inner in _within(dataset):
        yield from layers_of(inner)


def innermost_of(*datasets: Any) -> list[Any]:
    """Return each dataset that holds samples itself, once. The outer ones may use only some of its samples."""
    return list({id(layer): layer for each in datasets for layer in layers_of(each) if not _within(layer)}.values())


def steps_of(dataset: Any, loader: Loader[Any]) -> list[Any]:
    """Return the transforms that the samples of one of the loader's innermost datasets go through."""
    return [*flatten(getattr(dataset, "transform", None)), *flatten(loader.batch_transform)]


def recipe_of(loader: Loader[Any]) -> str:
    recipes = [", ".join(map(name_of, steps_of(each, loader))) for each in innermost_of(loader.dataset)]
    return " | ".join(dict.fromkeys(recipe or "no transform" for recipe in recipes))


def worker_init_for(worker_init_fn: Callable[[int], None] | None, dataset: Any) -> Callable[[int], None] | None:
    """Wrap the user's function so that it finds `dataset` in `get_worker_info()`, though the worker reads another."""
    return None if worker_init_fn is None else partial(_start_worker, worker_init_fn, dataset)


def class_names(dataset: Any) -> dict[int, str]:
    """Map labels to class names. There are none if a `target_transform` changes the labels."""
    if getattr(dataset, "target_transform", None) is not None:
        return {}
    labels, names = getattr(dataset, "class_to_idx", None), getattr(dataset, "classes", None)
    if isinstance(labels, Mapping):
        merged: dict[int, list[str]] = {}
        for name, label in labels.items():
            merged.setdefault(label, []).append(str(name))
        return {label: "+".join(its_names) for label, its_names in merged.items()}
    return dict(enumerate(map(str, names))) if isinstance(names, Sequence) and not isinstance(names, str) else {}


def class_title(label: int, name: str | None) -> str:
    return str(label) if name in (None, str(label)) else f"{label}: {name}"


def fields_of(value: Any) -> list[Any]:
    """Return the items of a sample or a batch, whether it is a tuple, a dict or a single array."""
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, tuple | list) else [value]


def label_field(value: Any) -> Any:
    """Return the label of a sample or the labels of a batch, or None."""
    if isinstance(value, Mapping):
        return next((value[key] for key in ("label", "labels", "target", "targets", "cls", "y") if key in value), None)
    return value[1] if isinstance(value, tuple | list) and len(value) > 1 else None


def _within(dataset: Any) -> list[Any]:
    if isinstance(dataset, DrawnSource):
        return [pool_within(dataset)]
    if isinstance(dataset, Cached):
        return [cached_source(dataset)]
    if isinstance(dataset, Packed):
        return [packed_source(dataset)]
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return list(dataset.datasets) if isinstance(dataset, ConcatDataset) else []


def _start_worker(start: Callable[[int], None], dataset: Any, number: int) -> None:
    object.__setattr__(get_worker_info(), "dataset", dataset)
    start(number)
