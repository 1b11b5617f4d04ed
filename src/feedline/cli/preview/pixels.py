"""Finds the images in a batch, and turns the model's numbers back into colours."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.cli import parts
from feedline.errors import ConfigError

_CHANNELS = (1, 3, 4)
_LONGEST_SIDE = 448


def images_in(batch: Any) -> list[torch.Tensor]:
    """Each (C, H, W), from the first field that holds images."""
    for field in parts.fields_of(batch):
        if isinstance(field, torch.Tensor | np.ndarray | list | tuple) and _has_rows(field):
            images = [image for each in field if (image := _planes(each)) is not None]
            if len(images) == len(field):
                return images
    found = ", ".join(str(tuple(getattr(each, "shape", ())) or type(each).__name__) for each in parts.fields_of(batch))
    raise ConfigError(
        f"A batch holds {found:.200}, and only images can be drawn: (N, H, W), or (N, C, H, W) or (N, H, W, C) with 1, "
        "3 or 4 channels. `feedline check` reads data of any kind."
    )


def for_the_eye(image: torch.Tensor, steps: list[Any]) -> Image.Image:
    """Undoes each normalisation among `steps`. Values of an unknown scale are stretched from black to white."""
    values, is_known = image.detach().float().nan_to_num(0, 0, 0), False
    top = 255.0 if image.dtype == torch.uint8 else 1.0
    for step in reversed(steps if image.is_floating_point() else []):
        if (normalisation := _normalisation(step, len(values))) is not None:
            mean, std = normalisation
            values, is_known, top = values * std + mean, True, 255.0 if mean.max() > 1 else 1.0
    low, high = values.min().item(), values.max().item()
    if not is_known and (low < 0 or high > top):
        values, top = values - low, max(high - low, 1e-12)
    planes = (values[:3] * (255 / top)).round().clamp(0, 255).byte().expand(3, -1, -1)
    picture = Image.fromarray(planes.permute(1, 2, 0).contiguous().numpy())
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return picture


def _has_rows(field: Any) -> bool:
    return getattr(field, "ndim", 1) > 0 and len(field) > 0


def _planes(value: Any) -> torch.Tensor | None:
    if isinstance(value, Image.Image):
        value = np.asarray(value.convert("RGB"))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value)
    if not isinstance(value, torch.Tensor) or value.ndim not in (2, 3) or not value.numel() or value.is_complex():
        return None
    if value.ndim == 2:
        return value[None]
    if value.shape[0] in _CHANNELS:
        return value
    return value.permute(2, 0, 1) if value.shape[2] in _CHANNELS else None


def _normalisation(step: Any, channels: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    if "Noise" in type(step).__name__:  # whose mean and std are the noise's
        return None
    try:
        mean, std = (torch.as_tensor(each).float().reshape(-1, 1, 1) for each in (step.mean, step.std))
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None
    return (mean, std) if {len(mean), len(std)} <= {1, channels} else None
