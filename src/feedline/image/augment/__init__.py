"""Augmentations of pixels: what each does, how it draws, and how torchvision's and timm's objects are read."""
