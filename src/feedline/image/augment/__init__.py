"""Augments pixels. `operations` draw the parameters, `effects` change the pixels, and `rendering` runs them."""
