"""Lets a user's own Pillow code run on images that are decoded only when, and only where, their pixels are needed."""

from feedline.image.lazy.reading import FAST, Allocate, LazyImages, why_off

__all__ = ["FAST", "Allocate", "LazyImages", "why_off"]
