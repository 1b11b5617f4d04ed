"""A script may replace parts of torchvision or Pillow at any time, and still gets torch's batches."""

import pytest
import torch
from PIL import Image, JpegImagePlugin
from support.common import MEAN, STD, rows, write_folder
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional, v2

import feedline
from feedline.image.lazy import patches


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    inner = v2.Compose([v2.CenterCrop(70)])
    steps = [T.RandomResizedCrop(72), T.RandomHorizontalFlip(), inner, T.ToTensor(), T.Normalize(MEAN, STD)]
    return ImageFolder(write_folder(tmp_path_factory.mktemp("photos"), 4, (90, 80)), T.Compose(steps))


def epoch(kind, dataset, **options):
    torch.manual_seed(0)
    return [rows(batch) for batch in kind(dataset, 2, **options)], torch.get_rng_state().tolist()


def upside_down(result):
    return result.flip(-2) if isinstance(result, torch.Tensor) else result.rotate(180)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (functional, "normalize"),
        (functional, "to_tensor"),
        (T.RandomHorizontalFlip, "__call__"),
        (T.RandomResizedCrop, "__call__"),
        (T.Normalize, "__call__"),
        (v2.Compose, "forward"),
    ],
)
def test_a_function_that_is_replaced_after_the_first_batches_is_called(photos, monkeypatch, owner, name):
    before, stock = epoch(feedline.DataLoader, photos), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: upside_down(stock(*arguments, **options)))
    assert epoch(feedline.DataLoader, photos) == epoch(data.DataLoader, photos) != before


def test_a_replaced_step_of_pillows_loading_is_called(photos, monkeypatch):
    before = epoch(feedline.DataLoader, photos)
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_end", lambda image: image.im.paste(0, (0, 0, 60, 60)))
    assert epoch(feedline.DataLoader, photos) == epoch(data.DataLoader, photos) != before


def test_the_datasets_length_is_not_asked_for_once_more(photos):
    class Drawing(ImageFolder):
        def __len__(self):
            return 4 + int(torch.rand(1))

    dataset = Drawing(photos.root, photos.transform)
    del dataset.root
    assert epoch(feedline.DataLoader, dataset) == epoch(data.DataLoader, dataset)


def test_a_collate_function_may_join_tensors_under_vmap():
    def collate(samples):
        return torch.vmap(lambda row: torch.cat([row, row]))(torch.stack(samples))

    dataset = list(torch.rand(4, 300_000))
    assert epoch(feedline.DataLoader, dataset, collate_fn=collate) == epoch(
        data.DataLoader, dataset, collate_fn=collate
    )


def test_a_ctrl_c_while_patching_leaves_pillow_as_it_was(photos, monkeypatch):
    def interrupting(owner, name):
        if name == "point":
            monkeypatch.undo()
            raise KeyboardInterrupt
        return own(owner, name)

    epoch(feedline.DataLoader, photos)
    before, own = dict(vars(Image.Image)), patches._own
    with monkeypatch.context() as monkeypatch:
        monkeypatch.setattr(patches, "_own", interrupting)
        with pytest.raises(KeyboardInterrupt):
            epoch(feedline.DataLoader, photos)
    assert dict(vars(Image.Image)) == before
