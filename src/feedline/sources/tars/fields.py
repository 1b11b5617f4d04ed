"""Chooses the members that make up a sample, and decodes their bytes. Nothing is ever unpickled."""

import gzip
import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ConfigError
from feedline.image.decoding import MOST_FILE_BYTES, InMemory, open_image
from feedline.sources.images import IMAGE_ENDINGS
from feedline.sources.tars.format import WHOLE_NUMBERS, Summary, code_of, kind_of

KEY, URL = "__key__", "__url__"

_IMAGES = (*(ending[1:] for ending in IMAGE_ENDINGS), "gif", "pbm", "jp2", "avif")


class Choice(NamedTuple):
    """One field: the first of these extensions that a sample has."""

    extensions: tuple[str, ...]
    codes: tuple[int, ...]  # KEY and URL have no codes, since they are not members.

    @staticmethod
    def of(*extensions: str) -> "Choice":
        return Choice(extensions, () if extensions in ((KEY,), (URL,)) else tuple(map(code_of, extensions)))

    @property
    def is_image(self) -> bool:
        return kind_of(self.extensions[0]) in _IMAGES

    @property
    def is_number(self) -> bool:
        return all(kind_of(extension) in WHOLE_NUMBERS for extension in self.extensions)

    def __str__(self) -> str:
        return "image" if self.extensions == _IMAGES else ";".join(self.extensions)


class Fields:
    def __init__(self, choices: Sequence[Choice], names: Sequence[Any] | None = None, bare: bool = False) -> None:
        self.choices, self.names, self.bare = tuple(choices), names, bare
        self.image = next((number for number, choice in enumerate(choices) if choice.is_image), None)
        stored = (number for number, choice in enumerate(choices) if choice.codes)
        self.transformed = next(stored, 0) if self.image is None else self.image

    @staticmethod
    def chosen(fields: Any) -> "Fields":
        if isinstance(fields, str):
            return Fields([_choice(fields)], bare=True)
        if isinstance(fields, Mapping) and fields:
            return Fields([_choice(each) for each in fields.values()], list(fields))
        if isinstance(fields, Sequence) and fields:
            return Fields([_choice(each) for each in fields])
        raise ConfigError(
            f"fields={fields!r:.80} names no members; pass extensions, as in ('jpg;png', 'cls') or "
            "{'image': 'jpg', 'caption': 'txt'}."
        )

    @staticmethod
    def usual_for(shard: Summary) -> "Fields":
        if "cls" in shard.extensions and any(extension in _IMAGES for extension in shard.extensions):
            return Fields([Choice.of(*_IMAGES), Choice.of("cls")])
        # JPEGs go first, so that the photo is the main image, and not a `depth.png` or a mask that comes before it.
        extensions = sorted(shard.first_extensions, key=lambda extension: kind_of(extension) not in ("jpg", "jpeg"))
        names = [KEY, *sorted(extensions, key=lambda extension: extension not in _IMAGES)]
        return Fields([Choice.of(name) for name in names], names)

    def pack(self, values: list[Any]) -> Any:
        if self.names is not None:
            return dict(zip(self.names, values, strict=True))
        return values[0] if self.bare else tuple(values)


def decode(extension: str, file: InMemory) -> Any:
    """Decode any member but the sample's main image."""
    data, kind = bytes(file.data), kind_of(extension)
    if kind == "gz":
        return decode(extension[:-2].rstrip("."), InMemory(file.name, _unzipped(data)))
    if kind in WHOLE_NUMBERS:
        if abs(value := int(data)) >= 2**63:
            raise ValueError("the number does not fit in 64 bits")
        return value
    if kind in ("txt", "text", "transcript"):
        return data.decode()
    if kind in ("json", "jsn"):
        return json.loads(data)
    if kind == "npy":
        return _array(data)
    return np.array(open_image(file)) if kind in _IMAGES else data


def _unzipped(data: bytes) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        # Deflate packs at most 1,032 to 1, so only a large member needs measuring, which takes no memory.
        if 1032 * len(data) > MOST_FILE_BYTES:
            if file.seek(MOST_FILE_BYTES + 1) > MOST_FILE_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MOST_FILE_BYTES:,} bytes; split it")
            file.seek(0)
        return file.read()


def _array(data: bytes) -> Any:
    """Load a .npy file. NumPy alone would allocate all that the header asks for before it missed the data."""
    file, npy = io.BytesIO(data), np.lib.format
    shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
    if not dtype.hasobject and (wanted := math.prod(shape) * dtype.itemsize) > len(data):
        raise ValueError(f"its header asks for {wanted:,} bytes, and it has {len(data):,}; save it again")
    return npy.read_array(io.BytesIO(data), allow_pickle=False)


def _choice(text: Any) -> Choice:
    extensions = [each.strip().lstrip(".").lower() for each in text.split(";")] if isinstance(text, str) else [""]
    if not all(extensions) or any(mark in each for each in extensions for mark in " ,/"):
        raise ConfigError(
            f"{text!r:.80} in fields= is not an extension; write one, such as 'jpg', or alternatives, such as "
            "'jpg;png', and pass several fields as a tuple."
        )
    if len({kind_of(each) in _IMAGES for each in extensions}) > 1:
        raise ConfigError(f"{text!r} in fields= is an image in some samples only; give only images as alternatives.")
    return Choice.of(*extensions)
