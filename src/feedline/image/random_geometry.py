"""Finds a step that moves an image at random, and so leaves a mask beside it behind."""

import re
from typing import Any

# A container of transforms prints the names of all that it holds.
_NAMES = re.compile(
    r"Random\w*(Crop|Flip|Rotation|Affine|Perspective|Resize|Size|ZoomOut)|ElasticTransform|ScaleJitter"
    r"|(Rand|Auto|Trivial)Augment|AugMix"
)


def random_geometry_in(transform: Any) -> str | None:
    """Return the name of the first such step. What a function does inside cannot be seen."""
    return step[0] if (step := _NAMES.search(repr(transform))) else None
