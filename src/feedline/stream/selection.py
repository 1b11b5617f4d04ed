"""Which of a stream's fields make a sample, and in what form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from feedline.errors import ConfigError

Fields = str | Sequence[str] | Mapping[str, str] | type[dict[str, Any]] | None

_PAIR = ("samples", "targets")


class Selection(NamedTuple):
    names: tuple[str, ...]  # may repeat
    keys: tuple[str, ...] | None = None  # set if a sample is a dict
    bare: bool = False

    def arrange(self, values: Sequence[Any]) -> Any:
        if self.keys is not None:
            return dict(zip(self.keys, values, strict=True))
        return values[0] if self.bare else tuple(values)


def check_fields(fields: Any) -> None:
    if fields is None or fields is dict or isinstance(fields, str):
        return
    names = [*fields, *fields.values()] if isinstance(fields, Mapping) else fields
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(
            f"fields={fields!r} does not name fields; pass one name, a tuple of names, a mapping from the batch's keys "
            "to names, or dict for all of them."
        )


def select(fields: Fields, available: Sequence[str]) -> Selection:
    if fields is None and set(available) == set(_PAIR):
        return Selection(_PAIR)
    if fields is None or isinstance(fields, type) or (fields == "dict" and "dict" not in available):
        # The transform takes the first, which must not depend on the order in which some writer named them.
        names = tuple(sorted(available, key=lambda name: name != "samples"))
        return Selection(names, names)
    if isinstance(fields, Mapping):
        selection = Selection(tuple(fields.values()), tuple(fields))
    else:
        selection = Selection((fields,), bare=True) if isinstance(fields, str) else Selection(tuple(fields))
    if missing := [name for name in selection.names if name not in available]:
        raise ConfigError(f"The stream has no field {missing[0]!r}; choose fields= from {', '.join(available)}.")
    return selection
