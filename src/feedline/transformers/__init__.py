"""Hugging Face's `Trainer`, fed by a `Loader`."""

from feedline.transformers.version import check_transformers

check_transformers()

from feedline.transformers.trainer import Trainer, TrainerMixin  # noqa: E402

__all__ = ["Trainer", "TrainerMixin"]
