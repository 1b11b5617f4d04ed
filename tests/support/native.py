"""What the tests of the native path share: inputs, the oracle, and ways to force one path."""

import contextlib
import io
import os
import subprocess
import sys
import textwrap
from unittest import mock

import numpy as np
from hypothesis import strategies as st
from PIL import Image

from feedline import _native
from feedline.image import decoding, recipe, rendering
from feedline.image.decoding import Paths
from feedline.image.rendering import Renderer

TRAINING = (
    recipe.RandomResizedCrop(224, 224, (0.08, 1.0), (3 / 4, 4 / 3), "bilinear", 0),
    recipe.RandomFlip(False, 0.5, 1),
)
EVALUATION = (recipe.ResizeKeepingAspect(256, 0, "bicubic"), recipe.CenterCrop(224, 224))

keys = st.integers(0, 2**64 - 1)
seeds = st.integers(0, 2**32 - 1)


def steps(longest):
    side, margin, stream = st.integers(1, longest), st.integers(0, 12) | st.just(70), st.integers(0, 5)
    filters, colour = st.sampled_from(["bilinear", "bicubic"]), st.integers(0, 255)
    modes = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
    scales = st.sampled_from([(0.08, 1.0), (0.001, 0.01), (1.0, 1.0), (2.0, 3.0)])
    ratios = st.sampled_from([(3 / 4, 4 / 3), (0.1, 0.2), (3.0, 9.0)])
    padding, fill = st.tuples(margin, margin, margin, margin), st.tuples(colour, colour, colour)
    return st.one_of(
        st.builds(recipe.Resize, side, side, filters),
        st.builds(recipe.ResizeKeepingAspect, st.integers(1, 24), st.just(0) | side, filters),
        st.builds(recipe.ResizeKeepingAspect, st.just(0), side, filters),
        st.builds(recipe.CenterCrop, side, side),
        st.builds(recipe.RandomCrop, side, side, padding, st.booleans(), fill, modes, stream),
        st.builds(recipe.RandomResizedCrop, side, side, scales, ratios, filters, stream),
        st.builds(recipe.RandomFlip, st.booleans(), st.sampled_from([0.5, 1.0]), stream),
    )


def geometries(longest=70):
    return st.lists(steps(longest), max_size=4).map(tuple)


def crop_anywhere(width, height):
    return (recipe.RandomCrop(height, width, (0, 0, 0, 0), False, (0, 0, 0), "constant", 0),)


def picture(width, height, seed=0, noise=40, channels=3):
    """Coloured patches with hard edges, under some noise."""
    random = np.random.default_rng(seed)
    patches = random.integers(0, 256, (height // 11 + 1, width // 13 + 1, channels))
    pixels = patches.repeat(11, axis=0).repeat(13, axis=1)[:height, :width]
    return (pixels + random.integers(-noise, noise + 1, pixels.shape)).clip(0, 255).astype(np.uint8)


def encoded(pixels, kind="JPEG", **options):
    buffer = io.BytesIO()
    with mock.patch("PIL.ImageFile.MAXBLOCK", 2**22):  # optimised tables need room for the whole file
        decoding.to_image(pixels).save(buffer, kind, **options)
    return buffer.getvalue()


def saved(path, data):
    path.write_bytes(data)
    return str(path)


def packed(paths):
    folder = os.fsencode(os.path.dirname(paths[0]))
    names = [os.fsencode(path).removeprefix(folder) for path in paths]
    return Paths(folder, b"".join(names), np.cumsum([0, *map(len, names)]))


def oracle(geometry, image, key):
    """(C, H, W), from a path or from pixels."""
    image = decoding.open_rgb(image) if isinstance(image, str) else decoding.to_image(image)
    return decoding.to_pixels(rendering.apply_with_pillow(geometry, image, key)).transpose(2, 0, 1)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(actual, expected), f"{np.count_nonzero(actual != expected)} of {expected.size} values differ"


# Each is the arguments of instructions(): the best that the processor has, that without AVX-512, and portable code.
INSTRUCTION_SETS = [(True, True), (True, False), (False, False)]


@contextlib.contextmanager
def instructions(vectorised, avx512=True):
    _native.set_vectorised(vectorised, avx512)
    try:
        yield
    finally:
        _native.set_vectorised(os.environ.get("FEEDLINE_NATIVE") != "portable")


def without_pillow():
    """Makes the reference path fail, so that a result proves that the extension made it."""
    refuse = mock.Mock(side_effect=AssertionError("the sample was left to Pillow"))
    return mock.patch.multiple(rendering, open_rgb=refuse, apply_with_pillow=refuse)


def assert_native_equals_oracle(path, geometry, key, store):
    """On each instruction set: without an index, then recording or using one, then using it."""
    expected = oracle(geometry, path, key)
    with without_pillow():
        for chosen in INSTRUCTION_SETS:
            with instructions(*chosen):
                for renderer in (Renderer(geometry), Renderer(geometry, store=store), Renderer(geometry, store=store)):
                    assert_same(renderer.file(path, key), expected)


def start_python(code, *arguments):
    """A process that can import this module."""
    tests = os.path.dirname(os.path.dirname(__file__))
    prelude = f"import os, sys; sys.path.insert(0, {tests!r}); from support.native import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    """Of a process that must end well and say nothing on stderr."""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return output.strip()


def pillow_reads(path):
    try:
        with Image.open(path) as image:
            image.load()
    except Exception:
        return False
    return True
