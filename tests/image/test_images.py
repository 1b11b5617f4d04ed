"""Every ordinary image file is read as Pillow reads it, on every path, and every bad one is named."""

import io
import struct
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps, PngImagePlugin
from support.common import augment, picture, rows
from support.shards import write_tar
from torch.utils.data import Subset
from torchvision import transforms as T

import feedline
from feedline import ImageFolder, Loader, SampleError
from feedline.image import rendering

pytestmark = pytest.mark.filterwarnings("ignore:.*which is slower", "ignore:.*native extension is not in use")

ORIENTATION = 0x0112


def as_array(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pillows(data, upright=False):
    image = Image.open(io.BytesIO(data))
    return (ImageOps.exif_transpose(image) if upright else image).convert("RGB")


def folder_of(root, files):
    """Whatever they hold, the files are called JPEGs."""
    (root / "class").mkdir(parents=True)
    for number, data in enumerate(files):
        (root / "class" / f"{number:03}.JPEG").write_bytes(data)
    return root


def outcomes(source, **options):
    """Return each sample's image, or its error."""
    found = []
    with Loader(source, 1, **{"num_workers": 1, **options}) as loader:
        batches = iter(loader)
        for _ in range(len(source)):
            try:
                found.append(next(batches)[0][0])
            except SampleError as error:
                found.append(error)
    return found


def differing(found, expected):
    """`expected` maps each file's name to its image."""
    pairs = zip(found, expected.items(), strict=True)
    return [name for image, (name, wanted) in pairs if not np.array_equal(image, as_array(wanted))]


@pytest.fixture(params=["native", "Pillow", "processes", "shard", "indexing"])
def read(request, tmp_path, monkeypatch):
    """Read files through each of the ways to load them in turn."""

    def read(files):
        if request.param == "shard":
            members = [each for n, data in enumerate(files) for each in ((f"{n:03}.jpg", data), (f"{n:03}.cls", 0))]
            return outcomes(feedline.Tars(write_tar(tmp_path / "0.tar", members), T.PILToTensor()))
        source = ImageFolder(folder_of(tmp_path, files), as_array if request.param == "processes" else T.PILToTensor())
        return [indexed(source, n) for n in range(len(files))] if request.param == "indexing" else outcomes(source)

    def indexed(source, index):
        try:
            return source[index][0]
        except SampleError as error:
            return error

    if request.param == "Pillow":
        monkeypatch.setenv("FEEDLINE_NATIVE", "0")
    return read


def ordinary_files():
    photo = picture(0, 61, 47)
    with_alpha = Image.merge("RGBA", [*photo.split(), picture(1, 61, 47).convert("L")])
    modes = {"RGBA": with_alpha, "LA": with_alpha.convert("LA"), "P": photo.quantize(40)}
    modes |= {mode: photo.convert(mode) for mode in ("1", "L", "RGB", "CMYK")}
    held = {
        "JPEG": "L RGB CMYK",
        "PNG": "1 L LA P RGB RGBA",
        "WEBP": "RGB RGBA",
        "BMP": "1 L P RGB RGBA",
        "TIFF": "1 L LA P RGB RGBA CMYK",
        "GIF": "L P",
        "PPM": "1 L RGB",
        "JPEG2000": "RGB",
    }
    files = {f"{kind} {mode}": saved(modes[mode], kind) for kind, names in held.items() for mode in names.split()}
    adobe = files["JPEG CMYK"].index(b"Adobe") + 11
    frames = {"save_all": True, "append_images": [picture(2, 61, 47)]}
    return files | {
        "YCCK": files["JPEG CMYK"][:adobe] + b"\2" + files["JPEG CMYK"][adobe + 1 :],
        "progressive": saved(photo, "JPEG", progressive=True),
        "lossless WebP": saved(photo, "WEBP", lossless=True),
        "see-through palette": saved(modes["P"], "PNG", transparency=bytes(range(40))),
        **{f"TIFF {how}": saved(photo, "TIFF", compression=how) for how in ("tiff_lzw", "packbits", "jpeg")},
        **{f"two frames of {kind}": saved(photo, kind, **frames) for kind in ("GIF", "PNG", "WEBP", "TIFF", "MPO")},
    }


@pytest.mark.filterwarnings("ignore:Palette images")
def test_the_format_is_found_by_content_and_the_pixels_are_pillows(read):
    files = ordinary_files()
    assert not np.array_equal(pillows(files["YCCK"]), pillows(files["JPEG CMYK"]))
    assert differing(read(files.values()), {name: pillows(data) for name, data in files.items()}) == []


@pytest.mark.filterwarnings("ignore:Palette images")
def test_the_real_suites_are_read_or_refused_as_by_pillow(real_data, read):
    paths = sorted(path for suite in ("jpegsuite", "pngsuite") for path in (real_data / suite).rglob("*.*g"))
    refused, deep = [], []
    for number, (path, found) in enumerate(zip(paths, read([path.read_bytes() for path in paths]), strict=True)):
        try:
            with Image.open(path) as image:
                if image.mode.startswith("I"):
                    deep.append(path.name)
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                expected = image.convert("RGB")
        except OSError:
            refused.append(path.name)
            assert isinstance(found, SampleError), path
            assert f"{number:03}" in str(found)
        else:
            assert np.array_equal(found, as_array(expected)), path
    assert len(paths) > 120
    assert deep
    assert refused
    assert all("x12_" in name or "dnl" in name or name.startswith("x") for name in refused)


def test_real_photos_equal_torchvisions_evaluation(real_data):
    transform = T.Compose([T.Resize(256), T.CenterCrop(224), T.PILToTensor()])
    source = ImageFolder(real_data / "photos", transform)
    for (path, _), found in list(zip(source.samples, outcomes(source), strict=True))[::10]:
        with Image.open(path) as image:
            assert torch.equal(found, transform(image.convert("RGB"))), path


def test_a_zone_plate_equals_torchvisions_evaluation(tmp_path):
    y, x = np.mgrid[-300:300, -400:400]
    plate = Image.fromarray((127.5 + 127.5 * np.cos((x * x + y * y) * np.pi / 800)).astype(np.uint8))
    files = [saved(plate, "PNG", compress_level=1), saved(plate.convert("RGB"), "JPEG", quality=95)]
    transform = T.Compose([T.Resize(256), T.CenterCrop(224), T.PILToTensor()])
    for data, found in zip(files, outcomes(ImageFolder(folder_of(tmp_path, files), transform)), strict=True):
        assert torch.equal(found, transform(pillows(data)))


def test_deep_grey_is_scaled_and_never_clipped(read):
    ramp = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    high_byte, rounded = (
        Image.fromarray(each.astype(np.uint8)).convert("RGB") for each in (ramp >> 8, ramp / 257 + 0.5)
    )
    big_endian = Image.frombytes("I;16B", (256, 256), ramp.astype(">u2").tobytes())
    png, see_through = saved(Image.fromarray(ramp), "PNG"), io.BytesIO()
    PngImagePlugin.putchunk(see_through, b"tRNS", (999).to_bytes(2, "big"))  # The oldest Pillow would not save this.
    cases = {
        "PNG": (png, high_byte),
        "PNG with a see-through value": (png[:33] + see_through.getvalue() + png[33:], high_byte),
        "TIFF": (saved(Image.fromarray(ramp), "TIFF"), high_byte),
        "big-endian TIFF": (saved(big_endian, "TIFF"), high_byte),
        "TIFF whose zero is white": (saved(Image.fromarray(~ramp), "TIFF", tiffinfo={262: 0}), high_byte),
        "PGM": (b"P5 256 256 65535\n" + ramp.astype(">u2").tobytes(), high_byte),
        "JPEG 2000": (saved(Image.fromarray(ramp), "JPEG2000"), high_byte),
        "32-bit": (saved(Image.fromarray(ramp.astype(np.int32)), "TIFF"), rounded),
        "32-bit, beyond 16": (saved(Image.fromarray((ramp.astype(np.int32) - 30000) * 100), "TIFF"), rounded),
        "floats from 0 to 1": (saved(Image.fromarray((ramp / 65535).astype(np.float32)), "TIFF"), rounded),
        "larger floats": (saved(Image.fromarray(ramp.astype(np.float32)), "TIFF"), rounded),
    }
    found = read([data for data, _ in cases.values()])
    assert differing(found, {name: expected for name, (_, expected) in cases.items()}) == []


def test_floats_that_are_not_numbers_leave_the_others_alone(tmp_path):
    values = np.array([[np.nan, -np.inf, 0.2, np.inf]], np.float32)
    (found,) = outcomes(ImageFolder(folder_of(tmp_path, [saved(Image.fromarray(values), "TIFF")]), T.PILToTensor()))
    assert found.tolist() == [[[0, 0, 51, 255]]] * 3


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
@pytest.mark.parametrize("read", ["native", "shard"], indirect=True)
def test_a_truncated_file_of_any_format_is_an_error_that_names_it(read):
    whole = {name: data for name, data in ordinary_files().items() if "frames" not in name}
    files = {f"{name}, {n}/8": data[: len(data) * n // 8] for name, data in whole.items() for n in (1, 4, 7)}
    found = dict(zip(files, read(files.values()), strict=True))
    assert [name for name, outcome in found.items() if not isinstance(outcome, SampleError)] == []
    assert all(f"{number:03}" in str(error) for number, error in enumerate(found.values()))


@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_truncated_jpeg_is_an_error_whichever_crop_is_drawn(tmp_path, cache, is_indexed):
    data = saved(picture(0, 300, 300), "JPEG", quality=95)
    source = ImageFolder(folder_of(tmp_path, [data] * 20), T.Compose([T.RandomCrop(8), T.PILToTensor()]))
    if is_indexed:
        assert all(isinstance(each, torch.Tensor) for each in outcomes(source))
    assert any(cache.rglob("*.pack")) == is_indexed
    for path in tmp_path.glob("class/*"):
        path.write_bytes(data[:-200])
    assert all("truncated" in str(each) for each in outcomes(source))


def test_pillows_switch_for_truncated_files_is_obeyed(read, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    half = saved(picture(0, 60, 60), "JPEG")[:1000]
    assert differing(read([half]), {"half": pillows(half)}) == []


def test_what_is_no_image_is_told_apart(read):
    script = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\nshowpage\n"
    causes = {b"": "it is empty", b"<html>": "it is no JPEG", script: "it is no JPEG", b"\xff\xd8\xff": "like a JPEG"}
    for error, cause in zip(read(causes), causes.values(), strict=True):
        assert cause in str(error)


def turned(orientation, kind="JPEG", endian="<", **options):
    exif = Image.Exif()
    exif.endian = endian
    exif.update({0x010F: "a maker", ORIENTATION: orientation})
    return saved(picture(orientation, 150, 101), kind, exif=exif, quality=95, **options)


def plain_jpegs():
    return [turned(n, endian="<>"[n % 2], subsampling=(n + k) % 3) for n in range(10) for k in range(2)]


def with_segment(data, text):
    return data[:2] + b"\xff\xe1" + struct.pack(">H", len(text) + 2) + text + data[2:]


CROP = [T.Resize(64), T.CenterCrop((40, 56))]
UPRIGHT_WAYS = {
    "whole": T.PILToTensor(),
    "native": T.Compose([*CROP, T.PILToTensor()]),
    "augmented": T.Compose([*CROP, T.RandomInvert(1), T.PILToTensor()]),
    "native, then own code": T.Compose([*CROP, as_array]),
    "own code": as_array,
}


@pytest.mark.parametrize("exif", [False, True])
@pytest.mark.parametrize("way", [*UPRIGHT_WAYS, "Pillow", "cached"])
def test_exif_turns_the_image_before_the_transform_and_only_on_request(tmp_path, monkeypatch, way, exif):
    xmp = with_segment(saved(picture(0, 150, 101), "JPEG"), b'http://ns.adobe.com/xap/1.0/\0 tiff:Orientation="6"')
    files = [*plain_jpegs(), xmp, turned(5, progressive=True), turned(6, "PNG"), turned(7, "WEBP")]
    if way == "Pillow":
        monkeypatch.setenv("FEEDLINE_NATIVE", "0")
    transform = UPRIGHT_WAYS.get(way, UPRIGHT_WAYS["native"])
    source = ImageFolder(folder_of(tmp_path, files), transform, exif=exif)
    expected = [transform(pillows(data, exif)) for data in files]
    source = feedline.Cached(source) if way == "cached" else source
    # The second pass reads through the seek index.
    for found in outcomes(source), outcomes(source), [image for image, _ in source]:
        assert [n for n, pair in enumerate(zip(found, expected, strict=True)) if not torch.equal(*pair)] == []


def test_turned_jpegs_stay_native_and_draw_the_crops_of_upright_ones(tmp_path):
    files = plain_jpegs()
    upright = [saved(pillows(data, True), "BMP") for data in files]
    transform = T.Compose([T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.PILToTensor()])
    expected = outcomes(ImageFolder(folder_of(tmp_path / "upright", upright), transform))
    with mock.patch.object(rendering, "open_rgb", side_effect=AssertionError("left to Pillow")):
        found = outcomes(ImageFolder(folder_of(tmp_path / "turned", files), transform, exif=True))
    assert torch.equal(torch.stack(found), torch.stack(expected))


def test_the_real_orientations_equal_pillows(real_data, tmp_path):
    files = [path.read_bytes() for path in sorted(real_data.glob("exif/*.jpg"))]
    assert len(files) >= 8
    source = ImageFolder(folder_of(tmp_path, files), T.PILToTensor())
    for source.exif in False, True:
        assert differing(outcomes(source), {n: pillows(data, source.exif) for n, data in enumerate(files)}) == []


def test_a_cache_does_not_outlive_a_change_of_exif(tmp_path):
    source = feedline.Cached(ImageFolder(folder_of(tmp_path, [turned(6)]), T.PILToTensor()))
    with Loader(source, 1) as loader:
        assert next(iter(loader))[0].shape == (1, 3, 101, 150)
        source.exif = True
        assert next(iter(loader))[0].shape == (1, 3, 150, 101)


def test_the_users_own_turning_does_not_turn_an_image_twice(tmp_path):
    transform = T.Compose([T.Resize(32), ImageOps.exif_transpose, as_array])
    root = folder_of(tmp_path, [turned(6)])
    assert [outcomes(ImageFolder(root, transform, exif=exif))[0].shape for exif in (False, True)] == [(3, 47, 32)] * 2


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
def test_damaged_exif_gives_the_same_image_on_either_path(tmp_path, monkeypatch):
    exif, plain, chance = Image.Exif(), saved(picture(0, 20, 12), "JPEG"), np.random.default_rng(0)
    exif.update({0x010F: "a maker", ORIENTATION: 6, 0x011A: 72.0, 0x0131: "a program"})
    files = [with_segment(plain, exif.tobytes()[:length]) for length in range(6, len(exif.tobytes()))]
    for _ in range(400):
        text = bytearray(exif.tobytes())
        text[chance.integers(6, len(text))] = chance.choice([0, 1, 2, 3, 4, 8, 18, 255])
        files.append(with_segment(plain, bytes(text)))
    source = ImageFolder(folder_of(tmp_path, files), T.PILToTensor(), exif=True)
    found = outcomes(source, num_workers=0)
    assert [n for n, image in enumerate(found) if not np.array_equal(image, source[n][0])] == []
    assert {image.shape for image in found} == {(3, 12, 20), (3, 20, 12)}


@pytest.fixture(scope="module")
def small_pngs(tmp_path_factory):
    root, files = tmp_path_factory.mktemp("small"), [saved(picture(seed, 9, 7), "PNG") for seed in range(5)]
    for number in range(2000):
        (root / "images" / str(number % 5)).mkdir(parents=True, exist_ok=True)
        (root / "images" / str(number % 5) / f"{number}.png").write_bytes(files[number % 5])
    write_tar(
        root / "0.tar",
        [(f"{n}.{end}", files[n % 5] if end == "png" else n % 5) for n in range(2000) for end in ("png", "cls")],
    )
    return root


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda root: ImageFolder(root / "images", augment(8)), {}),
        (lambda root: Subset(ImageFolder(root / "images", augment(8)), range(300)), {"channels_last": True}),
        (lambda root: feedline.Tars(root / "0.tar", augment(8)), {"dtype": "bfloat16"}),
        (
            lambda root: ImageFolder(root / "images", augment(8)),
            {"dtype": "float16", "batch_transform": feedline.Mixup(num_classes=5)},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Two loaders .* side by side")
def test_many_small_files_for_pillow_go_to_processes_and_give_the_same_batches(small_pngs, make, options):
    threaded, forked = (Loader(make(small_pngs), 50, True, num_workers=count, **options) for count in (1, 2))
    with threaded, forked:
        assert "1 thread(s)" in threaded.explain()
        assert "2 worker process(es), since Pillow" in forked.explain()
        for _, one, other in zip(range(3), threaded, forked, strict=False):
            assert rows(one) == rows(other)
            assert [(each.dtype, each.stride()) for each in one] == [(each.dtype, each.stride()) for each in other]


def test_small_files_stay_on_threads_if_they_are_cached_or_a_worker_would_be_spawned(small_pngs):
    images = ImageFolder(small_pngs / "images", augment(8))
    assert "2 thread(s)" in Loader(feedline.Cached(images), 50, num_workers=2).explain()
    assert "2 thread(s)" in Loader(images, 50, num_workers=2, multiprocessing_context="spawn").explain()
