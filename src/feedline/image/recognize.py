"""Translates the longest known prefix of a user's transform into a recipe."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms._presets import ImageClassification

from feedline.errors import ConfigError
from feedline.image import recipe
from feedline.image.geometry import fixed_size
from feedline.image.reference import to_image
from feedline.image.torchvision_steps import Unsupported, geometry_step

Transform = Callable[[Any], Any]

_CONTAINERS = (v1.Compose, v2.Compose, torch.nn.Sequential)
# Each result of these depends on one pixel value and its channel alone.
_POINTWISE = (
    *(v1.ToTensor, v1.PILToTensor, v1.ConvertImageDtype, v1.Normalize),
    *(v2.ToTensor, v2.PILToTensor, v2.ConvertImageDtype, v2.Normalize, v2.ToImage, v2.ToDtype, v2.ToPureTensor),
)
_NORMALIZE = (v1.Normalize, v2.Normalize)


@dataclass(frozen=True, eq=False)
class Translation:
    geometry: recipe.Geometry
    table: torch.Tensor | None  # (channels, 256): what each pixel value becomes. None: the result is still a PIL image
    tensor_type: type[torch.Tensor]
    known: tuple[str, ...]
    rest: tuple[Transform, ...]
    obstacle: str | None  # why `rest` starts where it does, and the remedy

    def signature(self) -> tuple[Any, ...]:
        """Equal for two translations that give the same results."""
        table = None if self.table is None else (self.table.dtype, self.table.tolist())
        return self.geometry, table, self.tensor_type, [id(transform) for transform in self.rest]


def recognize(transform: Transform | None, channels: int = 3, *, tensors: bool = False) -> Translation:
    """Translate `transform`, as applied to PIL images with this many channels, or to uint8 CHW `tensors`."""
    transforms = flatten(transform)
    prefix = _Prefix(channels, tensors)
    count, obstacle = 0, None
    for each in transforms:
        try:
            prefix.add(each)
        except Unsupported as reason:
            obstacle = f"{name_of(each)} {reason}"
            break
        count += 1
    probe = prefix.probe
    is_tensor = isinstance(probe, torch.Tensor)
    return Translation(
        geometry=tuple(prefix.steps),
        table=probe.as_subclass(torch.Tensor).reshape(channels, 256).contiguous() if is_tensor else None,
        tensor_type=type(probe) if is_tensor else torch.Tensor,
        known=tuple(name_of(each) for each in transforms[:count]),
        rest=tuple(transforms[count:]),
        obstacle=obstacle,
    )


def flatten(transform: Transform | None) -> list[Any]:
    """The steps of `transform`, in order, out of any Compose."""
    return [] if transform is None else list(_flatten(transform))


def check_callable(**transforms: Any) -> None:
    for name, function in transforms.items():
        if function is not None and not callable(function):
            raise ConfigError(f"{name}={function!r} is not callable; put several transforms in a Compose.")


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


class _Prefix:
    """The known transforms so far.

    Pointwise ones are not imitated: they are run on `probe`, a ramp of all 256 values, which so becomes an exact table.
    """

    def __init__(self, channels: int, tensors: bool) -> None:
        self.steps: list[recipe.Step] = []
        self._ramp = np.repeat(np.arange(256, dtype=np.uint8), channels).reshape(1, 256, channels)
        self.probe: Any = torch.tensor(self._ramp, device="cpu").permute(2, 0, 1) if tensors else to_image(self._ramp)

    def add(self, transform: Any) -> None:
        if is_altered(transform):
            raise Unsupported("has a hook or a replaced method; remove it to run natively")
        if type(transform) in _POINTWISE:
            self.probe = self._run(transform)
        elif type(transform) is ImageClassification:
            self._add_preset(transform)
        else:
            random_steps = sum(hasattr(step, "stream") for step in self.steps)
            step = geometry_step(transform, self._ramp.shape[2], stream=random_steps)
            if not isinstance(self.probe, Image.Image):
                self._check_on_tensor(transform, step)
            self.steps.append(step)

    def _run(self, transform: Any) -> Any:
        try:
            if type(transform) in _NORMALIZE and any(_varies_by_pixel(v) for v in (transform.mean, transform.std)):
                raise ValueError("its mean or std varies by pixel")
            result = transform(self.probe)
            if isinstance(result, torch.Tensor) and result.shape != (self._ramp.shape[2], 1, 256):
                raise ValueError("it changes the image's shape")
        except Exception as error:
            raise Unsupported(f"cannot be applied here ({error}); check its place and arguments") from None
        return result

    def _add_preset(self, preset: Any) -> None:
        if not isinstance(self.probe, Image.Image):
            raise Unsupported("is given a tensor; put it first to run natively")
        before = self.steps.copy(), self.probe
        try:
            self.add(v1.Resize(preset.resize_size, preset.interpolation))
            self.add(v1.CenterCrop(preset.crop_size))
            for pointwise in v1.PILToTensor(), v1.ConvertImageDtype(torch.float), v1.Normalize(preset.mean, preset.std):
                self.add(pointwise)
        except Unsupported:
            self.steps, self.probe = before
            raise

    def _check_on_tensor(self, transform: Any, step: recipe.Step) -> None:
        """The recipe applies all geometry before the table, which is right only where the two commute."""
        ramp = torch.from_numpy(self._ramp).permute(2, 0, 1)
        plain = self.probe.dtype == torch.uint8 and torch.equal(self.probe, ramp)
        if hasattr(step, "filter"):
            if not (plain and isinstance(transform, v2.Transform) and transform.antialias is True):
                raise Unsupported("resizes a tensor; put it before the conversion to a tensor to run natively")
        elif not plain and (fill := self._fill_of(step)) is not None and (any(fill) or self.probe[:, 0, 0].any()):
            raise Unsupported("may pad a converted tensor; put it before the conversion to a tensor to run natively")

    def _fill_of(self, step: recipe.Step) -> tuple[int, int, int] | None:
        """The constant that `step` may pad with."""
        if isinstance(step, recipe.CenterCrop):
            height, width = fixed_size(tuple(self.steps)) or (0, 0)
            return (0, 0, 0) if step.height > height or step.width > width else None
        if isinstance(step, recipe.RandomCrop) and step.mode == "constant":
            return step.fill if any(step.padding) or step.pad_if_needed else None
        return None


def _flatten(transform: Any) -> Iterator[Any]:
    if type(transform) in _CONTAINERS and not is_altered(transform):
        for part in transform if isinstance(transform, torch.nn.Sequential) else transform.transforms:
            yield from _flatten(part)
    else:
        yield transform


def is_altered(transform: Any) -> bool:
    attributes = getattr(transform, "__dict__", {})
    if attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"):
        return True
    return any(name in attributes for name in ("forward", "transform", "get_params", "make_params")) and (
        type(transform).__module__.startswith(("torchvision.", "torch."))
    )


def _varies_by_pixel(values: Any) -> bool:
    return any(size != 1 for size in torch.as_tensor(values).shape[1:])
