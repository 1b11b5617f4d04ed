"""The start of a job whose seek index is huge, and the index's memory: python benchmarks/seek_index.py PHOTOS

A small folder's real index is padded with random keys, whose entries are empty. The padding is split into as many packs
as a first epoch publishes, so the first row is a cache that was never merged. It is compared with no padding.
"""

import os
import struct
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np
from slow_storage import forked, make_loader

sys.path.insert(0, str(harness.PROJECT / "tests"))
from support.seek_hash import digest

ENTRIES_PER_PACK = 1200
BATCH_SIZE = 64


def pad(folder: Path, entries: int) -> None:
    """The packs are in the merged format, since all of one length then have the same header."""
    random, size = np.random.default_rng(0), 24 + 16 * ENTRIES_PER_PACK
    header = b"FLSEEK02" + struct.pack("<QQ", ENTRIES_PER_PACK, digest(struct.pack("<QQ", ENTRIES_PER_PACK, size))[0])
    directory = np.full((ENTRIES_PER_PACK, 2), 24, "<u8")
    for number in range(-(-entries // ENTRIES_PER_PACK)):
        directory[:, 0] = np.sort(random.integers(0, 2**64, ENTRIES_PER_PACK, np.uint64))
        (folder / f"{number:016x}-{0:016x}.pack").write_bytes(header + directory.tobytes())


def start(root: Path, cache: Path, workers: int | None) -> harness.Result:
    """Time the first batch, and measure the memory near the end of the epoch."""
    os.environ["FEEDLINE_CACHE"] = str(cache)
    loader = make_loader("DataLoader" if workers else "folder", root, BATCH_SIZE)
    if workers:
        loader.num_workers = workers
    began = time.perf_counter()
    batches = iter(loader)
    next(batches)
    seconds = time.perf_counter() - began
    for _ in range(len(loader) - 2):
        next(batches)
    return {"seconds": seconds, "megabytes": harness.megabytes()}


def index(root: Path, cache: Path) -> harness.Result:
    from feedline.image.seek_cache import SeekStore

    began, store = time.perf_counter(), SeekStore(str(cache), str((root / "data" / "folder").resolve()))
    for path in root.glob("data/folder/*/*"):
        store.record(path.read_bytes())
    store.finish()
    return {"seconds": time.perf_counter() - began, "index": store.describe().partition(" in ")[0]}


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--entries", type=int, default=14_000_000)
    options = parser.parse_args()
    harness.WORK_FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=harness.WORK_FOLDER) as name:
        root = Path(name)
        os.environ["FEEDLINE_CACHE"] = str(root / "small")
        harness.copy_photos(options.photos, root / "data" / "folder", 1024)
        make_loader("folder", root, 1)
        for cache in "small", "huge":
            forked(partial(index, root, root / cache))
        (folder,) = root.glob("huge/seek-v1/*/")
        pad(folder, options.entries)

        def row(title: str, workers: int | None, rounds: int) -> list[str]:
            jobs = {cache: partial(forked, partial(start, root, root / cache, workers)) for cache in ("small", "huge")}
            small, huge = harness.interleaved(jobs, rounds).values()
            extra = [one["megabytes"] - other["megabytes"] for one, other in zip(huge, small, strict=True)]
            seconds = [harness.spread(harness.rates(each, "seconds"), ".2f") for each in (huge, small)]
            return [title, *seconds, harness.spread(extra)]

        rows = [row("Loader, before the merge", None, 1)]
        merged = forked(partial(index, root, root / "huge"))
        print(f"Merged into {len(os.listdir(folder))} packs with {merged['index']} in {merged['seconds']:.1f} s.")
        rows.append(row("Loader", None, options.rounds))
        rows += [row(f"DataLoader, {workers} workers", workers, options.rounds) for workers in (2, 8)]
    harness.table(["Case", "Seconds to the first batch", "Without the padding", "Extra MB on the node"], rows)


if __name__ == "__main__":
    main()
