"""A damaged or forged published index: one of Feedline's errors, and for mere damage never a wrong sample.

The first byte chooses which. The rest is laid over the manifest or the page by exclusive or.
"""

import functools
import itertools
import warnings
import zlib

from tar_target import archive

from feedline import FeedlineError, FeedlineWarning, Tars
from feedline.sources.tars.format import pack_manifest, unpack_manifest
from feedline.sources.tars.published import publish
from feedline.storage import Storage

_DAMAGED_MANIFEST, _DAMAGED_PAGE, _FORGED_MANIFEST, _FORGED_PAGE = range(4)
_SAMPLES = [("first", 3), ("second", 5)]
_MAGIC_BYTES = 8


@functools.cache
def _published(scratch):
    members = [
        (f"{text}.{end}", str(value).encode()) for text, n in _SAMPLES for end, value in [("txt", text), ("cls", n)]
    ]
    (scratch / "0.tar").write_bytes(archive(members[::2] + members[1::2]))
    storage = Storage(None, 0)
    (summary,) = publish(storage, storage.expand(scratch / "0.tar"), str(scratch / "index"), None, iter, False)
    pages = scratch / "index" / f"{summary.table}.pages"
    return pack_manifest([summary._replace(name="0.tar", scanned="")]), pages, pages.read_bytes()


def seeds():
    return [bytes([way]) + bytes(length) + b"\1" * bool(length) for way in range(4) for length in (0, 9, 90, 280, 330)]


def _masked(data, mask):
    return bytes(byte ^ change for byte, change in itertools.zip_longest(data, mask, fillvalue=0))


def check(data, scratch):
    """Whether the input was accepted."""
    way, mask = sum(data[:1]) % 4, data[1:]
    manifest, pages_path, page = _published(scratch)
    if way == _DAMAGED_MANIFEST:
        manifest = _masked(manifest, mask)
    elif way == _FORGED_MANIFEST:
        first, magic, sets = manifest[_MAGIC_BYTES:].partition(b"FLSETS02")
        first, sets = zlib.decompress(first), zlib.decompress(sets)
        forged = _masked(first + sets, mask)
        manifest = (
            manifest[:_MAGIC_BYTES] + zlib.compress(forged[: len(first)]) + magic + zlib.compress(forged[len(first) :])
        )
    else:
        page = _masked(page, mask)[: len(page)]
        if way == _FORGED_PAGE:
            seed = int(unpack_manifest(manifest)[0].table[:8], 16)
            page = zlib.crc32(page[4:], seed).to_bytes(4, "little") + page[4:]
    (scratch / "index" / "tars.manifest").write_bytes(manifest)
    pages_path.write_bytes(page)
    try:
        source = Tars(scratch / "0.tar", fields=("txt", "cls"), index=scratch / "index")
        found = [source[index] for index in range(min(len(source), 3))], source.targets.tolist()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FeedlineWarning)
            Tars(scratch / "0.tar", index=scratch / "index")  # The default fields come from the manifest.
    except FeedlineError:
        return False
    assert way in (_FORGED_MANIFEST, _FORGED_PAGE) or found == (_SAMPLES, [3, 5])
    return True
