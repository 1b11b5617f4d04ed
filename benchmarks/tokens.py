"""How long a rank takes to start and to resume on token files, beside Megatron's GPTDataset.

    make token-tools && .venv/bin/python benchmarks/tokens.py

The files are sparse, with real indexes, so they take no room and the disk plays no part. A time runs from the call that
opens the data to the first batch, without imports. Megatron resumes from the indexes that its start has cached.
"""

import os
import struct
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import harness
import numpy as np
import psutil

TOOLS = harness.PROJECT / "build" / "token-tools"
FILE_TOKENS, DOCUMENT_TOKENS, SEQ_LEN = 5 * 10**8, 1000, 4096
RANKS, BATCH_SIZE = 1024, 4


def write_files(folder, count):
    """Write Megatron files that share one index, of documents with random lengths."""
    cuts = np.sort(np.random.default_rng(0).choice(FILE_TOKENS - 1, FILE_TOKENS // DOCUMENT_TOKENS - 1, replace=False))
    bounds = np.concatenate([[0], cuts + 1, [FILE_TOKENS]])
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(bounds) - 1, len(bounds))
    arrays = np.diff(bounds).astype("<i4"), 2 * bounds[:-1], np.arange(len(bounds))
    (folder / "index").write_bytes(header + b"".join(each.tobytes() for each in arrays))
    for number in range(count):
        (folder / f"{number:04}.idx").hardlink_to(folder / "index")
        with open(folder / f"{number:04}.bin", "wb") as file:
            file.truncate(2 * FILE_TOKENS)


def feedline_opener():
    from feedline import Loader, Tokens, Topology

    def open_at(prefixes, step):
        train, _, _ = Tokens([f"{each}.bin" for each in prefixes], SEQ_LEN, eos=1, positions=True).split(969, 30, 1)
        loader = Loader(train, BATCH_SIZE, shuffle=True, topology=Topology(RANKS - 1, RANKS))
        if step:
            loader.skip(step)
            loader.load_state_dict(loader.state_dict())
        return iter(loader)

    return open_at


def megatron_opener():
    sys.path.insert(0, str(TOOLS))
    import torch
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # A blend needs a process group, even of one rank.
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    def open_at(prefixes, step):
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=SEQ_LEN,
            blend=(prefixes, None),
            split="969,30,1",
            path_to_cache=os.environ["FEEDLINE_CACHE"],  # Each measurement has an empty one.
            num_dataset_builder_threads=len(os.sched_getaffinity(0)),
            tokenizer=SimpleNamespace(eod=1, vocab_size=50_257, unique_identifiers={}),
            reset_position_ids=True,
            reset_attention_mask=False,
            eod_mask_loss=False,
            create_attention_mask=False,
        )
        train, _, _ = BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()
        firsts = range((step * RANKS + RANKS - 1) * BATCH_SIZE, len(train), RANKS * BATCH_SIZE)
        return (torch.utils.data.default_collate([train[first + k] for k in range(BATCH_SIZE)]) for first in firsts)

    return open_at


def measure(contender, folder, files):
    open_at = {"feedline": feedline_opener, "megatron": megatron_opener}[contender]()
    prefixes, process = [f"{folder}/{number:04}" for number in range(files)], psutil.Process()
    result, memory, descriptors = {}, process.memory_info().rss, process.num_fds()
    for name, step in ("start", 0), ("resume", files * FILE_TOKENS // (SEQ_LEN * BATCH_SIZE * RANKS) // 2):
        began = time.perf_counter()
        next(batches := open_at(prefixes, step))
        result[name], result["files"] = time.perf_counter() - began, process.num_fds() - descriptors
        batches.close()
    result["memory"] = (harness.peak_bytes() - memory) / 1e6
    return result


def main():
    parser = harness.arguments(__doc__)
    parser.add_argument("--files", type=int, default=20, help="files of 5e8 tokens in the comparison")
    parser.add_argument("--most-files", type=int, default=2000, help="files that Feedline alone also opens")
    options = parser.parse_args()
    if not TOOLS.is_dir():
        sys.exit("Megatron is missing; run `make token-tools`.")
    cases = {
        "GPTDataset": ("megatron", options.files),
        "Tokens": ("feedline", options.files),
        "Tokens, alone": ("feedline", options.most_files),
    }
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), max(options.files, options.most_files))
        runs = {
            name: partial(harness.apart, contender=contender, folder=folder, files=files)
            for name, (contender, files) in cases.items()
        }
        results = harness.interleaved(runs, options.rounds)
    print(f"One rank of {RANKS:,}, windows of {SEQ_LEN:,}, on {harness.processor()}.")
    styles = {"start": ".3f", "resume": ".3f", "memory": ",.0f", "files": ",.0f"}
    harness.table(
        ["Source", "Tokens", "Files", "Start (s)", "Resume (s)", "Peak memory added (MB)", "Files kept open"],
        (
            [name, f"{files * FILE_TOKENS:.0e}", f"{files:,}"]
            + [harness.spread(harness.rates(results[name], key), style) for key, style in styles.items()]
            for name, (_, files) in cases.items()
        ),
    )
    for key in "start", "resume":
        print(
            f"GPTDataset's time to {key}, over Tokens': {harness.ratio(results['GPTDataset'], results['Tokens'], key)}"
        )


if __name__ == "__main__":
    harness.run(main, measure)
