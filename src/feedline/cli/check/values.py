"""What a check notes of the samples themselves: shapes, labels, and numbers that are not finite."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.cli import parts
from feedline.cli.check.findings import Findings
from feedline.sampling.order import Indices

_NOT_FINITE = "NaN or infinity"


def note_sample(sample: Any, name: str, class_names: dict[int, str], findings: Findings) -> None:
    fields = parts.fields_of(sample)
    findings.shapes[", ".join(map(_describe, fields))] += 1
    if (label := _whole_number(parts.label_field(sample))) is not None:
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
    """Equal for values that can be stacked."""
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
        return bool(value.sum().isfinite() or value.isfinite().all())  # the sum is far quicker, but may overflow
    if isinstance(value, float | np.floating) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        return bool(np.isfinite(value).all())
    return True
