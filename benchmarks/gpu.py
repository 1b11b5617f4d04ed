"""Delivery to a device: Loader's rate by its number of threads, and ResNet-50's rate as each loader feeds it.

It needs no network. Without PHOTOS it draws images that cost about as much to decode as ImageNet's. Each measurement
has a forked process of its own, so this one must never touch CUDA.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness
import loaders
import steady
import torch
import torchvision

import feedline
from feedline.cli.demo_images import draw_images

READY_MADE = "Ready-made tensors"
DRAWN_IMAGES = 250


def torch_style(kind: type, root: Path, options: argparse.Namespace) -> Iterable[Any]:
    data = loaders.dataset(torchvision.datasets, root, "training")
    # With so few files, the start of each epoch would weigh far more than it does on a real data set.
    sampler = torch.utils.data.RandomSampler(data, num_samples=len(data) * loaders.LAPS)
    pin = options.device.type == "cuda"
    return kind(data, options.batch_size, sampler=sampler, num_workers=options.workers, pin_memory=pin, drop_last=True)


def loader(root: Path, options: argparse.Namespace, threads: int | None = None) -> Iterable[Any]:
    data = loaders.dataset(feedline, root, "training")
    delivery = {"device": options.device, "channels_last": True}
    return feedline.Loader(
        data, options.batch_size, True, drop_last=True, num_workers=threads or options.workers, **delivery
    )


def ready_made(_: Path, options: argparse.Namespace) -> Iterable[Any]:
    images = torch.randn(options.batch_size, 3, 224, 224).to(options.device, memory_format=torch.channels_last)
    return itertools.repeat((images, torch.randint(1000, (options.batch_size,)).to(options.device)))


FEEDERS = {
    "torch's DataLoader": partial(torch_style, torch.utils.data.DataLoader),
    "feedline.DataLoader": partial(torch_style, feedline.DataLoader),
    "feedline.Loader": loader,
    READY_MADE: ready_made,
}


def resnet_step(device: torch.device) -> Callable[[Any], None]:
    """A GPU trains in bfloat16 and channels-last, as a tuned script does. That is also the harder case to feed."""
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(batch: Any) -> None:
        images, labels = (each.to(device, non_blocking=True) for each in batch)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(images.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.float(), labels).backward()
        optimizer.step()

    return step


def epochs_of(batches: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from batches


def rate(make: Callable[[], Iterable[Any]], trains: bool, options: argparse.Namespace) -> harness.Result:
    batches = epochs_of(make())
    first = next(batches)  # The workers are forked before the model takes any memory.
    steady.check_batch(first, (options.batch_size, 3, 224, 224))
    step = resnet_step(options.device) if trains else lambda batch: None

    def take(seconds: float) -> float:
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < seconds:
            # Workers finish their batches together, so only whole groups are counted.
            for batch in itertools.islice(batches, options.workers):
                step(batch)
                count += options.batch_size
        if options.device.type == "cuda":
            torch.cuda.synchronize(options.device)
        return count / (time.perf_counter() - start)

    take(0)  # cuDNN picks its kernels meanwhile, and the loaders get ahead.
    take(options.seconds / 2)  # This uses up that lead.
    return {"rate": take(options.seconds)}


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"


def race(makers: dict[str, Any], trains: bool, options: argparse.Namespace) -> dict[str, list[harness.Result]]:
    jobs = {name: partial(steady.forked, partial(rate, make, trains, options)) for name, make in makers.items()}
    return harness.interleaved(jobs, options.rounds)


def report(titles: list[str], results: dict[str, list[harness.Result]], base: str) -> None:
    rows = [
        [name, harness.spread(harness.rates(own, "rate")), harness.ratio(own, results[base], "rate")]
        for name, own in results.items()
    ]
    harness.table(titles, rows)


def parse() -> argparse.Namespace:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, nargs="?", help="class folders of JPEGs")
    parser.add_argument("--device", type=torch.device, default="cuda", help='"cpu" tries this script without a GPU')
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--files", type=int, default=16_000, help="how many copies of the photos to read")
    parser.add_argument("--workers", type=int, default=steady.CORES, help="for each loader that feeds the model")
    parser.add_argument("--seconds", type=float, default=6, help="the length of each measurement")
    options = parser.parse_args()
    if options.files < options.batch_size:
        parser.error(f"--files {options.files} gives no whole batch of {options.batch_size}; raise it")
    return options


def main() -> None:
    options = parse()
    print(f"{steady.CORES} cores of {harness.processor()}; {steady.forked(partial(describe, options.device))}.")
    drawn = min(DRAWN_IMAGES, options.files)
    photos = options.photos or steady.prepared(
        harness.WORK_FOLDER / f"drawn-{drawn}", lambda folder: list(draw_images(folder, drawn))
    )
    copy = partial(harness.copy_photos, photos, count=options.files)
    root = steady.prepared(harness.WORK_FOLDER / harness.label(photos) / f"gpu-{options.files}", copy)
    with steady.own_cache():
        steady.forked(lambda: harness.timed_epochs(loader(root, options), 1))  # Both classes use this seek index.
        counts = sorted({steady.CORES, *(2**power for power in range(steady.CORES.bit_length()))})
        by_threads = race({str(count): partial(loader, root, options, count) for count in counts}, False, options)
        report(["Threads", "Images/s on the device", "Times one thread"], by_threads, "1")
        training = race({name: partial(make, root, options) for name, make in FEEDERS.items()}, True, options)
        report(["ResNet-50 fed by", "Images/s", "Share of the ready-made rate"], training, READY_MADE)


if __name__ == "__main__":
    main()
