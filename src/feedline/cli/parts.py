"""Looks through mixtures, caches and subsets to the datasets that hold the samples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset, Subset, get_worker_info

from feedline.image.translate.recognize import flatten, name_of
from feedline.loading.loader import Loader
from feedline.sources.adapters import reads_as
from feedline.sources.cached import Cached, cached_source
from feedline.sources.mixtures import DrawnSource, is_drawn


def parts_of(dataset: Any) -> list[Any]:
    """Datasets that together hold every sample that any epoch could draw."""
    if is_drawn(dataset):
        return parts_of(dataset._pool())
    if reads_as(dataset, Cached):
        return parts_of(cached_source(dataset))
    if reads_as(dataset, ConcatDataset):
        return [part for each in dataset.datasets for part in parts_of(each)]
    return [dataset]


def layers_of(dataset: Any) -> Iterator[Any]:
    """`dataset` and all that are within it."""
    yield dataset
    for inner in _within(dataset):
        yield from layers_of(inner)


def holders_of(dataset: Any) -> Iterator[Any]:
    """The innermost datasets, of which `dataset` may use only some samples."""
    return (layer for layer in layers_of(dataset) if not _within(layer))


def steps_of(dataset: Any, loader: Loader[Any]) -> list[Any]:
    """Those that one of the loader's holders has its samples go through."""
    return [*flatten(getattr(dataset, "transform", None)), *flatten(loader.batch_transform)]


def recipe_of(loader: Loader[Any]) -> str:
    recipes = [", ".join(map(name_of, steps_of(each, loader))) for each in holders_of(loader.dataset)]
    return " | ".join(dict.fromkeys(recipe or "no transform" for recipe in recipes))


def starting(worker_init_fn: Callable[[int], None] | None, dataset: Any) -> Callable[[int], None] | None:
    """For workers that are given another dataset than the one that the user's function expects to find."""
    return None if worker_init_fn is None else partial(_start_worker, worker_init_fn, dataset)


def class_names(dataset: Any) -> dict[int, str]:
    """By the labels that samples come with; none if a `target_transform` changes those."""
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
    """The items of a sample or a batch, whether it is a tuple, a dict or a single array."""
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, tuple | list) else [value]


def label_field(value: Any) -> Any:
    """Of a sample or a batch; None if there is none."""
    if isinstance(value, Mapping):
        return next((value[key] for key in ("label", "labels", "target", "targets", "cls", "y") if key in value), None)
    return value[1] if isinstance(value, tuple | list) and len(value) > 1 else None


def _within(dataset: Any) -> list[Any]:
    if isinstance(dataset, DrawnSource):
        return [dataset._pool()]
    if isinstance(dataset, Cached | Subset):
        return [cached_source(dataset) if isinstance(dataset, Cached) else dataset.dataset]
    return list(dataset.datasets) if isinstance(dataset, ConcatDataset) else []


def _start_worker(start: Callable[[int], None], dataset: Any, number: int) -> None:
    object.__setattr__(get_worker_info(), "dataset", dataset)
    start(number)
