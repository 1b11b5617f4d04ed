"""A resumed run has the samples, augmentations and final weights of one that was never stopped."""

import json

import lightning.pytorch as pl
import pytest
import torch
from support.common import TESTS, rows
from support.jobs import lightning_runs as runs
from support.jobs.lightning_runs import PLAIN, SETTINGS, assert_resumes, bare_loaders, data_module, fit

import feedline
from feedline.lightning import DataModule

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def epochs_of(loader, count, steps=None):
    batches = []
    for epoch in range(count):
        loader.set_epoch(epoch)
        batches += [rows(batch) for batch in loader][:steps]
    return batches


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return fit(data_module(), folder=folder, **PLAIN) | {"folder": folder}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_data_module_resumes_from_every_checkpoint(name, tmp_path):
    options = SETTINGS[name]
    whole = fit(data_module(), folder=tmp_path, **options)
    expected = epochs_of(bare_loaders()[0], 3, options.get("limit_train_batches"))
    assert whole["seen"] == expected[: options.get("max_steps")]
    assert_resumes(whole, data_module, **options)


@pytest.mark.parametrize("name", runs.BARE_SETTINGS)
def test_a_bare_loader_resumes_from_every_checkpoint(name, tmp_path):
    options = SETTINGS[name]
    whole = fit(bare_loaders(), folder=tmp_path, **options)
    assert whole["seen"] == epochs_of(bare_loaders()[0], 3, options.get("limit_train_batches"))
    assert_resumes(whole, bare_loaders, **options)


@pytest.mark.parametrize("name", ["max_steps", "max_steps, no validation", "estimating steps"])
def test_a_resumed_run_can_be_resumed_again(name, tmp_path):
    options = SETTINGS[name]
    whole = fit(data_module(), folder=tmp_path / "first", **options)
    for moment in ("epoch-4", "batch-4"):
        second = fit(data_module(), tmp_path / f"first/{moment}.ckpt", tmp_path / moment, **options)
        assert_resumes(whole, data_module, second["saved"][:8], **options)


@pytest.mark.parametrize("options", [{"every_n_train_steps": 3}, {}, {"save_on_train_epoch_end": False}])
def test_lightnings_own_checkpoint_callback_resumes(options, plain, tmp_path):
    callback = pl.callbacks.ModelCheckpoint(
        tmp_path, "at-{step}", auto_insert_metric_name=False, save_top_k=-1, **options
    )
    fit(data_module(), callbacks=[callback], enable_checkpointing=True, **PLAIN)
    assert_resumes(plain, data_module, list(tmp_path.glob("*.ckpt")), **PLAIN)


def test_a_run_that_max_steps_ended_in_mid_epoch_goes_on_with_the_rest_of_it(plain, tmp_path):
    fit(data_module(), folder=tmp_path, max_steps=6)
    assert_resumes(plain, data_module, [tmp_path / "batch-6.ckpt", tmp_path / "epoch-6.ckpt"], max_steps=12)


@pytest.mark.parametrize("step", [0, 4, 5, 7])
def test_a_batch_that_failed_is_trained_on_after_resuming(step, plain, tmp_path):
    class Fails(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == step:
                raise MemoryError

    with pytest.raises(MemoryError):
        fit(
            data_module(),
            callbacks=[Fails(), pl.callbacks.OnExceptionCheckpoint(tmp_path, f"at-{step}")],
            enable_checkpointing=True,
            default_root_dir=tmp_path,
            **PLAIN,
        )
    assert_resumes(plain, data_module, [tmp_path / f"at-{step}.ckpt"], **PLAIN)


def test_a_look_at_the_data_does_not_move_training(plain, tmp_path):
    class Peeks(pl.Callback):
        def on_train_epoch_start(self, trainer, *_):
            next(iter(trainer.train_dataloader))
            next(iter(trainer.datamodule.train_dataloader()))

        on_train_batch_end = on_train_epoch_start

    module = data_module()
    list(module.train_dataloader())
    whole = fit(module, folder=tmp_path, callbacks=[Peeks()], **PLAIN)
    assert whole["seen"] == plain["seen"]
    assert_resumes(plain, data_module, runs.second_epoch(whole), **PLAIN)
    assert fit(module, **PLAIN)["seen"] == plain["seen"]  # a new trainer starts afresh


@pytest.mark.parametrize("size", [4, 16, 29])
@pytest.mark.parametrize("moment", ["batch-5", "batch-7"])
def test_another_global_batch_is_refused_in_mid_epoch(size, moment, plain):
    with pytest.raises(feedline.StateError, match=f"global batch is now {size}.*global_batch_size=8"):
        fit(data_module(global_batch_size=size), plain["folder"] / f"{moment}.ckpt", **PLAIN)


@pytest.mark.parametrize("size", [4, 16])
@pytest.mark.parametrize("moment", ["epoch-4", "validation-4", "batch-4"])
def test_another_global_batch_between_epochs_reads_the_same_samples(size, moment, plain):
    module, path = data_module(global_batch_size=size), plain["folder"] / f"{moment}.ckpt"
    if (size, moment) == (4, "batch-4"):  # Lightning would take the next epoch for half done
        with pytest.raises(feedline.StateError, match="on_train_epoch_end"):
            fit(module, path, **PLAIN)
    else:
        rest = fit(module, path, **PLAIN)["seen"]
        assert [row for batch in rest for row in batch] == [row for batch in plain["seen"][4:] for row in batch]


def test_another_order_is_refused_in_mid_epoch_and_named_between_epochs(plain):
    for name in ("plain", "estimating steps"):
        with pytest.raises(feedline.StateError, match="seed was 0 and is now 1"):
            fit(data_module(seed=1), plain["folder"] / "batch-5.ckpt", **SETTINGS[name])
    with pytest.warns(feedline.FeedlineWarning, match="seed was 0 and is now 1"):
        assert len(fit(data_module(seed=1), plain["folder"] / "epoch-4.ckpt", **PLAIN)["seen"]) == 8


def test_a_bare_loader_refuses_another_global_batch_in_mid_epoch(tmp_path):
    fit(bare_loaders(), folder=tmp_path, max_epochs=1)
    with pytest.raises(feedline.StateError, match=r"step 2 .* global batch is now 4"):
        fit(
            feedline.Loader(runs.source(), 4, True, num_workers=0),
            tmp_path / "batch-2.ckpt",
            limit_val_batches=0,
            **PLAIN,
        )


def test_evaluating_a_checkpoint_leaves_training_where_it_is(plain):
    module, model, trainer = data_module(), runs.Model(), runs.trainer_for(max_epochs=1, inference_mode=False)
    trainer.validate(model, module, ckpt_path=plain["folder"] / "batch-5.ckpt", verbose=False)
    trainer.fit(model, module)
    assert model.seen == plain["seen"][:4]


def test_a_checkpoint_of_a_bare_loader_resumes_in_a_data_module(plain, tmp_path):
    assert_resumes(plain, data_module, runs.second_epoch(fit(bare_loaders(), folder=tmp_path, **PLAIN)), **PLAIN)


def test_without_a_trainer_each_new_loader_goes_on_from_the_last(plain):
    module, other = data_module(), data_module()
    seen = [rows(batch) for batch in module.train_dataloader()] + [rows(next(iter(module.train_dataloader())))]
    other.load_state_dict(module.state_dict())
    assert seen + [rows(batch) for _ in range(2) for batch in other.train_dataloader()] == plain["seen"]


def test_a_saved_state_keeps_its_meaning(plain, tmp_path):
    golden = json.loads((TESTS / "golden/data-module-v1.json").read_text())
    checkpoint = torch.load(plain["folder"] / "batch-6.ckpt")
    assert checkpoint["DataModule"] == golden["state"]
    module = data_module()
    module.load_state_dict(golden["state"])
    assert [labels.tolist() for _, labels in module.train_dataloader()] == golden["rest"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*upgrade"),
        ({"steps": "2"}, "steps='2'"),
        ({"loader": 3}, "loader=3"),
        ({"loader": {"epoch": 1}}, "position=None"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    module = DataModule(range(4), batch_size=2)
    with pytest.raises(feedline.StateError, match=message):
        module.load_state_dict(module.state_dict() | change)
    with pytest.raises(feedline.StateError, match="lacks version, loader"):
        module.load_state_dict({})
