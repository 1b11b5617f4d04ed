"""The time and memory that ImageFolder takes to list a tree shaped like ImageNet, and a tenth of it."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import harness
import psutil
import torchvision

from feedline import ImageFolder

FILES_PER_CLASS = 1300


def make_trees(data: Path, classes: int) -> list[Path]:
    """A tenth of the tree, as links to its class folders, and the whole. What is there already is used."""
    tenth, whole = data / f"tenth-of-{classes}", data / f"whole-{classes}"
    tenth.mkdir(parents=True, exist_ok=True)
    for number in range(classes):
        folder = whole / f"n{number:08}"
        folder.mkdir(parents=True, exist_ok=True)
        for name in {f"{folder.name}_{each:05}.JPEG" for each in range(FILES_PER_CLASS)} - set(os.listdir(folder)):
            os.close(os.open(f"{folder}/{name}", os.O_CREAT | os.O_WRONLY, 0o644))
        if number % 10 == 0 and not (tenth / folder.name).exists():
            (tenth / folder.name).symlink_to(folder)
    return [tenth, whole]


def measure(kind: type, root: Path) -> harness.Result:
    own = psutil.Process()
    before, started = own.memory_info().rss, time.perf_counter()
    dataset = kind(root)
    seconds, files = time.perf_counter() - started, len(dataset)
    held, peak = own.memory_info().rss, harness.peak_bytes()
    return {
        "files": files,
        "seconds": seconds,
        "microseconds": seconds / files * 1e6,
        "held": (held - before) / files,
        "peak": (max(peak, held) - before) / files,
    }


def forked(kind: type, root: Path) -> harness.Result:
    """In a process of its own, which has no freed memory from an earlier run to use."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, kind, root).result()


def with_empty_cache(scratch: str, root: Path) -> harness.Result:
    os.environ["FEEDLINE_CACHE"] = tempfile.mkdtemp(dir=scratch)
    return forked(ImageFolder, root)


def with_a_file_added(root: Path) -> harness.Result:
    with tempfile.NamedTemporaryFile(suffix=".JPEG", dir=min(root.iterdir())):
        return forked(ImageFolder, root)


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--classes", type=int, default=1000, help=f"each has {FILES_PER_CLASS} empty files")
    parser.add_argument("--keep", type=Path, help="an empty folder in which to keep the files for later runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for root in make_trees((options.keep or Path(scratch)).absolute(), options.classes):
            contenders = {
                "torchvision": partial(forked, torchvision.datasets.ImageFolder, root),
                "feedline, first start": partial(with_empty_cache, scratch, root),
                "feedline, warm start": partial(forked, ImageFolder, root),
                "feedline, a file added": partial(with_a_file_added, root),
            }
            for name, results in harness.interleaved(contenders, options.rounds).items():
                if results:
                    seconds, each, held, peak = (
                        harness.spread(harness.rates(results, key), style)
                        for key, style in {
                            "seconds": ".3f",
                            "microseconds": ".2f",
                            "held": ".0f",
                            "peak": ".0f",
                        }.items()
                    )
                    print(
                        f"{results[0]['files']:,} files, {name}: {seconds} s; "
                        f"a file: {each} µs, {held} bytes held, {peak} at the peak",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
