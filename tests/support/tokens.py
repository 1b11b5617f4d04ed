"""Writes token files in each format. The golden files show that the real tools write the same."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np

EOS = 7
_MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def documents(count, seed=0, longest=20, vocabulary=50_000):
    """Make documents of random lengths. Each ends with EOS, which it has nowhere else."""
    random = np.random.default_rng(seed)
    return [
        np.append(random.integers(EOS + 1, vocabulary, length), EOS) for length in random.integers(0, longest, count)
    ]


def joined(documents, dtype=np.int64):
    return np.concatenate([np.empty(0, np.int64), *documents]).astype(dtype)


def _ends(documents):
    return np.cumsum([0, *map(len, documents)], dtype=np.int64)


def megatron_index(lengths, dtype=np.uint16, runs=None):
    lengths, dtype = np.asarray(lengths, np.int64), np.dtype(dtype)
    runs = np.arange(len(lengths) + 1) if runs is None else np.asarray(runs)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, _MEGATRON_CODES[dtype.name], len(lengths), len(runs))
    offsets = (np.cumsum(lengths) - lengths) * dtype.itemsize
    return header + lengths.astype("<i4").tobytes() + offsets.astype("<i8").tobytes() + runs.astype("<i8").tobytes()


def write_megatron(prefix, documents, dtype=np.uint16, runs=None):
    """With `runs`, the `documents` are sequences, and `runs` bounds the real documents among them."""
    Path(f"{prefix}.idx").write_bytes(megatron_index(list(map(len, documents)), dtype, runs))
    return write_bare(prefix, documents, dtype)


def write_bare(prefix, documents, dtype=np.uint16, suffix=".bin"):
    path = Path(f"{prefix}{suffix}")
    path.write_bytes(joined(documents, dtype).tobytes())
    return path


def write_llmc(prefix, documents, dtype=np.uint16):
    header, tokens = np.zeros(256, "<i4"), joined(documents, dtype)
    header[:3] = (20240520, 1, len(tokens)) if tokens.itemsize == 2 else (20240801, 7, len(tokens))
    path = Path(f"{prefix}.bin")
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path


def write_numpy(prefix, documents, dtype=np.uint16):
    np.save(path := Path(f"{prefix}.npy"), joined(documents, dtype))
    return path


def write_datatrove(prefix, documents, dtype=np.uint16):
    ends = _ends(documents)
    Path(f"{prefix}.ds.index").write_bytes(ends[1:].astype("<u8").tobytes())
    Path(f"{prefix}.ds.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n{ends[-1]}\n1 kT")
    return write_bare(prefix, documents, dtype, ".ds")


def write_olmo(prefix, documents, dtype=np.uint16):
    ends = _ends(documents)
    rows = "".join(f'{ends[k]},{ends[k + 1]},"id\r\n{k}",source.gz,{k}\r\n' for k in range(len(documents)))
    Path(f"{prefix}.csv.gz").write_bytes(gzip.compress(rows.encode(), mtime=0))
    return write_bare(prefix, documents, dtype, ".npy")


def write_scaling(prefix, documents, dtype=np.int32):
    ends = _ends(documents)
    Path(f"{prefix}.idx").write_bytes(np.stack([ends[:-1], np.diff(ends)], 1).tobytes())
    meta = {"dtype": np.dtype(dtype).name, "index_dtype": "int64", "document_count": len(documents)}
    Path(f"{prefix}.meta.json").write_text(json.dumps(meta))
    return write_bare(prefix, documents, dtype)
