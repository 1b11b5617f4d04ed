"""These tests fail when Pillow, torchvision or timm changes an internal that the image package leans on."""

import functools
import io
import struct
import zlib

import pytest
from PIL import Image
from timm.data import auto_augment, random_erasing, transforms
from torchvision import models
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline import FeedlineWarning
from feedline.image.decoding import InMemory, open_image, open_rgb
from feedline.image.translate import from_timm, from_torchvision
from feedline.image.translate.recognize import recognize
from feedline.image.translate.timm_digests import DIGESTS

POLICIES = [getattr(T, name) for T in (v1, v2) for name in ("RandAugment", "TrivialAugmentWide", "AutoAugment")]


def file_of(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return InMemory(kind, buffer.getvalue())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000"])
def test_pillows_plugin_registry_opens_what_image_open_does(kind):
    file = file_of(Image.linear_gradient("L").resize((30, 20)), kind)
    actual, expected = open_image(file), Image.open(io.BytesIO(file.data))
    assert (actual.format, actual.size, actual.tobytes()) == (kind, (30, 20), expected.tobytes())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_pillow_decodes_a_large_tiff_into_the_storage_that_it_is_given(monkeypatch, compression):
    image = Image.linear_gradient("L").resize((30, 20))
    file = file_of(image, "TIFF", compression=compression)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    assert open_image(file).tobytes() == image.tobytes()


@pytest.mark.parametrize("name", DIGESTS)
def test_each_function_of_timms_has_a_known_digest(name):
    first, *rest = name.split(".")
    owner = next(vars(module)[first] for module in (auto_augment, random_erasing, transforms) if first in vars(module))
    assert from_timm.digest(functools.reduce(getattr, rest, owner)) in DIGESTS[name]


def test_torchvisions_preset_has_the_known_class():
    assert from_torchvision.is_preset(models.ResNet18_Weights.IMAGENET1K_V1.transforms())


OTHER_RELEASES = ("_transform", "_get_params") if hasattr(v2.Transform, "transform") else ("transform", "make_params")


@pytest.mark.parametrize("method", [name for name in from_torchvision._METHODS if name not in OTHER_RELEASES])
def test_torchvision_has_the_methods_whose_replacement_is_noticed(method):
    owners = [each for each in (v2.RandomCrop(4), v2.ColorJitter(), v2.RandAugment()) if hasattr(each, method)]
    assert owners
    for transform in owners:
        assert not recognize(transform).rest
        setattr(transform, method, getattr(transform, method))
        assert recognize(transform).rest


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_torch_keeps_hooks_where_they_are_looked_for(register):
    transform = v1.CenterCrop(4)
    getattr(transform, register)(lambda *arguments: None)
    assert from_torchvision.is_altered(transform)


def test_v2_pads_with_its_private_copy_of_the_fill():
    crop = v2.RandomCrop(3, padding=1, fill=7)
    crop.fill = 9
    assert crop(Image.new("RGB", (1, 1))).getpixel((0, 0)) == recognize(crop).geometry[0].fill == (7, 7, 7)


@pytest.mark.parametrize("transform", [v2.RandomResizedCrop(4), v2.RandomErasing()], ids=["crop", "erasing"])
def test_v2_keeps_a_private_copy_of_the_ratio(transform):
    assert not recognize(v2.Compose([v2.ToImage(), transform])).rest
    transform.ratio = (1.0, 2.0)
    assert "ratio changed after construction" in recognize(v2.Compose([v2.ToImage(), transform])).obstacle


@pytest.mark.parametrize("policy", POLICIES)
def test_torchvisions_policies_and_magnitudes_can_be_read(policy):
    translation = recognize(policy())
    assert translation.obstacle is None
    assert len(translation.operations[0].options) >= 14


def test_the_raw_mode_shows_that_colour_has_16_bits(tmp_path):
    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), b"\0" + b"\0\xff" * 3
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(row), b"IEND"]
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    with pytest.warns(FeedlineWarning, match="comes out black"):
        open_rgb(InMemory(tmp_path / "dark.png", b"\x89PNG\r\n\x1a\n" + b"".join(framed)))
