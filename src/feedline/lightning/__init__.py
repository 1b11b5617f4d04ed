"""Data modules for a Lightning `Trainer`, under either of its import names."""

from feedline.lightning.imagenet import ImageNetDataModule
from feedline.lightning.module import DataModule

__all__ = ["DataModule", "ImageNetDataModule"]
