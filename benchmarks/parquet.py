"""Parquet against the same photos in a folder and against `datasets`; its memory; and opening many files again."""

import os
import random
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torchvision import transforms as T

import feedline

BATCH_SIZE = 128
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
FEATURES = b'{"info": {"features": {"image": {"_type": "Image"}, "label": {"_type": "Value", "dtype": "int64"}}}}'
# These are the layouts of `datasets` before 4.1 and since 4.6, and what pyarrow makes of large groups by default.
# Pages of version 1 are compressed even where that saves nothing.
LAYOUTS = {
    "100 rows, Snappy": {"row_group_size": 100, "compression": "snappy", "data_page_version": "1.0"},
    "100 MB, uncompressed": {"row_group_size": 900, "compression": "none", "use_dictionary": False},
    "100 MB, zstd": {"row_group_size": 900, "compression": "zstd", "data_page_version": "1.0"},
}


def training_transform() -> Any:
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(harness.MEAN, harness.STD)]
    return T.Compose(steps)


def write_photos(folder: Path, target: Path) -> dict[str, str]:
    samples = [(path, label) for label, each in enumerate(sorted(folder.iterdir())) for path in sorted(each.iterdir())]
    random.Random(0).shuffle(samples)
    rows = [{"image": {"bytes": path.read_bytes(), "path": path.name}, "label": label} for path, label in samples]
    table = pa.Table.from_pylist(rows, pa.schema({"image": IMAGE, "label": pa.int64()}, {b"huggingface": FEATURES}))
    paths = {name: str(target / f"{number}.parquet") for number, name in enumerate(LAYOUTS)}
    for name, options in LAYOUTS.items():
        pq.write_table(table, paths[name], **options)
    return paths


def stock_loader(path: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    table, transform = datasets.Dataset.from_parquet(path, cache_dir=os.environ["FEEDLINE_CACHE"]), training_transform()
    table.set_transform(lambda rows: rows | {"image": [transform(image.convert("RGB")) for image in rows["image"]]})
    workers = len(os.sched_getaffinity(0))
    return torch.utils.data.DataLoader(table, BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=True)


def measure_photos(path: str, is_stock: bool) -> harness.Result:
    """The first epoch includes opening the data, and so any indexing or converting."""
    before, peak, done = harness.megabytes(), [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            peak[0] = max(peak[0], harness.megabytes())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    if is_stock:
        loader = stock_loader(path)
    else:
        source = feedline.ImageFolder if os.path.isdir(path) else feedline.Parquet
        loader = feedline.Loader(source(path, training_transform()), BATCH_SIZE, shuffle="blocks")
    harness.timed_epochs(loader, 1)
    first, count = time.perf_counter() - began, len(loader.dataset)
    done.set()
    later = harness.timed_epochs(loader, 1 if is_stock else 2)
    return {"first": count / first, "later": count / min(later), "memory": peak[0] - before}


def measure_opening(path: str) -> harness.Result:
    marks = [time.perf_counter()]
    for _ in range(2):
        feedline.Parquet(path)[0]
        marks.append(time.perf_counter())
    return {"first": marks[1] - marks[0], "second": marks[2] - marks[1]}


def measure(task: str, **settings: Any) -> harness.Result:
    return {"photos": measure_photos, "opening": measure_opening}[task](**settings)


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, help="a folder of class folders of JPEGs")
    parser.add_argument("--count", type=int, default=2700)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = harness.copy_photos(options.photos, Path(scratch, "folder"), options.count)
        paths = {"Folder": str(folder)} | write_photos(folder, Path(scratch))
        photos = partial(harness.apart, task="photos")
        contenders = {name: partial(photos, path=path, is_stock=False) for name, path in paths.items()}
        contenders["datasets"] = partial(photos, path=paths["100 MB, uncompressed"], is_stock=True)
        results = harness.interleaved(contenders, options.rounds)
        harness.table(
            ["Photos", "First epoch, images/s", "Later epochs", "Of the folder's", "Times `datasets`", "Memory, MB"],
            (
                [
                    name,
                    *(f"{np.median(harness.rates(own, key)):,.0f}" for key in ("first", "later")),
                    *(
                        f"{np.median(harness.ratios(own, results[peer], 'later')):.2f}"
                        for peer in ("Folder", "datasets")
                    ),
                    f"{max(harness.rates(own, 'memory')):,.0f}",
                ]
                for name, own in results.items()
            ),
        )
        for number in range(2000):
            table = pa.table({"text": [f"{number} {row}" for row in range(1000)]})
            pq.write_table(table, Path(scratch, f"text-{number:04}.parquet"), row_group_size=100)
        opening = harness.apart(task="opening", path=f"{scratch}/text-*.parquet")
        print(f"\nOpening 2,000 files took {opening['first']:.2f} s, and {opening['second']:.2f} s the second time.")


if __name__ == "__main__":
    harness.run(main, measure)
