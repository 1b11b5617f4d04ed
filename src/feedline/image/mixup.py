"""Mixup and CutMix, with timm's arguments and Feedline's keys.

native/augment/mixing.cpp repeats the draws and the arithmetic. The code here defines them, and serves where that
cannot: without the extension, and for tensors that are on a GPU, need gradients or have gaps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import ConfigError, whole_number
from feedline.image.augment.entries import draw_normal
from feedline.image.augment.erasing import bits_of
from feedline.image.extension import native_missing
from feedline.sampling.keys import Draws, derive, word
from feedline.sampling.plan import Step

_MODES = ("batch", "pair", "elem")
_NATIVE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHUNK_BYTES = 1 << 19  # Rows are mixed in chunks, so that the intermediate results stay in the CPU's cache.


class Mixup:
    """Mixes each image with the one half a batch away, and gives soft targets of shape (batch, num_classes).

    Pass it as `batch_transform=`. The global batches are then the same at any world size while local ones are even.
    Its attributes, `mixup_enabled` among them, may be changed between epochs.
    """

    def __init__(
        self,
        mixup_alpha: float = 1.0,
        cutmix_alpha: float = 0.0,
        cutmix_minmax: Sequence[float] | None = None,
        prob: float = 1.0,
        switch_prob: float = 0.5,
        mode: Literal["batch", "pair", "elem"] = "batch",
        correct_lam: bool = True,
        label_smoothing: float = 0.1,
        num_classes: int = 1000,
        multi_label: bool = False,
    ) -> None:
        self.mixup_alpha = mixup_alpha
        self.cutmix_alpha = cutmix_alpha if cutmix_minmax is None else 1.0
        self.cutmix_minmax = cutmix_minmax
        self.mix_prob = prob
        self.switch_prob = switch_prob
        self.mode = mode
        self.correct_lam = correct_lam
        self.label_smoothing = label_smoothing
        self.num_classes = num_classes
        self.multi_label = multi_label
        self.mixup_enabled = True
        self.__feedline_keyed__(0)  # This checks the settings.

    def __call__(self, images: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Mix a copy of one batch outside a loader, drawing from torch's generator."""
        key = int(torch.randint(2**62, (), device="cpu"))
        keys = [word(key, row) for row in range(len(images))]
        return self.__feedline_keyed__(0).mix(images.clone(), labels, key, keys)

    def __feedline_keyed__(self, seed: int) -> "Mixer":
        """Return what a loader runs in place of this object: the same work, drawn from the seed and the step."""
        if self.mode not in _MODES:
            raise ConfigError(f"mode={self.mode!r} is not a Mixup mode; use one of {', '.join(_MODES)}.")
        mixer = Mixer(
            seed=seed,
            mixup_alpha=_number("mixup_alpha", self.mixup_alpha, math.inf),
            cutmix_alpha=_number("cutmix_alpha", self.cutmix_alpha, math.inf),
            sides=None if self.cutmix_minmax is None else _sides(self.cutmix_minmax),
            probability=_number("prob", self.mix_prob, 1) if self.mixup_enabled else 0.0,
            switch_probability=_number("switch_prob", self.switch_prob, 1),
            mode=self.mode,
            corrects=bool(self.correct_lam),
            smoothing=_number("label_smoothing", self.label_smoothing, 1),
            classes=whole_number("num_classes", self.num_classes, 1),
            multi_label=bool(self.multi_label),
        )
        if mixer.probability and not (mixer.mixup_alpha or mixer.cutmix_alpha):
            raise ConfigError(
                "mixup_alpha=0 and cutmix_alpha=0 leave nothing to mix with; make one positive, or pass prob=0."
            )
        return mixer


class Blend(NamedTuple):
    """Says how one sample is mixed with its partner."""

    share: float  # This is the weight of the sample's own label, and also of its own pixels if there is no box.
    top: float = -1  # Unless this is negative, CutMix takes this box from the partner.
    bottom: float = -1
    left: float = -1
    right: float = -1


Blends = NDArray[np.float64]  # Each sample has a row, which holds a `Blend`.


@dataclass(frozen=True)
class Mixer:
    """Mixes batches with a `Mixup`'s settings as they were when an iteration began. A released seed keeps its draws."""

    seed: int
    mixup_alpha: float
    cutmix_alpha: float
    sides: tuple[float, float] | None
    probability: float
    switch_probability: float
    mode: str
    corrects: bool
    smoothing: float
    classes: int
    multi_label: bool

    def __call__(self, batch: Any, step: Step, in_place: bool) -> list[Any]:
        if not (isinstance(batch, tuple | list) and len(batch) > 1 and all(map(torch.is_tensor, batch[:2]))):
            raise ConfigError(
                f"Mixup needs batches of (images, labels) and got a {type(batch).__name__}; reshape them."
            )
        images, labels, *others = batch
        key = derive(self.seed, "mixup", step.epoch, step.begin)
        return [*self.mix(images if in_place else images.clone(), labels, key, step.keys.tolist()), *others]

    def mix(
        self, images: torch.Tensor, labels: torch.Tensor, batch_key: int, keys: Sequence[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Mix `images` in place. Partners are half a batch apart, and an odd last row takes from the first."""
        if self.cutmix_alpha and images.ndim < 3:
            raise ConfigError(f"CutMix needs images and the batch has shape {tuple(images.shape)}; use cutmix_alpha=0.")
        blends = self._draw_all(batch_key, keys, images.shape[-2:])
        count, half = len(images), len(images) // 2
        targets = _dense_targets(labels, count, self.classes, self.smoothing, self.multi_label)
        if count > 1 and (blends != Blend(1.0)).any():
            exact = images if images.is_floating_point() else images.float()
            if native_missing() or not _mix_natively(exact, blends):
                _mix_rows(exact, [Blend(*row) for row in blends.tolist()])
            if exact is not images:
                images.copy_(exact.round_())
            partners = [*range(half, 2 * half), *range(half), *[0] * (count % 2)]
            shares = blends[:, :1].astype(np.float32)
            targets = targets * shares + targets[partners] * (1 - shares)
        return images, torch.from_numpy(targets).to(images.device)

    def _draw_all(self, batch_key: int, keys: Sequence[int], size: Sequence[int]) -> Blends:
        if self.mode == "batch":
            return self._draw_each([batch_key], size).repeat(len(keys), axis=0)
        if self.mode == "pair":
            half = len(keys) // 2
            keys = [*keys[:half], *keys[:half], *keys[2 * half :]]
        return self._draw_each([derive(key, "mixup") for key in keys], size)

    def _draw_each(self, keys: Sequence[int], size: Sequence[int]) -> Blends:
        if native_missing():
            return np.array([self._draw(key, size) for key in keys], np.float64).reshape(-1, len(Blend._fields))
        from feedline import _native

        height, width = size if self.cutmix_alpha else (1, 1)
        blends = np.empty((len(keys), len(Blend._fields)))
        _native.draw_blends(self, np.array(keys, np.uint64), height, width, blends)
        return blends

    def _draw(self, key: int, size: Sequence[int]) -> Blend:
        draws = Draws(key, 0)
        if draws.uniform() >= self.probability:
            return Blend(1.0)
        switches = draws.uniform() < self.switch_probability
        if not (self.cutmix_alpha and (switches or not self.mixup_alpha)):
            return Blend(_symmetric_beta(self.mixup_alpha, draws))
        share = _symmetric_beta(self.cutmix_alpha, draws)
        rows, columns = (self._span(side, share, draws) for side in size)
        if self.corrects or self.sides is not None:
            share = 1 - (rows.stop - rows.start) * (columns.stop - columns.start) / math.prod(size)
        return Blend(share, rows.start, rows.stop, columns.start, columns.stop)

    def _span(self, side: int, share: float, draws: Draws) -> slice:
        if self.sides is not None:
            shortest, longest = (int(side * fraction) for fraction in self.sides)
            length = shortest + draws.below(longest - shortest)
            start = draws.below(side - length + 1)
            return slice(start, start + length)
        length, centre = int(side * math.sqrt(1 - share)), draws.below(side)
        return slice(max(centre - length // 2, 0), min(centre + (length + 1) // 2, side))


def _mix_natively(images: torch.Tensor, blends: Blends) -> bool:
    if not images.is_cpu or images.requires_grad or images.dtype not in _NATIVE_DTYPES or not images.numel():
        return False
    from feedline import _native

    bits = bits_of(images)
    if bits.flags.c_contiguous:
        rows = bits.reshape(len(bits), -1, *(1, 1, *bits.shape[1:])[-2:], 1)
    elif images.is_contiguous(memory_format=torch.channels_last):
        rows = bits.transpose(0, 2, 3, 1)[:, np.newaxis]
    else:
        return False
    _native.mix_rows(rows, str(images.dtype), blends)
    return True


def _mix_rows(images: Any, blends: Sequence[Blend]) -> None:
    # NumPy does the work where it can, because unlike torch it starts no threads of its own.
    if images.is_cpu and images.dtype in (torch.float32, torch.float64) and not images.requires_grad:
        images = images.numpy()
    half = len(images) // 2
    if len(images) % 2:
        _take(images[-1], images[0], blends[-1])
    are_alike = all(blend == blends[0] for blend in blends)
    length = max(1, _CHUNK_BYTES // max(1, images[0].nbytes)) if are_alike else 1
    for start in range(0, half, length):
        stop = min(start + length, half)
        first, second = images[start:stop], images[half + start : half + stop]
        original = first.copy(order="K") if isinstance(first, np.ndarray) else first.clone()
        _take(first, second, blends[start])
        _take(second, original, blends[half + start])


def _take(own: Any, partner: Any, blend: Blend) -> None:
    if blend.top >= 0:
        box = ..., slice(int(blend.top), int(blend.bottom)), slice(int(blend.left), int(blend.right))
        own[box] = partner[box]
    elif blend.share != 1:
        own *= blend.share
        own += partner * (1 - blend.share)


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


def _symmetric_beta(alpha: float, draws: Draws) -> float:
    """Draw x / (x + y) for two gamma draws. It goes through logarithms, since both underflow for a small alpha."""
    return 0.5 + 0.5 * math.tanh((_log_gamma_draw(alpha, draws) - _log_gamma_draw(alpha, draws)) / 2)


def _log_gamma_draw(shape: float, draws: Draws) -> float:
    """Draw by Marsaglia and Tsang's method for shape + 1, and bring that down to `shape` with a uniform draw."""
    scale = shape + 2 / 3
    while True:
        normal = draw_normal(draws)
        cube = (1 + normal / math.sqrt(9 * scale)) ** 3
        if cube > 0 and math.log(1 - draws.uniform()) < normal**2 / 2 + scale * (1 - cube + math.log(cube)):
            return math.log(scale * cube) + math.log(1 - draws.uniform()) / shape


def _number(name: str, value: Any, most: float) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= most or math.isinf(value):
        limit = "or more" if most == math.inf else f"to {most}"
        raise ConfigError(f"{name}={value!r} is out of range; use a number from 0 {limit}.")
    return float(value)


def _sides(minmax: Any) -> tuple[float, float]:
    if not isinstance(minmax, Sequence) or len(minmax) != 2:
        raise ConfigError(f"cutmix_minmax={minmax!r} is not a pair; use two fractions of a side, such as (0.2, 0.8).")
    longest = _number("cutmix_minmax[1]", minmax[1], 1)
    return _number("cutmix_minmax[0]", minmax[0], longest), longest
