"""The indexes and headers of token files: one of Feedline's errors, or documents that are exactly the file's tokens.

The first byte chooses which file the rest becomes. The others of its format stay sound.
"""

import gzip
import io
import json
import struct

import numpy as np

from feedline import FeedlineError, Tokens
from feedline.sources.adapters import reader_for
from feedline.sources.text import documents

_TOKENS = np.arange(1, 13, dtype="<u2")
_BARE, _ENDS, _LENGTHS = _TOKENS.tobytes(), np.array([0, 3, 4, 9, 12]), np.array([3, 1, 5, 3])


def _numpy():
    np.save(file := io.BytesIO(), _TOKENS)
    return file.getvalue()


_MEGATRON = b"".join(
    [
        struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 4, 5),
        _LENGTHS.astype("<i4").tobytes(),
        (2 * _ENDS[:-1]).tobytes(),
        np.array([0, 1, 1, 3, 4]).tobytes(),
    ]
)
_SCALING = {
    "a.bin": _BARE,
    "a.idx": np.stack([_ENDS[:-1], _LENGTHS], 1).tobytes(),
    "a.meta.json": json.dumps({"dtype": "uint16", "index_dtype": "int64", "document_count": 4}).encode(),
}
_DATATROVE = {"a.ds": _BARE, "a.ds.index": _ENDS[1:].tobytes()}
_OLMO = {"a.npy": _BARE, "a.csv.gz": gzip.compress(b"0,3,a\n3,12,b\n", mtime=0)}
# Each way has its files, of which the first holds the tokens, and the name of the one that is fuzzed.
_WAYS = [
    ({"a.bin": _BARE, "a.idx": _MEGATRON}, "a.idx"),
    (_SCALING, "a.idx"),
    (_SCALING, "a.meta.json"),
    (_DATATROVE, "a.ds.index"),
    (_DATATROVE | {"a.ds.metadata": b"gpt2|2\n12\n12 T"}, "a.ds.metadata"),
    (_OLMO, "a.csv.gz"),
    (_OLMO | {"a.csv": b'0,3,"a"\r\n3,12,b\r\n'}, "a.csv"),
    ({"a.npy": _numpy()}, "a.npy"),
    ({"a.bin": struct.pack("<3i", 20240520, 1, 12).ljust(1024, b"\0") + _BARE}, "a.bin"),
]


def seeds():
    return [bytes([number]) + files[name] for number, (files, name) in enumerate(_WAYS)]


def check(data, scratch):
    """Whether the input was accepted."""
    way = sum(data[:1]) % len(_WAYS)
    (files, name), folder = _WAYS[way], scratch / str(way)
    folder.mkdir(exist_ok=True)
    fuzzed = {"a.csv.gz": gzip.compress(data[1:])} if name == "a.csv" else {name: data[1:]}
    for each, contents in (files | fuzzed).items():
        (folder / each).write_bytes(contents)
    path, usual = folder / next(iter(files)), documents._PAGE_DOCUMENTS
    documents._PAGE_DOCUMENTS = 2  # Even these few documents then span several pages.
    try:
        if path.name == name:
            inputs, targets = Tokens(path, 1)[-1]
            assert inputs.shape == targets.shape == (1,)
        else:
            _check_documents(path, {"dtype": "uint16"} if "csv" in name else {})
    except FeedlineError:
        return False
    finally:
        documents._PAGE_DOCUMENTS = usual
    return True


def _check_documents(path, arguments):
    source = Tokens(path, **arguments)
    reader = reader_for(source)
    found = [source._document(index) for index in range(len(source))]
    assert b"".join(each.tobytes() for each in found) == _BARE
    assert reader.lengths().tolist() == list(map(len, found))
    positions = [position for each in found for position in range(len(each))]
    assert Tokens(path, len(positions) - 1, positions=True, **arguments)[0][2].tolist() == positions[:-1]
