"""Compares Feedline's translations of what timm's create_transform builds with the real timm."""

import csv
import hashlib
import os
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from scipy import stats
from support.augment import (
    SIGNIFICANCE,
    assert_falls_back,
    assert_same_distribution,
    assert_same_results_as_often,
    batch_of,
    boxes,
    dull,
    looks,
    ours,
    theirs,
    width_first,  # noqa: F401
)
from timm.data import auto_augment, create_transform, transforms
from timm.data.random_erasing import RandomErasing
from torchvision import transforms as T

import feedline
from feedline.image import recipe
from feedline.image.translate.recognize import recognize

DEIT = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
GREY = {"mean": (0.4,), "std": (0.3,)}


def training(size=24, **options):
    return create_transform(size, is_training=True, **options)


def stock(folder, transform):
    return torch.stack([torch.as_tensor(image) for image, _ in torchvision.datasets.ImageFolder(folder, transform)])


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", sorted(set(auto_augment.NAME_TO_OP) - {"GaussianBlurRand"}))
def test_each_operation_gives_timms_pixels(name, mode):
    hparams = {"img_mean": (124, 16, 204)[: len(mode)], "translate_const": 7, "magnitude_max": 20}
    for magnitude, more in (0, {}), (3.7, {}), (10, {"interpolation": Image.NEAREST}), (17, {"translate_pct": 0.2}):
        policy = auto_augment.RandAugment([auto_augment.AugmentOp(name, 1.0, magnitude, hparams | more)], 1)
        assert_same_results_as_often(T.Compose([policy, T.PILToTensor()]), dull(mode=mode), 40)


@pytest.mark.parametrize("weights", [None, [0.6, 0.3, 0.1, 0.0]])
def test_operations_are_chosen_as_timm_chooses_them(weights):
    operations = [auto_augment.AugmentOp(name, 0.7, 6) for name in ("Invert", "Brightness", "Posterize", "Solarize")]
    policy = auto_augment.RandAugment(operations, 2, weights)
    assert assert_same_results_as_often(T.Compose([policy, T.PILToTensor()]), dull(), 1500) > 8


@pytest.mark.parametrize(
    "hparams", [{"magnitude_std": 2}, {"magnitude_std": 3, "magnitude_max": 12}, {"magnitude_std": np.inf}]
)
@pytest.mark.parametrize("name", ["Brightness", "GaussianBlurRand"])
def test_magnitudes_are_drawn_as_timm_draws_them(name, hparams):
    policy = auto_augment.AutoAugment([[auto_augment.AugmentOp(name, 1.0, 9, hparams)]])
    transform = T.Compose([policy, T.PILToTensor()])
    assert_same_distribution(*(looks(draw(transform, dull(), 600)) for draw in (ours, theirs)))


TRAINING = {
    "DeiT": DEIT,
    "DeiT in grey": DEIT | GREY,
    "colour jitter": {"interpolation": "random", "vflip": 0.3},
    "two strong operations": {"auto_augment": "rand-m15-n2", "interpolation": "random"},
    "weighted": {"auto_augment": "rand-m7-n3-p0.9-mstd101-mmax15-tweights"},
    "three augment": {"auto_augment": "3a", "color_jitter": (0.3, 0.3, 0.3, 0.1), "color_jitter_prob": 0.6},
    "v0": {"auto_augment": "v0-mstd0.5", "grayscale_prob": 0.3, "use_prefetcher": True},
    "original": {"auto_augment": "originalr", "re_prob": 0.5, "re_mode": "rand", "re_count": 3},
    "centre crop": {"train_crop_mode": "rkrc", "interpolation": "random", "color_jitter": None},
    "random crop": {"train_crop_mode": "rkrr", "scale": (0.5, 2.0), "color_jitter": None, "normalize": False},
}


@pytest.mark.usefixtures("width_first")
@pytest.mark.parametrize("name", TRAINING)
def test_a_training_transform_draws_as_timm_does(name):
    transform, image = training((14, 16), **TRAINING[name]), dull(mode="L" if "mean" in TRAINING[name] else "RGB")
    assert_same_distribution(*(looks(draw(transform, image, 600)) for draw in (ours, theirs)))


@pytest.mark.filterwarnings("ignore:Feedline's native extension")
@pytest.mark.parametrize("name", ["DeiT", "colour jitter", "centre crop", "random crop"])
def test_the_extension_and_pillow_give_the_same_batch(folder, monkeypatch, name):
    native = batch_of(folder, training(**TRAINING[name]))
    monkeypatch.setenv("FEEDLINE_NATIVE", "0")
    assert torch.equal(batch_of(folder, training(**TRAINING[name])), native)


GEOMETRY = {
    "random interpolation": transforms.RandomResizedCropAndInterpolation((9, 8), (2, 3), interpolation="random"),
    "crop and pad": transforms.RandomCropOrPad((15, 25), padding_mode="reflect"),
    "pad and crop": transforms.RandomCropOrPad((20, 22), fill=(1, 2, 3)),
    "scale and stretch": T.Compose(
        [
            transforms.ResizeKeepRatio(12, 0.4, "random", 0.3, (0.6, 0.6), True, 0.6, (1.5, 1.5)),
            transforms.CenterCropOrPad(16, padding_mode="edge"),
        ]
    ),
}


@pytest.mark.usefixtures("width_first")
@pytest.mark.parametrize("name", GEOMETRY)
def test_random_geometry_gives_timms_results_as_often_as_it_does(name):
    assert assert_same_results_as_often(T.Compose([GEOMETRY[name], T.PILToTensor()]), dull(), 300) > 1


@pytest.mark.parametrize(("width", "height"), [(500, 375), (90, 400)])
def test_the_crop_draws_as_timm_does(width, height):
    crop, image = transforms.RandomResizedCropAndInterpolation(8), Image.new("L", (width, height))
    steps = recognize(crop).geometry
    drawn = [recipe.resolve(steps, width, height, key)[0][0] for key in range(2000)]
    expected = theirs(lambda image: crop.get_params(image, crop.scale, crop.ratio), image, 2000)
    assert_same_distribution([(box.top, box.left, box.height, box.width) for box in drawn], expected)


@pytest.mark.parametrize(("mode", "count"), [("const", 1), ("pixel", 1), ("rand", 1), ("pixel", 3)])
def test_erasing_draws_timms_boxes_and_noise(mode, count):
    transform = T.Compose([T.ToTensor(), RandomErasing(0.8, mode=mode, max_count=count, device="cpu")])
    actual, expected = (draw(transform, dull(), 800) for draw in (ours, theirs))
    masks = [(images != T.ToTensor()(dull())).any(1) for images in (actual, expected)]
    assert_same_distribution(*map(boxes, masks))
    fills = [image[:, mask] for image, mask in zip(actual, masks[0], strict=True) if mask.sum() > 1]
    assert all(bool((fill == fill[:, :1]).all()) == (mode != "pixel") for fill in fills)
    values = torch.cat([fill if mode == "pixel" else fill[:, :1] for fill in fills], 1).flatten()
    assert not values.any() if mode == "const" else stats.kstest(values, "norm").pvalue > SIGNIFICANCE


EVALUATION = {
    "default": {},
    "bicubic": {"interpolation": "bicubic", "crop_pct": 0.9},
    "oblong": {"input_size": (3, 20, 31)},
    "squash": {"crop_mode": "squash", "crop_pct": 1.0},
    "border": {"crop_mode": "border", "crop_pct": 0.95},
    "prefetcher": {"use_prefetcher": True},
    "training without augmentation": {"is_training": True, "no_aug": True},
}


@pytest.mark.usefixtures("width_first")
@pytest.mark.parametrize("name", EVALUATION)
def test_an_evaluation_transform_gives_timms_batch(folder, name):
    transform = create_transform(**{"input_size": 32, **EVALUATION[name]})
    torch.testing.assert_close(batch_of(folder, transform), stock(folder, transform), rtol=0, atol=0)


@pytest.mark.parametrize(
    "conversion", [transforms.ToNumpy(), transforms.ToTensor(torch.float16)], ids=["numpy", "half"]
)
def test_timms_conversions_give_its_types(folder, conversion):
    transform, seen = T.Compose([T.CenterCrop(20), conversion]), []
    torch.testing.assert_close(batch_of(folder, transform), stock(folder, transform), rtol=0, atol=0)
    assert_falls_back(T.Compose([transform, lambda image: seen.append(image) or 0]), folder, "lambda")
    assert type(seen[0]) is type(conversion(dull()))


def test_a_seed_keeps_its_augmentations():
    pixels = (np.arange(32 * 40 * 3) * 7919 % 251).astype(np.uint8).reshape(32, 40, 3)
    digest = hashlib.sha256()
    for name in "DeiT", "weighted", "original", "colour jitter", "random crop":
        images = ours(training(**TRAINING[name]), pixels, 48).float()
        digest.update((images * 16).round().to(torch.int16).numpy().tobytes())
    assert digest.hexdigest()[:16] == "a221047f882a2dba"


def test_a_magnitude_changed_between_epochs_is_followed(folder):
    transform, changed = training(**DEIT), training(**DEIT | {"auto_augment": "rand-m2-mstd0.5-inc1"})
    loader, expected = (feedline.Loader(feedline.ImageFolder(folder, each), 999) for each in (transform, changed))
    assert not torch.equal(list(loader)[0][0], list(expected)[0][0])  # noqa: RUF015
    for operation in transform.transforms[2].ops:
        operation.magnitude = 2
    assert torch.equal(next(iter(loader))[0], next(iter(expected))[0])


def black(image, *arguments, **options):
    return image.point(lambda value: 0)


class Subclass(auto_augment.AugmentOp):
    pass


CHANGES = {
    "a method": lambda patch, op: patch.setattr(auto_augment.AugmentOp, "__call__", lambda self, image: black(image)),
    "an operation": lambda patch, op: patch.setattr(op, "aug_fn", black),
    "a level": lambda patch, op: patch.setattr(op, "level_fn", lambda level, hparams: (0.0,)),
    "a helper": lambda patch, op: patch.setattr(auto_augment, "_randomly_negate", lambda value: -1.0),
    "a constant": lambda patch, op: patch.setattr(auto_augment, "_LEVEL_DENOM", 1e9),
    "a pairing": lambda patch, op: patch.setattr(op, "aug_fn", auto_augment.solarize_add),
    "a subclass": lambda patch, op: patch.setattr(op, "__class__", Subclass),
    "an attribute": lambda patch, op: (patch.setattr(op, "prob", 0.0), patch.delattr(op, "magnitude_std")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_timm_that_feedline_does_not_know_runs_its_own_code(folder, monkeypatch, change):
    operation = auto_augment.AugmentOp("BrightnessIncreasing", 1.0, 0)
    transform = T.Compose([T.CenterCrop(20), auto_augment.RandAugment([operation], 1), T.ToTensor()])
    assert not recognize(transform).rest
    CHANGES[change](monkeypatch, operation)
    assert torch.equal(assert_falls_back(transform, folder, "RandAugment"), stock(folder, transform))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"auto_augment": "augmix-m3"}, "AugMixAugment"),
        ({"interpolation": "lanczos"}, "interpolation"),
        ({"gaussian_blur_prob": 0.1}, "GaussianBlur"),
    ],
)
def test_exotic_recipes_run_as_they_are(folder, options, cause):
    assert assert_falls_back(training(**options), folder, cause).shape == (29, 3, 24, 24)


def test_timm_is_not_imported_to_recognise_its_objects(monkeypatch):
    transform = training(**DEIT)
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        monkeypatch.setitem(sys.modules, name, None)
    assert not recognize(transform).rest


@pytest.mark.slow
def test_a_pretrained_resnet_scores_the_same_as_through_timms_transform(real_data):
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"timm/resnet18.a1_in1k cannot be downloaded: {error}")
    transform = create_transform(**timm.data.resolve_model_data_config(model))
    photos = real_data / "photos"
    with open(real_data / "photos.csv", newline="") as file:
        classes = {photos / row["path"]: int(row["imagenet_class"]) for row in csv.DictReader(file)}
    truth = torch.tensor([classes[photos / path] for path, _ in torchvision.datasets.ImageFolder(photos).samples])

    images = batch_of(photos, transform, channels_last=True)
    assert torch.equal(images, stock(photos, transform))  # One pass therefore gives both scores.
    model.to(memory_format=torch.channels_last)
    with torch.inference_mode():
        guesses = torch.cat([model(part).argmax(1) for part in images.split(5)])  # Five fit the CPU's cache.
    correct = int((guesses == truth).sum())
    print(f"top-1: {correct} of {len(truth)}")
    assert correct > 0.6 * len(truth)
