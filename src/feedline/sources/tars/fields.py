"""Chooses the members that make up a sample, and decodes their bytes. Nothing is ever unpickled."""

import gzip
import io
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ConfigError, check_callable
from feedline.image.decoding import MOST_FILE_BYTES, InMemory, open_image
from feedline.sources.images import IMAGE_ENDINGS
from feedline.sources.tars.format import WHOLE_NUMBERS, code_of, kind_of, whole_number_in

KEY, URL = "__key__", "__url__"

IMAGES = (*(ending[1:] for ending in IMAGE_ENDINGS), "gif", "pbm", "jp2", "avif")

_TEXTS = ("txt", "text", "transcript")

Decoder = Callable[[bytes], Any]


class Choice(NamedTuple):
    """One field: the first of these extensions that a sample has."""

    extensions: tuple[str, ...]
    codes: tuple[int, ...]  # KEY and URL have no codes, since they are not members.
    decoder: Decoder | None = None  # The user's function takes the place of the usual decoding.

    @staticmethod
    def of(*extensions: str) -> "Choice":
        return Choice(extensions, () if extensions in ((KEY,), (URL,)) else tuple(map(code_of, extensions)))

    @property
    def is_image(self) -> bool:
        return self.decoder is None and kind_of(self.extensions[0]) in IMAGES

    @property
    def is_number(self) -> bool:
        return self.decoder is None and all(kind_of(extension) in WHOLE_NUMBERS for extension in self.extensions)

    @property
    def is_text(self) -> bool:
        return self.decoder is None and (not self.codes or all(kind_of(each) in _TEXTS for each in self.extensions))

    def __str__(self) -> str:
        return "image" if self.extensions == IMAGES else ";".join(self.extensions)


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

    def decoded_by(self, decoders: Any) -> "Fields":
        """Return these fields, with the user's function for each one that `decoders` names by an extension."""
        if not isinstance(decoders, Mapping):
            raise ConfigError(f"decode={decoders!r:.80} is no mapping; pass one such as {{'cls': float}}.")
        choices = list(self.choices)
        for name, decoder in decoders.items():
            check_callable(f"decode[{name!r}]", decoder)
            extension = str(name).lstrip(".").lower()
            if not (found := [at for at, each in enumerate(choices) if each.codes and extension in each.extensions]):
                raise ConfigError(
                    f"decode= names {name!r}, and the fields are {', '.join(map(str, choices))}; use the extension "
                    "of one of these, or add it to fields=."
                )
            for at in found:
                choices[at] = choices[at]._replace(decoder=decoder)
        return Fields(choices, self.names, self.bare)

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
        if (value := whole_number_in(data)) is None:
            raise ValueError(
                f"it holds {data!r:.60}, which is not a whole number within 64 bits; to read other labels, pass Tars "
                f"a function of the bytes, as in decode={{{extension!r}: float}} or bytes.decode for the text"
            )
        return value
    try:
        if kind in _TEXTS:
            return data.decode("utf-8-sig")
        if kind in ("json", "jsn"):
            return json.loads(data)
    except ValueError as error:
        raise ValueError(
            f"{error}; mend it, or pass Tars a function of the bytes, as in decode={{{extension!r}: bytes}}"
        ) from error
    if kind == "npy":
        return _array(data)
    return np.array(open_image(file)) if kind in IMAGES else data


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
    if len({kind_of(each) in IMAGES for each in extensions}) > 1:
        raise ConfigError(f"{text!r} in fields= is an image in some samples only; give only images as alternatives.")
    return Choice.of(*extensions)
