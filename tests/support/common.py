"""Data and checks that several test modules share."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from torchvision import transforms as T

import feedline
from feedline.runtime.collation import map_tensors

TESTS = Path(__file__).parents[1]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def augment(size=16):
    return T.Compose([T.RandomResizedCrop(size), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])


def picture(seed, width, height):
    """Smooth colour with some grain, so that both wrong places and wrong filters show."""
    rng = np.random.default_rng(seed)
    smooth = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    return Image.fromarray((np.asarray(smooth) + rng.normal(0, 12, (height, width, 3))).clip(0, 255).astype(np.uint8))


def write_folder(root, count, size=None):
    """`count` JPEGs, each in a class of its own, so that a label names its sample."""
    for number in range(count):
        folder = Path(root, f"{number:03}")
        folder.mkdir(parents=True)
        width, height = size or (40 + 7 * (number % 9), 36 + 11 * (number % 5))
        picture(number, width, height).save(folder / "image.jpg", quality=90, subsampling=number % 3)
    return root


def write_imagenet(root):
    """Write twelve classes of one image each. The validation split lacks the first three."""
    shutil.copytree(write_folder(root / "train", 12), root / "val", ignore=shutil.ignore_patterns("00[012]"))
    return root


def stalling_folder(root):
    """Write a folder of images in which reading sample 5 waits for ever."""
    write_folder(root, 8, size=(30, 30))
    (root / "005/image.jpg").unlink()
    os.mkfifo(root / "005/image.jpg")
    return root


def ids(count, *arguments, **options):
    """A loader whose batches are the samples' own indices."""
    return feedline.Loader(range(count), *arguments, **{"num_workers": 0, **options})


def listed(loader):
    return [batch.tolist() for batch in loader]


def tensors_in(batch):
    found = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, batch)
    return found


def rows(batch):
    """Each sample of a batch, as the bytes of its tensors."""
    columns = [[row.clone().reshape(-1).view(torch.uint8).numpy().tobytes() for row in t] for t in tensors_in(batch)]
    assert columns
    return list(zip(*columns, strict=True))


def interleave(shares):
    """The global batch: rank r holds every W-th of its samples, starting at r."""
    whole = [None] * sum(map(len, shares))
    for rank, share in enumerate(shares):
        whole[rank :: len(shares)] = share
    return whole


def on_ranks(dataset, ranks, **options):
    return [feedline.Loader(dataset, topology=feedline.Topology(rank, ranks), **options) for rank in range(ranks)]


def global_batches(loaders, epochs=1):
    """Every global batch of the next epochs, one rank after another playing its part."""
    shares = [[rows(batch) for _ in range(epochs) for batch in loader] for loader in loaders]
    return [interleave(step) for step in zip(*shares, strict=True)]


def count_shown(caught):
    """`pytest.warns` also records Python's notice about a fork beside threads, which users are not shown."""
    return sum(not (each.category is DeprecationWarning and "multi-threaded" in str(each.message)) for each in caught)


def running():
    """Feedline's threads and this process's workers."""
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("feedline")}
    return threads | workers_of(os.getpid())


def workers_of(pid):
    """A process's children and theirs, apart from multiprocessing's own helpers."""
    found = set()
    for child in psutil.Process(pid).children(recursive=True):
        try:
            command = " ".join(child.cmdline())
            is_helper = child.ppid() == pid and ("resource_tracker" in command or "forkserver" in command)
        except psutil.NoSuchProcess:
            continue
        if not is_helper:
            found.add(child)
    return found


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def job_environment():
    loopback = socket.if_indextoname(1)
    return {**os.environ, "PYTHONPATH": str(TESTS), "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}


def torchrun_command(ranks, script, *arguments, forked=False, preloaded="torchvision"):
    """Forked ranks share the seconds that torch's import takes. They also share hash seeds, so not all jobs fork."""
    launcher = ["-m", "torch.distributed.run"]
    if forked:
        program = f"import {preloaded}, torch.distributed.run as run; run.main()"
        launcher = ["-c", program, "--run-path", "--start-method=fork"]
    layout = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, *launcher, *layout, str(script), *map(str, arguments)]


def torchrun(ranks, script, *arguments, **launch):
    """Run a real job on loopback, and return what it printed."""
    command = torchrun_command(ranks, script, *arguments, **launch)
    with subprocess.Popen(
        command, env=job_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output = job.communicate(timeout=280)[0]
        finally:
            job.terminate()  # torchrun then stops its ranks
    assert job.returncode == 0, output
    return output


def method_of(loader):
    """`explain()` without the line that depends on what was cached."""
    return [line for line in loader.explain().splitlines() if not line.startswith("Listing:")]
