"""Samples that are the rows of arrays. `mnist` and `fake` hold the other sources that need no files while they run."""

from feedline.sources.arrays.dataset import Arrays

__all__ = ["Arrays"]
