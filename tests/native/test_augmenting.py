"""Compares the native augmentations, erasing and Mixup with the Python code that defines them."""

import dataclasses
import platform

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from support.common import MEAN, STD
from support.native import encoded, instructions, picture
from timm.data import auto_augment, random_erasing
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline import Mixup, _native
from feedline.image.augment import effects, rendering
from feedline.image.augment.erasing import Eraser, Erasing, bits_of
from feedline.image.augment.operations import Jitter, Policy
from feedline.image.augment.rendering import StagedRenderer, renderer_for
from feedline.image.decoding import InMemory, to_image, to_pixels
from feedline.image.translate.recognize import recognize
from feedline.sampling.keys import words

needs_unfused_pillow = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="elsewhere Pillow may use fused multiply-adds"
)
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
BILINEAR, BICUBIC = v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC


def timm_settings(fill, **more):
    return {"img_mean": fill, "translate_const": 9, **more}


def every_timm_effect(fill, **settings):
    names, hparams = sorted(auto_augment.NAME_TO_OP), timm_settings(fill, **settings)
    return auto_augment.RandAugment([auto_augment.AugmentOp(name, 0.9, 7, hparams) for name in names], 3)


TRANSFORMS = {
    "timm, normal": lambda fill: every_timm_effect(fill, magnitude_std=4, magnitude_max=25),
    "timm, uniform": lambda fill: every_timm_effect(fill, magnitude_std=float("inf"), interpolation=Image.NEAREST),
    "timm, weighted": lambda fill: auto_augment.rand_augment_transform("rand-m10-n3-t3aw", timm_settings(fill)),
    "timm's AutoAugment": lambda fill: auto_augment.auto_augment_transform("original", timm_settings(fill)),
    "TrivialAugmentWide": lambda fill: v1.TrivialAugmentWide(fill=list(fill)),
    "TrivialAugmentWide, few bins": lambda fill: v2.TrivialAugmentWide(4, BILINEAR, list(fill)),
    "RandAugment": lambda fill: v2.RandAugment(3, 20, interpolation=BICUBIC, fill=list(fill)),
    "AutoAugment": lambda fill: v1.AutoAugment(v1.AutoAugmentPolicy.SVHN),
    "jitter": lambda fill: v1.Compose([v1.RandomApply([v1.ColorJitter(0.9, 0.9, 0.9, 0.5)]), v1.RandomGrayscale()]),
    "geometry in between": lambda fill: v1.Compose(
        [
            v1.RandomGrayscale(0.5),
            v1.RandomChoice([v1.RandomVerticalFlip(), v1.RandomResizedCrop(19), v1.CenterCrop(9)], [1, 2, 1]),
            v1.RandomApply([v1.RandomCrop(8, 3, fill=fill), v1.RandomHorizontalFlip()]),
            v1.Resize((11, 14)),
            v1.RandAugment(1),
        ]
    ),
}


@needs_unfused_pillow
@pytest.mark.parametrize("kind", ["RGB", "L", "grey JPEG"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_operations_give_pillows_pixels(name, kind):
    channels = 1 if kind == "L" else 3
    translation = recognize(TRANSFORMS[name]((9, 130, 250)[:channels]), channels)
    assert translation.obstacle is None
    steps = translation.geometry, translation.operations
    pipeline = _native.Pipeline(steps[0], None, operations=steps[1])
    oracle = StagedRenderer(*steps, None, None)
    images = [picture(*size, channels=3 if kind == "RGB" else 1) // 2 + 20 for size in [(37, 26), (24, 24), (3, 2)]]
    files = [InMemory("grey", encoded(pixels)) for pixels in images]
    for key in range(150):
        pixels, file = images[key % 7 // 3], files[key % 7 // 3]
        with instructions(key % 4 > 0):
            is_file = kind == "grey JPEG"
            actual = pipeline.one_in_memory(file, key, None, 10**6) if is_file else pipeline.array(pixels, key)
        assert np.array_equal(actual, oracle.file(file, key) if is_file else oracle.array(pixels, key)), key


@pytest.mark.parametrize("vectorised", [True, False])
def test_smoothing_and_levels_give_pillows_pixels(vectorised):
    rng = np.random.default_rng(0)
    stretch = _native.Pipeline((), None, operations=(Jitter(((effects.auto_contrast, 0, 0),), 0),))
    for height, width in (1, 1), (2, 9), (9, 2), (3, 3), (16, 16), (17, 31), (60, 75):
        for low, high in (0, 256), (7, 8), (7, 9), (254, 256), *np.sort(rng.choice(256, (6, 2), replace=False)):
            pixels = rng.integers(low, high, (height, width, 3), np.uint8)
            image, planes = to_image(pixels), pixels.transpose(2, 0, 1).copy()
            with instructions(vectorised):
                results = _native.smooth(planes), _native.equalize(planes), stretch.array(pixels, 0)
            wanted = image.filter(ImageFilter.SMOOTH), ImageOps.equalize(image), ImageOps.autocontrast(image)
            for actual, expected in zip(results, wanted, strict=True):
                assert np.array_equal(actual.transpose(1, 2, 0), to_pixels(expected))


@needs_unfused_pillow
def test_the_extension_does_the_work_unless_pillow_rounds_differently(monkeypatch):
    operations, pixels = recognize(v1.ColorJitter((0.6, 0.6))).operations, picture(20, 20)
    assert not isinstance(renderer_for((), operations, None, None), StagedRenderer)
    blend = Image.blend
    monkeypatch.setattr(Image, "blend", lambda first, second, factor: blend(first, second, factor - 1e-7))
    monkeypatch.setattr(rendering, "native_effects_are_exact", rendering.native_effects_are_exact.__wrapped__)
    actual = renderer_for((), operations, None, None).array(pixels, 0)
    assert np.array_equal(actual.transpose(1, 2, 0), to_pixels(effects.brightness(pixels, 0.6)))


def test_a_number_out_of_range_leaves_the_sample_to_pillow():
    operations, pixels = recognize(v1.ColorJitter((2e6, 2e6))).operations, picture(20, 20)
    assert _native.Pipeline((), None, operations=operations).array(pixels, 0) is None
    actual = renderer_for((), operations, None, None).array(pixels, 0)
    assert np.array_equal(actual.transpose(1, 2, 0), to_pixels(effects.brightness(pixels, 2e6)))


def test_bad_operations_are_refused():
    (policy,) = recognize(v1.RandAugment()).operations
    entry = dataclasses.replace(policy.options[1][0], bin=31)
    for operation in Policy(((entry,),), 1, None, 0), dataclasses.replace(policy, weights=(1.0,)):
        with pytest.raises(ValueError, match="must"):
            _native.Pipeline((), None, operations=(operation,))
    with pytest.raises(TypeError, match="str is not an operation"):
        _native.Pipeline((), None, operations=("blur",))


def batch_like(table, count, size, channels_last):
    shape = (count, *size, len(table)) if channels_last else (count, len(table), *size)
    return np.zeros(shape, table.dtype).transpose((0, 3, 1, 2) if channels_last else (0, 1, 2, 3))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8])
def test_erasing_gives_numpys_bits(dtype, channels_last):
    steps = [v1.PILToTensor(), v1.RandomErasing(value=(1, 2, 3))]
    if dtype.is_floating_point:
        steps += [v1.ConvertImageDtype(torch.float32), v1.Normalize(MEAN, STD), v1.RandomErasing(value="random")]
        steps += [random_erasing.RandomErasing(0.6, mode=mode, max_count=3, device="cpu") for mode in ("pixel", "rand")]
    translation = recognize(v1.Compose(steps))
    assert translation.obstacle is None
    table, eraser = bits_of(translation.table.to(dtype)), Eraser(translation.erasings, translation.table.dtype, dtype)
    images, rows = picture(31, 45)[np.newaxis], np.arange(60)
    actual, expected = (batch_like(table, len(rows), images.shape[1:3], channels_last) for _ in range(2))
    samples = images, rows * 0, words(1, rows)
    assert _native.Pipeline((), table, eraser=eraser).arrays(*samples, actual, rows, 0) == len(rows)
    StagedRenderer((), (), table, eraser).arrays(*samples, expected, rows)
    assert np.array_equal(actual, expected)


def test_noise_that_numpy_might_round_the_other_way_is_left_to_it():
    eraser = Eraser((Erasing(1, (0.9, 0.9), (0, 0), (1, 1), "per pixel", 0),), torch.float32, torch.float32)
    table, pixels = np.zeros((3, 256), np.uint32), np.zeros((100, 100, 3), np.uint8)
    assert _native.Pipeline((), table, eraser=eraser).array(pixels, DOUBTFUL_KEY) is None
    expected = StagedRenderer((), (), table, eraser).array(pixels, DOUBTFUL_KEY)
    assert np.array_equal(renderer_for((), (), table, eraser).array(pixels, DOUBTFUL_KEY), expected)


DOUBTFUL_KEY = 645  # One value of this key's noise is almost halfway between two floats.

MIXES = [
    {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "prob": 0.8},
    {"mixup_alpha": 0.01},
    {"mixup_alpha": 0, "cutmix_alpha": 0.3, "correct_lam": False},
    {"cutmix_minmax": (0.2, 0.8)},
]


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8])
def test_mixup_gives_the_bits_of_numpy_and_torch(dtype, mode, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    for key, shape in enumerate([(6, 3, 9, 37), (7, 3, 5, 11), (2, 1, 1, 1), (5, 8, 9), (3, 2, 3, 4, 5), (4, 50)] * 4):
        settings = MIXES[key // 6] if len(shape) > 2 else MIXES[1]
        mixer = Mixup(**settings, mode=mode, num_classes=7).__feedline_keyed__(0)
        # The values range from float16's subnormal numbers to its largest.
        images = torch.randn(shape, generator=generator) * 10.0 ** torch.randint(-8, 5, shape, generator=generator)
        images = (images if dtype.is_floating_point else images.abs() % 256).to(dtype)
        if len(shape) == 4 and key % 5 % 2:
            images = images.contiguous(memory_format=torch.channels_last)
        arguments = torch.arange(shape[0]), key, words(key, np.arange(shape[0])).tolist()
        with instructions(key % 3 != key // 6 % 3):
            actual = mixer.mix(images.clone(), *arguments)
        with monkeypatch.context() as patch:
            patch.setenv("FEEDLINE_NATIVE", "0")
            expected = mixer.mix(images.clone(), *arguments)
        for one, other in zip(actual, expected, strict=True):
            assert np.array_equal(bits_of(one), bits_of(other)), key


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_mixing_rounds_every_narrow_float_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    for share, vectorised in (0.5, True), (0.5, False), (0.3, True), (0.3, False):
        images = torch.stack([values, values.roll(1000)])
        expected = images * share + images.flip(0) * (1 - share)
        rows, blends = bits_of(images).reshape(2, 1, 1, -1, 1), np.array([[share, -1, -1, -1, -1]] * 2)
        with instructions(vectorised):
            _native.mix_rows(rows, str(dtype), blends)
        torch.testing.assert_close(images, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("settings", MIXES)
def test_blends_are_drawn_as_python_draws_them(settings):
    mixer, keys = Mixup(**settings).__feedline_keyed__(0), words(0, np.arange(1000))
    _native.draw_blends(mixer, keys, 224, 160, blends := np.empty((len(keys), 5)))
    assert np.array_equal(blends, [mixer._draw(key, (224, 160)) for key in keys.tolist()])


def test_bad_mixes_are_refused():
    images, plain = np.zeros((2, 1, 4, 5, 1), np.float32), [1.0, -1, -1, -1, -1]
    for dtype, blends, rule in [
        ("torch.float16", [plain] * 2, "floating type of 4 bytes"),
        ("torch.float32", [plain], "needs a blend"),
        ("torch.float32", [plain, [0.5, 0, 4, 2, 6]], "inside the image"),
        ("torch.float32", [plain, [0.5, 0, 4, np.nan, 3]], "inside the image"),
    ]:
        with pytest.raises(ValueError, match=rule):
            _native.mix_rows(images, dtype, np.array(blends))
