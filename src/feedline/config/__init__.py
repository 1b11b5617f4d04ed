"""Builds a loader from a file or a mapping.

`files` parses a file, and `document` picks the section and resolves its interpolations. `loaders` builds the top of the
section, `targets` builds the objects nested in it, and `arguments` checks and converts what each of them is given.
"""

import os
from collections.abc import Mapping
from typing import Any

from feedline.config import cerebras
from feedline.config.document import Document, Location, is_omegaconf
from feedline.config.files import read_file
from feedline.config.loaders import build_loader
from feedline.errors import ConfigError

__all__ = ["from_config"]


def from_config(
    path_or_mapping: str | os.PathLike[str] | Mapping[Any, Any], section: str | None = None, *, engine: Any = None
) -> Any:
    """Build the loader that a YAML, JSON or TOML file, a dict or an OmegaConf object describes.

    docs/reference/configs.md has the details.

    `section` is the key, or dotted keys, of the loader's part. `engine` is passed to a dataset creator, and each pass
    is of its `epoch`. A config names code to run, so trust it as you would a script.
    """
    wants_omegaconf = is_omegaconf(path_or_mapping)
    if isinstance(path_or_mapping, str | os.PathLike):
        document = Document(*read_file(path_or_mapping))
    elif isinstance(path_or_mapping, Mapping):
        document = Document(path_or_mapping if wants_omegaconf else dict(path_or_mapping), Location())
    else:
        kind = type(path_or_mapping).__name__
        raise ConfigError(f"A {kind} is not a config; pass a file's path, a dict or a DictConfig.")
    keys = cerebras.section_keys(document, section) or document.section_keys(section)
    config, location = document.read(keys), document.location.at(*keys)
    if not isinstance(config, dict):
        raise location.error(f"{config!r:.60} is not a loader's config; write its arguments as `key: value`.")
    if cerebras.is_input(config, keys):
        config = cerebras.loader_arguments(document, config, location)
    return build_loader(config, location, engine, wants_omegaconf)
