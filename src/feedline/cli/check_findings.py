"""What `feedline check` notes of samples and of image files. Only the list of bad samples grows with the data."""

import contextlib
import functools
import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image

from feedline.cli import datasets
from feedline.image.decoding import open_header
from feedline.image.rendering import decodes_natively
from feedline.sampling.order import Indices
from feedline.sources.images import EncodedImageReader
from feedline.sources.protocol import Reader

_MOST_VALUES = 1_000_000  # A tally keeps this many values. Whole numbers with more are not classes.
_MOST_SHAPES = 1000
_MOST_EXAMPLES = 20
_SAME_FORMAT = {"MPO": "JPEG"}  # An MPO is a camera's JPEG with further pictures after it.
_NOT_FINITE = "NaN or infinity"

# This takes the place of a slow format where the files are not the cause.
UNFUSED_START = "because the transform does not start with a fused step"


class BadEntry(NamedTuple):
    sample: int | None  # This is None for a whole shard.
    file: str | None
    cause: str


@dataclass
class Findings:
    samples: int = 0
    bad: list[BadEntry] = field(default_factory=list)
    classes: Counter[tuple[int, str | None]] = field(default_factory=Counter)  # The keys are (label, name).
    shapes: Counter[str] = field(default_factory=Counter)  # These are the shapes after the transform.
    # These describe image files.
    formats: Counter[str] = field(default_factory=Counter)
    slow_formats: Counter[str] = field(default_factory=Counter)  # Pillow decodes these files.
    modes: Counter[str] = field(default_factory=Counter)
    widths: Counter[int] = field(default_factory=Counter)
    heights: Counter[int] = field(default_factory=Counter)
    stored_bytes: int = 0
    # Training can read these samples, but the user may want to know of them.
    oddities: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # Feedline gave these in a worker. `add` does not keep them.

    def note(self, oddity: str, sample: str) -> None:
        self.oddities[oddity] += 1
        self._keep(oddity, [sample])

    def add(self, later: "Findings") -> None:
        self.samples += later.samples
        self.stored_bytes += later.stored_bytes
        self.bad += later.bad
        for name in "classes", "formats", "slow_formats", "modes", "widths", "heights":
            _add_within(getattr(self, name), getattr(later, name), _MOST_VALUES)
        _add_within(self.shapes, later.shapes, _MOST_SHAPES)
        _add_within(self.oddities, later.oddities, _MOST_SHAPES)
        for oddity in later.examples.keys() & self.oddities.keys():
            self._keep(oddity, later.examples[oddity])

    def _keep(self, oddity: str, samples: list[str]) -> None:
        kept = self.examples.setdefault(oddity, [])
        kept += samples[: _MOST_EXAMPLES - len(kept)]


def _add_within(whole: Counter[Any], part: Counter[Any], most: int) -> None:
    for value, count in part.items():
        if value in whole or len(whole) < most:
            whole[value] += count


def file_name_of(reader: Reader, index: int) -> str | None:
    """Return None if the sample is not known to be a file."""
    return str(reader.file_name(index)) if isinstance(reader, EncodedImageReader) else None


def note_file(reader: Reader, index: int, findings: Findings) -> None:
    """Note the real format, the size and the decoder of a sample that has just been read."""
    if not isinstance(reader, EncodedImageReader):
        return
    file, name = reader.file(index), str(reader.file_name(index))
    with open_header(file) as image:
        found = _SAME_FORMAT.get(str(image.format), str(image.format))
        kind = f"progressive {found}" if image.info.get("progressive") else found
        findings.formats[kind] += 1
        findings.modes[image.mode] += 1
        findings.widths[image.width] += 1
        findings.heights[image.height] += 1
        if not reader.exif and _is_stored_turned(image):
            findings.note("EXIF orientation, which only ImageFolder(exif=True) applies", name)
    findings.stored_bytes += os.path.getsize(file) if isinstance(file, str) else len(file.data)
    if not decodes_natively(file, reader.store, reader.exif):
        findings.slow_formats[f"{image.mode} {kind}" if image.mode == "CMYK" else kind] += 1
    elif not reader.translation.known:
        findings.slow_formats[UNFUSED_START] += 1
    ending = os.path.splitext(name)[1].lower()
    if _formats_by_ending().get(ending, found) != found:
        findings.note(f"{found} named {ending}", name)


def _is_stored_turned(image: Image.Image) -> bool:
    with contextlib.suppress(Exception):  # Training never reads the EXIF data, so damage to it is no fault.
        return "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
    return False


@functools.cache
def _formats_by_ending() -> dict[str, str]:
    return {ending: _SAME_FORMAT.get(name, name) for ending, name in Image.registered_extensions().items()}


def note_sample(sample: Any, name: str, class_names: dict[int, str], findings: Findings) -> None:
    fields = datasets.fields_of(sample)
    findings.shapes[", ".join(map(_describe, fields))] += 1
    if (label := _whole_number(datasets.label_field(sample))) is not None:
        findings.classes[label, class_names.get(label)] += 1
    if not all(map(_is_finite, fields)):
        findings.note(_NOT_FINITE, name)


def note_batch(columns: list[torch.Tensor], samples: Indices, class_names: dict[int, str], findings: Findings) -> None:
    findings.shapes[", ".join(_describe(column[0]) for column in columns)] += len(samples)
    if len(columns) > 1 and _whole_number(columns[1][0]) is not None:
        findings.classes.update((label, class_names.get(label)) for label in map(int, columns[1].tolist()))
    if doubtful := [column for column in columns if not _is_finite(column)]:
        for row, sample in enumerate(samples.tolist()):
            if not all(_is_finite(column[row]) for column in doubtful):
                findings.note(_NOT_FINITE, f"sample {sample}")


def _describe(value: Any) -> str:
    """Describe a value, so that values that can be stacked get equal descriptions."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return f"{'x'.join(map(str, value.shape))} {str(value.dtype).removeprefix('torch.')}".strip()
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_describe, value))})" if len(value) <= 8 else f"{len(value)} items"
    if isinstance(value, dict):
        return f"({', '.join(f'{key}: {_describe(item)}' for key, item in value.items())})"
    return "PIL image" if isinstance(value, Image.Image) else type(value).__name__


def _whole_number(value: Any) -> int | None:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    return int(value) if isinstance(value, int) else None


def _is_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        if not value.is_floating_point() or value.layout != torch.strided or value.dtype.itemsize == 1:
            return True
        return bool(value.sum().isfinite() or value.isfinite().all())  # The sum is far quicker, but may overflow.
    if isinstance(value, float | np.floating) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        return bool(np.isfinite(value).all())
    return True
