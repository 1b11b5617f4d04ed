"""Any bytes as an IDX file: a ConfigError, or exactly the values that the file holds."""

import gzip
import struct

from feedline.errors import ConfigError
from feedline.sources.arrays.mnist import read_idx

_IMAGES, _PACKED, _COUNTED = 1, 2, 4  # in the first byte


def seeds():
    labels, images = struct.pack(">2I", 0x801, 3) + b"abc", struct.pack(">4I", 0x803, 3, 2, 4) + bytes(range(24))
    for flags in range(8):
        file = images if flags & _IMAGES else labels
        yield bytes([flags]) + file
        yield bytes([flags]) + gzip.compress(file, mtime=0)


def check(data, scratch):
    """Whether the input was accepted."""
    flags, file = sum(data[:1]), data[1:]
    file = gzip.compress(file, 1) if flags & _PACKED else file
    (scratch / "idx").write_bytes(file)
    try:
        values = read_idx(str(scratch / "idx"), 3 if flags & _IMAGES else 1, 3 if flags & _COUNTED else None)
    except ConfigError:
        return False
    header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
    assert header + values.tobytes() == (gzip.decompress(file) if file.startswith(b"\x1f\x8b") else file)
    return True
