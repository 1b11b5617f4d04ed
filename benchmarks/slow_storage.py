"""The rate on slow storage, as a share of the rate from memory: python benchmarks/slow_storage.py PHOTOS

A preloaded library delays every open, stat and read of the data, and in some cases of the cache directory too. Each
figure is one whole epoch, from `iter` on, in a process of its own and with every seek point recorded.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import harness
import psutil

LIBRARY = harness.WORK_FOLDER / "slow_storage.so"
SHARD_SAMPLES = 500


class Case(NamedTuple):
    loader: str
    is_cache_slow: bool = False
    is_cold: bool = False


CASES = {
    "folder": Case("folder"),
    "folder, cold page cache": Case("folder", is_cold=True),
    "folder, slow cache directory": Case("folder", is_cache_slow=True),
    "shards": Case("shards"),
    "shards, slow cache directory": Case("shards", is_cache_slow=True),
    "folder, own transform": Case("own transform"),
    "DataLoader": Case("DataLoader"),
    "DataLoader, slow cache directory": Case("DataLoader", is_cache_slow=True),
}


def unchanged(image: Any) -> Any:
    return image


def make_loader(kind: str, root: Path, batch_size: int) -> Any:
    import torchvision
    from torchvision import transforms as T

    import feedline

    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(harness.MEAN, harness.STD)]
    if kind == "DataLoader":
        dataset = torchvision.datasets.ImageFolder(root / "data" / "folder", T.Compose(steps))
        return feedline.DataLoader(dataset, batch_size, shuffle=True, num_workers=len(os.sched_getaffinity(0)))
    if kind == "shards":
        source: Any = feedline.Tars(root / "data" / "*.tar", T.Compose(steps))
    else:
        source = feedline.ImageFolder(root / "data" / "folder", T.Compose([unchanged] * (kind != "folder") + steps))
    return feedline.Loader(source, batch_size, shuffle=True)


def write_shards(folder: Path) -> None:
    files = sorted(folder.glob("*/*"))
    label = folder.with_name("label")
    label.write_text("0")
    for first in range(0, len(files), SHARD_SAMPLES):
        with tarfile.open(folder.with_name(f"{first:08}.tar"), "w") as shard:
            for number, file in enumerate(files[first : first + SHARD_SAMPLES], first):
                shard.add(file, f"{number}.jpg")
                shard.add(label, f"{number}.cls")


def slow_down(number: int, folder: Path, milliseconds: float) -> None:
    library = ctypes.CDLL(str(LIBRARY))
    (ctypes.c_char * 4096 * 2).in_dll(library, "slow_folder")[number].value = bytes(folder)
    (ctypes.c_long * 2).in_dll(library, "slow_microseconds")[number] = round(1000 * milliseconds)


def forget_pages(root: Path) -> None:
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def own_megabytes(processes: list[psutil.Process]) -> float:
    """Count the memory that no file backs. Unlike the PSS, this is quick enough to read after each batch."""
    total = 0
    for process in filter(psutil.Process.is_running, processes):
        memory = process.memory_info()
        total += memory.rss - memory.shared
    return total / 1e6


def epoch(case: Case, milliseconds: float, root: Path, batch_size: int) -> harness.Result:
    slow_down(0, root / "data", 0)
    slow_down(1, root / "cache", 0)
    loader = make_loader(case.loader, root, batch_size)
    if case.is_cold:
        forget_pages(root)
    slow_down(0, root / "data", milliseconds)
    slow_down(1, root / "cache", milliseconds * case.is_cache_slow)
    began, images, memory, processes = time.perf_counter(), 0, 0.0, []
    for _, labels in loader:
        processes = processes or [psutil.Process(), *psutil.Process().children()]
        images, memory = images + len(labels), max(memory, own_megabytes(processes))
    return {"rate": images / (time.perf_counter() - began), "megabytes": memory}


def forked(job: Callable[[], harness.Result]) -> harness.Result:
    """Forking spares each measurement the import of torch."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=lambda: sender.send(job()))
    process.start()
    sender.close()
    result: harness.Result = receiver.recv()
    process.join()
    return result


def preload() -> None:
    """Build the library, and start this script again with it."""
    if str(LIBRARY) not in os.environ.get("LD_PRELOAD", ""):
        LIBRARY.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", Path(__file__).with_suffix(".c"), "-o", LIBRARY, "-ldl"], check=True
        )
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "LD_PRELOAD": str(LIBRARY)})


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=3072)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--delays", type=float, nargs="+", default=[5, 20], help="in milliseconds")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    options = parser.parse_args()
    preload()
    warnings.filterwarnings("ignore", "Part of each sample runs as Python code")
    from feedline.image.lazy import why_off

    with tempfile.TemporaryDirectory(dir=harness.WORK_FOLDER) as name:
        root = Path(name)
        os.environ["FEEDLINE_CACHE"] = str(root / "cache")
        write_shards(harness.copy_photos(options.photos, root / "data" / "folder", options.images))
        make_loader("folder", root, 1)  # This and the next line do the imports and trials that only a first epoch has.
        why_off()
        run = partial(epoch, root=root, batch_size=options.batch_size)
        for kind in "folder", "shards":
            forked(partial(run, Case(kind), 0))
        os.sync()
        contenders = {}
        for title in options.cases:
            case = CASES[title]
            contenders[case.loader] = partial(forked, partial(run, Case(case.loader), 0))
            contenders |= {f"{title} {each}": partial(forked, partial(run, case, each)) for each in options.delays}
        results = harness.interleaved(contenders, options.rounds)

    def row(title: str) -> list[str]:
        local, slow = results[CASES[title].loader], [results[f"{title} {delay}"] for delay in options.delays]
        extra = max(max(harness.rates(each, "megabytes")) for each in slow) - min(harness.rates(local, "megabytes"))
        shares = [harness.ratio(each, local, "rate") for each in slow]
        return [title, harness.spread(harness.rates(local, "rate")), *shares, f"{extra:,.0f}"]

    titles = ["Case", "Images/s from memory", *(f"Share at {delay:g} ms" for delay in options.delays), "Extra MB"]
    harness.table(titles, map(row, options.cases))


if __name__ == "__main__":
    main()
