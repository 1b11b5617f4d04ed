"""Lists a folder as torchvision would, for a subclass that overrides its `find_classes` or `make_dataset`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torchvision.datasets import DatasetFolder

from feedline.errors import ConfigError, whole_number
from feedline.sources.folder.labels import Labelled
from feedline.sources.folder.listing import Listing, Skipped
from feedline.sources.images import IMAGE_ENDINGS

_OPTIONS = {"extensions": IMAGE_ENDINGS, "is_valid_file": None, "allow_empty": False}


def label_by_overrides(folder: Any, classes: Mapping[str, int] | None) -> tuple[Labelled, list[str]] | None:
    """Return the samples and the names of the classes, or None if neither method is overridden."""
    find = None if classes is not None else _override(folder, "find_classes")
    make = _override(folder, "make_dataset", class_to_idx={})
    if find is None and make is None:
        return None
    name, root = type(folder).__name__, folder.root
    lister = make or DatasetFolder.make_dataset
    # Older versions of torchvision passed fewer options, and overrides were written for those.
    options = {key: value for key, value in _OPTIONS.items() if _accepts(lister, class_to_idx={}, **{key: value})}
    try:
        if classes is None:
            names, classes = find(root) if find else DatasetFolder.find_classes(folder, root)
        else:
            names = sorted(classes, key=classes.__getitem__)
        made = lister(root, class_to_idx=classes, **options)
    except FileNotFoundError as error:
        raise ConfigError(f"{name} cannot list {root!r}; check the root and the classes. {error}") from error
    if not (samples := [(path, whole_number(f"{name}'s label", label)) for path, label in made]):
        raise ConfigError(f"{name}.make_dataset found no samples in {root!r}; return a list of (path, label).")
    origin = f"{name}.{'make_dataset' if make else 'find_classes'}"
    return Labelled(Listing.of_samples(root, samples), dict(classes), Skipped(), [], origin), list(names)


def _override(folder: Any, name: str, **keywords: Any) -> Callable[..., Any] | None:
    """A method that torchvision could not call either only shares the name."""
    method = getattr(folder, name)
    is_stock = getattr(method, "__func__", method) is getattr(DatasetFolder, name)
    return method if not is_stock and callable(method) and _accepts(method, **keywords) else None


def _accepts(method: Callable[..., Any], **keywords: Any) -> bool:
    """Tell whether the method takes a root and these keywords, and needs nothing that torchvision would not pass."""
    signature = inspect.signature(method)
    named = {key: value for key, value in _OPTIONS.items() if key in signature.parameters}
    try:
        signature.bind("root", **(named | keywords))
    except TypeError:
        return False
    return True
