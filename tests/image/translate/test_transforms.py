"""Compares recognised transforms with the real torchvision."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from scipy import stats
from support.augment import width_first  # noqa: F401
from support.common import MEAN, STD, augment, picture, write_folder
from torchvision import transforms as v1
from torchvision.transforms import v2

import feedline
from feedline.image import recipe
from feedline.image.translate.recognize import recognize

BICUBIC = v1.InterpolationMode.BICUBIC
both_versions = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])
pytestmark = pytest.mark.filterwarnings(r"ignore:The transform `ToTensor\(\)` is deprecated")


def ours(folder, transform, **options):
    return next(iter(feedline.Loader(feedline.ImageFolder(folder, transform), 999, **options)))[0]


def theirs(folder, transform):
    return next(iter(torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(folder, transform), 999)))[0]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


GEOMETRY = {
    "resize to a size": lambda T: [T.Resize((20, 31))],
    "evaluation": lambda T: [T.Resize(32), T.CenterCrop(27)],
    "bicubic enlargement": lambda T: [T.Resize([101], BICUBIC), T.CenterCrop((90, 95))],
    "max_size": lambda T: [T.Resize(30, max_size=35), T.CenterCrop(33)],
    "crop larger than the image": lambda T: [T.CenterCrop((61, 70))],
    "certain flips": lambda T: [T.RandomHorizontalFlip(1), T.Resize((9, 9)), T.RandomVerticalFlip(1)],
    "impossible flips": lambda T: [T.CenterCrop(20), T.RandomHorizontalFlip(0), T.RandomVerticalFlip(0)],
    "crop that falls back": lambda T: [T.RandomResizedCrop((12, 15), scale=(2, 3))],
    "two resizes, nested": lambda T: [T.Compose([T.Resize(50), T.Compose([T.CenterCrop(41)])]), T.Resize((17, 19))],
    "sequential": lambda T: [torch.nn.Sequential(T.Resize(30, Image.BICUBIC), T.CenterCrop([24]))],
    "padding by side": lambda T: [T.Resize((10, 12)), T.RandomCrop((16, 16), (1, 2, 3, 4), fill=(9, 80, 200))],
    "padding by axis": lambda T: [T.Resize((10, 12)), T.RandomCrop((12, 18), (3, 1), fill=7)],
    **{
        mode: lambda T, mode=mode: [T.Resize((5, 6)), T.RandomCrop((19, 20), 7, padding_mode=mode)]
        for mode in ("edge", "reflect", "symmetric")
    },
}


@both_versions
@pytest.mark.parametrize("name", GEOMETRY)
@pytest.mark.usefixtures("width_first")
def test_geometry_gives_torchvisions_pixels(folder, T, name):
    transform = T.Compose([*GEOMETRY[name](T), T.PILToTensor()])
    assert_same(ours(folder, transform), theirs(folder, transform))


CONVERSIONS = {
    "v1": lambda: [v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "v1 in place, one mean": lambda: [v1.ToTensor(), v1.Normalize(0.5, 0.25, inplace=True)],
    "v1 tensors as mean": lambda: [v1.ToTensor(), v1.Normalize(torch.tensor(MEAN), torch.tensor(STD))],
    "v1 half": lambda: [v1.PILToTensor(), v1.ConvertImageDtype(torch.float16), v1.Normalize(MEAN, STD)],
    "v1 double": lambda: [v1.PILToTensor(), v1.ConvertImageDtype(torch.float64)],
    "v2": lambda: [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), v2.ToPureTensor()],
    "v2 unscaled": lambda: [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([120] * 3, [60] * 3)],
    "v2 bfloat16": lambda: [v2.PILToTensor(), v2.ToDtype(torch.bfloat16, scale=True)],
    "v2 int16": lambda: [v2.ToImage(), v2.ConvertImageDtype(torch.int16)],
    "v2 ToTensor": lambda: [v2.ToTensor(), v2.Normalize(MEAN, STD), v2.Normalize([1], [2])],
    "flip and crop afterwards": lambda: [
        *(v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomHorizontalFlip(1), v1.CenterCrop(20))
    ],
    "black padding afterwards": lambda: [v1.ToTensor(), v1.CenterCrop(40)],
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_conversions_give_torchvisions_values_to_the_last_bit(folder, name):
    transform = v1.Compose([v1.CenterCrop(30), *CONVERSIONS[name]()])
    assert_same(ours(folder, transform), theirs(folder, transform))


@pytest.mark.parametrize("weights", ["ResNet50_Weights.IMAGENET1K_V2", "Swin_T_Weights.IMAGENET1K_V1"])
@pytest.mark.usefixtures("width_first")
def test_a_pretrained_models_transform_is_recognised(folder, weights):
    transform = torchvision.models.get_weight(weights).transforms()
    assert_same(ours(folder, transform), theirs(folder, transform))


@pytest.mark.usefixtures("width_first")
def test_real_photos_give_torchvisions_evaluation_batch(real_data):
    transform = v1.Compose([v1.Resize(256), v1.CenterCrop(224), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    assert torch.equal(ours(real_data / "photos", transform), theirs(real_data / "photos", transform))


@pytest.mark.usefixtures("width_first")
def test_a_zone_plate_is_antialiased_as_by_torchvision(tmp_path):
    y, x = np.mgrid[-400:400, -600:600]
    (tmp_path / "plate").mkdir()
    Image.fromarray((127.5 + 127.5 * np.cos((x * x + y * y) / 400)).astype(np.uint8)).save(tmp_path / "plate/a.png")
    transform = v1.Compose([v1.Resize(256), v1.CenterCrop(224), v1.PILToTensor()])
    assert_same(ours(tmp_path, transform), theirs(tmp_path, transform))


@pytest.mark.parametrize("interpolation", [v1.InterpolationMode.BILINEAR, BICUBIC])
def test_a_resize_after_to_image_is_native_and_within_two_levels(folder, interpolation):
    transform = v2.Compose([v2.ToImage(), v2.Resize((24, 24), interpolation)])
    assert (ours(folder, transform).int() - theirs(folder, transform)).abs().max() <= 2


def test_images_of_one_size_need_no_resize(tmp_path):
    write_folder(tmp_path, 5, size=(33, 20))
    assert_same(ours(tmp_path, v1.ToTensor()), theirs(tmp_path, v1.ToTensor()))


def test_images_of_several_sizes_get_an_error_that_names_one_and_the_fix(folder):
    with pytest.raises(feedline.SampleError, match=r"001.image\.jpg.*Resize"):
        ours(folder, v1.ToTensor())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_that_leaves_pil_images_gets_an_error_that_names_the_fix(folder, workers):
    with pytest.raises(feedline.FeedlineError, match="end the transform with ToTensor"):
        ours(folder, v1.Resize((8, 8)), num_workers=workers)


class Mirrored(v1.Resize):
    def forward(self, image):
        return super().forward(image).transpose(Image.FLIP_LEFT_RIGHT)


def hooked(transform):
    transform.register_forward_hook(lambda module, inputs, image: image.rotate(180))
    return transform


FOREIGN = {
    "Mirrored is not": lambda: [Mirrored((9, 9)), v1.ToTensor()],
    "Resize has a hook": lambda: [hooked(v1.Resize((9, 9))), v1.ToTensor()],
    "Resize has interpolation": lambda: [v1.Resize((9, 9), v1.InterpolationMode.NEAREST), v1.ToTensor()],
    "Resize resizes a tensor; put": lambda: [v1.ToTensor(), v1.Resize((9, 9))],
    "Resize resizes a tensor": lambda: [v2.ToImage(), v2.Resize((9, 9), antialias=False)],
    "CenterCrop may pad": lambda: [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.CenterCrop(60)],
    "RandomCrop has padding": lambda: [v1.CenterCrop(20), v1.RandomCrop(16, padding=-2), v1.ToTensor()],
    "Normalize cannot": lambda: [v1.CenterCrop(256), v1.ToTensor(), v1.Normalize(torch.rand(3, 1, 256), 1.0)],
    "Grayscale has num_output_channels=1": lambda: [v1.Resize((9, 9)), v1.Grayscale(), v1.ToTensor()],
    "Lambda is not": lambda: [v1.Resize((9, 9)), v1.ToTensor(), v1.Lambda(lambda image: image.half())],
}


@pytest.mark.parametrize("cause", FOREIGN)
@pytest.mark.usefixtures("width_first")
def test_anything_else_gives_torchvisions_result_and_one_warning_that_names_it(folder, cause):
    transform = v1.Compose(FOREIGN[cause]())
    loader = feedline.Loader(feedline.ImageFolder(folder, transform), 999, num_workers=0)
    with pytest.warns(feedline.FeedlineWarning, match=cause) as caught:
        (first,), _ = list(loader), list(loader)
    assert len(caught) == 1
    assert cause in loader.explain()
    assert_same(first[0], theirs(folder, transform))


@pytest.mark.filterwarnings("ignore:.*which is slower")
@pytest.mark.parametrize("place", [1, 2, 4])
def test_a_foreign_step_leaves_the_native_work_before_it_unchanged(folder, place):
    known = augment().transforms
    if place == 1:
        del known[1]  # A flip after the foreign step would draw from torch's generator.
    with_foreign = v1.Compose([*known[:place], v1.Lambda(lambda image: image), *known[place:]])
    assert_same(ours(folder, with_foreign, num_workers=1), ours(folder, v1.Compose(known)))
    assert "Native: RandomResizedCrop" in feedline.Loader(feedline.ImageFolder(folder, with_foreign), 4).explain()


@pytest.mark.filterwarnings("ignore:.*which is slower")
def test_the_users_code_gets_what_torchvision_would_give_it(tmp_path):
    (tmp_path / "a").mkdir()
    picture(0, 30, 20).save(tmp_path / "a/a.jpg", comment="kept")
    seen = []
    for prefix in (v1.Resize(8), v2.ToImage()):
        ours(tmp_path, v1.Compose([prefix, lambda image: seen.append(image) or 0]), num_workers=0)
    assert (seen[0].mode, seen[0].info["comment"]) == ("RGB", b"kept")
    assert type(seen[1]) is torchvision.tv_tensors.Image


def test_the_users_transform_is_never_changed(folder):
    transform = augment()
    before = repr(transform), copy.copy(transform.transforms)
    ours(folder, transform, dtype=torch.float16)
    assert (repr(transform), transform.transforms) == before


def test_v1_and_v2_draw_the_same(folder):
    make = lambda T: T.Compose([T.RandomResizedCrop(9), T.RandomHorizontalFlip(), T.PILToTensor()])  # noqa: E731
    assert_same(ours(folder, make(v1)), ours(folder, make(v2)))


def drawn(transform, width, height, count=3000):
    steps = recognize(transform).geometry
    return [recipe.resolve(steps, width, height, key)[0] for key in range(count)]


@pytest.mark.parametrize(("width", "height"), [(500, 375), (90, 400), (7, 5)])
@pytest.mark.parametrize("options", [{}, {"scale": (0.5, 0.9), "ratio": (0.5, 3.0)}])
def test_random_resized_crop_draws_as_torchvision_does(width, height, options):
    transform = v1.RandomResizedCrop(8, **options)
    torch.manual_seed(0)
    image = Image.new("L", (width, height))
    expected = np.array([transform.get_params(image, transform.scale, transform.ratio) for _ in range(3000)])
    actual = np.array([(box.top, box.left, box.height, box.width) for box, _ in drawn(transform, width, height)])
    features = lambda b: [*b.T, b[:, 2] * b[:, 3], b[:, 2] / b[:, 3], b[:, 0] + b[:, 2], b[:, 1] + b[:, 3]]  # noqa: E731
    for one, other in zip(features(actual), features(expected), strict=True):
        assert stats.ks_2samp(one, other, method="asymp").pvalue > 1e-4


RANDOM = {
    "crop with padding": lambda T: [T.RandomCrop(4, padding=1)],
    "pad if needed": lambda T: [T.RandomCrop((6, 7), padding=(0, 1, 0, 0), pad_if_needed=True, padding_mode="edge")],
    "flips": lambda T: [T.RandomHorizontalFlip(0.2), T.RandomVerticalFlip(0.7)],
    "two flips of a kind": lambda T: [T.RandomHorizontalFlip(), T.RandomCrop((4, 3)), T.RandomHorizontalFlip()],
    "resized crop and flip": lambda T: [T.RandomResizedCrop(3, scale=(0.5, 1)), T.RandomHorizontalFlip()],
}


@both_versions
@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.usefixtures("width_first")
def test_random_transforms_give_torchvisions_results_as_often_as_it_does(tmp_path, T, name):
    (tmp_path / "a").mkdir()
    image = picture(0, 5, 4)
    image.save(tmp_path / "a/a.png")
    transform = T.Compose([*RANDOM[name](T), T.PILToTensor()])
    copies = torch.utils.data.Subset(feedline.ImageFolder(tmp_path, transform), [0] * 1200)
    actual = Counter(each.numpy().tobytes() for each in next(iter(feedline.Loader(copies, 1200, num_workers=0)))[0])
    torch.manual_seed(0)
    expected = Counter(transform(image).numpy().tobytes() for _ in range(1200))
    assert actual.keys() == expected.keys()
    assert stats.chi2_contingency([[counts[key] for key in actual] for counts in (actual, expected)]).pvalue > 1e-4
