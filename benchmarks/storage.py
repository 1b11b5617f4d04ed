"""Shards behind a slow S3 endpoint against the same shards on disk: speed, bytes fetched, and how well blocks mix."""

import io
import itertools
import os
import statistics
import tarfile
import tempfile
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import harness
import numpy as np
from torchvision import transforms as T

import feedline

BATCH_SIZE, SHARDS = 128, 8
PARTS = ["speed", "bytes", "mixing"]


class Bucket(ThreadingHTTPServer):
    """Serves a folder on loopback, and waits before each answer. It shares the machine's cores with the loader."""

    request_queue_size = 1024

    def __init__(self, root: Path, delay: float) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.root, self.delay = root, delay
        self.sent: list[int] = []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *arguments: Any) -> None:
        """A loader that closes hangs up."""


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Bucket

    def do_GET(self) -> None:
        time.sleep(self.server.delay)
        path = self.server.root / self.path.rpartition("/")[2]
        size, asked = path.stat().st_size, self.headers["Range"]
        first, last = map(int, asked.removeprefix("bytes=").split("-")) if asked else (0, size - 1)
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", str(last + 1 - first))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string(0))
        if asked:
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append(last + 1 - first)
            with path.open("rb") as file:
                self.connection.sendfile(file, first, last + 1 - first)

    do_HEAD = do_GET

    def log_message(self, *arguments: Any) -> None:
        pass


def write_shards(photos: Path, root: Path, count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        files = sorted(harness.copy_photos(photos, Path(scratch), count).glob("*/*"))
        classes = sorted({file.parent.name for file in files})
        for shard in range(SHARDS):
            with tarfile.open(root / f"{shard}.tar", "w", format=tarfile.GNU_FORMAT) as archive:
                for file in files[shard * count // SHARDS : (shard + 1) * count // SHARDS]:
                    archive.add(file, file.name)
                    label, header = b"%d" % classes.index(file.parent.name), tarfile.TarInfo(f"{file.stem}.cls")
                    header.size = len(label)
                    archive.addfile(header, io.BytesIO(label))


def open_shards(root: str, endpoint: str | None, cache_bytes: float = 0) -> feedline.Tars:
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(harness.MEAN, harness.STD)]
    options = {"endpoint": endpoint, "access_key_id": "dummy", "secret_access_key": "dummy", "region": "us-east-1"}
    pattern = f"{'s3://bucket' if endpoint else root}/{{0..{SHARDS - 1}}}.tar"
    return feedline.Tars(pattern, T.Compose(steps), cache_bytes=cache_bytes, storage_options=options)


def measure(root: str, endpoint: str | None, cache_bytes: float = 0) -> harness.Result:
    dataset = open_shards(root, endpoint, cache_bytes)
    first, *later = harness.timed_epochs(feedline.Loader(dataset, BATCH_SIZE, shuffle="blocks"), 4)
    return {"first": len(dataset) / first, "later": len(dataset) * len(later) / sum(later)}


def report_speed(bucket: Bucket, rounds: int) -> None:
    run = partial(harness.apart, root=str(bucket.root))
    contenders = {
        "local": partial(run, endpoint=None),
        "remote": partial(run, endpoint=bucket.endpoint),
        "cached": partial(run, endpoint=bucket.endpoint, cache_bytes=1e10),
    }
    results = harness.interleaved(contenders, rounds)
    for name in "remote", "cached":
        pair = {each: results[each] for each in (name, "local")}
        harness.compare("first epoch", pair, "first", name)
        harness.compare("later epochs", pair, "later", name)


def report_bytes(bucket: Bucket) -> None:
    """One process plays the ranks in turn. With no cache they share nothing, as on different nodes."""
    total = sum(path.stat().st_size for path in bucket.root.iterdir())
    dataset = open_shards(str(bucket.root), bucket.endpoint)
    for ranks in 1, 2, 4, 8:
        bucket.sent.clear()
        for rank in range(ranks):
            with feedline.Loader(dataset, BATCH_SIZE, "blocks", topology=feedline.Topology(rank, ranks)) as loader:
                harness.timed_epochs(loader, 1)
        print(
            f"{ranks} rank(s): {sum(bucket.sent) / total:.3f} times the shards' {total / 1e6:,.0f} MB an epoch, in "
            f"{len(bucket.sent):,} reads of {statistics.mean(bucket.sent) / 1e6:.1f} MB",
            flush=True,
        )


def report_mixing(size: int = 1_281_167, classes: int = 1000, batch: int = 1024, steps: int = 64) -> None:
    """ImageNet's shape, in blocks of 16 as its photos would be."""
    layouts = {"sorted by class": np.arange(size) * classes // size}
    layouts["in random order"] = np.random.default_rng(0).permutation(layouts["sorted by class"])
    for shuffle, lanes in (True, 64), ("blocks", 64), ("blocks", 256), ("blocks", 1024):
        loader = feedline.Loader(range(size), batch, shuffle, lanes=lanes, num_workers=0)
        order = np.stack(list(itertools.islice(loader, steps)))
        for layout, labels in layouts.items():
            counts = [np.mean([len(set(run)) for run in labels[order].reshape(-1, n * batch)]) for n in (1, 16)]
            name = "full shuffle" if shuffle is True else f"blocks in {lanes} lanes"
            print(f"{name}, stored {layout}: {counts[0]:.0f} classes in a batch of {batch}, {counts[1]:.0f} in 16")


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--files", type=int, default=4000)
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to every request")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    for name in [name for name in os.environ if name.upper().startswith("AWS_") or name.upper().endswith("_PROXY")]:
        del os.environ[name]
    if {"speed", "bytes"} & set(options.parts):
        with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as cache:
            os.environ["FEEDLINE_CACHE"] = cache
            write_shards(options.photos, Path(root), options.files)
            bucket = Bucket(Path(root), options.delay)
            if "speed" in options.parts:
                report_speed(bucket, options.rounds)
            if "bytes" in options.parts:
                report_bytes(bucket)
    if "mixing" in options.parts:
        report_mixing()


if __name__ == "__main__":
    harness.run(main, measure)
