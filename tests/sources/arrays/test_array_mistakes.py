"""Arrays that are probably not what was meant."""

import numpy as np
import pytest
from torchvision import transforms as T

from feedline import Arrays, FeedlineWarning


@pytest.mark.parametrize("shape", [(8, 6), (8, 6, 3), (3, 8, 6)])
def test_random_geometry_that_leaves_an_array_of_masks_behind_is_warned_of(shape):
    images, labels, masks = np.zeros((5, *shape), np.uint8), np.arange(5), np.zeros((5, 8, 6))
    flip = T.Compose([T.ToTensor(), T.RandomHorizontalFlip()])
    with pytest.warns(FeedlineWarning, match="RandomHorizontalFlip .* not array 2.*v2 transforms"):
        Arrays(images, labels, masks, transform=flip)
    Arrays(images, masks, transform=T.ToTensor())
    Arrays(images, labels, np.zeros((5, 8)), np.zeros((5, 77, 512)), transform=flip)
