"""Finds out which format a token file has, from its first bytes and from the files beside it."""

import io
import os
import struct
import tokenize
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.errors import ConfigError, warn
from feedline.sampling.permutation import Indices
from feedline.sources.protocol import digest
from feedline.sources.text.indexes import (
    MEGATRON_MAGIC,
    DatatroveIndex,
    DocumentIndex,
    MegatronIndex,
    ScalingIndex,
    damaged,
    datatrove_dtype,
    integer_dtype,
    table_bounds,
)
from feedline.storage import Storage, StoredObject

TOKEN_SUFFIXES = (".bin", ".ds", ".npy")
_HEAD_BYTES = 4096
_LLMC_HEADER_BYTES = 1024
_LLMC_FORMS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # Each magic number has a version and a dtype.
_NUMPY_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}
_NOT_TOKENS = {
    b"version https://git-lfs": "is a Git LFS pointer; fetch the data with `git lfs pull`",
    MEGATRON_MAGIC: "is a Megatron index; give it the ending .idx, and pass the .bin of the same name",
    b"PK\x03\x04": "is a zip archive, as .npz and torch.save write; save the tokens with np.save",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it first",
    b"\x1f\x8b\x08\x00": "is compressed with gzip; unpack it first",
    b"\x1f\x8b\x08\x08": "is compressed with gzip; unpack it first",
    b"PAR1\x15": "is a Parquet file; read it with feedline.Parquet, and give that to Packed for rows of one length",
}

# This takes an ending to remove from the file's name and one to add, and returns that file if it exists.
Beside = Callable[[str, str], StoredObject | None]


class DtypeError(ConfigError):
    """`dtype` is missing or wrong, so the fault is the call's and not the file's."""


@dataclass(frozen=True)
class TokenFile:
    stored: StoredObject
    format: str
    dtype: np.dtype[Any]
    offset: int  # The tokens start at this byte.
    head: str  # This is a digest of the first tokens.
    index: DocumentIndex | None = None
    table: StoredObject | None = None  # This is an index that can only be read whole.
    loss_mask: StoredObject | None = None  # It has a byte for each token, which is 0 where there is to be no loss.

    @property
    def tokens(self) -> int:
        return (self.stored.size - self.offset) // self.dtype.itemsize

    @property
    def fingerprint(self) -> str:
        return f"{self.tokens} {self.dtype.itemsize} {self.head}{' masked' if self.loss_mask else ''}"

    def byte_of(self, token: int) -> int:
        return self.offset + token * self.dtype.itemsize

    def bounds(self, storage: Storage) -> Indices:
        """Return the bounds of all documents. The file must have an index or a table."""
        if self.index is not None:
            return self.index.bounds(0, self.index.count)
        assert self.table is not None
        return table_bounds(storage, self.table, self.stored, self.dtype)


def open_token_file(storage: Storage, stored: StoredObject, beside: Beside, dtype: np.dtype[Any] | None) -> TokenFile:
    """`dtype` is the user's. A file that knows its own must agree with it."""
    head = _head(storage, stored)
    if stored.url.endswith(".bin") and (index := beside(".bin", ".idx")):
        file = _with_idx(storage, stored, head, index, beside)
    elif head.startswith(np.lib.format.MAGIC_PREFIX):
        file = _numpy(storage, stored, head)
    elif int.from_bytes(head[:4], "little") in _LLMC_FORMS:
        file = _llmc(storage, stored, head)
    else:
        file = _datatrove(storage, stored, head, beside, dtype) or _bare(stored, head, beside, dtype)
    if dtype is not None and dtype.itemsize != file.dtype.itemsize:
        raise DtypeError(f"dtype={dtype.name}, but {stored.url} holds {file.dtype.name} tokens; leave dtype out.")
    if file.index is not None:
        file.index.check_end()
    if (file.format == "datatrove" or stored.url.endswith(".ds")) and (mask := beside("", ".loss")):
        if mask.size != file.tokens:
            raise damaged(mask, f"has {mask.size:,} bytes, and needs one for each of {file.tokens:,} tokens")
        return replace(file, loss_mask=mask)
    return file


def _head(storage: Storage, stored: StoredObject, start: int = 0, length: int = _HEAD_BYTES) -> bytes:
    return bytes(storage.read(stored, start, min(stored.size, start + length)))


def _with_idx(storage: Storage, stored: StoredObject, head: bytes, idx: StoredObject, beside: Beside) -> TokenFile:
    index: DocumentIndex
    if (header := _head(storage, idx, length=64)).startswith(MEGATRON_MAGIC):
        name, index = "Megatron", MegatronIndex.open(storage, idx, stored, header)
    elif meta := beside(".bin", ".meta.json"):
        name, index = "Scaling", ScalingIndex.open(storage, idx, stored, meta)
    else:
        raise ConfigError(
            f"{idx.url} does not start as Megatron's index does, and has no .meta.json beside it as Scaling's has; "
            f"copy it again, or move it away and pass dtype= to read {stored.url} as bare tokens."
        )
    return TokenFile(stored, name, index.dtype, 0, digest(head), index)


def _numpy(storage: Storage, stored: StoredObject, head: bytes) -> TokenFile:
    header = io.BytesIO(head)
    try:
        shape, _, found = _NUMPY_HEADERS[min(np.lib.format.read_magic(header)[0], 2)](header)
    except (ValueError, KeyError, TypeError, IndexError, SyntaxError, tokenize.TokenError, RecursionError, MemoryError):
        raise damaged(stored, "has a NumPy header that is cut short or damaged") from None
    if len(shape) != 1 or (dtype := integer_dtype(found)) is None:
        raise ConfigError(
            f"{stored.url} holds {found} in shape {shape}, and tokens are one row of whole numbers; save them so, or "
            "read ready-made rows with feedline.Arrays."
        )
    return _after_header(storage, stored, "NumPy", dtype, header.tell(), shape[0])


def _llmc(storage: Storage, stored: StoredObject, head: bytes) -> TokenFile:
    if len(head) < _LLMC_HEADER_BYTES:
        raise damaged(stored, f"is cut short: it has {stored.size} bytes, which is less than llm.c's header")
    magic, version, count = struct.unpack_from("<iiI", head)
    expected, dtype = _LLMC_FORMS[magic]
    if version != expected:
        raise ConfigError(f"{stored.url} is an llm.c shard of version {version}; only version {expected} can be read.")
    return _after_header(storage, stored, "llm.c", np.dtype(dtype), _LLMC_HEADER_BYTES, count)


def _after_header(
    storage: Storage, stored: StoredObject, name: str, dtype: np.dtype[Any], offset: int, count: int
) -> TokenFile:
    if stored.size != (size := offset + count * dtype.itemsize):
        verdict = "is cut short" if stored.size < size else "disagrees with its header"
        raise damaged(stored, f"{verdict}: it has {stored.size:,} bytes, and {count:,} tokens make it {size:,}")
    return TokenFile(stored, name, dtype, offset, digest(_head(storage, stored, offset)))


def _datatrove(
    storage: Storage, stored: StoredObject, head: bytes, beside: Beside, dtype: np.dtype[Any] | None
) -> TokenFile | None:
    ends, metadata = beside("", ".index"), beside("", ".metadata")
    known = datatrove_dtype(storage, metadata, stored) if metadata else dtype
    if ends is None:
        return TokenFile(stored, "datatrove", known, 0, digest(head)) if metadata and known is not None else None
    index = DatatroveIndex.open(storage, ends, stored, known)
    if known is None and _looks_wider(head, index.dtype):
        raise ConfigError(
            f"{stored.url} has the size of uint16 tokens and looks like uint32 ones that were cut short; copy it "
            "again, or pass dtype='uint16' if it is whole."
        )
    return TokenFile(stored, "datatrove", index.dtype, 0, digest(head), index)


def _bare(stored: StoredObject, head: bytes, beside: Beside, dtype: np.dtype[Any] | None) -> TokenFile:
    if problem := next((words for magic, words in _NOT_TOKENS.items() if head.startswith(magic)), None):
        raise ConfigError(f"{stored.url} {problem}.")
    is_text = len(head) >= 16 and not stored.url.endswith(TOKEN_SUFFIXES) and min(head) >= ord("\t")
    if is_text and (dtype is None or dtype.itemsize > 1) and all(byte >= 32 or byte in b"\t\n\r" for byte in head):
        raise ConfigError(
            f"{stored.url} is text; tokenize it first, leave it out of the pattern, or pass dtype='uint8' to take its "
            "bytes as tokens."
        )
    if dtype is None:
        index = f" If it had an index, such as {os.path.splitext(stored.url)[0]}.idx, put that beside it."
        raise DtypeError(
            f"{stored.url} has no header or index that gives the width of a token; pass dtype='uint16', 'uint32' "
            f"or whichever it was written with.{index if stored.url.endswith('.bin') else ''}"
        )
    if stored.size % dtype.itemsize:
        raise ConfigError(
            f"{stored.url} is cut short, or is not {dtype.name}: its {stored.size:,} bytes are not a whole number of "
            "tokens; check dtype=, or copy the file again."
        )
    table = beside(".npy", ".csv.gz") if stored.url.endswith(".npy") else None
    if not stored.size and table is None:
        warn(f"{stored.url} is empty, and is left out; check that it was written to its end.")
    if _looks_wider(head, dtype):
        warn(f"Every second token at the start of {stored.url} is about 0; check that it is {dtype.name}, not uint32.")
    return TokenFile(stored, "OLMo" if table else "bare", dtype, 0, digest(head), table=table)


def _looks_wider(head: bytes, dtype: np.dtype[Any]) -> bool:
    """Read as 16-bit tokens, 32-bit ones alternate with their upper halves, which are small in any vocabulary."""
    if dtype.itemsize != 2 or len(head) < 128:
        return False
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    return bool(halves[1::2].max() < 16 and np.count_nonzero(halves[::2] >= 16) * 4 > len(halves))
