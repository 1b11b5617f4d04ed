"""The figures that `feedline bench` gathers, and what they say about what limits a loader and what to change."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.cli.check_findings import UNFUSED_START
from feedline.cli.output import counted

STAGES = ("read", "decode", "transform", "dataset", "collate")

_WORTH_NAMING = 0.25  # A stage that takes this share of the workers' time is mentioned.
_SLOW_STORAGE = 0.4
_LEAST_READ_SECONDS = 0.1  # Below this, one hiccup would pass for slow storage.
_MOST = 0.5  # This is a share of the time on the clock.
_LARGE_PIXELS = 1_000_000


@dataclass(frozen=True)
class EpochFigures:
    """These sum up some timed runs of `Loader`."""

    rates: list[float]  # Each run delivered this many samples a second.
    seconds: float  # All the runs together took this long on the clock.
    spent: dict[str, float]  # The workers together spent this many seconds in each stage.

    def share(self, stage: str) -> float:
        return self.spent[stage] / (sum(self.spent.values()) or 1)


@dataclass(frozen=True)
class DropInFigures:
    """These sum up the timed runs of `feedline.DataLoader`."""

    workers: int
    first_rates: list[float]
    later_rates: list[float]
    stats: dict[str, Any]


@dataclass(frozen=True)
class ImageFigures:
    """These describe a few of the image files."""

    slow_formats: dict[str, float] = field(default_factory=dict)  # Pillow decodes these shares of the files.
    width: int = 0  # The width and the height are medians.
    height: int = 0


@dataclass(frozen=True)
class Figures:
    as_stored: EpochFigures  # This is the very first reading, before the system has cached the files.
    first: EpochFigures
    later: EpochFigures
    stock: dict[int, list[float]] = field(default_factory=dict)  # Each count of workers has its runs' rates.
    drop_in: DropInFigures | None = None
    # These describe the set-up.
    source: str = "the dataset"
    recipe: str = ""
    samples: int = 0
    samples_timed: int = 0
    bad_samples: int = 0
    batch_size: int = 64
    workers: int = 1  # This is 0 if the caller's thread does the work.
    cores: int = 1
    is_inline_by_choice: bool = False  # Feedline uses no workers if a batch is quicker made than handed over.
    is_remote: bool = False
    is_cached: bool = False
    native_missing: str | None = None
    images: ImageFigures | None = None
    index_obstacle: str | None = None
    index_hit_rate: float | None = None
    # These describe the user's own code.
    python_steps: dict[str, float] = field(default_factory=dict)  # Each unfused step has its seconds a sample.
    obstacle: str | None = None  # This says why the first of them is not fused, and what to do.
    own_dataset: str | None = None
    dataset_obstacle: str | None = None
    collate_fn: str | None = None
    batch_transform: str | None = None
    batch_transform_seconds: float = 0.0  # These seconds a batch are counted in the transform stage too.


class Limit(NamedTuple):
    kind: str
    cause: str
    remedy: str


def diagnose(figures: Figures) -> list[Limit]:
    """Return the limits, the most important first."""
    later = figures.later
    largest = max(STAGES, key=later.share)
    limits = [_callers_thread(figures) or _EXPLAINERS[largest](figures)]
    # Later runs find the files in the system's cache, which a large dataset would not fit into.
    stored = figures.as_stored
    is_slow = stored.share("read") >= _SLOW_STORAGE and stored.spent["read"] >= _LEAST_READ_SECONDS
    if is_slow and (figures.images or figures.is_remote):
        limits.insert(0, _storage(figures))
    is_worth_naming = {
        "decode": later.share("decode") >= _WORTH_NAMING,
        "dataset": later.share("dataset") >= _WORTH_NAMING,
        # Even when they are quick, these cost the threads, and a copy of each sample.
        "transform": bool(figures.python_steps),
        "collate": figures.collate_fn is not None,
    }
    limits += [
        _EXPLAINERS[stage](figures) for stage in sorted(STAGES, key=later.share)[::-1] if is_worth_naming.get(stage)
    ]
    return list(dict.fromkeys([*limits, *_settings(figures)]))


def _callers_thread(figures: Figures) -> Limit | None:
    later = figures.later
    late = figures.batch_transform_seconds * statistics.median(later.rates) / figures.batch_size
    if late >= _MOST:
        return Limit(
            "batch_transform",
            f"batch_transform {figures.batch_transform} takes {1000 * figures.batch_transform_seconds:,.1f} ms a "
            f"batch on the training loop's own thread, which is {min(late, 1):.0%} of the time.",
            "Do that work in the loop, once the batch is on the GPU.",
        )
    if figures.workers and (busy := sum(later.spent.values()) / (figures.workers * later.seconds)) < _MOST:
        return Limit(
            "hand-over",
            f"The workers are busy only {busy:.0%} of the time: a batch of {figures.batch_size} takes longer to hand "
            "over than to make.",
            "Use larger batches. If a sample is many small objects, make it a few tensors.",
        )
    return None


def _storage(figures: Figures) -> Limit:
    cause = f"Storage: reading took {figures.as_stored.share('read'):.0%} of the workers' time when first read"
    if figures.is_remote:
        return Limit(
            "storage",
            f"{cause}, over the network.",
            'Use shuffle="blocks", which makes few large reads, and keep the files on a local disk with the '
            "source's cache_bytes=.",
        )
    if figures.images is None:
        return Limit(
            "copying",
            f"Copying the samples takes {figures.later.share('read'):.0%} of the workers' time; nothing is decoded.",
            "If they are in a file on a slow disk, load it into memory or move it. Otherwise nothing is left to gain.",
        )
    return Limit(
        "storage",
        f"{cause}, and {figures.later.share('read'):.0%} once the system had cached the files.",
        f"Unless the data fits in memory, put it on a local SSD; or raise num_workers above {figures.workers}, so that "
        'more reads are under way; or pack it into tar shards, for feedline.Tars with shuffle="blocks".',
    )


def _decoding(figures: Figures) -> Limit:
    cause, images = f"Decoding takes {figures.later.share('decode'):.0%} of the workers' time", figures.images
    cached = "" if figures.is_cached else " If the pixels fit in memory, feedline.Cached(dataset) decodes them once."
    if figures.native_missing:
        remedy = f"Get the native extension into use: {figures.native_missing}."
        return Limit("decoding", f"{cause}, all of it in Pillow.", remedy)
    if images and UNFUSED_START in images.slow_formats:
        remedy = "Start it with the crop or the resize, and the native decoder takes the JPEGs."
        return Limit("decoding", f"{cause}, in Pillow, {UNFUSED_START}.", remedy)
    if images and (slow := sum(images.slow_formats.values())) >= 0.1:
        which = f"about {slow:.0%} of the files ({', '.join(images.slow_formats)})"
        return Limit("decoding", f"{cause}; Pillow decodes {which}.", f"Save those as baseline JPEG.{cached}")
    if images and images.width * images.height >= _LARGE_PIXELS:
        return Limit(
            "decoding",
            f"{cause}; the images are large, about {images.width:,}x{images.height:,}.",
            "Store copies with a short side of about twice the crop's.",
        )
    return Limit("decoding", f"{cause}, which is usual for photos.", f"Only more cores make it faster.{cached}")


def _transform(figures: Figures) -> Limit:
    share, steps = f"{figures.later.share('transform'):.0%} of the workers' time", figures.python_steps
    if not steps:
        remedy = "Only more cores, a smaller image or fewer steps make it faster."
        state = "in Pillow" if figures.native_missing else "and all of it is fused"
        return Limit("transform", f"The transform takes {share}, {state}.", remedy)
    first, slowest = next(iter(steps)), max(steps, key=steps.__getitem__)
    others = f", nor {counted(len(steps) - 1, 'step')} after it" if len(steps) > 1 else ""
    return Limit(
        "unfused transform",
        f"{first} is not fused{others}, so samples are finished in Python. The transform takes {share}; the slowest "
        f"Python step is {slowest}, at {1000 * steps[slowest]:,.2f} ms a sample.",
        f"{figures.obstacle}." if figures.obstacle else f"Move {first} to the end of the transform, or to the GPU.",
    )


def _dataset(figures: Figures) -> Limit:
    return Limit(
        "dataset",
        f"{figures.own_dataset or figures.source}.__getitem__ takes {figures.later.share('dataset'):.0%} of the "
        "workers' time, and Feedline cannot look inside it.",
        figures.dataset_obstacle
        or "If it opens image files, use feedline.ImageFolder (labels= takes a CSV); if it indexes arrays, "
        "feedline.Arrays. If it waits for a disk or a server, raise num_workers. Otherwise profile it, and do once "
        "what is the same in every epoch.",
    )


def _collation(figures: Figures) -> Limit:
    share = f"{figures.later.share('collate'):.0%} of the workers' time"
    if figures.collate_fn is None:
        remedy = "Return smaller samples, such as uint8, and convert them on the GPU."
        return Limit("collation", f"Putting the samples into a batch takes {share}.", remedy)
    return Limit(
        "collate_fn",
        f"collate_fn {figures.collate_fn} takes {share}, and needs the samples one by one, as Python objects.",
        "Leave it out if the samples can be stacked, and do work on a whole batch in batch_transform= or on the GPU.",
    )


def _settings(figures: Figures) -> Iterator[Limit]:
    if figures.index_obstacle:
        yield Limit(
            "index",
            f"Seek points are not being kept: {figures.index_obstacle}.",
            "Set FEEDLINE_CACHE to a folder with room, outside the data, and FEEDLINE_CACHE_BYTES high enough.",
        )
    if figures.workers < figures.cores and not figures.is_inline_by_choice:
        yield Limit(
            "workers",
            f"num_workers={figures.workers} uses only part of the {counted(figures.cores, 'core')} here.",
            "Leave num_workers out, and each rank takes its share.",
        )


_EXPLAINERS = {
    "read": _storage,
    "decode": _decoding,
    "transform": _transform,
    "dataset": _dataset,
    "collate": _collation,
}
