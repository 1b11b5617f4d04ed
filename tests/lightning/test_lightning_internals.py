"""These fail if Lightning changes the parts of its loops that Feedline reads."""

import lightning
import pytest
import pytorch_lightning
from support.jobs.lightning_runs import Model, bare_loaders, data_module, fit, trainer_for

import feedline
from feedline.lightning import base
from feedline.loading import lightning_internals as internals
from feedline.loading import loader as loader_module

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def test_the_counts_of_batches_and_epochs_are_where_they_are_read():
    class Noting(Model):
        def on_train_batch_start(self, batch, index):
            trainer = self.trainer
            noted.append(
                (internals.batches_fetched(trainer), internals.batches_trained(trainer), internals.is_resuming(trainer))
            )

    noted, trainer = [], trainer_for(max_epochs=1, limit_train_batches=2, limit_val_batches=0)
    trainer.fit(Noting(), bare_loaders()[0])
    assert noted == [(1, 0, False), (2, 1, False)]
    assert (internals.batches_fetched(trainer), internals.batches_trained(trainer)) == (2, 2)
    assert trainer.fit_loop.restarted_mid_epoch is False
    assert callable(trainer.fit_loop.epoch_progress.increment_started)


def test_a_resumed_loop_is_found_among_a_loaders_callers(tmp_path, monkeypatch):
    def noting(loader):
        found.append(internals.steps_resumed_by_caller(loader))
        return found[-1]

    found, options = [], {"max_epochs": 1, "limit_val_batches": 0, "estimates": True}
    fit(bare_loaders()[:1], folder=tmp_path, **options)
    monkeypatch.setattr(internals, "_PACKAGES", (*internals._PACKAGES, __name__))
    monkeypatch.setattr(loader_module, "steps_resumed_by_caller", noting)
    fit(bare_loaders()[:1], tmp_path / "batch-2.ckpt", **options)
    assert found == [2]


@pytest.mark.parametrize("make", [data_module, lambda: bare_loaders()[:1]], ids=["module", "bare"])
def test_an_old_lightning_trains_but_may_not_resume(make, tmp_path, monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    options = {"max_epochs": 1, "limit_val_batches": 0}
    fit(make(), folder=tmp_path, **options)
    with pytest.raises(feedline.StateError, match=r"lightning 2\.4\.0 would repeat a batch.*lightning>=2\.5"):
        fit(make(), tmp_path / "batch-2.ckpt", **options)


def test_the_import_warns_only_if_every_installed_lightning_is_old(monkeypatch):
    monkeypatch.setattr(pytorch_lightning, "__version__", "1.9.5")
    monkeypatch.setattr(lightning, "__version__", "2.10.0rc1")
    base._installed()
    monkeypatch.setattr(lightning, "__version__", "2.2.5")
    with pytest.warns(feedline.FeedlineWarning, match=r"lightning 2\.2\.5"):
        base._installed()
