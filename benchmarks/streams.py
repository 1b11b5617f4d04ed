"""Feedline's RedisStream against plain pipelined redis-py reads of the same bytes, on a private server."""

import sys
import time
from functools import partial
from pathlib import Path

import harness
import numpy as np
import redis

import feedline

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from redis_servers import RedisServer

SAMPLE_BYTES, SAMPLES, BATCH_SIZE = 65536, 4096, 64
SMALL_SAMPLE_BYTES, CHUNK_SAMPLES, WINDOW = 1024, 4, 4000


def measure(url: str, name: str, pipelined: int | None = None, window: int | None = None) -> harness.Result:
    if pipelined is None:
        stream = feedline.RedisStream(url, name, window=window)
        with feedline.Loader(stream, BATCH_SIZE, shuffle=True) as loader:
            steps, samples, began = 1000, 0, time.perf_counter()
            for batch in (batch for _ in range(steps) for batch in loader):
                samples += len(batch[1])
                if samples == steps * BATCH_SIZE // 2:
                    break
            seconds = time.perf_counter() - began
    else:
        client, samples = redis.Redis.from_url(url, protocol=2, socket_read_size=1 << 18), 8 * SAMPLES
        order, began = np.random.default_rng(0).permutation(samples) % SAMPLES, time.perf_counter()
        for indices in order.reshape(-1, pipelined).tolist():
            pipeline = client.pipeline(transaction=False)
            for index in indices:
                pipeline.get(f"plain:{index}")
            pipeline.execute()
        seconds = time.perf_counter() - began
    return {"megabytes": samples * SAMPLE_BYTES / 1e6 / seconds, "microseconds": 1e6 * seconds / samples}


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


def throughput(server: RedisServer, rounds: int) -> None:
    chunk = np.random.default_rng(0).random((32, SAMPLE_BYTES // 4), np.float32)
    write(server.url, "large", SAMPLES // len(chunk), chunk)
    for index in range(SAMPLES):
        server.client.set(f"plain:{index}", chunk[index % len(chunk)].tobytes())
    read = partial(harness.apart, url=server.url, name="large")
    contenders = {"feedline": read} | {f"redis-py, {n} GETs a time": partial(read, pipelined=n) for n in (16, 64)}
    harness.compare("64 kB samples, in MB", harness.interleaved(contenders, rounds), "megabytes")


def growth(server: RedisServer, rounds: int) -> None:
    chunk, contenders = np.zeros((CHUNK_SAMPLES, SMALL_SAMPLE_BYTES), np.uint8), {}
    for chunks in 1_000, 100_000:
        write(server.url, f"small-{chunks}", chunks, chunk)
        read = partial(harness.apart, url=server.url, name=f"small-{chunks}")
        contenders[f"{chunks:,} chunks"] = read
    contenders[f"the newest {WINDOW:,} of {chunks:,} chunks"] = partial(read, window=WINDOW)
    for name, results in harness.interleaved(contenders, rounds).items():
        print(f"1 kB samples, {name}: {harness.spread(harness.rates(results, 'microseconds'), '.1f')} µs a sample")


def main() -> None:
    parser = harness.arguments(__doc__)
    parts = {"throughput": throughput, "growth": growth}
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with RedisServer() as server:
            parts[name](server, options.rounds)


if __name__ == "__main__":
    harness.run(main, measure)
