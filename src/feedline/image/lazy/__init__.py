"""Lets a user's own Pillow code run on images that are decoded only when, and only where, their pixels are needed.

A lazy image is an object of Pillow's own classes, in which `pixels.LazyPixels` stands where the pixels would be. While
a batch is being read, `patches` sends some calls of Pillow to `operations` and some of torchvision to `conversion`,
provided that they passed their `trials`. Any other call asks for `Image.im`, which makes the image an ordinary one.
"""

from feedline.image.lazy.images import FAST, Allocate, LazyImages, why_off

__all__ = ["FAST", "Allocate", "LazyImages", "why_off"]
