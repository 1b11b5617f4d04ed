"""Sources whose samples are the rows of arrays: `Arrays`, and beside it `mnist.MNIST` and `fake.Fake`."""

from feedline.sources.arrays.dataset import Arrays

__all__ = ["Arrays"]
