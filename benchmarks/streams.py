"""Feedline's RedisStream against plain pipelined redis-py reads of the same bytes, on a private server."""

import itertools
import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import harness
import numpy as np
import redis

import feedline

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.redis_servers import RedisServer

SAMPLE_BYTES, SAMPLES, BATCH_SIZE = 65536, 4096, 64
SMALL_SAMPLE_BYTES, CHUNK_SAMPLES, WINDOW = 1024, 4, 4000


def measure(
    url: str, name: str, samples: int, pipelined: int | None = None, window: int | None = None
) -> harness.Result:
    if pipelined is None:
        stream = feedline.RedisStream(url, name, window=window)
        with feedline.Loader(stream, BATCH_SIZE, shuffle=True) as loader:
            batches, began = itertools.chain.from_iterable(itertools.repeat(loader)), time.perf_counter()
            samples = sum(len(targets) for _, targets in itertools.islice(batches, samples // BATCH_SIZE))
            seconds = time.perf_counter() - began
    else:
        client = redis.Redis.from_url(url, protocol=2, socket_read_size=1 << 18)
        samples -= samples % pipelined
        order, began = np.random.default_rng(0).permutation(samples) % SAMPLES, time.perf_counter()
        for indices in order.reshape(-1, pipelined).tolist():
            pipeline = client.pipeline(transaction=False)
            for index in indices:
                pipeline.get(f"plain:{index}")
            pipeline.execute()
        seconds = time.perf_counter() - began
    return {"megabytes": samples * SAMPLE_BYTES / 1e6 / seconds, "microseconds": 1e6 * seconds / samples}


def take_in(url: str, name: str, chunk: np.ndarray, epochs: int = 40) -> harness.Result:
    """From a new chunk to the first batch of an epoch that covers it."""
    loader = feedline.Loader(feedline.RedisStream(url, name), BATCH_SIZE, shuffle=True, num_workers=0)
    with feedline.StreamWriter(url, name) as out, loader:
        began = time.perf_counter()
        for epoch in range(epochs):
            out.put(samples=chunk, targets=np.arange(len(chunk)))
            loader.set_epoch(epoch)
            next(iter(loader))
        return {"microseconds": 1e6 * (time.perf_counter() - began) / epochs}


def write(url: str, name: str, chunks: int, chunk: np.ndarray) -> None:
    began = time.perf_counter()
    with feedline.StreamWriter(url, name) as out:
        for _ in range(chunks):
            out.put(samples=chunk, targets=np.arange(len(chunk)))
    seconds = time.perf_counter() - began
    print(
        f"Writing {chunks:,} chunks of {chunk.nbytes / 1e3:,.0f} kB: {1e6 * seconds / chunks:,.0f} µs each, "
        f"{chunks * chunk.nbytes / 1e6 / seconds:,.0f} MB/s",
        flush=True,
    )


def throughput(server: RedisServer, options: Namespace) -> None:
    chunk = np.random.default_rng(0).random((32, SAMPLE_BYTES // 4), np.float32)
    write(server.url, "large", SAMPLES // len(chunk), chunk)
    for index in range(SAMPLES):
        server.client.set(f"plain:{index}", chunk[index % len(chunk)].tobytes())
    read = partial(harness.apart, url=server.url, name="large", samples=options.samples)
    contenders = {"feedline": read} | {f"redis-py, {n} GETs a time": partial(read, pipelined=n) for n in (16, 64)}
    harness.compare("64 kB samples, in MB", harness.interleaved(contenders, options.rounds), "megabytes")


def growth(server: RedisServer, options: Namespace) -> None:
    chunk, contenders, intakes = np.zeros((CHUNK_SAMPLES, SMALL_SAMPLE_BYTES), np.uint8), {}, {}
    for chunks in 1_000, options.chunks:
        write(server.url, f"small-{chunks}", chunks, chunk)
        read = partial(measure, url=server.url, name=f"small-{chunks}", samples=options.samples)
        contenders[f"A 1 kB sample of {chunks:,} chunks"] = read
        intakes[f"Taking in a chunk after {chunks:,}"] = partial(take_in, server.url, f"small-{chunks}", chunk)
    contenders[f"A 1 kB sample of the newest {WINDOW:,} of {chunks:,} chunks"] = partial(read, window=WINDOW)
    for name, results in harness.interleaved(contenders | intakes, options.rounds).items():
        print(f"{name}: {harness.spread(harness.rates(results, 'microseconds'), ',.1f')} µs")


def main() -> None:
    parser = harness.arguments(__doc__)
    parts = {"throughput": throughput, "growth": growth}
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--samples", type=int, default=32768, help="read in each measurement")
    parser.add_argument("--chunks", type=int, default=100_000, help="in the long stream")
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with RedisServer() as server:
            parts[name](server, options)


if __name__ == "__main__":
    harness.run(main, measure)
