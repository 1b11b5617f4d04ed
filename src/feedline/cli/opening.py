"""Turns a command's PATH into a loader."""

import glob
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torchvision import transforms as T

import feedline
from feedline.cli.parquet import names_parquet, open_for_batches, unstacked
from feedline.cli.tokens import NO_TOKEN_OPTIONS, TokenOptions, names_tokens, open_windows
from feedline.errors import ConfigError, FeedlineError, FeedlineWarning
from feedline.image.translate.recognize import Transform
from feedline.loading.hooks import keep_on_cpu
from feedline.loading.loader import Loader
from feedline.ranks.topology import Topology
from feedline.sources.folder.scan import is_hidden
from feedline.sources.growing import GrowingSource
from feedline.sources.parquet import Parquet, rows_of
from feedline.sources.tars import Tars, has_image
from feedline.storage.objects import is_url, shown
from feedline.util.formats import first_known, format_of

TIMEOUT_SECONDS = 60.0  # A batch may take this long, unless the config sets a timeout.

_CONFIG_ENDINGS = (".yaml", ".yml", ".json", ".toml")
_SHARD_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".tar.lz4")

LabelFile = tuple[str, str | None]  # These are its path and its column of labels.


def is_config(path: str) -> bool:
    return path.lower().endswith(_CONFIG_ENDINGS) and not is_url(path) and not os.path.isdir(os.path.expanduser(path))


def imagenet_transform(*geometry: Any) -> Any:
    return T.Compose([*geometry, T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])


def open_as_for_training(
    path: str, section: str | None, labels: LabelFile | None, tokens: TokenOptions, **options: Any
) -> Loader[Any]:
    """Open a loader. Without a config it augments photos as for ImageNet, and replaces any number of bad samples."""
    transform = imagenet_transform(T.RandomResizedCrop(224), T.RandomHorizontalFlip())
    return open_loader(
        path, section, labels, transform, tokens=tokens, on_error="replace", max_errors=sys.maxsize, **options
    )


def open_loader(
    path: str,
    section: str | None,
    labels: LabelFile | None,
    transform: Transform,
    open_shards: Callable[[str], Any] = Tars,
    tokens: TokenOptions = NO_TOKEN_OPTIONS,
    open_parquet: Callable[[str], Parquet] = open_for_batches,
    **options: Any,
) -> Loader[Any]:
    """Build the config's loader, or else one for the data at `path`, with `transform` and these `options`."""
    path = os.path.expanduser(path)
    if labels is not None and not os.path.isdir(path):
        raise ConfigError(f"--labels is for a folder of images, and {shown(path)!r} is not a folder; leave it out.")
    if reads_tokens(path, section, labels, tokens):
        loader: Loader[Any] = Loader(open_windows(path, tokens), topology=Topology(), **options)
    elif is_config(path):
        loader = _configured(path, section)
    elif section is not None:
        raise ConfigError(
            f"--section is for a config, and {shown(path)!r} ends in none of {' '.join(_CONFIG_ENDINGS)}; leave it out."
        )
    elif labels is None and names_parquet(path):
        table = open_parquet(path)
        if has_images := rows_of(table).columns.image is not None:
            table.transform = transform
        loader = Loader(table, topology=Topology(), collate_fn=None if has_images else unstacked, **options)
    else:
        are_shards = labels is None and _names_shards(path)
        source = open_shards(_shard_pattern(path)) if are_shards else _folder(path, labels, transform)
        if are_shards and has_image(source):
            source.transform = transform  # It is not the user's, so it is no cause for a warning about masks.
        loader = Loader(source, topology=Topology(), **options)
    if loader.num_workers:
        loader.timeout = loader.timeout or TIMEOUT_SECONDS
    return loader


def reads_tokens(path: str, section: str | None, labels: LabelFile | None, tokens: TokenOptions) -> bool:
    path = os.path.expanduser(path)
    is_other = section is not None or labels is not None or is_config(path) or path.lower().endswith(_SHARD_ENDINGS)
    is_other = is_other or path.lower().endswith(".parquet")
    if tokens == NO_TOKEN_OPTIONS:
        return not is_other and names_tokens(path)
    if is_other:
        given = next(name for name, value in tokens._asdict().items() if value is not None).replace("_", "-")
        raise ConfigError(
            f"--{given} is for token files, not for a config, shards, Parquet or labelled images; leave it out."
        )
    return True


def _names_shards(path: str) -> bool:
    """A folder may hold shards and their published index, or class folders and the tars that they came from."""
    if os.path.isdir(path):
        folders, files = _contents(path)
        classes = [name for name in folders if not os.path.exists(os.path.join(path, name, "tars.manifest"))]
        return sum(name.endswith(_SHARD_ENDINGS) for name in files) > len(classes)
    is_pattern = bool(set(path) & set("*?[{")) and not os.path.exists(path)
    return is_url(path) or path.lower().endswith(_SHARD_ENDINGS) or is_pattern


def _shard_pattern(path: str) -> str:
    """A folder stands for its plain shards. If it has only compressed ones, those get their own error."""
    if os.path.isdir(path) and not any(name.endswith(".tar") for name in _contents(path)[1]):
        return os.path.join(
            glob.escape(path), "*.tar.*" if any(".tar." in name for name in _contents(path)[1]) else "*.tgz"
        )
    return path


def _folder(path: str, labels: LabelFile | None, transform: Transform) -> Any:
    if labels is not None:
        return feedline.ImageFolder(path, transform, labels=labels[0], label_column=labels[1])
    if not os.path.isdir(path):
        if os.path.exists(path) and (found := format_of(path)):
            raise ConfigError(f"{path!r} is {found}.")
        problem = f"{path!r} is not a folder, a shard or a config" if os.path.exists(path) else f"There is no {path!r}"
        endings = " ".join(_CONFIG_ENDINGS)
        raise ConfigError(f"{problem}; name a folder, .tar files, token files, or a config that ends in {endings}.")
    if (mnist := _mnist_in(path)) is not None:
        return mnist
    folders, files = _contents(path)
    if not folders:
        raise ConfigError(
            f"{path!r} has files but no class folders; name the folder above it, or add --labels FILE, a CSV of each "
            f"image's name and class.{first_known(sorted(files))}"
            if files
            else f"{path!r} is empty; name a folder of class folders, or of shards."
        )
    return feedline.ImageFolder(path, transform)


def _contents(path: str) -> tuple[list[str], list[str]]:
    """Return the names of the folders and the names of the files."""
    try:
        with os.scandir(path) as entries:
            shown_entries = [(entry.name, _is_folder(entry)) for entry in entries if not is_hidden(entry.name)]
    except OSError as error:
        raise ConfigError(f"Cannot list {path!r}: {error.strerror}; name a folder that you may read.") from None
    return [name for name, is_one in shown_entries if is_one], [name for name, is_one in shown_entries if not is_one]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # is_dir raises on a link to itself.


def _mnist_in(path: str) -> Any:
    """Open the training split, if there is one. In a plain folder only the labels tell MNIST from Fashion-MNIST."""
    name = "train-images-idx3-ubyte"
    for kind in feedline.FashionMNIST, feedline.MNIST:
        if _has_idx_file(os.path.join(path, kind.__name__, "raw", name)):
            return kind(path, transform=T.ToTensor())
    if not _has_idx_file(os.path.join(path, name)):
        return None
    with warnings.catch_warnings(record=True) as objections:
        warnings.simplefilter("always", FeedlineWarning)
        digits = feedline.MNIST(path, transform=T.ToTensor())
    is_fashion = any(issubclass(each.category, FeedlineWarning) for each in objections)
    return feedline.FashionMNIST(path, transform=T.ToTensor()) if is_fashion else digits


def _has_idx_file(path: str) -> bool:
    return os.path.isfile(path) or os.path.isfile(path + ".gz")


def _configured(path: str, section: str | None) -> Loader[Any]:
    # A training script would find its own modules beside it.
    sys.path += [each for each in (os.getcwd(), os.path.dirname(os.path.abspath(path))) if each not in sys.path]
    try:
        built = feedline.from_config(path, section)
        if hasattr(built, "train_dataloader"):
            built.prepare_data()
            built.setup("fit")
            built = built.train_dataloader()
    except FeedlineError:
        raise
    except Exception as error:
        raise ConfigError(f"Building {path!r} raised {type(error).__name__}: {error}") from error
    if not isinstance(built, Loader):
        raise ConfigError(f"{path!r} builds a {type(built).__name__}; name a config, or a section, that is a loader's.")
    if isinstance(built.dataset, GrowingSource):
        raise ConfigError(f"{path!r} reads a stream, which has no fixed contents; see it with `feedline stream URL`.")
    keep_on_cpu(built)
    return built
