"""WebDataset shards, which are read where they lie."""

from feedline.sources.tars.dataset import Tars, has_image, index_of

__all__ = ["Tars", "has_image", "index_of"]
