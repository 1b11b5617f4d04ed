"""Looks at a loader's set-up and at a few of its samples, for what totals cannot tell: names, formats and sizes."""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from feedline.cli import parts
from feedline.cli.bench.figures import Images
from feedline.cli.check import files
from feedline.cli.check.findings import Findings
from feedline.cli.check.summary import spread
from feedline.image.extension import native_missing
from feedline.image.recognize import name_of
from feedline.loader import Loader
from feedline.runtime.engine import Inline
from feedline.runtime.feed import engine_for
from feedline.sources.cached import Cached
from feedline.sources.encoded import EncodedImageReader
from feedline.sources.images import ImageReader
from feedline.sources.opaque import OpaqueReader
from feedline.sources.protocol import Reader

_SECONDS = 0.5  # for each look at the samples


def inspect(loader: Loader[Any], samples: list[int]) -> dict[str, Any]:
    """Arguments of `Figures`."""
    setup = loader._setup()
    work, leaves = setup.work, setup.work.reader.leaves()
    own = next((leaf for leaf in leaves if isinstance(leaf, OpaqueReader)), None)
    stores = [leaf.store for leaf in leaves if isinstance(leaf, EncodedImageReader)]
    has_own_mixing = work.mixer is not None and not work.is_native
    on_callers_thread = loader.batch_transform if has_own_mixing else setup.batch_transform
    return {
        "workers": 0 if engine_for(work) is Inline else work.workers,
        "is_inline_by_choice": work.is_trivial,
        "is_remote": work.reader.is_remote,
        "is_cached": any(isinstance(layer, Cached) for layer in parts.layers_of(loader.dataset)),
        "native_missing": native_missing(),
        "images": _images(work.reader, samples),
        "index_obstacle": next((store.obstacle for store in stores if store.obstacle), None),
        "obstacle": next((leaf._obstacle for leaf in leaves if isinstance(leaf, ImageReader) and leaf._obstacle), None),
        "python_steps": _python_steps(work.reader, samples),
        "own_dataset": own and type(own.dataset).__name__,
        "dataset_obstacle": own and own.warning,
        "collate_fn": None if work.collate_fn is None else name_of(work.collate_fn),
        "batch_transform": None if on_callers_thread is None else name_of(on_callers_thread),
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
    """The mean time of each step that is not fused, in their order. The reader is of no use afterwards."""
    spent: Counter[str] = Counter()

    def timed(name: str, step: Any, value: Any) -> Any:
        started = time.perf_counter()
        result = step(value)
        spent[name] += time.perf_counter() - started  # type: ignore[assignment]
        return result

    timed_leaves = [leaf for leaf in reader.leaves() if isinstance(leaf, ImageReader) and leaf._obstacle]
    for leaf in timed_leaves:
        rest = tuple(partial(timed, name_of(step), step) for step in leaf._translation.rest)
        leaf._translation = dataclasses.replace(leaf._translation, rest=rest)
        if leaf._target_transform is not None:
            leaf._target_transform = partial(timed, "target_transform", leaf._target_transform)
    count = 0
    for count, (each, index) in enumerate(_for_a_while(reader, samples), 1):
        if each in timed_leaves:
            with contextlib.suppress(Exception):
                each.sample(index, count)
    return {name: seconds / count for name, seconds in spent.items()}


def _for_a_while(reader: Reader, samples: list[int]) -> Iterator[tuple[Reader, int]]:
    deadline = time.monotonic() + _SECONDS
    for sample in samples:
        yield parts.locate(reader, sample)
        if time.monotonic() > deadline:
            break
