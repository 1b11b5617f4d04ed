"""Turns image files and pixels into finished samples.

`translate` reads a user's transform, and describes it as a `recipe` of geometric steps, some `augment` operations and a
lookup table. `rendering` carries that out, in the native extension where it can and with Pillow (`decoding`) elsewhere.
`seek_cache` keeps what lets the native decoder skip the parts of a JPEG that a crop discards.
"""
