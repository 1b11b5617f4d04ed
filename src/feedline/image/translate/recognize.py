"""Translates the longest known prefix of a user's transform. The rest runs as the user's own code."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline.errors import ConfigError
from feedline.image import recipe
from feedline.image.augment.erasing import Erasing
from feedline.image.augment.operations import Geometric, Operation, RandomChoice, appended, size_after
from feedline.image.decoding import to_image
from feedline.image.recipe import Size, fixed_size
from feedline.image.translate import from_timm, from_torchvision, settings
from feedline.image.translate.settings import Unsupported

Transform = Callable[[Any], Any]

_CONTAINERS = (v1.Compose, v2.Compose, torch.nn.Sequential)
_NORMALIZE = (v1.Normalize, v2.Normalize)


@dataclass(frozen=True, eq=False)
class Translation:
    """Holds the known work, in the order in which it is done, and then the rest of the transform."""

    geometry: recipe.Geometry
    operations: tuple[Operation, ...]
    # The table has shape (channels, 256), and says what each pixel value becomes. Without it the result is a PIL image.
    table: torch.Tensor | None
    erasings: tuple[Erasing, ...]
    tensor_type: type[Any]  # This is a class of tensor, or NumPy's array.
    known: tuple[str, ...]  # These are the names of the translated transforms.
    rest: tuple[Transform, ...]
    obstacle: str | None  # This says why `rest` starts where it does, and gives the remedy.

    def signature(self) -> tuple[Any, ...]:
        """Return a value that is equal for two translations that give the same results."""
        table = None if self.table is None else (self.table.dtype, self.table.tolist())
        rest = [id(transform) for transform in self.rest]
        return self.geometry, self.operations, table, self.erasings, self.tensor_type, rest

    def size(self, source: Size) -> Size:
        """Return the size of every result, given the size of every image."""
        return size_after(self.operations, fixed_size(self.geometry, source))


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
    probe, operations = prefix.probe, prefix.operations
    geometry: recipe.Geometry = ()
    if operations and isinstance(first := operations[0], Geometric):
        geometry, operations = first.geometry, operations[1:]
    is_tensor = not isinstance(probe, Image.Image)
    return Translation(
        geometry=geometry,
        operations=operations,
        table=_table(probe) if is_tensor else None,
        erasings=prefix.erasings,
        tensor_type=type(probe) if is_tensor else torch.Tensor,
        known=tuple(name_of(each) for each in transforms[:count]),
        rest=tuple(transforms[count:]),
        obstacle=obstacle,
    )


def flatten(transform: Transform | None) -> list[Any]:
    """Return the steps of `transform` in order, with every Compose unpacked."""
    return [] if transform is None else list(_flatten(transform))


def check_callable(**transforms: Any) -> None:
    for name, function in transforms.items():
        if function is not None and not callable(function):
            if "://" in str(function):  # The URL is not quoted, since it may hold a credential.
                raise ConfigError(f"{name} is a URL, which is not callable; put several URLs in one list.")
            raise ConfigError(f"{name}={function!r} is not callable; put several transforms in a Compose.")


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


class _Prefix:
    """Collects the known transforms, one at a time.

    Pointwise transforms are not imitated. They are run on `probe`, which starts as a ramp of all 256 pixel values and
    so ends as an exact lookup table.
    """

    def __init__(self, channels: int, tensors: bool) -> None:
        self.operations: tuple[Operation, ...] = ()
        self.erasings: tuple[Erasing, ...] = ()
        self._channels, self._streams = channels, 0
        self._ramp = np.repeat(np.arange(256, dtype=np.uint8), channels).reshape(1, 256, channels)
        self.probe: Any = torch.tensor(self._ramp, device="cpu").permute(2, 0, 1) if tensors else to_image(self._ramp)

    def add(self, transform: Any) -> None:
        """Add all of `transform`, or raise `Unsupported` and add none of it."""
        before = vars(self).copy()
        try:
            self._add(transform)
        except (Unsupported, AttributeError, LookupError, TypeError, ValueError) as error:
            vars(self).update(before)
            if isinstance(error, Unsupported):
                raise
            raise Unsupported(
                f"is not set up as Feedline knows it ({error!r}); make a new one to run natively"
            ) from None

    def _add(self, transform: Any) -> None:
        if self._does_nothing(transform):
            return
        if isinstance(self.probe, np.ndarray):
            raise Unsupported("is given a NumPy array; put it before ToNumpy to run natively")
        if _is_pointwise(transform):
            self._add_pointwise(transform)
            return
        if from_torchvision.is_preset(transform):
            self._add_preset(transform)
            return
        step = self._step(transform)
        if isinstance(step, Erasing):
            self._add_erasing(step)
            return
        if not isinstance(self.probe, Image.Image):
            self._check_on_tensor(transform, step)
        self.operations = appended(self.operations, step)

    def _does_nothing(self, transform: Any) -> bool:
        kinds = (torch.nn.Identity, v2.Identity, *[v2.RGB] * (self._channels == 3))
        return type(transform) in kinds and not from_torchvision.is_altered(transform)

    def _step(self, transform: Any) -> recipe.GeometryStep | Operation | Erasing:
        if from_torchvision.is_altered(transform):
            raise Unsupported("has a hook or a replaced method; remove it to run natively")
        stream = self._streams
        self._streams += 1
        if type(transform) in (v1.RandomApply, v2.RandomApply):
            return from_torchvision.sometimes(self._branch(transform.transforms), transform.p, stream)
        if type(transform) in (v1.RandomChoice, v2.RandomChoice):
            options = tuple(self._branch([each]) for each in transform.transforms)
            weights = [1] * len(options) if transform.p is None else transform.p
            return RandomChoice(options, settings.weights("p", weights, len(options)), stream)
        if name := from_timm.class_name(transform):
            step = from_timm.translate(name, transform, self._channels, stream)
        else:
            step = from_torchvision.translate(transform, self._channels, stream)
        self._streams = stream + hasattr(step, "stream")  # Only a random step uses up a stream.
        return step

    def _branch(self, transforms: Iterable[Any]) -> tuple[Operation, ...]:
        operations: tuple[Operation, ...] = ()
        for transform in (each for outer in transforms for each in _flatten(outer) if not self._does_nothing(each)):
            try:
                step = None if _is_pointwise(transform) else self._step(transform)
                if step is None or isinstance(step, Erasing):
                    raise Unsupported("works on tensors; move it out to run natively")
            except Unsupported as reason:
                raise Unsupported(f"holds {name_of(transform)}, which {reason}") from None
            operations = appended(operations, step)
        return operations

    def _add_pointwise(self, transform: Any) -> None:
        erasings = []
        for erasing in self.erasings:
            if not isinstance(erasing.fill, str):
                row = (
                    torch.tensor(erasing.fill, dtype=self.probe.dtype, device="cpu").reshape(-1, 1, 1).repeat(1, 1, 256)
                )
                colour = self._run(transform, row.as_subclass(type(self.probe)))[:, 0, 0].tolist()
                erasing = replace(erasing, fill=tuple(colour))
            elif type(transform) not in (v2.ToPureTensor, v2.ToImage):
                raise Unsupported("changes the noise of RandomErasing; put it before the erasing to run natively")
            erasings.append(erasing)
        self.probe, self.erasings = self._run(transform, self.probe), tuple(erasings)

    def _run(self, transform: Any, probe: Any) -> Any:
        try:
            if type(transform) in _NORMALIZE and any(_varies_by_pixel(v) for v in (transform.mean, transform.std)):
                raise ValueError("its mean or std varies by pixel")
            result = transform(probe)
            if not isinstance(result, Image.Image) and result.shape != (self._channels, 1, 256):
                raise ValueError("it changes the image's shape")
        except Exception as error:
            raise Unsupported(f"cannot be applied here ({error}); check its place and arguments") from None
        return result

    def _add_erasing(self, erasing: Erasing) -> None:
        if isinstance(self.probe, Image.Image):
            raise Unsupported("is given a PIL image; put it after the conversion to a tensor to run natively")
        if not isinstance(erasing.fill, str):
            colour = torch.tensor(erasing.fill, device="cpu").to(self.probe.dtype)
            erasing = replace(erasing, fill=tuple(colour.tolist()))
        elif self.probe.dtype not in (torch.float32, torch.float64):
            raise Unsupported(f"puts noise into {self.probe.dtype}; erase float32, and give the loader dtype=")
        self.erasings += (erasing,)

    def _add_preset(self, preset: Any) -> None:
        if not isinstance(self.probe, Image.Image):
            raise Unsupported("is given a tensor; put it first to run natively")
        for transform in from_torchvision.preset_steps(preset):
            self._add(transform)

    def _check_on_tensor(self, transform: Any, step: recipe.GeometryStep | Operation) -> None:
        """Refuse a step on a tensor unless it gives the same result before the table and the erasing, where it runs."""
        if not isinstance(step, recipe.GeometryStep) or from_timm.class_name(transform):
            raise Unsupported("is given a tensor; put it before the conversion to a tensor to run natively")
        if self.erasings:
            raise Unsupported("comes after RandomErasing; put it before to run natively")
        ramp = torch.from_numpy(self._ramp).permute(2, 0, 1)
        plain = self.probe.dtype == torch.uint8 and torch.equal(self.probe, ramp)
        if hasattr(step, "filter"):
            if not (plain and isinstance(transform, v2.Transform) and transform.antialias is True):
                raise Unsupported("resizes a tensor; put it before the conversion to a tensor to run natively")
        elif not plain and (fill := self._fill_of(step)) is not None and (any(fill) or self.probe[:, 0, 0].any()):
            raise Unsupported("may pad a converted tensor; put it before the conversion to a tensor to run natively")

    def _fill_of(self, step: recipe.GeometryStep) -> recipe.Colour | None:
        """Return the constant that `step` may pad with, if there is one."""
        if isinstance(step, recipe.CenterCrop):
            height, width = size_after(self.operations, None) or (0, 0)
            return step.fill if step.height > height or step.width > width else None
        if isinstance(step, recipe.RandomCrop) and step.mode == "constant":
            return step.fill if any(step.padding) or step.pad_if_needed else None
        return None


def _table(probe: Any) -> torch.Tensor:
    tensor = torch.from_numpy(probe) if isinstance(probe, np.ndarray) else probe.as_subclass(torch.Tensor)
    return tensor.reshape(-1, 256).contiguous()


def _is_pointwise(transform: Any) -> bool:
    is_known = type(transform) in from_torchvision.POINTWISE or from_timm.class_name(transform) in from_timm.POINTWISE
    return is_known and not from_torchvision.is_altered(transform)


def _flatten(transform: Any) -> Iterator[Any]:
    if type(transform) in _CONTAINERS and not from_torchvision.is_altered(transform):
        for part in transform if isinstance(transform, torch.nn.Sequential) else transform.transforms:
            yield from _flatten(part)
    else:
        yield transform


def _varies_by_pixel(values: Any) -> bool:
    return any(size != 1 for size in torch.as_tensor(values).shape[1:])
