"""Writes what the native harnesses start from: python fuzz/native_seeds.py FOLDER"""

import itertools
import random
import struct
import sys
import zlib
from pathlib import Path

from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.native import encoded, picture
from support.odd_jpegs import odd_jpeg

from feedline.sources.tars.format import Member

_CHOICE_BYTES = 8  # see native/choices.h
_LAYOUTS = [(1, 0), (3, 0), (3, 1), (3, 2)]  # channels, subsampling


def photos():
    """Just large enough to get a seek index."""
    for (channels, subsampling), restarts in itertools.product(_LAYOUTS, (0, 5)):
        side = 104 if channels == 1 else 72 + 10 * subsampling
        pixels = picture(side + 3, side - 5, channels=channels)
        yield encoded(pixels, quality=98, subsampling=subsampling, restart_marker_blocks=restarts)


def jpeg_seeds():
    files = list(photos())
    for (channels, subsampling), size, restarts in itertools.product(_LAYOUTS, [(1, 1), (4, 19), (41, 23)], (0, 2)):
        pixels = picture(*size, channels=channels)
        files.append(encoded(pixels, subsampling=subsampling, restart_marker_blocks=restarts, optimize=True))
    for seed, (across, down, components) in enumerate([(1, 1, 1), (1, 1, 3), (2, 1, 3), (2, 2, 3)] * 4):
        files.append(odd_jpeg(seed, 9 + 4 * seed, 50 - seed, across, down, components, seed % 3, seed % 5 == 0))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif.update({0x010F: "a maker", 0x0112: orientation})
        files += [encoded(picture(37, 21, channels=channels), exif=exif, optimize=True) for channels in (1, 3)]
    plain = encoded(picture(17, 9), optimize=True)
    for marker, body in [
        (0xE1, b'http://ns.adobe.com/xap/1.0/\0 tiff:Orientation="6"'),
        (0xE2, b"ICC_PROFILE\0\x01\x01data"),
        (0xED, b"Photoshop 3.0\08BIM\x04\x04\0\0\0\0\0\x02ab8BIM\x03\xed\x01x\0\0\0\0"),
        (0xEE, b"Adobe\0d\0\0\0\0\x01"),
        (0xFE, b"a comment"),
    ]:
        files.append(plain[:2] + bytes([0xFF, marker, 0, len(body) + 2]) + body + plain[2:])
    chance = random.Random(0)
    return [chance.randbytes(_CHOICE_BYTES) + file for file in files for _ in range(2)]


def seek_seeds():
    chance = random.Random(0)
    return [chance.randbytes(_CHOICE_BYTES) + bytes(chance.randrange(400)) + b"\x01" for _ in range(200)]


def augment_seeds():
    chance = random.Random(0)
    return [chance.randbytes(chance.randrange(100, 600)) for _ in range(200)]


def colour_seeds():
    chance = random.Random(0)
    return [chance.randbytes(chance.randrange(20, 300)) for _ in range(200)]


def member_seeds():
    """Pages of three samples with two members each, whose checksums suit a shard of zeros."""
    bounds = struct.pack("<66I", 0, *(2 * min(sample, 3) for sample in range(65)))
    for step, size in itertools.product((4096, 9216), (0, 100, 3000)):
        checksum = zlib.crc32(bytes(512 + min(size + -size % 512, 1024)))
        members = (Member(step * number, size, 0, 512, 2 * (number % 2), checksum, 0, 0, False) for number in range(6))
        yield (bounds + b"".join(member.pack() for member in members)).ljust(1536, b"x")


if __name__ == "__main__":
    seeds = {
        "augment": augment_seeds(),
        "colour": colour_seeds(),
        "jpeg": jpeg_seeds(),
        "members": member_seeds(),
        "seek": seek_seeds(),
        "photos": photos(),
    }
    for name, files in seeds.items():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(files):
            (folder / f"seed-{number}").write_bytes(data)
