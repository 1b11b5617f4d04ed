"""The demo's steps, and what it says about each."""

import contextlib
import hashlib
import math
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from feedline.cli.demo.drawing import draw_images
from feedline.cli.demo.job import Batch, Job, digest
from feedline.cli.demo.learner import Learner
from feedline.cli.demo.selection import MOST_IMAGES, Selection, select
from feedline.cli.output import counted, heading, say, track
from feedline.cli.race import Race
from feedline.errors import FeedlineError
from feedline.image.extension import native_missing
from feedline.image.seek_cache import SeekStore
from feedline.loading.loader import Loader
from feedline.ranks.resources import fair_share
from feedline.ranks.topology import Topology
from feedline.sources.folder import ImageFolder

_EPOCHS = 8
_RANKS_BEFORE, _RANKS_AFTER = 2, 3
_SMALLEST_BATCH = math.lcm(_RANKS_BEFORE, _RANKS_AFTER)
_LARGEST_BATCH = 48
_TRAINING_CROP = 64
_FEWEST_HELD_OUT = 20
_RACE_CROP = 224
_RACE_ROUNDS = 3
_RACE_BATCH = 32
_RACE_SECONDS = 1.0
_RACE_BYTES = 30 * 10**6
_RACE_IMAGES = 256
_MOST_RACE_WORKERS = 4  # an epoch this short has no batches for more


def of_drawn_images() -> None:
    with tempfile.TemporaryDirectory(prefix="feedline-demo-") as scratch:
        root = Path(scratch, "images").resolve()
        os.environ["FEEDLINE_CACHE"] = os.path.join(scratch, "cache")  # the seek index goes when the images do
        heading("Images")
        for _ in track(draw_images(root, MOST_IMAGES), "Drawing JPEGs", MOST_IMAGES):
            pass
        try:
            _show(ImageFolder(root))
        finally:
            SeekStore.of(str(root)).flush()  # else it is written at exit, which brings the folder back


def of_folder(root: Path) -> None:
    heading("Images")
    say(f"Listing {root}")
    _show(ImageFolder(root))


def _show(folder: ImageFolder) -> None:
    torch.set_num_threads(1)  # the network is too small to gain from more, and the loaders need the cores
    selection = select(folder)
    _describe(selection)
    dataset = selection.training_set(_TRAINING_CROP, at_least=2 * _SMALLEST_BATCH)
    batch_size = min(_LARGEST_BATCH, len(dataset) // 2 // _SMALLEST_BATCH * _SMALLEST_BATCH)
    steps_an_epoch = len(dataset) // batch_size
    steps = _EPOCHS * steps_an_epoch
    learner = Learner(selection.labels, steps)

    heading(f"Training: {_EPOCHS} epochs, global batch {batch_size}; this process plays every rank")
    digests = []
    with contextlib.closing(_interrupted(dataset, batch_size, steps, steps // 2 - steps_an_epoch // 2)) as batches:
        for batch in batches:
            digests.append(digest(batch))
            learner.learn(*batch)
    _report_accuracy(learner, selection)

    heading("The same job without the stop")
    with contextlib.closing(Job(dataset, batch_size, ranks=1)) as job:
        expected = [digest(batch) for batch in _take(job, steps, "Loading on 1 rank")]
    _compare(digests, expected)
    _report_speed(selection)


def _describe(selection: Selection) -> None:
    folder, used = selection.folder, len(selection.training) + len(selection.held_out)
    size = f"about {selection.mean_file_bytes / 1000:,.0f} kB an image"
    say(f"Found {counted(len(folder), 'image')} in {counted(len(folder.classes), 'class', 'classes')}, {size}.")
    if used < len(folder):
        say(f"To be quick, using {used:,} of them, from {counted(len(selection.labels), 'class', 'classes')}.")
    say(f"Training on {len(selection.training):,}, holding out {len(selection.held_out):,}.")


def _interrupted(dataset: Any, batch_size: int, steps: int, stop: int) -> Generator[Batch, None, None]:
    with contextlib.closing(Job(dataset, batch_size, _RANKS_BEFORE)) as job:
        yield from _take(job, stop, f"Training on {_RANKS_BEFORE} ranks")
        saved = job.save()
    say(f"Stopped in mid-epoch, after step {stop} of {steps}. The loader's state is {len(saved)} bytes of JSON:")
    say(saved, "dim")
    with contextlib.closing(Job(dataset, batch_size, _RANKS_AFTER)) as job:
        job.load(saved)
        yield from _take(job, steps - stop, f"Resumed on {_RANKS_AFTER} ranks")


def _take(job: Job, steps: int, label: str) -> Iterator[Batch]:
    return track(islice(job.global_batches(), steps), label, steps)


def _report_accuracy(learner: Learner, selection: Selection) -> None:
    count = len(selection.held_out)
    held_out_labels = Counter(selection.folder.targets[index] for index in selection.held_out)
    if count < _FEWEST_HELD_OUT or len(held_out_labels) < 2:
        say(f"Accuracy is not measured: that takes {_FEWEST_HELD_OUT} held-out images, from two classes or more.")
        return
    loader: Loader[Any] = Loader(selection.held_out_set(_TRAINING_CROP), _LARGEST_BATCH, topology=Topology())
    with loader:
        accuracy = sum(int((learner.predict(images) == labels).sum()) for images, labels in loader) / count
    chance = max(held_out_labels.values()) / count  # what always naming the largest class scores
    figures = f"Held-out accuracy {accuracy:.0%}, chance {chance:.0%}"
    if accuracy > chance + 3 * math.sqrt(chance * (1 - chance) / count):
        say(f"{figures}: well above chance.", "green")
    else:
        say(f"{figures}: not clearly above it. These images need more than a few seconds of a tiny network.")


def _compare(digests: list[bytes], expected: list[bytes]) -> None:
    for label, run in (f"{_RANKS_BEFORE} ranks, then {_RANKS_AFTER}", digests), ("1 rank, uninterrupted", expected):
        say(f"{label:<24} digest {hashlib.sha256(b''.join(run)).hexdigest()[:32]}")
    if wrong := [step for step, (got, wanted) in enumerate(zip(digests, expected, strict=True), 1) if got != wanted]:
        raise FeedlineError(
            f"{len(wrong)} of {len(expected)} global batches differ from the uninterrupted run's, first at step "
            f"{wrong[0]}. Unless the images changed meanwhile, this is a bug in Feedline."
        )
    say(f"All {len(expected)} global batches were identical, byte for byte.", "green")


def _report_speed(selection: Selection) -> None:
    workers = min(fair_share(), _MOST_RACE_WORKERS)
    heading(f"Speed: random {_RACE_CROP}-pixel crops, flipped and normalised; {counted(workers, 'worker')} each")
    fewest = min(_RACE_IMAGES, math.ceil(_RACE_BYTES / max(selection.mean_file_bytes, 1)))
    dataset = selection.training_set(_RACE_CROP, at_least=fewest)
    loader: Loader[Any] = Loader(dataset, _RACE_BATCH, shuffle=True, num_workers=workers, topology=Topology())
    with Race(loader, _RACE_SECONDS) as race:
        race.first_epoch()
        rounds = track(range(_RACE_ROUNDS), "Each in turn", _RACE_ROUNDS)
        rates = [(race.later_epoch().rate, race.stock(workers).rate) for _ in rounds]
    feedline, stock = map(statistics.median, zip(*rates, strict=True))
    say(f"DataLoader {stock:>8,.0f} images/s")
    say(f"Feedline   {feedline:>8,.0f} images/s, {feedline / stock:.1f} times the rate", "bold")
    how = "without its native extension" if native_missing() else "as from a second epoch on"
    say(f"Medians of {_RACE_ROUNDS} runs after a warm-up; Feedline ran {how}.", "dim")
