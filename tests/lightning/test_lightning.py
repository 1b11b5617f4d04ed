"""The data modules' arguments, and how they fit in with either Lightning package and its tools."""

import copy
import runpy
import subprocess
import sys

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from support.common import (
    MEAN,
    STD,
    TESTS,
    augment,
    eventually,
    rows,
    running,
    write_imagenet,
)
from support.jobs.lightning_runs import PLAIN, Learner, Model, data_module, evaluated, fit, source, trainer_for
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets
from torchvision import transforms as T

import feedline
from feedline.lightning import DataModule, ImageNetDataModule

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_imagenet(tmp_path_factory.mktemp("imagenet"))


def labels_of(loader):
    return [label for batch in loader for label in batch[1].tolist()]


@pytest.mark.parametrize("package", [pl, pytorch_lightning], ids=lambda package: package.__name__)
def test_a_trainer_of_either_package_fits_evaluates_and_keeps_the_models_hooks(package):
    class Hooked(Learner, package.LightningModule):
        calls = 0

        def count(self, batch, *_):
            self.calls += 1
            return batch

        on_before_batch_transfer = transfer_batch_to_device = on_after_batch_transfer = count

    module = DataModule(source(), source(11), source(5), source(7), batch_size=8, num_workers=0)
    model, trainer = Hooked(), trainer_for(package.__name__, num_sanity_val_steps=1, **PLAIN)
    trainer.fit(model, module)
    assert model.seen == fit(data_module(), **PLAIN)["seen"]
    assert model.evaluated == list(range(8)) + 3 * list(range(11))
    assert model.calls == 3 * (12 + 1 + 6)
    assert trainer.validate(model, module, verbose=False) == [{"mean": 5}]
    assert trainer.test(model, module, verbose=False) == [{"mean": 2}]
    assert torch.cat(trainer.predict(model, module)).tolist() == list(range(7))


def test_either_package_is_enough_and_with_neither_the_error_names_the_extra():
    script = """if True:
        import importlib, sys, pytest, lightning.pytorch, pytorch_lightning
        packages = {"lightning.pytorch": lightning.pytorch, "pytorch_lightning": pytorch_lightning}
        for name in (None, *packages):
            sys.modules.update({each: package if each == name else None for each, package in packages.items()})
            for loaded in [each for each in sys.modules if each.startswith("feedline.lightning")]:
                del sys.modules[loaded]
            if name is None:
                with pytest.raises(ImportError, match=r"feedline\\[lightning\\]"):
                    importlib.import_module("feedline.lightning")
            else:
                module = importlib.import_module("feedline.lightning").DataModule(range(4), batch_size=2)
                assert [each for each in packages if isinstance(module, packages[each].LightningDataModule)] == [name]
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_training_options_never_reach_evaluation():
    options = {"drop_last": True, "repeats": 2, "batch_transform": lambda inputs, labels: (inputs, labels + 100)}
    module = DataModule(*[source(11)] * 4, batch_size=4, batch_size_eval=5, num_workers=0, shuffle=True, **options)
    trained = labels_of(module.train_dataloader())
    assert (len(trained), len(set(trained)), min(trained) >= 100) == (8, 4, True)
    for loader in (module.val_dataloader(), module.test_dataloader(), module.predict_dataloader()):
        assert (labels_of(loader), loader.batch_size) == (list(range(11)), 5)


def test_padding_never_makes_evaluation_count_a_sample_twice():
    options = {"batch_size": 2, "num_workers": 0, "topology": feedline.Topology(1, 2)}
    module = DataModule(source(7), source(7), pad="repeat", shuffle=False, **options)
    assert (labels_of(module.train_dataloader()), labels_of(module.val_dataloader())) == ([1, 3, 5, 0], [1, 3, 5])
    module = DataModule(source(7), source(7), pad="mask", drop_last=True, **options)
    assert len(labels_of(module.train_dataloader())) == 2
    assert [valid.tolist() for _, valid in module.val_dataloader()] == [[True, True], [True, False]]


def test_a_sampler_orders_training_only():
    train = source()
    module = DataModule(train, source(11), batch_size=8, num_workers=0, sampler=DistributedSampler(train, 1, 0))
    assert fit(module, **PLAIN)["seen"] == fit(data_module(), **PLAIN)["seen"]
    assert labels_of(module.val_dataloader()) == list(range(11))


def test_validation_is_optional_in_fit_and_may_have_several_sources():
    module = DataModule(source(), batch_size=8, num_workers=0)
    assert len(fit(module, num_sanity_val_steps=2, **PLAIN)["seen"]) == 12
    with pytest.raises(feedline.ConfigError, match="no val source"):
        evaluated("validate", module)
    for several in [source(2), source(3)], {"a": source(2), "b": source(3)}:
        assert evaluated("validate", DataModule(val=several, batch_size_eval=2, num_workers=0))[0] == [0, 0, 1, 1, 2]


def test_overfitting_reads_the_same_samples_in_every_epoch():
    seen = fit(data_module(), overfit_batches=2, **PLAIN)["seen"]
    assert [[label for _, label in batch] for batch in seen] == [
        [label for _, label in batch] for batch in seen[:2]
    ] * 3


def test_the_tuner_sets_the_batch_size_and_leaves_training_at_its_start(tmp_path):
    module, model = DataModule(source(), source(11), batch_size=2, num_workers=0), Model()
    trainer = trainer_for(default_root_dir=tmp_path, **PLAIN)
    size = Tuner(trainer).scale_batch_size(model, datamodule=module, max_trials=2)
    model.seen.clear()
    trainer.fit(model, module)
    assert module.batch_size == size > 2
    assert model.seen == fit(data_module(global_batch_size=size), **PLAIN)["seen"]


def test_a_single_device_trainer_ignores_the_launchers_ranks(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert evaluated("validate", data_module())[0] == list(range(11))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataModule(source()), "pass exactly one"),
        (lambda: DataModule(source(), batch_size=2, num_worker=1), "did you mean num_workers="),
        (lambda: DataModule(source(), batch_size=2, batch_size_eval=0), "batch_size_eval=0"),
        (lambda: DataModule(val="imagenet/val", batch_size=2), "is a path"),
        (lambda: DataModule([source(), source()], batch_size=2), "ConcatDataset"),
        (lambda: ImageNetDataModule(None), "data_dir=None"),
        (lambda: ImageNetDataModule("x", batch_size=2, global_batch_size=2), "pass exactly one"),
        (lambda: ImageNetDataModule("x", img_dtype="int8"), "img_dtype='int8'"),
        (lambda: ImageNetDataModule("x", num_aug_repeats=-1), "num_aug_repeats=-1"),
        (lambda: ImageNetDataModule("x", mixup={"mixup_alpha": 1}), "mixup=.*not callable"),
        (lambda: ImageNetDataModule("x", repeats=3), "pass num_aug_repeats="),
    ],
)
def test_bad_arguments_are_refused_at_once(make, message):
    with pytest.raises(feedline.ConfigError, match=message):
        make()


def test_imagenet_defaults_are_the_usual_recipe(root):
    module = ImageNetDataModule(root)
    assert (module.num_classes, module.dims, module.batch_size) == (12, (3, 224, 224), 32)
    module.setup("validate")
    assert "dataset_train" not in vars(module)  # a million files are not listed for this
    usual = T.Compose([T.Resize(256), T.CenterCrop(224), T.ToTensor(), T.Normalize(MEAN, STD)])
    expected, _ = next(iter(DataLoader(datasets.ImageFolder(root / "val", usual), 32)))
    for loader in (module.val_dataloader(), module.test_dataloader(), module.predict_dataloader()):
        [(images, labels)] = loader
        torch.testing.assert_close(images, expected, rtol=0, atol=0.04)
        assert labels.tolist() == list(range(3, 12))
    own = feedline.Loader(feedline.ImageFolder(root / "train", augment(224)), 32, shuffle=True)
    assert [rows(batch) for batch in module.train_dataloader()] == [rows(batch) for batch in own]


def test_every_imagenet_option_applies_where_it_should(root):
    mixup, transform = feedline.Mixup(0.8, 1.0, num_classes=12), T.Compose([T.CenterCrop(8), T.ToTensor()])
    module = ImageNetDataModule(root, 16, None, transform, None, "bfloat16", True, mixup, 2, 1, 8, 5, drop_last=True)
    options = {"shuffle": True, "drop_last": True, "repeats": 2, "batch_transform": mixup, "dtype": "bfloat16"}
    own = feedline.Loader(feedline.ImageFolder(root / "train", augment(16)), 8, **options)
    assert [rows(batch) for batch in module.train_dataloader()] == [rows(batch) for batch in own]
    assert isinstance(module.dataset_val, feedline.Cached)
    plain = feedline.Loader(
        feedline.ImageFolder(root / "val", transform, classes=own.dataset.classes), 5, dtype="bfloat16"
    )
    for loader in (module.val_dataloader(), module.val_dataloader(), module.test_dataloader()):
        assert [rows(batch) for batch in loader] == [rows(batch) for batch in plain]
    assert len(transform.transforms) == 2


def test_a_missing_split_or_class_is_named(root, tmp_path):
    with pytest.raises(feedline.ConfigError, match="no 'train' folder"):
        ImageNetDataModule(tmp_path).setup("fit")
    (tmp_path / "train").symlink_to(root / "val")
    for stage in ("fit", "validate", "test", None):
        with pytest.raises(feedline.ConfigError, match="no 'val' folder"):
            ImageNetDataModule(tmp_path).setup(stage)
    assert len(fit(ImageNetDataModule(tmp_path, 8), max_epochs=1, limit_val_batches=0)["seen"]) == 1
    (tmp_path / "val").symlink_to(root / "train")
    with pytest.raises(feedline.ConfigError, match="classes that training lacks: 000, 001, 002"):
        ImageNetDataModule(tmp_path).setup("validate")
    (tmp_path / "train").unlink()
    assert evaluated("test", ImageNetDataModule(tmp_path, 8))[0] == list(range(12))


class Cropped(ImageNetDataModule):
    def __init__(self, data_dir, side=4, **options):
        super().__init__(data_dir, **options)
        self.save_hyperparameters()

    def train_transform(self):
        return T.Compose([T.CenterCrop(self.hparams.side), T.ToTensor()])

    val_transform = train_transform


def test_a_subclass_has_its_own_transforms_and_comes_back_from_a_checkpoint(root, tmp_path):
    module = Cropped(str(root), side=6, batch_size=5)
    whole = fit(module, folder=tmp_path, max_epochs=1)
    assert module.dataset_train[0][0].shape == module.dataset_test[0][0].shape == (3, 6, 6)
    assert copy.deepcopy(module).state_dict() == module.state_dict()
    restored = Cropped.load_from_checkpoint(tmp_path / "batch-1.ckpt")
    assert [rows(batch) for batch in restored.train_dataloader()] == whole["seen"][1:]


def test_nothing_is_left_running_after_a_fit(root):
    before, module = running(), ImageNetDataModule(root, 8, batch_size=4, num_workers=2)
    fit(module, max_epochs=2, limit_train_batches=2)
    assert eventually(lambda: running() <= before)


class Configured(Model):
    def __init__(self):
        super().__init__()


def test_hydra_and_lightnings_command_line_build_the_modules(root, tmp_path, monkeypatch):
    expected = fit(ImageNetDataModule(root, 8, global_batch_size=4, seed=3), max_epochs=1)["seen"]
    arguments = {"data_dir": str(root), "image_size": 8, "global_batch_size": 4, "seed": 3}
    module = instantiate({"_target_": "feedline.lightning.ImageNetDataModule", **arguments})
    assert fit(module, max_epochs=1)["seen"] == expected
    train = {"_target_": "feedline.Fake", "length": 6, "shape": [2]}
    module = instantiate({"_target_": "feedline.lightning.DataModule", "train": train, "batch_size": 2})
    assert len(module.train_dataloader()) == 3

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    options = {"trainer_defaults": {"max_epochs": 1, "accelerator": "cpu"}, "seed_everything_default": False}
    flags = [f"--data.{name}={value}" for name, value in arguments.items()]
    assert LightningCLI(Configured, ImageNetDataModule, args=["fit", *flags], **options).model.seen == expected
    data = {"train": {"class_path": "feedline.Fake", "init_args": {"length": 6, "shape": [2]}}, "batch_size": 4}
    cli = LightningCLI(Configured, DataModule, args={"data": data | {"drop_last": True}}, run=False, **options)
    assert len(cli.datamodule.train_dataloader()) == 1


def test_the_example_trains_from_its_file_and_resumes_exactly(root, tmp_path, monkeypatch, capsys):
    example = TESTS.parent / "examples/imagenet_lightning"
    main = runpy.run_path(f"{example}.py")["main"]
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # so that what seed_everything writes is undone
    arguments = [f"{example}.yaml", f"data.data_dir={root}", "data.image_size=32", "data.global_batch_size=4"]
    arguments += ["model.name=test_resnet", "trainer.max_epochs=2", "trainer.precision=32", "trainer.accelerator=cpu"]
    arguments += ["trainer.callbacks.0.every_n_train_steps=4", "trainer.num_sanity_val_steps=0"]
    whole = main([*arguments, f"output={tmp_path / 'whole'}"])
    assert "at step 6" in capsys.readouterr().out
    checkpoint = tmp_path / "whole/epoch=1-step=4.ckpt"
    resumed = main([*arguments, f"output={tmp_path / 'resumed'}", f"resume={checkpoint}"])
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert not torch.equal(torch.load(checkpoint)["state_dict"]["network.fc.weight"], whole.network.fc.weight)
