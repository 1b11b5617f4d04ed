"""Augments pixels. `operations` and `entries` draw, `effects` and `erasing` change pixels, `rendering` runs them."""
