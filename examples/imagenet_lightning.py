"""Trains a timm model on ImageNet, or any folder laid out like it, from a YAML file.

    pip install "feedline[lightning]" timm hydra-core
    python examples/imagenet_lightning.py examples/imagenet_lightning.yaml data.data_dir=/data/imagenet

Further arguments override the file, as in trainer.devices=8 or resume=runs/imagenet/last.ckpt.
"""

import argparse

import lightning.pytorch as pl
import timm
import torch
import torch.nn.functional as F
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torchmetrics import MeanMetric


class Classifier(pl.LightningModule):
    def __init__(self, name, num_classes, lr, weight_decay):
        super().__init__()
        self.save_hyperparameters()
        self.network = timm.create_model(name, num_classes=num_classes)
        self.top1 = MeanMetric()

    def training_step(self, batch, index):
        images, targets = batch  # the targets are probabilities after Mixup, else labels
        loss = F.cross_entropy(self.network(images), targets)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        images, labels = batch
        # A metric object sums over all ranks and divides once, which is exact when their last batches differ.
        self.top1.update((self.network(images).argmax(1) == labels).float())
        self.log("val_top1", self.top1, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr, weight_decay=self.hparams.weight_decay)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args(arguments)
    config = OmegaConf.load(arguments.config)
    OmegaConf.set_struct(config, True)  # a mistyped override is an error
    for part in config.data, config.trainer:
        OmegaConf.set_struct(part, False)  # these check their own arguments, and take more than the file lists
    config.merge_with_dotlist(arguments.overrides)

    pl.seed_everything(config.seed)
    data = instantiate(config.data, _convert_="all")
    if data.mixup is not None:
        data.mixup.num_classes = data.num_classes
    model = Classifier(num_classes=data.num_classes, **config.model)
    trainer = instantiate(config.trainer, _convert_="all")
    trainer.fit(model, data, ckpt_path=config.resume)
    if trainer.is_global_zero:
        print(f"top-1 {trainer.callback_metrics.get('val_top1', float('nan')):.4f} at step {trainer.global_step}")
    return model


if __name__ == "__main__":
    main()
