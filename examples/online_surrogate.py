"""Trains a surrogate of the heat equation while two solvers are still producing its data.

python examples/online_surrogate.py

It starts a private redis-server on loopback, two solvers that stream their fields to it, and a two-rank DDP job.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import redis
from numpy.typing import NDArray

import feedline

STREAM = "heat"
SOLVERS, RANKS = 2, 2
GRID, PLATES, TIME_STEPS = 24, 32, 12


def simulate(rng: np.random.Generator, plates: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Periodic plates with a few hot spots each, before and after the heat has spread: two of (plates, 1, y, x)."""
    shape = plates, 1, GRID, GRID
    field = before = np.where(rng.random(shape) < 0.05, rng.uniform(2, 10, shape), 0).astype(np.float32)
    for _ in range(TIME_STEPS):
        neighbours = sum(np.roll(field, shift, axis) for shift in (-1, 1) for axis in (2, 3))
        field = field + 0.1 * (neighbours - 4 * field)
    return before, field


def solve(url: str, number: int, chunks: int) -> None:
    """A simulation needs only these lines, and never imports torch."""
    rng = np.random.default_rng([1, number])
    with feedline.StreamWriter(url, STREAM, writers=SOLVERS) as out:
        for _ in range(chunks):
            before, after = simulate(rng, PLATES)
            out.put(samples=before, targets=after)
            time.sleep(0.2 + 0.1 * number)  # real solvers are slower than this one, and never equally fast
        out.finish()


def train(url: str, rank: int, rendezvous: str) -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 5, padding=2, padding_mode="circular"),
        nn.GELU(),
        nn.Conv2d(8, 1, 5, padding=2, padding_mode="circular"),
    )
    replicas = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    held_out = [torch.from_numpy(fields) for fields in simulate(np.random.default_rng(0), 64)]

    def report(progress: str) -> None:
        if rank == 0:
            with torch.no_grad():
                error = nn.functional.mse_loss(model(held_out[0]), held_out[1])
            print(f"{progress}: held-out error {error:.5f}", flush=True)

    report("untrained")
    # A replay buffer: each epoch covers the newest samples, and both ranks agree on which those are.
    stream = feedline.RedisStream(url, STREAM, window=512, timeout=60)
    with feedline.Loader(stream, global_batch_size=32, shuffle=True, drop_last=True) as loader:
        steps = 0
        while not loader.finished:
            for before, after in loader:
                optimizer.zero_grad()
                nn.functional.mse_loss(replicas(before), after).backward()
                optimizer.step()
                steps += 1
                if steps % 100 == 0:
                    report(f"step {steps}, epoch {loader.epoch}")
    report(f"the stream has ended, after {steps} steps")
    del replicas  # if it outlives the process group, gloo's teardown can deadlock on the GIL
    dist.destroy_process_group()


@contextlib.contextmanager
def running(*command: object) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that is stopped on the way out. In a session of its own, so that Ctrl-C reaches only the launcher."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}  # loopback
    with subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_up(url: str, server: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + 30
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(redis.ConnectionError), redis.Redis.from_url(url) as client:
            client.ping()
            return
        time.sleep(0.05)
    sys.exit("redis-server did not start.")


def wait_for_all(processes: list["subprocess.Popen[bytes]"]) -> None:
    while (codes := {process.poll() for process in processes}) != {0}:
        if codes - {0, None}:
            sys.exit("A solver or a rank failed; see above.")
        time.sleep(0.1)


def launch(chunks: int) -> None:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        sys.exit("redis-server is not on the PATH; install it, as with `apt-get install redis-server`.")
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"redis://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as started:
        settings = "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder, "--logfile", "log"
        wait_until_up(url, started.enter_context(running(program, *settings)))
        print(f"Watch it with: feedline stream {url}", flush=True)
        script = sys.executable, __file__, f"--url={url}", f"--chunks={chunks}", f"--rendezvous={folder}/ranks"
        roles = [f"--rank={rank}" for rank in range(RANKS)] + [f"--solver={number}" for number in range(SOLVERS)]
        wait_for_all([started.enter_context(running(*script, role)) for role in roles])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chunks", type=int, default=60, help=f"chunks of {PLATES} plates that each solver writes")
    for name, kind in ("--url", str), ("--rendezvous", str), ("--rank", int), ("--solver", int):
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)  # how the launcher starts its processes
    options = parser.parse_args()
    if options.chunks < 1:
        parser.error(f"--chunks={options.chunks} leaves nothing to train on; use 1 or more.")
    if options.solver is not None:
        solve(options.url, options.solver, options.chunks)
    elif options.rank is not None:
        train(options.url, options.rank, options.rendezvous)
    else:
        try:
            launch(options.chunks)
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    main()
