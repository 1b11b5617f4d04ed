"""What is past a limit is refused before it takes memory, and what is merely large loads."""

import gzip
import io
import struct
import tarfile
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from support.common import picture
from support.forked import with_spare_memory
from torchvision import transforms as T

import feedline
from feedline.sources.arrays.mnist import read_idx
from feedline.stream.writer import encode_chunk

EVALUATION = T.Compose([T.Resize(256), T.CenterCrop(224), T.PILToTensor()])
TRAINING = T.Compose([T.RandomResizedCrop(224), T.PILToTensor()])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "class").mkdir()
    return tmp_path / "class" / "image.jpg"


def first_of(source, **options):
    return next(iter(feedline.Loader(source, 1, num_workers=0, **options)))[0][0].numpy()


def loaded(path, transform):
    return first_of(feedline.ImageFolder(path.parents[1], transform))


def refusal(function, spare_megabytes=200):
    def message():
        with pytest.raises(feedline.FeedlineError) as caught:
            function()
        return str(caught.value)

    return with_spare_memory(spare_megabytes, message)


def claiming(kind, side):
    """Return a small image whose header says that it is a large square."""
    file = io.BytesIO()
    picture(0, 16, 16).save(file, kind, lossless=True)
    data = bytearray(file.getvalue())
    match kind:
        case "JPEG":
            struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
        case "PNG":
            struct.pack_into(">II", data, 16, side, side)
            struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
        case "GIF":
            struct.pack_into("<HH", data, 6, side, side)
        case "BMP":
            struct.pack_into("<ii", data, 18, side, side)
        case "TIFF":
            struct.pack_into("<I8xI", data, 18, side, side)
            data[22:30] = file.getvalue()[22:30]
        case "WEBP":
            struct.pack_into("<I", data, 21, (side - 1) << 14 | (side - 1))
    return bytes(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP"])
def test_too_many_pixels_are_refused(path, kind):
    path.write_bytes(claiming(kind, 16000))
    # Before version 13, Pillow reserves two canvases, untouched, when it opens a WebP.
    reserves = kind == "WEBP" and int(Image.__version__.split(".")[0]) < 13
    message = refusal(lambda: loaded(path, EVALUATION), 2200 if reserves else 200)
    assert str(path) in message
    assert "limit" in message
    assert "178956970" in message.replace(",", "")


@pytest.mark.parametrize("beginning", [b"\xff\xd8\xff", b"RIFF\0\0\0\0WEBPVP8 "])
def test_too_many_bytes_are_refused(path, beginning):
    with path.open("wb") as file:
        file.write(beginning)
        file.truncate(2**30 + 1)
    assert "1,073,741,825 bytes, and the limit for an image is" in refusal(lambda: loaded(path, EVALUATION))


def test_too_many_bytes_in_a_shard_are_refused(tmp_path):
    member = tarfile.TarInfo("huge.jpg")
    member.size = 2**30 + 512
    with (tmp_path / "0.tar").open("wb") as file:
        file.write(member.tobuf() + b"\xff\xd8\xff")
        file.truncate(member.size + 3 * 512)
    message = refusal(lambda: first_of(feedline.Tars(tmp_path / "0.tar", EVALUATION, fields=("jpg",))))
    assert "0.tar" in message
    assert "1,073,742,336 bytes" in message


def array_that_claims_a_terabyte():
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (10**12,)})
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extension", "contents", "cause"),
    [
        ("npy", array_that_claims_a_terabyte, "1,000,000,000,000 bytes"),
        ("txt.gz", lambda: gzip.compress(bytes(2**24)) * 65, "1,073,741,824 bytes"),
    ],
)
def test_a_small_member_that_would_unpack_to_too_much_is_refused(tmp_path, extension, contents, cause):
    member, data = tarfile.TarInfo(f"small.{extension}"), contents()
    member.size = len(data)
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        archive.addfile(member, io.BytesIO(data))
    message = refusal(lambda: feedline.Tars(tmp_path / "0.tar", fields=extension)[0])
    assert f"small.{extension}" in message
    assert cause in message


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("shape", "cause"), [((2**32 - 1,) * 3, "1 GiB"), ((0, 28, 28), "1 GiB"), ((2**20, 32, 32), "too short")]
)
def test_an_idx_header_is_not_believed(tmp_path, pack, shape, cause):
    (tmp_path / "images").write_bytes(pack(struct.pack(">4I", 0x803, *shape) + bytes(999)))
    assert cause in refusal(lambda: read_idx(str(tmp_path / "images"), 3))


def test_too_large_a_label_file_is_refused(path, tmp_path):
    path.touch()
    with (tmp_path / "labels.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    assert "over 1 GiB" in refusal(lambda: feedline.ImageFolder(path.parent, labels=file.name))


def test_too_large_a_chunk_is_refused():
    huge = np.broadcast_to(np.float32(0), (1024, 2**20))
    assert "4,294,967,296 bytes" in refusal(lambda: encode_chunk({"samples": huge}))


@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
def test_too_deep_a_config_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"dataset": ' + "[" * 100_000 + "]" * 100_000 + "}")
    assert "64 levels" in refusal(lambda: feedline.from_config(tmp_path / name))


def test_a_lack_of_memory_is_named_and_gets_no_stand_in(path):
    path.write_bytes(claiming("PNG", 12000))
    picture(0, 9, 9).save(path.with_name("other.jpg"))
    source = feedline.ImageFolder(path.parents[1], EVALUATION)
    assert f"{path}: MemoryError" in refusal(lambda: first_of(source, on_error="replace"))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_photo_of_100_megapixels_loads_without_a_warning(path):
    picture(0, 120, 84).resize((12000, 8400), Image.NEAREST).save(path)
    found = with_spare_memory(300, lambda: loaded(path, EVALUATION))
    assert np.array_equal(found, feedline.ImageFolder(path.parents[1], EVALUATION)[0][0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(20_000, 1), (1, 20_000)])
def test_a_strip_loads(path, size, kind):
    """Resize(256) makes 1.3 billion pixels of it, of which only the crop's are computed."""
    Image.new("L", size, 77).save(path, kind, quality=100)
    for found in with_spare_memory(200, lambda: [loaded(path, each) for each in (EVALUATION, TRAINING)]):
        assert np.array_equal(found, np.full((3, 224, 224), 77))
    picture(0, *size).save(path, kind)
    assert torch.equal(torch.from_numpy(loaded(path, T.PILToTensor())), T.PILToTensor()(Image.open(path)))


def test_a_chunk_that_claims_gigabytes_takes_no_memory(path):
    Image.new("L", (8, 8), 7).save(path, "PNG")
    data = bytearray(path.read_bytes())
    data[data.index(b"IDAT") - 4] = 0x7F
    path.write_bytes(data)
    assert with_spare_memory(200, lambda: feedline.ImageFolder(path.parent.parent)[0][0].getpixel((0, 0))) == (7, 7, 7)
