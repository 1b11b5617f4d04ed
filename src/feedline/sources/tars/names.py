"""What the name of a member says, by WebDataset's rules."""

import re
import zlib

WHOLE_NUMBERS = ("cls", "cls2", "index", "inx", "id")

_METADATA = re.compile(r"__[^/]*__($|/)")


def split(name: str) -> tuple[str, str] | None:
    """The key, up to the first dot of the base name, and the extension. None if the member is in no sample."""
    folder, slash, base = name.rpartition("/")
    stem, dot, extension = base.partition(".")
    if not stem or not dot or _METADATA.match(name):
        return None
    return folder + slash + stem, extension.lower()


def kind_of(extension: str) -> str:
    """What decides the decoding: `png` for `mask.png`."""
    return extension.rpartition(".")[2]


def code_of(extension: str) -> int:
    """Stands for the extension in an index."""
    return zlib.crc32(extension.encode(errors="surrogateescape"))
