"""The base classes of all readers of images: `ImageReader`, and `EncodedImageReader` for those that decode files."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from feedline.errors import warn
from feedline.image.augment.erasing import Eraser, bits_of
from feedline.image.augment.rendering import renderer_for
from feedline.image.decoding import File, Files, Pixels, open_rgb, read_info, to_image
from feedline.image.extension import native_missing
from feedline.image.recipe import Geometry
from feedline.image.rendering import Indices, Renderer, blaming
from feedline.image.seek_cache import SeekStore
from feedline.image.translate.recognize import Transform, Translation, name_of, recognize
from feedline.sources.pixel_cache import PixelCache
from feedline.sources.protocol import Field, Filler, Layout, Reader, Run
from feedline.storage.local_prefetch import file_version
from feedline.util.threads import cached_property
from feedline.util.timing import READ, TRANSFORM, spent_on

IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")

_SMALL_FILE_BYTES = 16_000  # Below this size, Pillow takes about as long to open a file as to decode it.
_FEWEST_SAMPLES_FOR_PROCESSES = 2000  # A smaller dataset does not repay the start of worker processes.


class ImageReader(Reader):
    """Reads a dataset of (image, label), and splits its transform into a native beginning and a rest in Python.

    The dataset has a `transform` attribute, and may have a `target_transform`.
    """

    sample_stage = READ
    store: SeekStore | None = None
    layout: Layout | None = None  # This is set if the whole transform runs natively.
    exif = False
    _pixel_table: torch.Tensor | None = None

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
        # The erasers are made here, because the threads must not use torch.
        self._erasers: dict[torch.dtype, Eraser] = {}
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

    @cached_property
    def _renderer(self) -> Renderer:
        return self._renderer_from(0, self._table)

    @cached_property
    def _batch_renderer(self) -> Renderer:
        return self._renderer_from(0, self._batch_table)

    def _renderer_from(self, step: int, table: torch.Tensor | None) -> Renderer:
        """Make a renderer for the native work that is left once the first `step` steps of the geometry are done."""
        geometry, operations = self.translation.geometry[step:], self.translation.operations
        bits, eraser = (None, None) if table is None else (bits_of(table), self._erasers.get(table.dtype))
        return renderer_for(geometry, operations, bits, eraser, self.store, self.exif)

    def _as_result(self, rendered: NDArray[Any]) -> Any:
        """Turn rendered pixels into the image, tensor or array that the known transforms would have returned."""
        if self._table is None:
            return to_image(rendered.transpose(1, 2, 0))
        tensor = torch.from_numpy(rendered.view(f"i{rendered.itemsize}")).view(self._table.dtype)
        kind = self.translation.tensor_type
        return tensor.numpy() if kind is np.ndarray else tensor.as_subclass(kind)

    @spent_on(TRANSFORM)
    def _run_python_steps(self, image: Any, label: int) -> tuple[Any, Any]:
        for transform in self.translation.rest:
            image = transform(image)
        return image, label if self._target_transform is None else self._target_transform(label)


class _CachedPath(NamedTuple):
    """A pixel cache, with the renderers for the work before it and after it."""

    cache: PixelCache
    first_slot: int
    before: Renderer
    after: Renderer
    batch_after: Renderer


class EncodedImageReader(ImageReader):
    """Decodes image files, wherever they lie, with the help of the seek index and the pixel cache."""

    store: SeekStore
    _cached: _CachedPath | None = None

    def file(self, index: int) -> File:
        raise NotImplementedError

    def file_name(self, index: int) -> object:
        """Return something that prints as the file's name."""
        raise NotImplementedError

    def _local_path(self, index: int) -> str | None:
        """Return the shard that holds the image, unless it is remote."""
        raise NotImplementedError

    def _contents(self) -> Any:
        """Return a value that is equal for as long as every index has the same image."""
        raise NotImplementedError

    def _usual_bytes_unless_jpeg(self) -> int | None:
        """Return the size of a typical file, or None if most files are named as JPEGs."""
        raise NotImplementedError

    def _fill(self, run: Run) -> None:
        raise NotImplementedError

    def filler(self) -> Filler | None:
        if self.layout is None:
            return None
        return Filler(
            self.layout,
            self._fill,
            self._shape_of,
            is_constant=True,
            is_gil_bound=self._is_gil_bound,
            pixel_table=self._pixel_table,
        )

    def _is_gil_bound(self) -> bool:
        if self._cached or len(self.dataset) < _FEWEST_SAMPLES_FOR_PROCESSES:
            return False
        size = self._usual_bytes_unless_jpeg()
        return size is not None and size < _SMALL_FILE_BYTES

    def _shape_of(self, index: int, key: int) -> tuple[int, ...]:
        rendered = self._through_cache(index, key, None)
        return (self._batch_renderer.file(self.file(index), key) if rendered is None else rendered).shape

    def cache_key(self) -> Any:
        """Return a value that is equal while the images to keep stay the same, or None if there is nothing to keep."""
        return (self._contents(), self.exif, self._fixed_geometry()) if self.translation.known else None

    def use_cache(self, cache: PixelCache, first_slot: int) -> None:
        """Keep sample i in slot `first_slot + i`."""
        fixed = self._fixed_geometry()
        after = (self._renderer_from(len(fixed), table) for table in (self._table, self._batch_table))
        self._cached = _CachedPath(cache, first_slot, Renderer(fixed, None, self.store, self.exif), *after)

    def bypass_cache(self) -> None:
        """Read every image from its file, and keep none."""
        self._cached = None

    def explain(self) -> list[str]:
        kept = [f"Cached: {self._cached.cache.describe()}."] if self._cached else []
        return [*super().explain(), f"Seek index: {self.store.describe()}.", *kept]

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        self.store.begin_epoch()
        self._shard_versions.clear()

    def end_epoch(self) -> None:
        self.store.end_epoch()
        self._shard_versions.clear()

    def _image(self, index: int, key: int, file: File) -> Any:
        """Return the image as it is after the known transforms."""
        if not self.translation.known:
            with blaming(file):
                return open_rgb(file, self.exif)
        rendered = self._through_cache(index, key, file)
        image = self._as_result(self._renderer.file(file, key) if rendered is None else rendered)
        if isinstance(image, Image.Image):
            with contextlib.suppress(OSError):  # A cached image is still usable when its file is gone.
                image.info = read_info(file, self.exif)  # The user's code may look for EXIF or a colour profile.
        return image

    def _fill_images(self, run: Run, find: Callable[[Indices], tuple[Files, Indices]]) -> None:
        """Render a run's images. `find(indices)` returns some files, and each sample's number among them."""
        if self._cached:
            run = self._fill_from_cache(self._cached, run)
        self._render_images(run, find)

    def _render_images(self, run: Run, find: Callable[[Indices], tuple[Files, Indices]]) -> None:
        indices, done = run.indices, np.zeros(len(run.rows), np.uint8)
        if len(indices):
            files, numbers = find(indices)
            # This must not refer to `run`, because that cycle would keep the batch's memory from being used again.
            run.current.name = lambda: self.name(int(indices[done.argmin()]))
            self._batch_renderer.files(files, numbers, run.keys, as_bits(run.columns[0]), run.rows, done)

    def _uncached(self, indices: Indices) -> list[int]:
        """Return the samples whose files must be read."""
        cached = self._cached
        return [each for each in indices.tolist() if not cached or cached.cache.get(cached.first_slot + each) is None]

    def _fixed_geometry(self) -> Geometry:
        """Return the steps before the first random one. Only a random step has a `stream` of draws."""
        return tuple(itertools.takewhile(lambda step: not hasattr(step, "stream"), self.translation.geometry))

    def _through_cache(self, index: int, key: int, file: File | None) -> NDArray[Any] | None:
        if self._cached is None or (pixels := self._pixels(self._cached, index, file)) is None:
            return None
        with blaming(self.file_name(index)):
            return self._cached.after.array(pixels, key)

    def _fill_from_cache(self, cached: _CachedPath, run: Run) -> Run:
        """Fill the rows whose images are cached or fit in the cache, and return a run of the others."""
        out, left, first = as_bits(run.columns[0]), [], np.zeros(1, np.int64)
        for number, index in enumerate(run.indices.tolist()):
            run.current.name = functools.partial(self.name, index)
            if (pixels := self._pixels(cached, index, None)) is None:
                left.append(number)
                continue
            only = slice(number, number + 1)
            try:
                cached.batch_after.arrays(pixels[np.newaxis], first, run.keys[only], out, run.rows[only])
            except ValueError:
                with blaming(self.file_name(index)):
                    raise
        return run._replace(rows=run.rows[left], indices=run.indices[left], keys=run.keys[left])

    def _pixels(self, cached: _CachedPath, index: int, file: File | None) -> Pixels | None:
        """Return a sample's cached pixels. They are decoded and added first if there is still room."""
        version = self._file_version(index)  # This comes before the read, so that a change during it shows next time.
        pixels = cached.cache.get(cached.first_slot + index, version)
        if pixels is None and not cached.cache.is_full:
            pixels = cached.before.file(self.file(index) if file is None else file, 0).transpose(1, 2, 0)
            cached.cache.put(cached.first_slot + index, version, pixels)
        return pixels

    def _file_version(self, index: int) -> int | None:
        """Return a number that changes when the image's file is rewritten, or None if the file is remote or gone."""
        if (path := self._local_path(index)) is None:
            return None
        # A shard holds many images, and one look in an epoch is enough for them all.
        versions = self._shard_versions
        if path not in versions:
            versions[path] = file_version(path)
        return versions[path]

    @cached_property
    def _shard_versions(self) -> dict[str, int | None]:
        return {}


def as_bits(column: NDArray[Any]) -> NDArray[Any]:
    """View a column as unsigned integers, since the renderers copy the bits of table entries."""
    return column.view(np.dtype(f"u{column.itemsize}"))


@functools.cache
def _warn_of_pillow(reason: str) -> None:
    if torch.utils.data.get_worker_info() is None:
        warn(
            f"Feedline's native extension is not in use ({reason}), so images go through Pillow: the same pixels, "
            "several times slower. Install Feedline where a C++17 compiler is at hand to get it."
        )
