"""The share of a sample's cost that is spent under the GIL, which no number of threads can run side by side.

py-spy looks at the loader from outside at a fixed rate, and counts how often any thread holds the GIL.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import loaders
import psutil

import feedline

LOOKS_A_SECOND = 500


def spy(process: int, seconds: int) -> tuple[int, int]:
    """The looks that found the GIL held, and those that could not be read."""
    with tempfile.TemporaryDirectory() as scratch:
        stacks = Path(scratch, "stacks")
        options = f"--gil --nonblocking --format raw --rate {LOOKS_A_SECOND} --duration {seconds} --pid {process}"
        command = [Path(sys.executable).with_name("py-spy"), "record", *options.split(), "--output", stacks]
        summary = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        held = sum(int(line.rpartition(" ")[2]) for line in stacks.read_text().splitlines())
    return held, int(summary.rpartition("Errors:")[2].split()[0])


def feed(root: str, threads: int) -> harness.Result:
    """Says when the index is complete, and goes on until it is ended."""
    dataset = loaders.dataset(feedline, Path(root), "training")
    loader = feedline.Loader(dataset, loaders.BATCH_SIZE, shuffle=True, num_workers=threads)
    harness.timed_epochs(loader, 2)
    print(flush=True)
    while True:
        harness.timed_epochs(loader, 1)


def share(root: Path, threads: int, seconds: int) -> float:
    with harness.started(root=str(root), threads=threads) as process:
        process.stdout.readline()
        times = psutil.Process(process.pid).cpu_times
        before, start = sum(times()[:2]), time.perf_counter()
        held, unread = spy(process.pid, seconds)
        busy_cores = (sum(times()[:2]) - before) / (time.perf_counter() - start)
    # A look fails when the stack changes under it, which takes the GIL.
    return (held + unread) / (LOOKS_A_SECOND * seconds) / busy_cores


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--seconds", type=int, default=15)
    options = parser.parse_args()
    threads = max(1, len(os.sched_getaffinity(0)) - 1)  # py-spy needs a core
    with tempfile.TemporaryDirectory() as scratch:
        root = harness.copy_photos(options.photos, Path(scratch))
        shares = [share(root, threads, options.seconds) for _ in range(options.rounds)]
    print(f"Under the GIL, training transform on {threads} thread(s): {harness.spread(shares, '.2%')} of the CPU time")


if __name__ == "__main__":
    harness.run(main, feed)
