"""Fits under a real Trainer, noting each batch. As a job: everything that needs two ranks, in the folder given."""

import sys
import warnings
from importlib import import_module
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from support.common import interleave, rows
from support.jobs import accelerated
from support.jobs.accelerated import GLOBAL_BATCH, SAMPLES, gathered, source
from torchmetrics import MeanMetric

import feedline
from feedline.lightning import DataModule, ImageNetDataModule

PLAIN = {"max_epochs": 3}
# Trainer arguments, and whether the model's scheduler reads `estimated_stepping_batches`.
SETTINGS = {
    "plain": PLAIN,
    "no validation": {**PLAIN, "limit_val_batches": 0},
    "limited": {**PLAIN, "limit_train_batches": 3},
    "accumulating": {**PLAIN, "accumulate_grad_batches": 2, "val_check_interval": 2},
    "validating midway": {**PLAIN, "val_check_interval": 2, "num_sanity_val_steps": 1},
    "reloading": {**PLAIN, "reload_dataloaders_every_n_epochs": 1},
    "estimating steps": {**PLAIN, "estimates": True},
    "max_steps": {"max_steps": 11},
    "max_steps, no validation": {"max_steps": 11, "limit_val_batches": 0},
    "max_steps, limited": {"max_steps": 8, "limit_train_batches": 3, "limit_val_batches": 0, "estimates": True},
}
# Lightning gives a bare loader too little to go on in the others.
BARE_SETTINGS = [name for name, each in SETTINGS.items() if "max_steps" not in each]


def data_module(**options):
    return DataModule(source(), source(11), **{"global_batch_size": GLOBAL_BATCH, "num_workers": 0, **options})


def bare_loaders():
    options = {"global_batch_size": GLOBAL_BATCH, "num_workers": 0}
    return feedline.Loader(source(), shuffle=True, **options), feedline.Loader(source(11), **options)


def image_module(root):
    mixup = feedline.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=SAMPLES)
    options = {"mixup": mixup, "num_aug_repeats": 3, "drop_last": True, "cache_val_dataset": True, "num_workers": 1}
    return ImageNetDataModule(root, 16, global_batch_size=GLOBAL_BATCH, **options)


def makers(folder):
    return {"module": data_module, "bare": bare_loaders, "images": lambda: image_module(folder / "images")}


class Learner:
    """Mixed into either package's LightningModule. Its weights depend on every batch and on their order."""

    def __init__(self, estimates=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.mean = MeanMetric()
        self.estimates, self.seen, self.evaluated, self.saved = estimates, [], [], []
        self.folder, self.before = None, 0  # where checkpoints go, and the batches before a resume

    def training_step(self, batch, index):
        self.seen.append(rows(batch))
        inputs, labels = (part.reshape(len(part), -1).double() for part in batch)
        errors = inputs[:, :3] @ self.weight - labels[:, 0]
        return errors.square().sum() * self.trainer.world_size / GLOBAL_BATCH

    def validation_step(self, batch, index, dataloader_idx=0):
        labels = batch[0][1][batch[1]] if isinstance(batch[0], tuple | list) else batch[1]
        self.evaluated += labels.tolist()
        self.trainer.strategy.barrier()  # hangs if the ranks' steps differ
        if dataloader_idx == 0:
            self.mean.update(labels.float())
            self.log("mean", self.mean)

    test_step = validation_step

    def predict_step(self, batch, index):
        return batch[1]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.5)
        steps = self.trainer.estimated_stepping_batches if self.estimates else 20
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_batch_end(self, *_):
        self.save("batch")

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.save("validation")

    def on_train_epoch_end(self):
        self.save("epoch")

    def save(self, moment):
        # Lightning does not save gradients, so only after an optimizer step.
        if self.folder is not None and not self.trainer.fit_loop._should_accumulate():
            path = Path(self.folder, f"{moment}-{self.before + len(self.seen)}.ckpt")
            self.trainer.save_checkpoint(path)
            self.saved.append(path)


class Model(Learner, pl.LightningModule):
    pass


def trainer_for(package="lightning.pytorch", **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    ranks = {"devices": dist.get_world_size(), "strategy": "ddp"} if dist.is_initialized() else {"devices": 1}
    return import_module(package).Trainer(
        **{"accelerator": "cpu", "num_sanity_val_steps": 0, **quiet, **ranks, **options}
    )


def batches_before(checkpoint):
    return int(Path(checkpoint).stem.split("-")[1])


def fit(data, resume=None, folder=None, estimates=False, **options):
    """The global batches, the final weights, and the checkpoints that were written to `folder`."""
    model = Model(estimates)
    model.folder, model.before = folder, batches_before(resume) if resume else 0
    trainer_for(**options).fit(model, *(data if isinstance(data, tuple) else [data]), ckpt_path=resume)
    seen = [interleave(step) for step in zip(*gathered(model.seen), strict=True)]
    return {"seen": seen, "weight": model.weight.detach(), "saved": [str(path) for path in model.saved]}


def assert_resumes(whole, make_data, checkpoints=None, **options):
    checkpoints = whole["saved"] if checkpoints is None else checkpoints
    assert checkpoints
    for path in checkpoints:
        done = batches_before(path)
        rest = fit(make_data(), path, **options)
        assert rest["seen"] == whole["seen"][done:], path
        torch.testing.assert_close(rest["weight"], whole["weight"], rtol=1e-9, atol=1e-12, msg=path)


def second_epoch(whole):
    return [path for path in whole["saved"] if 4 <= batches_before(path) <= 6]


def resume_on_two_ranks(folder):
    """From one rank's checkpoints and from two ranks' own, which the test then resumes on one."""
    results = torch.load(folder / "one-rank")
    for (kind, name), alone in results.items():
        make = makers(folder)[kind]
        whole = fit(make(), folder=folder / "two" / kind / name, **SETTINGS[name])
        assert whole["seen"] == alone["seen"], (kind, name)
        assert_resumes(whole, make, second_epoch(whole) + second_epoch(alone), **SETTINGS[name])
        results[kind, name] = whole
    if dist.get_rank() == 0:
        torch.save(results, folder / "two-ranks")

    with pytest.raises(feedline.StateError, match="global batch is now 16"):
        fit(data_module(global_batch_size=None, batch_size=8), folder / "one/module/plain/batch-5.ckpt", **PLAIN)


def evaluated(action, module, **options):
    model = Model()
    result = getattr(trainer_for(**options), action)(model, module, verbose=False)
    return sorted(label for share in gathered(model.evaluated) for label in share), result


def evaluate_on_two_ranks():
    for count in (2, 9, 11):
        options = {"batch_size": 2, "num_workers": 0, "drop_last": True, "repeats": 2}
        module = DataModule(None, source(count), source(count), source(count), **options)
        for action in ("validate", "test"):
            assert evaluated(action, module) == (list(range(count)), [{"mean": pytest.approx((count - 1) / 2)}])
        shares = gathered(torch.cat(trainer_for().predict(Model(), module)).tolist())
        assert interleave(shares) == list(range(count))
    for count in (1, 3):  # some rank has no sample for the last step
        with pytest.warns(feedline.FeedlineWarning, match='pad="mask"'):
            labels, _ = evaluated("validate", DataModule(val=source(count), batch_size=1, num_workers=0))
        assert labels == [0, *range(count)]
    assert evaluated("validate", DataModule(val=source(3), batch_size=1, num_workers=0, pad="mask"))[0] == [0, 1, 2]


class Split(Model):
    def configure_model(self):
        pass


def follow_the_trainers_ranks():
    everything = list(range(11))
    model = Model()
    trainer_for(devices=1, strategy="auto").validate(model, data_module(), verbose=False)
    assert model.evaluated == everything
    for data, tensor, expected in (1, 2, everything), (2, 1, everything[dist.get_rank() :: 2]):
        model = Split()
        strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=data, tensor_parallel_size=tensor)
        trainer_for(strategy=strategy).validate(model, data_module(), verbose=False)
        assert model.evaluated == expected
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    loader = bare_loaders()[1]
    fabric.launch()
    assert torch.cat([fabric.to_device(batch)[1] for batch in loader]).tolist() == everything[fabric.global_rank :: 2]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", feedline.FeedlineWarning)
    dist.init_process_group("gloo")
    resume_on_two_ranks(Path(sys.argv[1]))
    evaluate_on_two_ranks()
    follow_the_trainers_ranks()
    accelerated.resume_on_two_ranks(Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
    print("rank passed")
