"""What the readers of labelled images share: a transform, split into its native prefix and the user's rest."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.errors import warn
from feedline.image.augment.operations import Eraser, bits_of
from feedline.image.augment.rendering import AugmentingRenderer
from feedline.image.decoding import to_image
from feedline.image.extension import native_missing
from feedline.image.rendering import Renderer
from feedline.image.seek_cache import SeekStore
from feedline.image.translate.recognize import Transform, Translation, name_of, recognize
from feedline.sources.pixel_cache import PixelCache
from feedline.sources.protocol import Field, Layout, Reader
from feedline.util.threads import cached_property
from feedline.util.timing import READ, TRANSFORM, spent_on


class ImageReader(Reader):
    """For a dataset of (image, label) with `transform` and `target_transform` attributes."""

    sample_stage = READ
    store: SeekStore | None = None
    layout: Layout | None = None  # This is set if the whole transform runs natively.
    _pixel_table: torch.Tensor | None = None
    exif = False

    def __init__(
        self,
        dataset: Any,
        channels: int,
        dtype: torch.dtype | None,
        translation: Translation | None = None,
        source_size: tuple[int, int] | None = None,
    ) -> None:
        """`translation` stands in for the dataset's transform. `source_size` is (height, width), if all share one."""
        super().__init__(dataset)
        self._channels = channels
        self.translation = translation = translation or recognize(dataset.transform, channels)
        self._target_transform = getattr(dataset, "target_transform", None)
        self._table = self._batch_table = translation.table
        self.obstacle = translation.obstacle
        if self.obstacle is None and self._target_transform is not None:
            self.obstacle = "target_transform is your own code; map the labels in the training loop to run natively"
        if self.obstacle is not None:
            self.warning = f"Part of each sample runs as Python code, which is slower: {self.obstacle}."
        elif self._table is not None:
            if dtype is torch.uint8:
                self._batch_table = torch.arange(256, dtype=dtype, device="cpu").repeat(channels, 1)
            elif dtype is not None and self._table.is_floating_point():
                self._batch_table = self._table.to(dtype)
            else:
                self._batch_table = self._table
            if self._batch_table.is_floating_point() and not translation.erasings:
                self._pixel_table = self._batch_table
            size = translation.size(source_size)
            images = Field(None if size is None else (channels, *size), self._batch_table.dtype)
            self.layout = Layout((images, Field((), torch.int64)))
        self._erasers: dict[torch.dtype, Eraser] = {}  # made here, since the threads must not use torch
        if translation.erasings and self._table is not None and self._batch_table is not None:
            for wanted in self._table.dtype, self._batch_table.dtype:
                self._erasers[wanted] = Eraser(translation.erasings, self._table.dtype, wanted)

    def signature(self) -> Any:
        return self.translation.signature(), id(self._target_transform), self.layout

    def explain(self) -> list[str]:
        known, rest = self.translation.known, [name_of(each) for each in self.translation.rest]
        missing = native_missing()
        lines = [f"{'Through Pillow' if missing else 'Native'}: {', '.join(known)}."] if known else []
        if missing:
            lines.append(f"Why Pillow: {missing}.")
        if self._target_transform is not None:
            rest.append("target_transform")
        if rest:
            lines += [f"Not native: {', '.join(rest)}.", f"Why: {self.obstacle}."]
        return lines

    def begin_epoch(self, epoch: int) -> None:
        if missing := native_missing():
            _warn_of_pillow(missing)

    def wrap_python_steps(self, wrap: Callable[[Transform, str], Transform]) -> None:
        """Replace each step that runs as Python code by `wrap(step, name)`, in their order, so that it can be timed."""
        rest = tuple(wrap(step, name_of(step)) for step in self.translation.rest)
        self.translation = dataclasses.replace(self.translation, rest=rest)
        if self._target_transform is not None:
            self._target_transform = wrap(self._target_transform, "target_transform")

    def cache_key(self) -> Any:
        """Equal while the images that `use_cache` would keep stay the same; None if there is nothing to keep."""
        return None

    def use_cache(self, cache: PixelCache, first_slot: int) -> None:
        """Keep sample i in slot `first_slot + i`."""
        raise NotImplementedError

    @cached_property
    def _renderer(self) -> Renderer:
        return self._renderer_from(0, self._table)

    @cached_property
    def _batch_renderer(self) -> Renderer:
        return self._renderer_from(0, self._batch_table)

    def _renderer_from(self, step: int, table: torch.Tensor | None) -> Renderer:
        """Does the known work that is left once the first `step` steps of the geometry are done."""
        geometry, operations = self.translation.geometry[step:], self.translation.operations
        bits, eraser = (None, None) if table is None else (bits_of(table), self._erasers.get(table.dtype))
        if operations or eraser:
            return AugmentingRenderer(geometry, operations, bits, eraser, self.store, self.exif)
        return Renderer(geometry, bits, self.store, self.exif)

    def _wrap(self, rendered: NDArray[Any]) -> Any:
        """What the known transforms would have returned."""
        if self._table is None:
            return to_image(rendered.transpose(1, 2, 0))
        tensor = torch.from_numpy(rendered.view(f"i{rendered.itemsize}")).view(self._table.dtype)
        kind = self.translation.tensor_type
        return tensor.numpy() if kind is np.ndarray else tensor.as_subclass(kind)

    @spent_on(TRANSFORM)
    def _finish(self, image: Any, label: int) -> tuple[Any, Any]:
        for transform in self.translation.rest:
            image = transform(image)
        return image, label if self._target_transform is None else self._target_transform(label)


def as_bits(column: NDArray[Any]) -> NDArray[Any]:
    return column.view(np.dtype(f"u{column.itemsize}"))


@cache
def _warn_of_pillow(reason: str) -> None:
    if torch.utils.data.get_worker_info() is None:
        warn(
            f"Feedline's native extension is not in use ({reason}), so images go through Pillow: the same pixels, "
            "several times slower. Install Feedline where a C++17 compiler is at hand to get it."
        )
