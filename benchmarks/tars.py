"""Tar shards against the same photos in a folder and against webdataset; and a rank's start at 10^9 samples."""

import gc
import io
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import harness
import psutil
import torch
import webdataset
from PIL import Image
from torchvision import transforms as T

import feedline
from feedline.sources.tars.format import pack_manifest
from feedline.sources.tars.scanning import scan
from feedline.storage import Storage

BATCH_SIZE = 128
PHOTO_SHARDS = 12  # divides among 2, 3 or 4 workers, since webdataset deals out whole shards


def training_transform() -> Any:
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(harness.MEAN, harness.STD)]
    return T.Compose(steps)


def write_shards(folder: Path, target: Path, shards: int = PHOTO_SHARDS) -> list[str]:
    """The class folders' files, shuffled, as webdataset's own writer lays them out."""
    classes = sorted(folder.iterdir())
    samples = [(path, label) for label, each in enumerate(classes) for path in sorted(each.iterdir())]
    random.Random(0).shuffle(samples)
    target.mkdir()
    paths = [str(target / f"{shard:03}.tar") for shard in range(shards)]
    for shard, path in enumerate(paths):
        with webdataset.TarWriter(path) as writer:
            for photo, label in samples[shard::shards]:
                writer.write({"__key__": photo.stem, "jpg": photo.read_bytes(), "cls": label})
    return paths


def make_loader(data: Any, stock_workers: int | None) -> Any:
    if stock_workers is None:
        source = feedline.ImageFolder if isinstance(data, str) else feedline.Tars
        return feedline.Loader(source(data, training_transform()), BATCH_SIZE, shuffle=True)
    samples = webdataset.WebDataset(data, shardshuffle=len(data)).shuffle(1000).decode("pil").to_tuple("jpg", "cls")
    return torch.utils.data.DataLoader(
        samples.map_tuple(training_transform(), None), BATCH_SIZE, num_workers=stock_workers, persistent_workers=True
    )


def measure_rate(data: Any, files: int, stock_workers: int | None, epochs: int) -> harness.Result:
    """The first epoch includes opening the data, and so the scan of the shards."""
    started = time.perf_counter()
    loader = make_loader(data, stock_workers)
    opening = time.perf_counter() - started
    first, *later = harness.timed_epochs(loader, epochs)
    return {"first": files / (opening + first), "later": files * len(later) / sum(later)}


def simulate(root: Path, shards: int, samples: int) -> None:
    """One real shard of tiny photos under `shards` names, and a published index with its own entry for each."""
    (root / "index").mkdir(parents=True)
    photo, original = io.BytesIO(), str(root / "original")
    Image.radial_gradient("L").resize((24, 24)).convert("RGB").save(photo, "JPEG")
    with webdataset.TarWriter(original, format="USTAR", mtime=0) as writer:
        for number in range(samples):
            writer.write({"__key__": f"{number:09}", "jpg": photo.getvalue(), "cls": number % 1000})
    storage = Storage()
    summary, pages, _ = scan(storage, storage.expand(original)[0])
    (root / "pages").write_bytes(pages)
    summaries = []
    for shard in range(shards):
        table = summary.table[:8] + os.urandom(12).hex()  # the start seeds the pages' checksums
        os.link(original, root / f"{shard:05}.tar")
        os.link(root / "pages", root / "index" / f"{table}.pages")
        digests = {"table": table, "scanned": os.urandom(16).hex(), "contents": os.urandom(16).hex()}
        summaries.append(summary._replace(name=f"elsewhere/{shard:05}.tar", **digests))
    (root / "index" / "tars.manifest").write_bytes(pack_manifest(summaries))


def measure_start(root: str, shards: int, ranks: int, shuffle: Any, resume: bool) -> harness.Result:
    """From before the dataset is opened until the first batch is in hand; then the peak memory of ten more."""
    make_source, make_loader, transform = feedline.Tars, feedline.Loader, training_transform()

    def loader() -> Any:
        source = make_source(f"{root}/{{00000..{shards - 1:05}}}.tar", transform, index=f"{root}/index")
        lanes = {"lanes": ranks} if shuffle == "blocks" else {}
        return make_loader(source, 32, shuffle, drop_last=True, topology=feedline.Topology(ranks - 1, ranks), **lanes)

    if resume is True:
        earlier = loader()
        earlier.set_epoch(7)
        earlier.skip(len(earlier) - 20)
        return earlier.state_dict()
    gc.collect()
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    with loader() as own:
        if resume:
            own.load_state_dict(resume)
        batches = iter(own)
        next(batches)
        seconds = time.perf_counter() - started
        for _ in range(10):
            next(batches)
    return {"seconds": seconds, "megabytes": (harness.peak_bytes() - before) / 1e6}


def measure(kind: str, **settings: Any) -> harness.Result:
    return measure_rate(**settings) if kind == "rate" else measure_start(**settings)


def compare_rates(options: Any, scratch: Path) -> None:
    folder = harness.copy_photos(options.photos, scratch / "folder", options.files)
    shards = write_shards(folder, scratch / "shards")
    rate = partial(harness.apart, kind="rate", files=options.files)
    contenders = {
        "folder": partial(rate, data=str(folder), stock_workers=None, epochs=3),
        "shards": partial(rate, data=shards, stock_workers=None, epochs=3),
    } | {
        f"webdataset with {workers} workers": partial(rate, data=shards, stock_workers=workers, epochs=2)
        for workers in options.stock_workers
    }
    results = harness.interleaved(contenders, options.rounds)
    on_folder = results.pop("folder")
    for key, title in ("first", "opening and first epoch"), ("later", "later epochs"):
        harness.compare(title, {"shards": results["shards"], "folder": on_folder}, key, "shards")
        if options.stock_workers:
            harness.compare(title, results, key, "shards")


def report_starts(options: Any, scratch: Path) -> None:
    simulate(scratch, options.shards, options.samples // options.shards)
    for shuffle in True, "blocks":
        settings = {"root": str(scratch), "shards": options.shards, "ranks": options.ranks, "shuffle": shuffle}
        start = partial(harness.apart, kind="start", **settings)
        contenders = {"start-up": partial(start, resume=False), "resume": partial(start, resume=start(resume=True))}
        for name, results in harness.interleaved(contenders, options.rounds).items():
            seconds, megabytes = harness.rates(results, "seconds"), harness.rates(results, "megabytes")
            print(f"{name}, shuffle={shuffle!r}: {harness.spread(seconds, '.2f')} s, {harness.spread(megabytes)} MB")


def main() -> None:
    parser = harness.arguments(__doc__)
    parts = parser.add_subparsers(required=True)
    rate = parts.add_parser("rate", help="images a second")
    rate.add_argument("photos", type=Path, help="class folders of JPEGs")
    rate.add_argument("--files", type=int, default=4000)
    rate.add_argument("--stock-workers", type=int, nargs="*", default=[2], help="webdataset's; the best one counts")
    rate.set_defaults(part=compare_rates)
    start = parts.add_parser("start", help="one rank's seconds and memory, up to its first batch of 32")
    start.add_argument("--samples", type=int, default=10**9)
    start.add_argument("--shards", type=int, default=10_000)
    start.add_argument("--ranks", type=int, default=1024)
    start.set_defaults(part=report_starts)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.part(options, Path(scratch))


if __name__ == "__main__":
    harness.run(main, measure)
