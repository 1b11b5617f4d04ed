"""Fits under ddp_spawn, which pickles the data module. Arguments: the images, and a folder to work in."""

import sys

import pytorch_lightning as pl
import torch

from feedline.lightning import ImageNetDataModule


class Sums(pl.LightningModule):
    """Its weight moves by the same amount on any number of ranks, if and only if they share out the same batches."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, index):
        return self.weight * batch[0].double().sum() * (self.global_step + 1) * self.trainer.world_size

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


if __name__ == "__main__":
    module = ImageNetDataModule(sys.argv[1], 8, global_batch_size=4, num_workers=1)
    options = {"accelerator": "cpu", "max_epochs": 2, "default_root_dir": sys.argv[2], "barebones": True}
    alone, spawned = Sums(), Sums()
    pl.Trainer(devices=1, **options).fit(alone, module)
    pl.Trainer(devices=2, strategy="ddp_spawn", **options).fit(spawned, module)
    torch.testing.assert_close(spawned.weight, alone.weight)
    assert sum(len(labels) for _, labels in module.train_dataloader()) == 12  # this process is alone again
