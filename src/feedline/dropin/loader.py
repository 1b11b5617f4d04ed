"""`DataLoader` and `install`."""

from typing import Any, TypeVar

import torch.utils.data

from feedline.dropin.counts import ImageCounts
from feedline.dropin.patching import counts_of, mark_new_loaders
from feedline.errors import ConfigError

_Sample_co = TypeVar("_Sample_co", covariant=True)


# The constructor is torch's own, so that the signature and the defaults are those of whichever torch is installed.
class DataLoader(torch.utils.data.DataLoader[_Sample_co]):
    """torch's `DataLoader`, with the same arguments and the same batches, bit for bit, but faster on images.

    Like torch's, it divides nothing over ranks. It stays fast when Lightning, Fabric or accelerate rebuilds it.
    """

    def stats(self) -> dict[str, Any]:
        """Count the images of all batches that have arrived so far, also through loaders rebuilt from this one.

        `images` is how many were opened with Pillow, and `fast` is how many of them went the fast way. `fallbacks` maps
        each reason why others did not to their number. `off` says why lazy images are turned off, or is None.

        For a loader of another class that was built after `install()`, call `feedline.DataLoader.stats(loader)`.
        """
        return _counts(self).stats()

    def explain(self) -> str:
        """Say in words how many images went the fast way so far, and what made the others fall back."""
        return _counts(self).explain()


mark_new_loaders(DataLoader)


def install() -> None:
    """Speed up every torch `DataLoader` that this process builds from now on, including those of subclasses.

    This is for loaders that other code builds, such as a `transformers.Trainer`. Calling it again changes nothing.
    """
    mark_new_loaders(torch.utils.data.DataLoader)


def _counts(loader: torch.utils.data.DataLoader[Any]) -> ImageCounts:
    counts = counts_of(loader)
    if counts is None:
        raise ConfigError(
            f"This {type(loader).__name__} does not use Feedline, so it has no counts; "
            "call feedline.install() before it is built."
        )
    return counts
