"""torch's DataLoader, feedline.DataLoader and feedline.Loader on the shapes of code that real scripts have.

All three get the same dataset, files, batch size, epoch length and persistence. torch's loader gets its best number of
workers, and Feedline's DataLoader gets that number too. Each run has a process of its own, and an empty cache.
"""

import argparse
import hashlib
import importlib
import importlib.metadata
import json
import logging
import os
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import chart
import harness
import numpy as np
import steady
import torch
from shape_scripts import SHAPES, Shape, files_for

import feedline

OURS = ["DataLoader", "Loader"]
LIBRARIES = ["feedline", "torch", "torchvision", "pillow"]
CHECKED_BATCHES = 2


def accelerate_rebuilder() -> Callable[[Any], Any]:
    import accelerate

    return accelerate.Accelerator(cpu=True).prepare


def fabric_rebuilder() -> Callable[[Any], Any]:
    """Under "ddp" Fabric rebuilds a loader even for one rank, as Lightning's Trainer does."""
    import lightning

    logging.disable(logging.INFO)
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=1)
    fabric.launch()
    return fabric.setup_dataloaders


REBUILDERS = {"accelerate": accelerate_rebuilder, "lightning": fabric_rebuilder}


@dataclass(frozen=True)
class Run:
    """`loader` is "torch", or one of Feedline's two classes. Its methods change the process, so they run forked."""

    shape: Shape
    root: Path
    loader: str
    workers: int
    persistent: bool

    def prepare(self) -> Callable[[], Iterable[Any]]:
        """Do what is not timed, and return the function that makes the loader."""
        os.environ["FEEDLINE_CACHE"] = tempfile.mkdtemp()
        warnings.simplefilter("ignore", feedline.FeedlineWarning)  # Loader warns of code that it does not know.
        dataset = self.shape.dataset(self.root)
        rebuild = REBUILDERS[self.shape.library]() if self.shape.library in REBUILDERS else None
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(0)
        return partial(self._make, dataset, rebuild)

    def _make(self, dataset: Any, rebuild: Callable[[Any], Any] | None) -> Any:
        options = {
            "batch_size": self.shape.batch_size,
            "collate_fn": self.shape.collate_fn,
            "num_workers": self.workers,
            "persistent_workers": self.persistent and self.workers > 0,
        }
        if self.shape.library == "timm":
            import timm.data

            if self.loader != "torch":
                feedline.install()
            return timm.data.create_loader(dataset, 224, is_training=True, use_prefetcher=False, **options)
        if self.loader == "Loader":  # No trainer rebuilds this class, and it never wants more workers than cores.
            return feedline.Loader(dataset, shuffle=True, **options | {"num_workers": min(self.workers, steady.CORES)})
        kind = torch.utils.data.DataLoader if self.loader == "torch" else feedline.DataLoader
        loader = kind(dataset, shuffle=True, **options)
        return rebuild(loader) if rebuild else loader

    def rates(self, seconds: float) -> harness.Result:
        """Time a first epoch with its start-up, and then whole epochs until `seconds` have passed."""
        make, start = self.prepare(), time.perf_counter()
        loader = make()
        harness.timed_epochs(loader, 1)
        first, later = time.perf_counter() - start, harness.timed_epochs(loader, 1)
        while sum(later) < seconds:
            later += harness.timed_epochs(loader, 1)
        samples = len(loader) * self.shape.batch_size
        return {"first": samples / first, "later": samples / statistics.fmean(later)}

    def batch_seconds(self) -> float:
        """Estimate the steady time of a batch from one epoch, without the first batch of each worker."""
        marks = [time.perf_counter() for _ in self.prepare()()][max(self.workers, 1) - 1 :]
        return (marks[-1] - marks[0]) / (len(marks) - 1)

    def digests(self) -> list[str]:
        """Two epochs are read, because the second one uses the seek index."""
        loader = self.prepare()()
        return [hashlib.sha256(b"".join(contents(batch))).hexdigest() for _ in range(2) for batch in loader]


def contents(value: Any) -> Iterator[bytes]:
    yield type(value).__name__.encode()
    if isinstance(value, torch.Tensor):
        yield repr((value.dtype, value.shape)).encode() + value.numpy().tobytes()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from contents(item)
    else:
        yield repr(value).encode()


def measure_shape(shape: Shape, options: argparse.Namespace) -> dict[str, Any]:
    files = partial(files_for, shape, options.photos, folder=options.folder)
    batches = shape.batches * options.length
    run = partial(Run, shape, files(batches), persistent=options.persistent)
    counts = options.workers or ([steady.CORES, 2 * steady.CORES] if shape.has_images else [0, steady.CORES])
    if batches <= max(counts):
        sys.exit(f"An epoch of {batches} batches is too short for {max(counts)} workers; raise --length.")
    workers = min(counts, key=lambda count: len(counts) > 1 and steady.forked(run("torch", count).batch_seconds))
    check = partial(Run, shape, files(CHECKED_BATCHES), workers=workers, persistent=options.persistent)
    is_equal = steady.forked(check("torch").digests) == steady.forked(check("DataLoader").digests)
    # install() concerns only loaders that other code builds, and these are never a Loader.
    loaders = ["torch", *(name for name in options.loaders if (name, shape.library) != ("Loader", "timm"))]
    contenders = {name: partial(steady.forked, partial(run(name, workers).rates, options.seconds)) for name in loaders}
    return {
        "title": shape.title,
        "target": shape.target,
        "batch_size": shape.batch_size,
        "batches": batches,
        "workers": workers,
        "is_equal": is_equal,
        "rounds": harness.interleaved(contenders, options.rounds),
    }


def measure(options: argparse.Namespace) -> dict[str, Any]:
    libraries = sorted({library for name in options.shapes if (library := SHAPES[name].library)})
    # Importing is not timed, so it happens before any process is forked.
    for library in libraries:
        importlib.import_module(library)
    for name in OURS:
        getattr(feedline, name)
    record = {
        "processor": harness.processor(),
        "cores": steady.CORES,
        "versions": {name: importlib.metadata.version(name) for name in LIBRARIES + libraries},
        "persistent": options.persistent,
        "shapes": {},
    }
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name in options.shapes:
        record["shapes"][name] = measure_shape(SHAPES[name], options)
        steady.note(" | ".join(row_of(record["shapes"][name])))
        options.results.write_text(json.dumps(record, indent=1) + "\n")
    steady.note(f"Saved {options.results}; --redraw reads it.")
    return record


def row_of(shape: dict[str, Any]) -> list[str]:
    rounds = shape["rounds"]
    ratios = [
        harness.ratio(rounds[name], rounds["torch"], epoch) if name in rounds else ""
        for epoch in ("later", "first")
        for name in OURS
    ]
    stock = f"{statistics.median(harness.rates(rounds['torch'], 'later')):,.0f} ({shape['workers']})"
    return [shape["title"], stock, f"{shape['target']:g}", *ratios, "yes" if shape["is_equal"] else "NO"]


def report(record: dict[str, Any]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    print(f"{record['cores']} cores of {record['processor']}; {versions}.")
    print("The ratios are to torch's rate in the same epoch: the median (lowest to highest) of the rounds.")
    ratios = [f"`{name}`{epoch}" for epoch in ("", ", first epoch") for name in OURS]
    titles = ["Shape", "torch, samples/s (workers)", "Target", *ratios, "Equal batches"]
    harness.table(titles, map(row_of, record["shapes"].values()))


def parse() -> argparse.Namespace:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, nargs="?", help="class folders of JPEGs")
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--loaders", nargs="+", choices=OURS, default=OURS, help="which to race against torch's")
    parser.add_argument("--seconds", type=float, default=0.6, help="the least time for the later epochs of each run")
    parser.add_argument("--length", type=int, default=1, help="make every epoch this many times as long")
    parser.add_argument("--workers", type=int, nargs="+", help="the numbers of workers that torch's loader tries")
    parser.add_argument("--no-persistent", dest="persistent", action="store_false", help="new workers in each epoch")
    parser.add_argument("--folder", type=Path, default=harness.WORK_FOLDER, help="for the files, which are kept")
    parser.add_argument("--results", type=Path, default=harness.WORK_FOLDER / "shapes.json")
    parser.add_argument("--chart", type=Path, help="draw the results here; the README shows dropin.svg in docs")
    parser.add_argument("--redraw", action="store_true", help="only print and draw the saved results")
    options = parser.parse_args()
    if not options.photos and not options.redraw:
        parser.error("name a folder with class folders of JPEGs")
    if options.chart and "DataLoader" not in options.loaders:
        parser.error("the chart shows DataLoader, so name it in --loaders")
    return options


def main() -> None:
    options = parse()
    record = json.loads(options.results.read_text()) if options.redraw else measure(options)
    report(record)
    if unequal := [name for name, shape in record["shapes"].items() if not shape["is_equal"]]:
        sys.exit(f"feedline.DataLoader's batches differ from torch's in: {', '.join(unequal)}.")
    if options.chart:
        options.chart.write_text(chart.draw_shapes(record))


if __name__ == "__main__":
    main()
