"""The real trainers and libraries get the same batches as from torch's loader, and get them the fast way."""

import io
from itertools import islice

import pytest
import torch
from support.common import TESTS, torchrun
from support.dropin import Photos, PhotoStream, Stock, all_fast, frozen, installed, observe, two_epochs

import feedline

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
workers = pytest.mark.parametrize("workers", [0, 2])


def same_when_installed(build, use=two_epochs):
    """Check that `install()` changes nothing that a script sees, and return what was built after it."""
    expected = observe(build, Stock, use)[1]
    with installed():
        built, seen = observe(build, Stock, use)
    assert seen == expected
    return built


@pytest.mark.slow
def test_lightning_fabric_and_accelerate_on_two_ranks(folder):
    assert torchrun(2, TESTS / "support/jobs/rebuilt_loaders.py", folder, forked=True).count("rank passed") == 2


@pytest.mark.slow
@workers
def test_the_trainer_of_transformers_on_a_hugging_face_dataset(folder, tmp_path, workers):
    transformers = pytest.importorskip("transformers")
    import datasets

    photos = Photos(folder)
    files = [{"bytes": path.read_bytes(), "path": None} for path in photos.paths]
    dataset = datasets.Dataset.from_dict({"image": files}).cast_column("image", datasets.Image())
    dataset = dataset.with_transform(lambda rows: {"x": [photos.transform(x.convert("RGB")) for x in rows["image"]]})

    class Model(torch.nn.Linear):
        def forward(self, x):
            self.seen.append(x)
            return {"loss": super().forward(x).square().mean()}

    def build(_):
        options = {"per_device_train_batch_size": 5, "num_train_epochs": 2, "dataloader_num_workers": workers}
        options |= {"remove_unused_columns": False, "use_cpu": True, "save_strategy": "no", "report_to": []}
        arguments = transformers.TrainingArguments(str(tmp_path), disable_tqdm=True, **options)
        return transformers.Trainer(Model(16, 1), arguments, train_dataset=dataset)

    def train(trainer):
        trainer.model.seen = []
        trainer.train()
        return trainer.model.seen, trainer.model.weight.data

    trainer = same_when_installed(build, train)
    assert feedline.DataLoader.stats(trainer.callback_handler.train_dataloader) == all_fast(24)


@pytest.mark.parametrize("prefetcher", [False, True])
@pytest.mark.parametrize("multi_epochs", [False, True])
def test_timms_create_loader(folder, prefetcher, multi_epochs):
    from timm.data import FastCollateMixup, ImageDataset, create_loader

    def build(_):
        options = {"use_prefetcher": prefetcher, "use_multi_epochs_loader": multi_epochs, "persistent_workers": False}
        options |= {"collate_fn": FastCollateMixup(num_classes=29) if prefetcher else None, "re_prob": 0.5}
        return create_loader(
            ImageDataset(str(folder)), 16, 4, True, num_workers=2, device=torch.device("cpu"), **options
        )

    def use(loader):
        first = list(loader)
        if prefetcher and not multi_epochs:  # Workers that run on into the next epoch would race with the change.
            assert loader.mixup_enabled
            loader.mixup_enabled = False
        return first, list(loader)

    loader = same_when_installed(build, use)
    stats = feedline.DataLoader.stats(loader.loader if prefetcher else loader)
    assert stats == all_fast(stats["images"])
    assert stats["fast"] >= 56


class ResumableStream(PhotoStream):
    def __iter__(self):
        return Position(self.photos)


class Position:
    def __init__(self, photos):
        self.photos, self.index = photos, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.index == len(self.photos):
            raise StopIteration
        self.index += 1
        return self.photos[self.index - 1]

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("dataset", [Photos, ResumableStream])
def test_the_states_of_torchdata_are_unchanged(folder, dataset, options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def build(_):
        return StatefulDataLoader(dataset(folder, 11), 2, dataset is Photos, **options)

    def use(loader):
        other, file = build(None), io.BytesIO()
        start = [(batch, frozen(other.state_dict())) for batch in islice(other, 3)]
        torch.save(other.state_dict(), file)
        assert b"feedline" not in file.getvalue()
        loader.load_state_dict(other.state_dict())
        return start, [(batch, frozen(loader.state_dict())) for _ in range(2) for batch in loader]

    stats = feedline.DataLoader.stats(same_when_installed(build, use))
    copies = 2 if options and dataset is ResumableStream else 1
    assert stats == all_fast(2 * 11 * copies - 6)
