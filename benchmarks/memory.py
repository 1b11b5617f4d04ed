"""The peak memory of each epoch of the training transform, beside that of torchvision in a DataLoader."""

import argparse
import contextlib
import os
import select
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import harness
import loaders
import psutil

SLOW_STEP_SECONDS = 0.4  # slower than either loader, so that their queues fill


def measure(root: str, stock: bool, epochs: int, step_seconds: float) -> harness.Result:
    cores = len(os.sched_getaffinity(0))
    loader = loaders.stock(Path(root), "training", cores, False) if stock else loaders.ours(Path(root), "training")
    for _ in range(epochs):
        for _batch in loader:
            time.sleep(step_seconds)
        print(flush=True)
    return {}


def peaks(**settings: Any) -> list[int]:
    """Watched from outside: the loop itself would only see the moments at which a batch has just arrived."""
    found, peak, shared_before = [], 0.0, psutil.virtual_memory().shared
    with harness.started(**settings) as process:
        while len(found) < settings["epochs"]:
            with contextlib.suppress(psutil.NoSuchProcess):
                own = psutil.Process(process.pid)
                private = sum(map(pss_without_shared_memory, [own, *own.children(recursive=True)]))
                peak = max(peak, private + psutil.virtual_memory().shared - shared_before)
            if select.select([process.stdout], [], [], 0.05)[0]:
                if not process.stdout.readline():
                    sys.exit("The loader failed.")
                found.append(round(peak / 1e6))
                peak = 0
    return found


def pss_without_shared_memory(process: psutil.Process) -> int:
    """That is counted for the whole machine, since a batch in the DataLoader's queue is mapped by no process."""
    with contextlib.suppress(OSError, KeyError):  # it has just ended
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
        kilobytes = {line.split(":")[0]: int(line.split()[1]) for line in lines}
        return 1024 * (kilobytes["Pss"] - kilobytes["Pss_Shmem"])
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    photos = parser.parse_args().photos
    with tempfile.TemporaryDirectory() as scratch:
        root = str(harness.copy_photos(photos, Path(scratch)))
        for name, stock, epochs in ("Feedline", False, 20), ("torchvision", True, 3):
            for step_seconds, count in (0, epochs), (SLOW_STEP_SECONDS, 2):
                found = peaks(root=root, stock=stock, epochs=count, step_seconds=step_seconds)
                print(f"{name}, steps of {step_seconds} s, peak MB by epoch: {found}", flush=True)


if __name__ == "__main__":
    harness.run(main, measure)
