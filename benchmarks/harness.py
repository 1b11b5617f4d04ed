"""What the benchmarks share: their files, and running contenders in turn, each in a process of its own."""

import argparse
import contextlib
import hashlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

Result = dict[str, Any]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PROJECT = Path(__file__).resolve().parent.parent
WORK_FOLDER = PROJECT / "build" / "benchmarks"


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def copy_photos(photos: Path, target: Path, count: int = 4000) -> Path:
    """Copy class folders of JPEGs until there are `count`, each with its own comment so that no two files are equal."""
    originals = sorted(path for path in photos.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not originals:
        sys.exit(f"{photos} has no JPEGs in class folders.")
    for number in range(count):
        original = originals[number % len(originals)]
        data, comment = original.read_bytes(), f"copy {number:08}".encode()
        (target / original.parent.name).mkdir(parents=True, exist_ok=True)
        segment = b"\xff\xfe" + (len(comment) + 2).to_bytes(2, "big") + comment
        (target / original.parent.name / f"{number}.jpg").write_bytes(data[:2] + segment + data[2:])
    return target


def timed_epochs(loader: Iterable[Any], epochs: int) -> list[float]:
    """The seconds of each epoch, for a loop that does nothing with its batches."""
    marks = [time.perf_counter()]
    for _ in range(epochs):
        for _batch in loader:
            pass
        marks.append(time.perf_counter())
    return [marks[epoch + 1] - marks[epoch] for epoch in range(epochs)]


def processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def megabytes() -> float:
    """The memory of this process and its workers, with shared pages counted once (PSS)."""
    own = psutil.Process()
    return sum(each.memory_full_info().pss for each in [own, *own.children(recursive=True)]) / 1e6


def peak_bytes() -> int:
    """The most memory that this program has held. getrusage would count the peak of the process that started it too."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


@contextlib.contextmanager
def started(**settings: Any) -> Iterator[subprocess.Popen]:
    """The running script's `measure(**settings)` in a new process, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "FEEDLINE_CACHE": cache, "BENCHMARK_SETTINGS": json.dumps(settings)}
        with subprocess.Popen([sys.executable, sys.argv[0]], env=environment, stdout=subprocess.PIPE) as process:
            try:
                yield process
            finally:
                process.kill()


def apart(**settings: Any) -> Result:
    with started(**settings) as process:
        output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"The measurement with {settings} failed.")
    result: Result = json.loads(output.splitlines()[-1])
    return result


def run(main: Callable[[], None], measure: Callable[..., Result]) -> None:
    if settings := os.environ.get("BENCHMARK_SETTINGS"):
        print(json.dumps(measure(**json.loads(settings))))
    else:
        main()


def interleaved(contenders: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Each contender once a round, so that all meet the same drift in the machine's speed."""
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            results[name].append(contender())
    return results


def rates(results: list[Result], key: str) -> list[float]:
    return [result[key] for result in results]


def spread(values: list[float], style: str = ",.0f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def compare(title: str, results: Mapping[str, list[Result]], key: str, ours: str = "feedline") -> None:
    """Print our rate against the best of the others; the ratio is taken round by round."""
    best = max((name for name in results if name != ours), key=lambda n: statistics.median(rates(results[n], key)))
    own, other = rates(results[ours], key), rates(results[best], key)
    times = ratio(results[ours], results[best], key)
    print(f"{title}: {ours} {spread(own)}/s, {best} {spread(other)}/s, ratio {times}", flush=True)


def ratios(own: list[Result], other: list[Result], key: str) -> list[float]:
    """They are taken round by round."""
    return [one[key] / two[key] for one, two in zip(own, other, strict=True)]


def ratio(own: list[Result], other: list[Result], key: str) -> str:
    return spread(ratios(own, other, key), ".2f")


def table(titles: list[str], rows: Iterable[Iterable[Any]]) -> None:
    """Print Markdown."""
    print(f"\n| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def label(photos: Path) -> str:
    """A name for files made from these photos, so that those kept from other photos are not mistaken for them."""
    return f"photos-{hashlib.sha256(bytes(photos.resolve())).hexdigest()[:8]}"
