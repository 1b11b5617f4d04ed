"""Compares the closing conversion, and whole pipelines, with torchvision's and timm's own."""

import contextlib
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from support.common import MEAN, STD
from support.lazy import assert_identical, encoded, opened
from timm.data import create_transform
from timm.data import transforms as timm
from torchvision import models
from torchvision import transforms as T
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor, to_tensor

from feedline.image.lazy import LazyImages


class Pool:
    def __init__(self):
        self.tensors = []

    def __call__(self, shape, dtype):
        self.tensors.append(torch.empty(shape, dtype=dtype))
        return self.tensors[-1]

    def gave(self, tensor):
        return [each.data_ptr() for each in self.tensors] == [tensor.data_ptr()]


def both(transform, data=None, seed=0):
    """Check that the transform gives what it gives without Feedline. Tell whether it ended in a single look-up."""
    pool, results = Pool(), []
    for scope in (LazyImages(None, pool).reading(), contextlib.nullcontext()):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        with scope:
            image = opened(data)
            image.load()
            results.append([transform(image), torch.rand(1), random.random()])
    assert_identical(*results)
    return isinstance(results[0][0], torch.Tensor) and pool.gave(results[0][0])


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # v2's ToTensor is deprecated.
    ONE_LOOK_UP = {
        "functional": to_tensor,
        "functional uint8": pil_to_tensor,
        "v1": T.Compose([T.ToTensor(), T.Normalize([0.4], [0.3], inplace=True)]),
        "v1 numbers": T.Compose([T.ToTensor(), T.Normalize(0.5, 2)]),
        "v1 dtype": T.Compose([T.PILToTensor(), T.ConvertImageDtype(torch.float64), T.Normalize(np.ones(1), (3,))]),
        "v1 half": T.Compose([T.ToTensor(), T.ConvertImageDtype(torch.bfloat16), T.Normalize([0.4], [0.3])]),
        "nested": T.Compose([T.Compose([T.Resize(30), v2.Compose([T.ToTensor()])]), T.Normalize([0.4], [0.3])]),
        "v2": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.3])]),
        "v2 pure": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float16), v2.ToPureTensor()]),
        "v2 old": v2.Compose([v2.ToTensor(), v2.Normalize([0.4], [0.3])]),
        "timm": T.Compose([timm.MaybeToTensor(), T.Normalize(torch.tensor([0.4]), torch.tensor([0.3]))]),
        "timm uint8": T.Compose([timm.MaybePILToTensor()]),
        "timm dtype": T.Compose([timm.ToTensor(torch.int32)]),
    }


@pytest.mark.parametrize("data", [encoded(), encoded(mode="L")], ids=["RGB", "L"])
@pytest.mark.parametrize("name", ONE_LOOK_UP)
def test_the_closing_conversion_is_one_look_up_with_the_stock_type_and_strides(name, data):
    assert both(ONE_LOOK_UP[name], data)


def test_a_pretrained_classifiers_preset_ends_in_one_look_up():
    preset = models.ResNet18_Weights.IMAGENET1K_V1.transforms()
    assert both(preset)
    assert "__call__" not in vars(type(preset))
    preset.register_forward_hook(flipped)
    assert not both(preset)


@pytest.mark.parametrize("data", [encoded("PNG", mode) for mode in ("RGB", "RGBA", "P", "1", "I;16")], ids=range(5))
def test_other_files_and_modes_give_the_stock_tensors(data):
    both(T.Compose([T.ToTensor()]), data)


def jitter(library):
    colour = library.RandomApply([library.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
    steps = [library.RandomResizedCrop(70), colour, library.RandomGrayscale(0.3), library.RandomSolarize(0.5, 0.3)]
    return library.Compose([*steps, library.RandAugment(), T.ToTensor(), T.Normalize(MEAN, STD), T.RandomErasing()])


@pytest.mark.parametrize(
    "transform",
    [
        jitter(T),
        jitter(v2),
        create_transform(70, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="random"),
        create_transform(70, use_prefetcher=True),
        T.Compose([T.Resize(70), timm.ToNumpy()]),
        T.Compose([T.Resize((1, 9)), T.ToTensor()]),
        T.Compose([T.FiveCrop(30), lambda crops: [to_tensor(crop) for crop in crops]]),
        T.Compose([T.ToTensor(), T.Normalize(torch.arange(97.0).reshape(1, 1, 97), [2.0])]),
        T.Compose([lambda image: None]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), T.Normalize(MEAN, STD)]),
        lambda image: v2.Compose([v2.RandomHorizontalFlip(), v2.ToImage()])(image, 3),
    ],
)
def test_whole_pipelines_give_the_stock_results_and_draws(transform):
    for seed in range(6):
        both(transform, seed=seed)


def test_settings_that_change_later_are_noticed():
    normalize = T.Normalize(torch.tensor(MEAN), list(STD))
    transform = T.Compose([T.ToTensor(), normalize])
    assert both(transform)
    normalize.mean[0] = 0.1
    assert both(transform)
    normalize.std[2] = 3.0
    assert both(transform)
    transform.transforms.append(T.ConvertImageDtype(torch.float64))
    assert both(transform)
    torch.set_default_dtype(torch.float64)
    try:
        assert both(transform)
    finally:
        torch.set_default_dtype(torch.float32)


def flipped(*arguments):
    return arguments[-1].flip(-1)


@pytest.mark.parametrize("change", ["hook", "global hook", "method", "class"])
def test_a_hook_or_a_replaced_method_is_obeyed(change, monkeypatch):
    normalize = T.Normalize(MEAN, STD)
    transform = T.Compose([T.ToTensor(), normalize])
    assert both(transform)
    with contextlib.ExitStack() as stack:
        if change == "hook":
            normalize.register_forward_hook(flipped)
        elif change == "global hook":
            stack.enter_context(torch.nn.modules.module.register_module_forward_hook(flipped))
        else:
            monkeypatch.setattr(normalize if change == "method" else T.Normalize, "forward", flipped)
        assert not both(transform)


def test_a_step_that_raises_raises_the_stock_error():
    transform = T.Compose([T.PILToTensor(), T.Normalize(MEAN, STD)])
    with LazyImages(None).reading(), pytest.raises(TypeError, match="should be a float tensor"):
        transform(opened().convert("RGB"))


def test_the_transform_is_not_altered():
    transform = T.Compose([T.Resize(20), T.ToTensor(), T.Normalize([0.123], [0.456])])
    before = pickle.dumps(transform)
    assert both(transform)
    assert pickle.dumps(transform) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make", [lambda: T.ColorJitter(hue=0.1), lambda: T.Grayscale(3), models.ResNet18_Weights.IMAGENET1K_V1.transforms]
)
def test_transforms_can_be_scripted_while_the_patches_are_in_place(make):
    with LazyImages(None).reading():
        tensor = pil_to_tensor(opened().convert("RGB"))
        scripted = torch.jit.script(make())
    torch.manual_seed(0)
    expected = make()(tensor)
    torch.manual_seed(0)
    torch.testing.assert_close(scripted(tensor), expected)
