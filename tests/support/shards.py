"""Small tar shards for the tests."""

import io
import tarfile
from functools import cache
from pathlib import Path

from support.common import picture


@cache
def jpeg(number, size=None):
    """The file that `support.write_folder` writes under this number."""
    width, height = size or (40 + 7 * (number % 9), 36 + 11 * (number % 5))
    file = io.BytesIO()
    picture(number, width, height).save(file, "JPEG", quality=90, subsampling=number % 3)
    return file.getvalue()


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    """`members` are (name, contents) pairs, or a dict of them. In place of a name, a `TarInfo` will do."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, contents in members.items() if isinstance(members, dict) else members:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            data = contents if isinstance(contents, bytes) else str(contents).encode()
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(tar_bytes(members, format))
    return path


def photo_members(numbers, size=None):
    """A JPEG and a `.cls` for each number. The label is the number, so that it names its sample."""
    return [pair for n in numbers for pair in ((f"{n:06}.jpg", jpeg(n, size)), (f"{n:06}.cls", n))]


def shard_files(counts, size=None):
    """The name and bytes of a shard for each count, with the samples numbered through."""
    starts = [sum(counts[:shard]) for shard in range(len(counts))]
    return {
        f"{shard:03}.tar": tar_bytes(photo_members(range(start, start + count), size))
        for shard, (start, count) in enumerate(zip(starts, counts, strict=True))
    }


def write_shards(root, counts=(10, 1, 18), size=None):
    """Returns their glob. By default they hold the samples of the `folder` fixture."""
    Path(root).mkdir(parents=True, exist_ok=True)
    for name, data in shard_files(counts, size).items():
        Path(root, name).write_bytes(data)
    return str(Path(root, "*.tar"))
