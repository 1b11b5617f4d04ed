"""Data for language models: token files, which are read where they lie."""

from feedline.sources.text.dataset import Tokens

__all__ = ["Tokens"]
