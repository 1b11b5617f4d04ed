"""Chooses the columns that make up a sample, and reads what Hugging Face's `datasets` has noted about them."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from feedline.errors import ConfigError

_IMAGE_NAMES = re.compile(r"(?i)(.*_)?(image|img|photo|picture|jpe?g|png|webp)(_?(bytes|data|\d+))?")
_LABEL_NAMES = ("label", "labels", "cls", "class", "target")


class ChosenColumns:
    """The fields of a sample. Field k is the column `sources[k]`, and `image` is the number of the main image."""

    def __init__(self, schema: Any, fields: Any, images: Any, url: str) -> None:
        self._first_url, self._all = url, schema.names
        self._types = {field.name: plain_type(field.type) for field in schema}
        self.features = features_of(schema)
        self._first_classes = {
            name: (names, url) for name, feature in self.features.items() if (names := _all_class_names(feature))
        }
        self.images = set(self._image_columns() if images is None else self._named_images(images))
        # These columns hold images or JSON that `datasets` would decode.
        self.nested = {name for name in self._all if has_encoded_parts(self.features.get(name))} - self.images
        if images is not None:
            self.nested -= {name for name in self._all if is_image_feature(self.features.get(name))}
        self.names: list[Any] | None = None
        self.bare, self.is_default = isinstance(fields, str), fields is None
        if fields is None:
            self.sources = self._image_and_label() or list(self._all)
            self.names = None if self._image_and_label() else list(self._all)
        elif isinstance(fields, str | Mapping | Sequence) and fields:
            given = [fields] if isinstance(fields, str) else fields.values() if isinstance(fields, Mapping) else fields
            self.sources = [self._column("fields", each) for each in given]
            self.names = list(fields) if isinstance(fields, Mapping) else None
        else:
            raise ConfigError(
                f"fields={fields!r:.80} names no columns; pass their names, as in ('image', 'label') or "
                "{'input_ids': 'tokens'}."
            )
        if not self.sources or any(self._all.count(name) > 1 for name in self.sources):
            raise ConfigError(
                f"{url} has the columns {self._all!r:.200}; a column that is read needs a name of its own."
            )
        self.image = next((field for field, name in enumerate(self.sources) if name in self.images), None)
        self.image_column = None if self.image is None else self.sources[self.image]
        self.others = tuple(dict.fromkeys(name for name in self.sources if name != self.image_column))

    @property
    def image_leaf(self) -> str:
        """The stored column that holds the main image's bytes."""
        is_struct = pa.types.is_struct(self._types[self.image_column])
        return f"{self.image_column}.bytes" if is_struct else str(self.image_column)

    @property
    def has_image_paths(self) -> bool:
        kind = self._types.get(self.image_column, pa.null())
        return bool(pa.types.is_struct(kind) and kind.get_field_index("path") >= 0)

    def schema_of(self, names: Iterable[str]) -> Any:
        return pa.schema([(name, self._types[name]) for name in names])

    def is_whole_number(self, name: str) -> bool:
        return bool(pa.types.is_integer(self._types[name])) and self._types[name] != pa.uint64()

    def is_label(self, name: str) -> bool:
        return self.is_whole_number(name) and (self.class_names(name) is not None or name.lower() in _LABEL_NAMES)

    def is_text(self, name: str) -> bool:
        return bool(self._types[name] == pa.large_string()) and name not in self.nested

    def is_list(self, name: str) -> bool:
        return is_list(self._types[name])

    def is_measurable(self, name: str) -> bool:
        """Tell whether a column has a number for each row: its value, or the length of its list or text."""
        kind = self._types.get(name, pa.null())
        return is_list(kind) or kind == pa.large_string() or pa.types.is_integer(kind) or pa.types.is_floating(kind)

    def measurable(self) -> list[str]:
        return list(filter(self.is_measurable, self._all))

    def label(self) -> str | None:
        """Name the column of classes: the first field that has class names, or else the first whole number."""
        numbers = list(filter(self.is_whole_number, self.sources))
        return next(iter([*filter(self.is_label, numbers), *numbers]), None)

    def class_names(self, name: str | None) -> list[str] | None:
        return _class_names(self.features.get(name))

    def pack(self, values: list[Any]) -> Any:
        if self.names is not None:
            return dict(zip(self.names, values, strict=True))
        return values[0] if self.bare else tuple(values)

    def difference(self, schema: Any, url: str, names: Sequence[str] | None = None) -> str | None:
        """Say how another file's schema differs from the first's. Only the chosen columns count, if any were chosen."""
        types, features = {field.name: plain_type(field.type) for field in schema}, features_of(schema)
        first = self._first_url
        if names is None:
            names = self._all if self.is_default else self.sources
            if self.is_default and (extra := [name for name in types if name not in self._types]):
                return f"it has a column {extra[0]!r}, which {first} lacks"
        for name in names:
            if name not in types:
                return f"it lacks the column {name!r} of {first}"
            if types[name] != self._types[name] or schema.names.count(name) > 1:
                return (
                    f"its column {name!r} is {_shown(types[name])}, and that of {first} is {_shown(self._types[name])}"
                )
            if own := _all_class_names(features.get(name)):
                wanted, named_in = self._first_classes.setdefault(name, (own, url))  # The first file may have none.
                if own != wanted:
                    return f"its column {name!r} has other class names than that of {named_in}"
        return None

    def _column(self, argument: str, text: Any) -> str:
        """Find a column by its name, or by alternatives with semicolons between them."""
        for name in [text, *text.split(";")] if isinstance(text, str) else []:
            if name in self._types:
                return name
        raise ConfigError(
            f"{argument}= names {text!r:.80}, and {self._first_url} has the columns {self._all!r:.400}; use one of "
            "these."
        )

    def _image_columns(self) -> Iterable[str]:
        for name, kind in self._types.items():
            feature = self.features.get(name)
            is_noted = is_image_feature(feature)
            may_be = feature is None or (isinstance(feature, dict) and feature.get("_type", "Value") == "Value")
            if _holds_bytes(kind) and (is_noted or (may_be and _IMAGE_NAMES.fullmatch(name))):
                yield name

    def _named_images(self, images: Any) -> list[str]:
        given = images if isinstance(images, Sequence) and not isinstance(images, str) else [images]
        names = [self._column("images", each) for each in given]
        for name in names:
            if not _holds_bytes(self._types[name]):
                raise ConfigError(
                    f"images= names {name!r}, which is {_shown(self._types[name])}; name a column of bytes, or of "
                    "structs with bytes."
                )
        return names

    def _image_and_label(self) -> list[str]:
        labels = list(filter(self.is_label, self._all))
        return [*self.images, *labels] if len(self.images) == len(labels) == 1 else []


def features_of(schema: Any) -> dict[Any, Any]:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def is_image_feature(feature: Any) -> bool:
    return isinstance(feature, dict) and feature.get("_type") == "Image" and feature.get("decode") is not False


def has_encoded_parts(feature: Any) -> bool:
    if not isinstance(feature, dict):
        return isinstance(feature, list) and any(map(has_encoded_parts, feature[:1]))
    is_json = feature.get("_type") == "Json" and feature.get("decode") is not False
    return is_json or is_image_feature(feature) or any(map(has_encoded_parts, feature.values()))


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.LargeListType | pa.FixedSizeListType)


def plain_type(kind: Any) -> Any:
    """Return one type for all that give the same values. Writers differ in the width of offsets, for example."""
    types = pa.types
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.ExtensionType):  # These are defined in Python, and are known only once their library is.
        return plain_type(kind.storage_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind):
        return pa.large_binary()
    if types.is_map(kind):
        return pa.map_(plain_type(kind.key_type), plain_type(kind.item_type))
    if types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type), kind.list_size)
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(plain_type(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    return kind


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return bool(kind == pa.large_binary())


def _class_names(feature: Any) -> list[str] | None:
    is_classes = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return list(map(str, feature["names"])) if is_classes and isinstance(feature.get("names"), list) else None


def _all_class_names(feature: Any) -> list[list[str]]:
    """Include the classes within lists and structs, such as the tags of tokens or the categories of boxes."""
    if names := _class_names(feature):
        return [names]
    parts = [feature[key] for key in sorted(feature)] if isinstance(feature, dict) else feature
    return [names for part in parts for names in _all_class_names(part)] if isinstance(parts, list) else []


def _shown(kind: Any) -> str:
    return str(kind).replace("large_", "")[:200]
