"""torch's own `DataLoader`, with lazy images and shared buffers where it reads and sends a batch."""

from feedline.dropin.loader import DataLoader, install

__all__ = ["DataLoader", "install"]
