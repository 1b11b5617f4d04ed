"""Looks at a loader's set-up and at a few of its samples, for what totals cannot tell: names, formats and sizes."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from feedline.cli import parts
from feedline.cli.bench.figures import Images
from feedline.cli.check import files
from feedline.cli.check.findings import Findings
from feedline.cli.check.summary import spread
from feedline.image.extension import native_missing
from feedline.image.translate.recognize import name_of
from feedline.loading.loader import Loader
from feedline.runtime.engine import Inline
from feedline.runtime.feed import engine_for
from feedline.sources.adapters import OpaqueReader
from feedline.sources.cached import Cached
from feedline.sources.combining import leaves_of, locate
from feedline.sources.images import EncodedImageReader, ImageReader
from feedline.sources.protocol import Reader

_SECONDS = 0.5  # for each look at the samples


class Timed:
    """The user's function, with a note of how long its calls take."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self._function, self.__name__ = function, name or name_of(function)
        self._calls: list[float] = []

    def __call__(self, *arguments: Any) -> Any:
        started = time.perf_counter()
        result = self._function(*arguments)
        self._calls.append(time.perf_counter() - started)
        return result

    def seconds_a_call(self) -> float:
        """Without the first, which may import or compile."""
        return statistics.fmean(self._calls[1:] or self._calls or [0])


def inspect(loader: Loader[Any], samples: list[int]) -> dict[str, Any]:
    """Arguments of `Figures`."""
    work = loader._setup().work
    leaves, images = leaves_of(work.reader), _images(work.reader, samples)
    work.reader.end_epoch()  # tries to keep the seek points of those
    own = next((leaf for leaf in leaves if isinstance(leaf, OpaqueReader)), None)
    stores = [leaf.store for leaf in leaves if isinstance(leaf, EncodedImageReader)]
    late = loader.batch_transform if isinstance(loader.batch_transform, Timed) else None
    return {
        "workers": 0 if engine_for(work) is Inline else work.workers,
        "is_inline_by_choice": work.is_trivial,
        "is_remote": work.range_finder is not None,
        "is_cached": any(isinstance(layer, Cached) for layer in parts.layers_of(loader.dataset)),
        "native_missing": native_missing(),
        "images": images,
        "index_obstacle": next((store.obstacle for store in stores if store.obstacle), None),
        "obstacle": next((leaf.obstacle for leaf in leaves if isinstance(leaf, ImageReader) and leaf.obstacle), None),
        "python_steps": _python_steps(work.reader, samples),
        "own_dataset": own and type(own.dataset).__name__,
        "dataset_obstacle": own and own.warning,
        "collate_fn": None if work.collate_fn is None else name_of(work.collate_fn),
        "batch_transform": late and late.__name__,
        "batch_transform_seconds": late.seconds_a_call() if late else 0.0,
    }


def _images(reader: Reader, samples: list[int]) -> Images | None:
    findings = Findings()
    for leaf, index in _for_a_while(reader, samples):
        with contextlib.suppress(Exception):  # a bad sample is reported elsewhere
            files.note_file(leaf, index, findings)
    if not (total := findings.formats.total()):
        return None
    slow = {name: count / total for name, count in findings.slow_formats.most_common()}
    return Images(slow, spread(findings.widths)["median"], spread(findings.heights)["median"])


def _python_steps(reader: Reader, samples: list[int]) -> dict[str, float]:
    """The usual time of each step that is not fused, in their order. The reader is of no use afterwards."""
    steps: list[Timed] = []
    leaves = [leaf for leaf in leaves_of(reader) if isinstance(leaf, ImageReader) and leaf.obstacle]

    def timed(step: Callable[..., Any], name: str) -> Timed:
        steps.append(Timed(step, name))
        return steps[-1]

    for leaf in leaves:
        leaf.wrap_python_steps(timed)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker
    for key, (each, index) in enumerate(_for_a_while(reader, samples)):
        if each in leaves:
            with contextlib.suppress(Exception):
                each.sample(index, key)
    torch.set_num_threads(threads)
    spent: dict[str, float] = {}
    for step in steps:
        spent[step.__name__] = spent.get(step.__name__, 0) + step.seconds_a_call()
    return spent


def _for_a_while(reader: Reader, samples: list[int]) -> Iterator[tuple[Reader, int]]:
    deadline = time.monotonic() + _SECONDS
    for sample in samples:
        yield locate(reader, sample)
        if time.monotonic() > deadline:
            break
