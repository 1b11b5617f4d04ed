"""Builds a loader from a file or a mapping."""

import os
from collections.abc import Mapping
from typing import Any

from feedline.config import cerebras
from feedline.config.document import Document
from feedline.config.loaders import build_loader

__all__ = ["from_config"]


def from_config(
    path_or_mapping: str | os.PathLike[str] | Mapping[Any, Any], section: str | None = None, *, engine: Any = None
) -> Any:
    """The loader that a YAML, JSON or TOML file, a dict or an OmegaConf object describes. See docs/configs.md.

    `section` is the key, or dotted keys, of the loader's part. `engine` is passed to a dataset creator, and its `epoch`
    is that of each pass. A config names code to run, so trust it as you would a script.
    """
    document = Document(path_or_mapping)
    keys = cerebras.section_keys(document, section) or document.keys_of(section)
    config, place = document.read(keys), document.place.at(*keys)
    if not isinstance(config, dict):
        raise place.error(f"{config!r:.60} is not a loader's config; write its arguments as `key: value`.")
    if cerebras.is_input(config, keys):
        config = cerebras.loader_arguments(document, config, place)
    return build_loader(config, place, engine, wants_omegaconf=document.came_as_omegaconf)
