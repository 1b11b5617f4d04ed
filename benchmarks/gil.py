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
import tars
from torchvision import transforms as T

import feedline

LOOKS_A_SECOND = 500
CASES = {
    "training": "The training transform",
    "deit": "The DeiT recipe with Mixup",
    "trivial": "The training transform with TrivialAugmentWide",
    "jitter": "The training transform with colour jitter",
    "tuples": "Shards, as (image, label)",
    "dicts": "Shards, as dicts of an image, a label and a key",
}
SHARD_FIELDS = {"tuples": ("jpg", "cls"), "dicts": {"image": "jpg", "label": "cls", "key": "__key__"}}


def spy(process: int, seconds: int) -> tuple[int, int]:
    """The looks that found the GIL held, and those that could not be read."""
    with tempfile.TemporaryDirectory() as scratch:
        stacks = Path(scratch, "stacks")
        options = f"--gil --nonblocking --format raw --rate {LOOKS_A_SECOND} --duration {seconds} --pid {process}"
        command = [Path(sys.executable).with_name("py-spy"), "record", *options.split(), "--output", stacks]
        summary = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        held = sum(int(line.rpartition(" ")[2]) for line in stacks.read_text().splitlines())
    return held, int(summary.rpartition("Errors:")[2].split()[0])


def loader_for(case: str, folder: Path, threads: int) -> feedline.Loader:
    steps = loaders.pillow_transform("training").transforms
    steps[2:2] = {"trivial": [T.TrivialAugmentWide()], "jitter": [T.ColorJitter(0.4, 0.4, 0.4, 0.1)]}.get(case, [])
    transform = loaders.pillow_transform("deit") if case == "deit" else T.Compose(steps)
    if case in SHARD_FIELDS:
        dataset = feedline.Tars(folder / "shards" / "*.tar", transform, fields=SHARD_FIELDS[case])
    else:
        dataset = feedline.ImageFolder(folder / "photos", transform)
    mixup = feedline.Mixup(**loaders.MIXING) if case == "deit" else None
    return feedline.Loader(dataset, loaders.BATCH_SIZE, shuffle=True, num_workers=threads, batch_transform=mixup)


def feed(case: str, folder: str, threads: int) -> harness.Result:
    """Says when the index is complete, and goes on until it is ended."""
    loader = loader_for(case, Path(folder), threads)
    harness.timed_epochs(loader, 1)
    while True:
        batches = iter(loader)
        next(batches)
        print(flush=True)
        harness.timed_epochs(batches, 1)


def shares(case: str, folder: Path, threads: int, seconds: int, rounds: int) -> list[float]:
    results = []
    with harness.started(case=case, folder=str(folder), threads=threads) as process:
        if not process.stdout.readline():
            sys.exit(f"The case {case} failed.")
        watched = psutil.Process(process.pid)
        if watched.children():
            sys.exit(f"The case {case} runs in worker processes, so one GIL says nothing about it.")
        for _ in range(rounds):
            before, start = sum(watched.cpu_times()[:2]), time.perf_counter()
            held, unread = spy(process.pid, seconds)
            busy_cores = (sum(watched.cpu_times()[:2]) - before) / (time.perf_counter() - start)
            # A look fails when the stack changes under it, which takes the GIL.
            results.append((held + unread) / (LOOKS_A_SECOND * seconds) / busy_cores)
    return results


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seconds", type=int, default=3, help="of each round")
    options = parser.parse_args()
    threads = max(1, len(os.sched_getaffinity(0)) - 1)  # py-spy needs a core
    with tempfile.TemporaryDirectory() as scratch:
        tars.write_shards(harness.copy_photos(options.photos, Path(scratch, "photos")), Path(scratch, "shards"))
        rows = (
            [CASES[case], harness.spread(shares(case, Path(scratch), threads, options.seconds, options.rounds), ".1%")]
            for case in options.cases
        )
        harness.table(["Work", f"CPU time under the GIL, on {threads} thread(s)"], rows)


if __name__ == "__main__":
    harness.run(main, feed)
