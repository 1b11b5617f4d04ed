"""Packed against TRL's best fit, and group_by against transformers' group_by_length."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import datasets
import harness
import numpy as np
import pyarrow as pa
import torch
from transformers.trainer_pt_utils import get_length_grouped_indices
from trl import pack_dataset

import feedline

# Each kind of data has a way to draw its lengths, and the length of a row.
KINDS: dict[str, tuple[Callable[[np.random.Generator, int], Any], int]] = {
    "web text": (lambda random, count: random.lognormal(6.2, 1.1, count), 2048),
    "conversations": (lambda random, count: random.lognormal(6.5, 0.6, count), 4096),
    "instructions": (lambda random, count: random.lognormal(4.8, 0.7, count), 1024),
    "all much alike": (lambda random, count: random.normal(500, 100, count), 2048),
}


def lengths_of(kind: str, count: int) -> Any:
    return KINDS[kind][0](np.random.default_rng(0), count).astype(np.int64).clip(1)


def timed(build: Callable[[], Any]) -> harness.Result:
    started = time.perf_counter()
    rows = len(build())
    return {"seconds": time.perf_counter() - started, "rows": rows}


def starts(build: Callable[[], Any]) -> harness.Result:
    """Time a first start, with an empty cache, and a later one."""
    with tempfile.TemporaryDirectory() as os.environ["FEEDLINE_CACHE"]:
        return timed(build) | {"later": timed(build)["seconds"]}


def against_trl(kind: str, count: int, rounds: int) -> list[str]:
    lengths, length = lengths_of(kind, count), KINDS[kind][1]
    tokens = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.ones(lengths.sum(), np.int32))
    dataset = datasets.Dataset(pa.table({"input_ids": tokens}), fingerprint="benchmark")
    contenders = {
        "feedline": partial(starts, partial(feedline.Packed, dataset, length, overlong="split")),
        "trl": partial(timed, partial(pack_dataset, dataset, length, "bfd_split")),
    }
    ours, theirs = harness.interleaved(contenders, rounds).values()
    fills = [f"{lengths.sum() / (each[0]['rows'] * length):.2%}" for each in (ours, theirs)]
    seconds = [f"{statistics.median(harness.rates(each, 'seconds')):.3f}" for each in (ours, theirs)]
    return [f"{kind}, rows of {length:,}", *fills, *seconds, harness.ratio(theirs, ours, "seconds")]


def at_scale(count: int, rounds: int) -> list[str]:
    lengths = lengths_of("web text", count)
    build = partial(feedline.Packed, range(count), 4096, lengths=lengths, overlong="split")
    results = [starts(build) for _ in range(rounds)]
    times = [harness.spread(harness.rates(results, key), ".2f") for key in ("seconds", "later")]
    return [f"{count:,}", f"{lengths.sum() / (results[0]['rows'] * 4096):.2%}", *times]


def padding(kind: str, count: int, ranks: int, batch: int = 8) -> list[str]:
    """Each rank pads its own batch to the longest sample in it."""
    lengths = lengths_of(kind, count).clip(max=KINDS[kind][1])

    def share(batches: Iterable[Any]) -> str:
        return f"{1 - lengths.sum() / sum(lengths[each].max() * len(each) for each in batches):.1%}"

    def ours(group_by: Any) -> Iterable[list[int]]:
        for rank in range(ranks):
            topology = feedline.Topology(rank, ranks)
            yield from feedline.Loader(range(count), batch, True, group_by=group_by, topology=topology).batch_sampler

    order = get_length_grouped_indices(lengths.tolist(), batch, generator=torch.Generator().manual_seed(0))
    theirs = (order[start : start + batch] for start in range(0, count, batch))
    return [kind, str(ranks), share(ours(None)), share(ours(lengths)), share(theirs)]


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--documents", type=int, default=50_000, help="for the comparisons")
    parser.add_argument("--most-documents", type=int, default=10_000_000, help="for Packed alone")
    options = parser.parse_args()
    datasets.disable_progress_bars()
    harness.table(
        ["Lengths", "Packed, full", "TRL, full", "Packed, s", "TRL, s", "Times as fast"],
        (against_trl(kind, options.documents, options.rounds) for kind in KINDS),
    )
    harness.table(
        ["Documents", "Full", "First start, s", "Later start, s"],
        (at_scale(options.most_documents // part, options.rounds) for part in (10, 1)),
    )
    harness.table(
        ["Lengths", "Ranks", "Padding, shuffled", "With group_by", "With transformers' group_by_length"],
        (padding(kind, options.documents, ranks) for kind in KINDS for ranks in (1, 8)),
    )


if __name__ == "__main__":
    main()
