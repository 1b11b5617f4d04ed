"""A live stream in a DataModule, under a real Trainer."""

# ruff: noqa: F811

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from support.jobs.lightning_runs import Model, batches_before, trainer_for
from support.redis_servers import place, redis_server  # noqa: F401

import feedline
from feedline.lightning import DataModule

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
ARRIVALS = [9, 20, 4, 14]


class Simulation(pl.Callback):
    """Writes more at the end of each epoch, so that epochs differ in length."""

    def __init__(self, address):
        self.writer, self.arrivals, self.count = feedline.StreamWriter(*address), list(ARRIVALS), 0
        self.on_train_epoch_end()

    def on_train_epoch_end(self, *_):
        if self.arrivals:
            labels = np.arange(self.count, self.count + self.arrivals.pop(0))
            self.writer.put(samples=np.ones((len(labels), 3), np.float32), targets=labels)
            self.count += len(labels)
            if not self.arrivals:
                self.writer.finish()


def fit(module, resume=None, folder=None, **options):
    model = Model()
    model.folder = folder
    trainer_for(**options).fit(model, module, ckpt_path=resume)
    labels = [[int.from_bytes(label, "little") for _, label in batch] for batch in model.seen]
    return labels, model


def module_for(address, mode, batch_size=4, **splits):
    return DataModule(feedline.RedisStream(*address, mode=mode, timeout=20), batch_size=batch_size, **splits)


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in ({"limit_train_batches": 2}, {"max_steps": 99}))],
    ids=str,
)
@pytest.mark.parametrize("splits", [{}, {"val": feedline.Arrays(torch.ones(3, 3), torch.arange(3))}], ids=["", "val"])
def test_each_sample_is_trained_on_once_through_any_resume_and_fit_ends_with_the_stream(
    place, tmp_path, options, splits
):
    options = {"max_epochs": 50, **options}
    whole, model = fit(module_for(place, "once", **splits), None, tmp_path, callbacks=[Simulation(place)], **options)
    assert sorted(np.concatenate(whole)) == list(range(sum(ARRIVALS)))
    for number, path in enumerate(model.saved):
        rest, _ = fit(module_for(place, "once", 4 - number % 2, **splits), path, **options)
        assert sorted(np.concatenate(whole[: batches_before(path)] + rest)) == list(range(sum(ARRIVALS))), path.name


def test_epochs_grow_with_the_stream_and_a_resume_goes_on_with_the_same_batches(place, tmp_path):
    module = module_for(place, "all", val=feedline.RedisStream(*place, mode="snapshot"))
    whole, model = fit(module, None, tmp_path, callbacks=[Simulation(place)], max_epochs=5, num_sanity_val_steps=1)
    assert len(np.concatenate(whole)) == 9 + 29 + 33 + 47 + 47
    assert model.evaluated == [*range(4), *[*range(9)] * 5]
    assert fit(module_for(place, "all"), tmp_path / "batch-22.ckpt", max_epochs=5)[0] == whole[22:]


def test_without_a_trainer_the_module_saves_and_loads_its_place(place):
    Simulation(place)
    module, other = module_for(place, "all"), module_for(place, "all")
    batches = iter(module.train_dataloader())
    next(batches)
    other.load_state_dict(module.state_dict())
    assert [y.tolist() for _, y in other.train_dataloader()] == [y.tolist() for _, y in batches] != []
