"""Images in one folder per class, or with a file that labels them."""

from feedline.sources.folder.dataset import ImageFolder, skipped_of

__all__ = ["ImageFolder", "skipped_of"]
