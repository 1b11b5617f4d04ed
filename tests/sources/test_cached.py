import pickle
import re
import shutil

import pytest
import torch
import torchvision
from support.common import MEAN, STD, augment, rows
from support.user_code import Calls, draws
from torchvision import transforms as T

import feedline
from feedline import Cached, ImageFolder, Loader
from feedline.sources.growing import GrowingSource

pytestmark = pytest.mark.filterwarnings("ignore:.*which is slower")
EVALUATION = T.Compose([T.Resize(24), T.CenterCrop(20), T.ToTensor(), T.Normalize(MEAN, STD)])
TRANSFORMS = {
    "evaluation": EVALUATION,
    "random after a resize": T.Compose([T.Resize(24), T.RandomCrop(20), T.RandomHorizontalFlip(), T.PILToTensor()]),
    "random from the start": augment(),
    "own code": T.Compose([EVALUATION, T.GaussianBlur(3)]),
    "colour": T.Compose([T.Resize((20, 20)), T.ColorJitter(0.4), T.ToTensor(), T.RandomErasing()]),
}


def epoch(loader):
    return [rows(batch) for batch in loader]


def kept(loader):
    return int(re.search(r"Cached: (\d+) images", loader.explain())[1])


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("max_bytes", [None, 15_000, 0])
def test_batches_and_states_are_identical(folder, name, max_bytes):
    source = ImageFolder(folder, TRANSFORMS[name])
    plain, cached = (Loader(each, 8, True, dtype="float16") for each in (source, Cached(source, max_bytes=max_bytes)))
    assert [epoch(cached) for _ in range(3)] == [epoch(plain) for _ in range(3)]
    assert cached.state_dict() == plain.state_dict()


@pytest.mark.parametrize(
    ("name", "options"),
    [("evaluation", {}), ("own code", {}), ("own code", {"multiprocessing_context": "spawn", "num_workers": 1})],
    ids=["threads", "processes", "spawned"],
)
def test_a_kept_image_is_not_read_again(folder, tmp_path, name, options):
    source = torchvision.datasets.ImageFolder(shutil.copytree(folder, tmp_path / "copy"), TRANSFORMS[name])
    parts = torch.utils.data.Subset(source, range(9)) + torch.utils.data.Subset(source, range(9, 29))
    loader = Loader(Cached(parts), 8, **options)
    first = epoch(loader)
    loader.close()
    shutil.rmtree(tmp_path / "copy")
    loader.set_epoch(0)
    assert (epoch(loader), kept(loader)) == (first, 29)


def test_it_holds_uint8_up_to_its_limit_and_only_what_this_rank_reads(folder):
    for options, limit, count in ({}, 10 * 20 * 20 * 3 + 5, 10), ({"topology": feedline.Topology(1, 2)}, None, 14):
        with Loader(Cached(ImageFolder(folder, EVALUATION), max_bytes=limit), 8, **options) as loader:
            epoch(loader), epoch(loader)
            assert kept(loader) == count


def test_a_changed_transform_is_not_served_old_pixels(folder):
    cached = Cached(ImageFolder(folder, EVALUATION))
    loader = Loader(cached, 8)
    epoch(loader)
    cached.transform = T.Compose([T.CenterCrop(20), T.ToTensor()])
    assert epoch(loader) == epoch(Loader(ImageFolder(folder, cached.transform), 8))


def test_it_has_the_sources_attributes_and_a_copy_starts_empty(folder):
    cached = Cached(ImageFolder(folder, EVALUATION))
    epoch(Loader(cached, 8))
    copied = pickle.loads(pickle.dumps(cached))
    assert (copied.targets, kept(Loader(copied, 8))) == (list(range(29)), 0)


def test_unknown_code_is_never_frozen():
    loader = Loader(Cached(Calls(4, draws)), 4, num_workers=0)
    with pytest.warns(feedline.FeedlineWarning, match="Cached keeps nothing of Calls"):
        assert epoch(loader) != epoch(loader)


def test_the_block_order_is_the_sources():
    class Large(feedline.Arrays):
        def _sample_bytes(self):
            return 1 << 20

    source = Large(torch.arange(500))
    plain, cached = (Loader(each, 50, "blocks", lanes=2) for each in (source, Cached(source)))
    assert (epoch(cached), cached.state_dict()) == (epoch(plain), plain.state_dict())


def test_a_stream_is_refused():
    with pytest.raises(feedline.ConfigError, match="GrowingSource grows"):
        Cached(type("GrowingSource", (GrowingSource,), {"__len__": lambda self: 1})())
