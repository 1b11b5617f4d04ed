"""What a release's seeds and states mean. These values must never change: users' checkpoints depend on them."""

import dataclasses
import json
import random

import numpy as np
import pytest
import torch
from support.common import TESTS, listed
from torch.utils import data
from torchvision import transforms as T

import feedline
from feedline.image.recipe import resolve
from feedline.image.translate.recognize import recognize
from feedline.sampling.order import Order

GOLDEN = json.loads((TESTS / "golden/seeds-v1.json").read_text())


def orders():
    cases = {
        "small": Order(10, 10, "shuffled", 0),
        "just past sorted": Order(1025, 1025, "shuffled", 1),
        "imagenet": Order(1_281_167, 1_281_167, "shuffled", 42),
        "huge": Order(10**10, 10**10, "shuffled", 2**64 - 1),
        "laps": Order(4, 10, "shuffled", -1),
        "with replacement": Order(1000, 10, "with replacement", 0),
    }
    found = {name: order.indices(3, np.arange(10)).tolist() for name, order in cases.items()}
    return found | {"keys": cases["imagenet"].keys(3, np.arange(3)).tolist()}


def draws():
    steps = [T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.RandomCrop(48, 4), T.RandomVerticalFlip()]
    geometry = recognize(T.Compose(steps)).geometry
    return [json.dumps([dataclasses.astuple(e) for e in resolve(geometry, 500, 375, key)[0]]) for key in range(6)]


class Drawing(data.Dataset):
    """Shows how the global generators were seeded, without depending on what torch or NumPy then draw."""

    def __len__(self):
        return 3

    def __getitem__(self, index):

        return f"{torch.initial_seed()} {np.random.get_state()[1][0]} {random.getrandbits(32)}"


def global_seeds():
    return next(iter(feedline.Loader(Drawing(), 3, num_workers=0)))


def picked_orders():
    parts = [range(5), range(10, 3000)]
    cases = {
        "repeats": {"dataset": parts[1], "shuffle": True, "repeats": 2.5},
        "blocks": {"dataset": parts[1], "shuffle": "blocks", "lanes": 4},
        "mix": {"dataset": feedline.Mix(parts, [0.4, 0.6]), "shuffle": True},
        "mix of blocks": {"dataset": feedline.Mix(parts, temperature=9), "shuffle": "blocks"},
        "weighted": {"dataset": feedline.Weighted(range(50), range(50))},
        "distinct": {"dataset": range(50), "sampler": data.WeightedRandomSampler(range(50), 20, False)},
    }
    found = {}
    for name, options in cases.items():
        loader = feedline.Loader(batch_size=10, num_workers=0, **options)
        loader.set_epoch(3)
        found[name] = [next(iter(loader)).tolist(), loader.state_dict()["order"], loader.state_dict()["source"]]
    return found


@pytest.mark.parametrize("meaning", [orders, draws, global_seeds, picked_orders])
def test_a_seed_keeps_its_meaning(meaning):
    assert meaning() == GOLDEN[meaning.__name__]


def stateful(folder):
    source = feedline.ImageFolder(folder, T.Compose([T.CenterCrop(4), T.ToTensor()]))
    labels = {"batch_transform": lambda images, labels: labels}
    return {
        "folder": feedline.Loader(source, 10, True, seed=5, **labels),
        "subset of concat": feedline.Loader(data.Subset(source + source, range(0, 58, 3)), 10, True, **labels),
        "dataset": feedline.Loader(range(20), 10, sampler=data.RandomSampler(range(20), True, 30), num_workers=0),
    }


@pytest.mark.parametrize("name", ["folder", "subset of concat", "dataset"])
def test_a_version_1_state_resumes_with_the_same_batches(folder, name):
    saved = json.loads((TESTS / "golden/state-v1.json").read_text())[name]
    loader = stateful(folder)[name]
    assert loader.state_dict().keys() == saved["state"].keys()
    loader.load_state_dict(saved["state"])
    assert listed(loader) == saved["rest"]
