"""`feedline demo` trains a tiny network, resumes it on other ranks, and compares Feedline with torch's DataLoader."""

import contextlib
import hashlib
import json
import math
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Generator, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from feedline import dropin
from feedline.cli.demo_images import MOST_IMAGES, Split, draw_images, split_folder
from feedline.cli.output import counted, heading, say, track
from feedline.cli.race import Race, failures_of, stock_twin
from feedline.errors import FeedlineError
from feedline.image.extension import native_missing
from feedline.image.seek_cache import SeekStore
from feedline.loading.loader import Loader
from feedline.ranks.resources import fair_share
from feedline.ranks.topology import Topology
from feedline.sources.folder import ImageFolder

_Batch = tuple[torch.Tensor, torch.Tensor]

_EPOCHS = 8
_LAYER_WIDTHS = 3, 16, 32, 64, 64
_RANKS_BEFORE, _RANKS_AFTER = 2, 3
_SMALLEST_BATCH = math.lcm(_RANKS_BEFORE, _RANKS_AFTER)
_LARGEST_BATCH = 48
_TRAINING_CROP = 64
_FEWEST_HELD_OUT = 20
_COMPARED_IMAGES = 128
_COMPARED_EPOCHS = 2  # The second epoch uses the seek index.
_RACE_CROP = 224
_RACE_ROUNDS = 3
_RACE_BATCH = 32
_RACE_SECONDS = 1.0
_RACE_BYTES = 30 * 10**6
_RACE_IMAGES = 256
_MOST_RACE_WORKERS = 4  # An epoch this short has too few batches for more workers.


def run_demo(root: Path | None) -> None:
    heading("Images")
    if root is not None:
        say(f"Listing {root}")
        _demonstrate(ImageFolder(root))
        return
    with tempfile.TemporaryDirectory(prefix="feedline-demo-") as scratch:
        root = Path(scratch, "images").resolve()
        os.environ["FEEDLINE_CACHE"] = os.path.join(scratch, "cache")  # The seek points are deleted with the images.
        for _ in track(draw_images(root, MOST_IMAGES), "Drawing JPEGs", MOST_IMAGES, is_result=True):
            pass
        try:
            _demonstrate(ImageFolder(root))
        finally:
            SeekStore.of(str(root)).flush()  # A flush at exit would create the scratch folder again.


def _demonstrate(folder: ImageFolder) -> None:
    torch.set_num_threads(1)  # The network is too small to gain from more, and the loaders need the cores.
    split = split_folder(folder)
    _describe(split)
    dataset = split.training_set(_TRAINING_CROP, at_least=2 * _SMALLEST_BATCH)
    batch_size = min(_LARGEST_BATCH, len(dataset) // 2 // _SMALLEST_BATCH * _SMALLEST_BATCH)
    steps_per_epoch = len(dataset) // batch_size
    steps = _EPOCHS * steps_per_epoch
    classifier = _Classifier(split.labels, steps)

    heading(f"Training with feedline.Loader: {_EPOCHS} epochs, global batch {batch_size}")
    say("This process plays every rank.")
    digests = []
    with contextlib.closing(_interrupted(dataset, batch_size, steps, steps // 2 - steps_per_epoch // 2)) as batches:
        for batch in batches:
            digests.append(_digest(batch))
            classifier.learn(*batch)
    _report_accuracy(classifier, split)

    heading("The same job without the stop")
    with contextlib.closing(_SimulatedJob(dataset, batch_size, ranks=1)) as job:
        expected = [_digest(batch) for batch in job.take(steps, "Loading on 1 rank")]
    resumed = f"{_RANKS_BEFORE} ranks, then {_RANKS_AFTER}"
    _compare({resumed: digests, "1 rank, uninterrupted": expected}, "global batches", "the uninterrupted run's")

    workers = min(fair_share(), _MOST_RACE_WORKERS)
    fewest = min(_RACE_IMAGES, math.ceil(_RACE_BYTES / max(split.mean_file_bytes, 1)))
    dataset = split.training_set(_RACE_CROP, at_least=fewest)
    _compare_with_torch(Subset(stock_twin(dataset), range(min(fewest, _COMPARED_IMAGES))), workers)
    _report_speed(dataset, workers)


def _describe(split: Split) -> None:
    folder, used = split.folder, len(split.training) + len(split.held_out)
    size = f"about {split.mean_file_bytes / 1000:,.0f} kB an image"
    say(f"Found {counted(len(folder), 'image')} in {counted(len(folder.classes), 'class', 'classes')}, {size}.")
    if used < len(folder):
        say(f"To be quick, using {used:,} of them, from {counted(len(split.labels), 'class', 'classes')}.")
    say(f"Training on {len(split.training):,}, holding out {len(split.held_out):,}.")


def _interrupted(dataset: Any, batch_size: int, steps: int, stop: int) -> Generator[_Batch, None, None]:
    with contextlib.closing(_SimulatedJob(dataset, batch_size, _RANKS_BEFORE)) as job:
        yield from job.take(stop, f"Training on {_RANKS_BEFORE} ranks")
        saved = json.dumps(job.loaders[0].state_dict())
    say(f"Stopped in mid-epoch, after step {stop} of {steps}. The loader's state is {len(saved)} bytes of JSON:")
    say(saved, "dim")
    with contextlib.closing(_SimulatedJob(dataset, batch_size, _RANKS_AFTER)) as job:
        for loader in job.loaders:
            loader.load_state_dict(json.loads(saved))
        yield from job.take(steps - stop, f"Resumed on {_RANKS_AFTER} ranks")


def _digest(batch: _Batch) -> bytes:
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in batch)).digest()


def _report_accuracy(classifier: "_Classifier", split: Split) -> None:
    count = len(split.held_out)
    held_out_labels = Counter(split.folder.targets[index] for index in split.held_out)
    if count < _FEWEST_HELD_OUT or len(held_out_labels) < 2:
        say(f"Accuracy is not measured: that takes {_FEWEST_HELD_OUT} held-out images, from two classes or more.")
        return
    loader: Loader[Any] = Loader(split.held_out_set(_TRAINING_CROP), _LARGEST_BATCH, topology=Topology())
    with loader:
        accuracy = sum(int((classifier.predict(images) == labels).sum()) for images, labels in loader) / count
    chance = max(held_out_labels.values()) / count  # Always naming the largest class would score this.
    figures = f"Held-out accuracy {accuracy:.0%}, chance {chance:.0%}"
    if accuracy > chance + 3 * math.sqrt(chance * (1 - chance) / count):
        say(f"{figures}: well above chance.", "green")
    else:
        say(f"{figures}: not clearly above it. These images need more than a few seconds of a tiny network.")


def _compare(runs: dict[str, list[bytes]], batches: str, reference: str) -> None:
    """Check that two runs have the same digests. The other arguments are words for the messages."""
    for label, run in runs.items():
        say(f"{label:<24} digest {hashlib.sha256(b''.join(run)).hexdigest()[:32]}")
    is_same = [got == wanted for got, wanted in zip(*runs.values(), strict=True)]
    if not all(is_same):
        raise FeedlineError(
            f"{is_same.count(False)} of {len(is_same)} {batches} differ from {reference}, first at step "
            f"{is_same.index(False) + 1}. Unless the images changed meanwhile, this is a bug in Feedline."
        )
    say(f"All {len(is_same)} {batches} were identical, byte for byte.", "green")


def _compare_with_torch(dataset: Any, workers: int) -> None:
    heading("Changing only the import: from feedline import DataLoader")
    runs = {}
    for name, kind in ("torch's DataLoader", DataLoader), ("feedline.DataLoader", dropin.DataLoader):
        torch.manual_seed(0)
        with failures_of(name):
            loader = kind(dataset, _RACE_BATCH, shuffle=True, num_workers=workers)
            runs[name] = [_digest(batch) for _ in range(_COMPARED_EPOCHS) for batch in loader]
    _compare(runs, "batches", "torch's")


def _report_speed(dataset: Any, workers: int) -> None:
    heading(f"Speed: random {_RACE_CROP}-pixel crops, flipped and normalised; {counted(workers, 'worker')} each")
    loader: Loader[Any] = Loader(dataset, _RACE_BATCH, shuffle=True, num_workers=workers, topology=Topology())
    with Race(loader, _RACE_SECONDS) as race:
        race.first_epoch()
        rounds = track(range(_RACE_ROUNDS), "Each in turn", _RACE_ROUNDS, is_result=True)
        rates = [(race.stock(workers).rate, race.drop_in(workers).later.rate, race.later_epoch().rate) for _ in rounds]
    stock, *ours = map(statistics.median, zip(*rates, strict=True))
    say(f"torch's DataLoader  {stock:>8,.0f} images/s")
    for name, rate in zip(("feedline.DataLoader", "feedline.Loader"), ours, strict=True):
        say(f"{name:<19} {rate:>8,.0f} images/s, {rate / stock:.1f} times the rate", "bold")
    how = "without its native extension" if native_missing() else "as from a second epoch on"
    say(f"Medians of {_RACE_ROUNDS} runs after a warm-up; Feedline ran {how}.", "dim")


class _SimulatedJob:
    """This one process plays every rank of a data-parallel job."""

    def __init__(self, dataset: Any, batch_size: int, ranks: int) -> None:
        options: dict[str, Any] = {"global_batch_size": batch_size, "shuffle": True, "drop_last": True}
        self.loaders = [
            Loader[Any](dataset, num_workers=2, topology=Topology(rank, ranks), **options) for rank in range(ranks)
        ]

    def take(self, steps: int, label: str) -> Iterator[_Batch]:
        return track(islice(self._global_batches(), steps), label, steps, is_result=True)

    def close(self) -> None:
        for loader in self.loaders:
            loader.close()

    def _global_batches(self) -> Iterator[_Batch]:
        while True:
            for shares in zip(*self.loaders, strict=True):
                images, labels = zip(*shares, strict=True)
                # Rank r of W holds every W-th sample, starting at r.
                yield torch.stack(images, 1).flatten(0, 1), torch.stack(labels, 1).flatten()


class _Classifier:
    """This network learns to tell the sorted `labels` apart, in seconds and on one core."""

    def __init__(self, labels: list[int], steps: int) -> None:
        torch.default_generator.manual_seed(0)
        self._labels = torch.tensor(labels)
        self._network = nn.Sequential()
        for inputs, outputs in pairwise(_LAYER_WIDTHS):
            self._network += nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
        self._network += nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(outputs, len(labels)))
        self._optimizer = torch.optim.AdamW(self._network.parameters())
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(self._optimizer, max_lr=0.01, total_steps=steps)

    def learn(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self._network.train()
        loss = nn.functional.cross_entropy(self._network(images), torch.searchsorted(self._labels, labels))
        self._optimizer.zero_grad()
        torch.autograd.backward(loss)
        self._optimizer.step()
        self._schedule.step()

    def predict(self, images: torch.Tensor) -> torch.Tensor:
        self._network.eval()
        with torch.no_grad():
            return self._labels[self._network(images).argmax(1)]
