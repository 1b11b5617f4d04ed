"""Refuses configs that could not be walked to their end."""

from collections.abc import Callable, Sequence
from typing import Any

from feedline.config.place import Place

MAX_DEPTH = 64
MAX_REPEATED = 100_000  # values that are there only through aliases or interpolations
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep, or contains itself; flatten it."
TOO_LARGE = f"its references expand to more than {MAX_REPEATED:,} values; repeat less."


def check_size(root: Any, children_of: Callable[[Any], Sequence[Any]], place: Place) -> None:
    """Takes time in proportion to what was written, however far that would expand."""
    measured: dict[int, tuple[int, int]] = {}
    written = 1

    def measure(node: Any, depth: int) -> tuple[int, int]:
        nonlocal written
        if id(node) not in measured:
            if not (children := children_of(node)):
                return 1, 0
            if depth > MAX_DEPTH:
                raise place.error(TOO_DEEP)
            written += len(children)
            sizes, heights = zip(*(measure(child, depth + 1) for child in children), strict=True)
            measured[id(node)] = 1 + sum(sizes), 1 + max(heights)
        return measured[id(node)]

    size, height = measure(root, 0)
    if height > MAX_DEPTH:
        raise place.error(TOO_DEEP)
    if size - written > MAX_REPEATED:
        raise place.error(TOO_LARGE)
