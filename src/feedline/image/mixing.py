"""Applies drawn mixes to a batch. CPU work is in NumPy, which unlike torch starts no threads of its own."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import ConfigError

_CHUNK_BYTES = 1 << 19  # so that the intermediate results stay in the processor's cache


class Mix(NamedTuple):
    share: float  # of the sample's own label, and without a box of its own pixels
    box: tuple[slice, slice] | None = None  # the rows and columns that come from the partner


def mix_batch(
    images: torch.Tensor, labels: torch.Tensor, mixes: Sequence[Mix], classes: int, smoothing: float, multi_label: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Mix `images` in place. Partners are half a batch apart; an odd last row takes from the first."""
    count, half = len(images), len(images) // 2
    targets = _dense_targets(labels, count, classes, smoothing, multi_label)
    if count > 1 and any(mix != Mix(1.0) for mix in mixes):
        exact = images if images.is_floating_point() else images.float()
        fits_numpy = exact.is_cpu and exact.dtype in (torch.float32, torch.float64) and not exact.requires_grad
        _mix_rows(exact.numpy() if fits_numpy else exact, mixes)
        if exact is not images:
            images.copy_(exact.round_())
        partners = [*range(half, 2 * half), *range(half), *[0] * (count % 2)]
        shares = np.array([[mix.share] for mix in mixes], np.float32)
        targets = targets * shares + targets[partners] * (1 - shares)
    return images, torch.from_numpy(targets).to(images.device)


def _mix_rows(images: Any, mixes: Sequence[Mix]) -> None:
    half = len(images) // 2
    if len(images) % 2:
        _take(images[-1], images[0], mixes[-1])
    for start, stop in _chunks(mixes, max(1, _CHUNK_BYTES // max(1, images[0].nbytes))):
        first, second = images[start:stop], images[half + start : half + stop]
        original = first.copy(order="K") if isinstance(first, np.ndarray) else first.clone()
        _take(first, second, mixes[start])
        _take(second, original, mixes[half + start])


def _chunks(mixes: Sequence[Mix], longest: int) -> Iterator[tuple[int, int]]:
    """Ranges of the first half's rows that are all mixed alike."""
    half = len(mixes) // 2
    length = longest if all(mix == mixes[0] for mix in mixes) else 1
    return ((start, min(start + length, half)) for start in range(0, half, length))


def _take(own: Any, partner: Any, mix: Mix) -> None:
    if mix.box is not None:
        own[(..., *mix.box)] = partner[(..., *mix.box)]
    elif mix.share != 1:
        own *= mix.share
        own += partner * (1 - mix.share)


def _dense_targets(
    labels: torch.Tensor, count: int, classes: int, smoothing: float, multi_label: bool
) -> NDArray[np.float32]:
    if labels.shape == (count, classes) and (multi_label or labels.is_floating_point()):
        dense: NDArray[np.float32] = labels.cpu().float().numpy()
        return dense * np.float32(1 - smoothing) + np.float32(smoothing / (2 if multi_label else classes))
    if multi_label or labels.numel() != count:
        wanted = f"({count}, {classes})" if multi_label else f"({count},), or floats of shape ({count}, {classes})"
        raise ConfigError(
            f"Mixup got labels of shape {tuple(labels.shape)}; with num_classes={classes}, give {wanted}."
        )
    numbers = labels.cpu().numpy().reshape(count)
    if (wrong := numbers[(numbers < 0) | (numbers >= classes) | (numbers % 1 != 0)]).size:
        raise ConfigError(
            f"Mixup got the label {wrong[0]}, but num_classes={classes} allows whole numbers from 0 to {classes - 1}; "
            "pass the dataset's number of classes."
        )
    targets = np.full((count, classes), smoothing / classes, np.float32)
    targets[np.arange(count), numbers.astype(np.int64)] = 1 - smoothing + smoothing / classes
    return targets
