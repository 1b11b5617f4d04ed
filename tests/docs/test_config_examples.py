"""The examples of the pages on configs and migrating, among the files and objects that they take for granted."""

import re
from pathlib import Path

import lightning
import pytest
import torch
from support.arrays import write_mnist
from support.common import TESTS
from support.config_targets import Engine
from support.docs import examples
from support.user_code import ScalingStyle

import feedline

GUIDES = TESTS.parent / "docs" / "guides"


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 1000)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.head(batch[0].mean((2, 3))), batch[1])

    def validation_step(self, batch, index):
        self.log("images", float(len(batch[1])), reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture(autouse=True)
def files(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(feedline.MNIST, "mirrors", [])
    write_mnist("mnist")
    Path("imagenet").mkdir()
    for split in "train", "val":
        Path("imagenet", split).symlink_to(folder)
    for page in "configs.md", "migrating.md":
        for text, name in re.findall(r"^```yaml\n(# (\S+)\n.*?)^```", (GUIDES / page).read_text(), re.S | re.M):
            Path(name).write_text(text)


def run(page, **names):
    for example in examples(GUIDES / page):
        exec(example, names)
    return names


def test_the_page_on_configs_runs_and_quotes_a_real_error():
    run("configs.md")
    Path("data.yaml").write_text(Path("data.yaml").read_text().replace(" size", " sise"))
    with pytest.raises(feedline.ConfigError) as error:
        feedline.from_config("data.yaml", "train")
    assert str(error.value) in (GUIDES / "configs.md").read_text()


def test_every_migration_runs():
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    names = run(
        "migrating.md", rank=6, dataset=ScalingStyle(), consumed=8, engine=Engine(3), trainer=trainer, model=Model()
    )
    assert (names["batch"].inputs, len(names["batch"].targets)) == (None, 2)
    assert (trainer.global_step, trainer.callback_metrics["images"]) == (4, 29)
