"""Applies random sequences of Pillow's calls to lazy and to ordinary images, and compares all that can be seen."""

import contextlib
import copy
import io
import os
import pickle
import random
import re
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFile, ImageFilter, ImageOps, ImageStat
from support.lazy import encoded, exif_bytes, is_lazy, opened
from support.odd_jpegs import odd_jpeg
from torchvision.transforms import functional as F
from torchvision.transforms.v2 import functional as F2

from feedline.image.lazy import FAST, LazyImages, why_off

ROOT = Path(__file__).parents[3]
SOUND = [
    lambda: encoded(subsampling=2),
    lambda: encoded(size=(160, 71), subsampling=1, comment="hello"),
    lambda: encoded(size=(65, 130), subsampling=0, exif=exif_bytes(1)),
    lambda: encoded(exif=exif_bytes(3)),
    lambda: encoded(exif=exif_bytes(6)),
    lambda: encoded(mode="L"),
    lambda: odd_jpeg(1, 72, 64, 1, 1, 1, 0, False, 200),  # Its blocks overflow, which shows only as they are decoded.
]
OTHERS = [
    lambda: encoded(progressive=True),
    lambda: encoded(mode="CMYK"),
    lambda: encoded(size=(20, 9)),
    lambda: encoded()[:-700],
    lambda: encoded()[:-2],
    lambda: encoded()[:1500] + b"\xff\xc4\x00" + encoded()[1503:],
    lambda: encoded("PNG"),
    lambda: encoded("PNG", transparency=(1, 2, 3)),
    lambda: encoded("PNG")[:-3000],
    *(lambda mode=mode: encoded("PNG", mode) for mode in ("L", "P", "RGBA")),
    *(lambda kind=kind: encoded(kind) for kind in ("BMP", "WEBP", "TIFF")),
]


def inner_box(image, chance):
    left, top = chance.randrange(image.width), chance.randrange(image.height)
    return left, top, chance.randint(left + 1, image.width), chance.randint(top + 1, image.height)


def any_box(chance):
    kind = chance.choice([int, float, np.int64, np.float32])
    return [kind(round(2 * chance.uniform(*span)) / 2) for span in ((-20, 50), (-20, 50), (30, 140), (30, 140))]


def any_size(chance):
    return chance.randint(1, 150), chance.randint(1, 150)


def amount(chance):
    return chance.choice([0, 1, 1.0, chance.uniform(0, 1), chance.uniform(-1, 3)])


def through_pixel_access(image, chance):
    pixels = image.load()
    pixels[0, 0] = chance.randrange(256)
    return pixels[image.width - 1, image.height - 1]


def load_and_read_exif(image):
    image.load()
    return dict(image.getexif())


def saved(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def enhanced_after_an_edit(image, chance):
    enhancer = chance.choice([ImageEnhance.Contrast, ImageEnhance.Color])(image)
    image.paste(7, (0, 0, 9, 9))
    return enhancer.enhance(0.5)


def from_array_that_changes(image):
    array = np.array(image)
    result = Image.fromarray(array[1:, ::-1])
    array[:] = 0
    return result


def leave_with_block(image):
    with image:
        pass


# Each takes an image, another image and a random generator. These leave a lazy image lazy, and give lazy images.
LAZY_CALLS = {
    "convert": lambda a, b, r: a.convert(r.choice(["RGB", "RGB", "L"])),
    "copy": lambda a, b, r: a.copy(),
    "crop": lambda a, b, r: a.crop(inner_box(a, r)),
    "crop outside": lambda a, b, r: a.crop((-3, -5, r.randint(1, 150), r.randint(1, 150))),
    "resize": lambda a, b, r: a.resize(any_size(r), r.randrange(6)),
    "resize by name": lambda a, b, r: a.resize(size=list(any_size(r))),
    "flip": lambda a, b, r: a.transpose(r.choice([0, 1, 3])),
    "warp": lambda a, b, r: a.rotate(r.uniform(1, 89), r.choice([0, 2, 3]), fillcolor=(9, 99, 199)[: len(a.mode)]),
    "shear": lambda a, b, r: a.transform(a.size, 0, [1, r.uniform(-1, 1), r.randint(-40, 40), 0, 1, 0], resample=3),
    "load": lambda a, b, r: load_and_read_exif(a),
    "brightness": lambda a, b, r: F.adjust_brightness(a.copy(), amount(r)),
    "contrast": lambda a, b, r: F2.adjust_contrast(a.copy(), amount(r)),
    "saturation": lambda a, b, r: ImageEnhance.Color(a.copy()).enhance(amount(r)),
    "hue": lambda a, b, r: r.choice([F, F2]).adjust_hue(a.copy(), r.uniform(-0.5, 0.5)),
    "grey": lambda a, b, r: r.choice([F, F2]).rgb_to_grayscale(a, r.choice([1, 3])),
    "solarize": lambda a, b, r: ImageOps.solarize(a, r.randrange(256)),
    "autocontrast": lambda a, b, r: ImageOps.autocontrast(a),
    "equalize": lambda a, b, r: r.choice([ImageOps, F, F2]).equalize(a),
    "sharpness": lambda a, b, r: F.adjust_sharpness(a.copy(), amount(r)),
    "point": lambda a, b, r: a.point(lambda level: level * r.random()),
    "blur": lambda a, b, r: a.filter(ImageFilter.GaussianBlur(r.choice([1, r.uniform(0.1, 3), (0.5, 4)]))),
    "array": lambda a, b, r: r.choice([np.array, np.asarray])(a),
    "mean": lambda a, b, r: ImageStat.Stat(a).mean,
    "tensor": lambda a, b, r: r.choice([F.to_tensor, F.pil_to_tensor, F2.to_image])(a),
}
OTHER_CALLS = {
    "any mode": lambda a, b, r: a.convert(r.choice(["HSV", "RGBA", "1", "P", "F", "YCbCr", "nonsense", None])),
    "matrix": lambda a, b, r: a.convert("L", (0.5, 0.2, 0.1, 0)),
    "any box": lambda a, b, r: a.crop(r.choice([any_box(r), any_box(r), None, (5, 5, 5, 9), (1, 2, 3)])),
    "resize box": lambda a, b, r: a.resize(any_size(r), r.randrange(6), inner_box(a, r), r.choice([None, 1.5])),
    "bad resize": lambda a, b, r: a.resize(r.choice([(0, 4), (-1, 4), (3.0, 4), (5,), a.size]), r.choice([2, 99])),
    "tall": lambda a, b, r: a.resize((3, 400)).resize((2, r.choice([50, 500])), 2),
    "bad call": lambda a, b, r: r.choice([a.resize, a.transpose, a.point])(),
    "transpose": lambda a, b, r: a.transpose(r.randrange(8)),
    "rotate": lambda a, b, r: a.rotate(r.choice([0, 90, 180, 17]), r.choice([0, 2, 3]), fillcolor=r.choice([None, 9])),
    "upright": lambda a, b, r: ImageOps.exif_transpose(a, in_place=r.random() < 0.5),
    "draft": lambda a, b, r: a.draft(r.choice(["L", "RGB", None]), (30, 30)),
    "thumbnail": lambda a, b, r: a.thumbnail(any_size(r)),
    "paste": lambda a, b, r: a.paste(b, (r.randrange(30), r.randrange(30))),
    "putpixel": lambda a, b, r: a.putpixel((0, 0), 200),
    "putalpha": lambda a, b, r: a.putalpha(128),
    "putpalette": lambda a, b, r: a.putpalette(bytes(range(255, -1, -1)) * 3),
    "draw": lambda a, b, r: ImageDraw.Draw(a).line(inner_box(a, r), fill=r.randrange(256), width=3),
    "pixel access": lambda a, b, r: through_pixel_access(a, r),
    "storage": lambda a, b, r: (type(a.im), getattr(a.im, "size", None)),
    "blend": lambda a, b, r: Image.blend(a, r.choice([b, a.transpose(0)]), amount(r)),
    "enhance": lambda a, b, r: r.choice([ImageEnhance.Brightness, ImageEnhance.Sharpness])(a).enhance(amount(r)),
    "enhancer": lambda a, b, r: sorted(vars(r.choice([ImageEnhance.Brightness, ImageEnhance.Color])(a))),
    "degenerate": lambda a, b, r: r.choice([ImageEnhance.Contrast, ImageEnhance.Color])(a).degenerate,
    "edit, then enhance": lambda a, b, r: enhanced_after_an_edit(a, r),
    "odd table": lambda a, b, r: a.point(r.choice([[300] * 768, [-1] * 256, ["1"] * 768, [1] * 5])),
    "odd blur": lambda a, b, r: a.filter(r.choice([ImageFilter.GaussianBlur(0), ImageFilter.GaussianBlur, 5])),
    "difference": lambda a, b, r: ImageChops.difference(a, b).getbbox(),
    "pad": lambda a, b, r: F.pad(a, 3, padding_mode=r.choice(["constant", "edge"])),
    "split": lambda a, b, r: Image.merge(a.mode, a.split()[::-1]),
    "quantize": lambda a, b, r: a.quantize(8),
    "from array": lambda a, b, r: from_array_that_changes(a),
    "pickle": lambda a, b, r: pickle.loads(pickle.dumps(a)),
    "copy module": lambda a, b, r: r.choice([copy.copy, copy.deepcopy])(a),
    "equal": lambda a, b, r: (a == b, a == a.copy()),
    "save": lambda a, b, r: saved(a, r.choice(["BMP", "JPEG"])),
    "note": lambda a, b, r: a.info.setdefault("notes", []).append(r.random()),
    "with": lambda a, b, r: leave_with_block(a),
    "close": lambda a, b, r: a.close(),
    "verify": lambda a, b, r: a.verify(),
    "seek": lambda a, b, r: a.seek(r.randrange(2)),
}
CALLS = LAZY_CALLS | OTHER_CALLS


def describe(value):
    """Return all that can be seen of a value without asking for an image's pixels."""
    if isinstance(value, Image.Image):
        names = ("mode", "size", "info", "format", "filename", "tile")
        return type(value), getattr(value, "fp", None) is None, copy.deepcopy([getattr(value, n, None) for n in names])
    if isinstance(value, torch.Tensor):
        return type(value), value.stride(), describe(value.numpy())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.flags.writeable, value.tobytes()
    return value


def attempt(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*arguments)
        except Exception as error:
            result = type(error), re.sub("0x[0-9a-fA-F]+", "", str(error))
    return result, [(each.category, str(each.message)) for each in caught if each.category is not ResourceWarning]


def run(data, calls, scope, after_each=lambda images: None):
    images, seen = [opened(data)], []
    with scope:
        for name, seed in calls:
            chance = random.Random(seed)
            image = images[-1] if chance.random() < 0.6 else chance.choice(images)
            result, warned = attempt(CALLS[name], image, chance.choice(images), chance)
            if isinstance(result, Image.Image):
                images.append(result)
            seen.append((name, describe(result), warned, describe(image)))
            after_each(images)
    assert not any(map(is_lazy, images))
    return [*seen, *(attempt(image.tobytes) for image in images)]


def sequences(names):
    return st.lists(st.tuples(names, st.integers(0, 2**20)), min_size=3, max_size=12)


@settings(max_examples=int(os.environ.get("FEEDLINE_TEST_EXAMPLES", "250")))
@given(
    st.sampled_from(SOUND) | st.sampled_from(OTHERS),
    sequences(st.sampled_from(list(LAZY_CALLS)) | st.sampled_from(list(OTHER_CALLS))),
    st.booleans(),
    st.sampled_from([Image.MAX_IMAGE_PIXELS, Image.MAX_IMAGE_PIXELS, None, 11_500]),
)
def test_any_calls_give_pillows_results_warnings_and_errors(file, calls, loads_truncated, most_pixels):
    with (
        mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", loads_truncated),
        mock.patch.object(Image, "MAX_IMAGE_PIXELS", most_pixels),
    ):
        assert run(file(), calls, LazyImages(None).reading()) == run(file(), calls, contextlib.nullcontext())


@settings(max_examples=int(os.environ.get("FEEDLINE_TEST_EXAMPLES", "100")))
@given(st.sampled_from(SOUND), sequences(st.sampled_from(list(LAZY_CALLS))))
def test_the_usual_calls_never_need_pillows_pixels(file, calls):
    def check(images):
        # Pillow resizes very tall images itself.
        assert all(map(is_lazy, images)) or any(image.height > 100 * image.width for image in images)

    lazy = LazyImages(None)
    calls = [("load", 0), *calls]
    assert run(file(), calls, lazy.reading(), check) == run(file(), calls, contextlib.nullcontext())
    assert lazy.take_counts() == {FAST: 1}


def test_the_installed_pillow_passes_the_trials():
    assert why_off() is None
    assert Image.__version__.startswith(os.environ.get("FEEDLINE_TEST_PILLOW", ""))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["10.1", "12"])
def test_older_releases_of_pillow_give_their_own_results(version):
    folder = ROOT / "build" / f"pillow-{version}"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no Pillow {version}; run `make old-pillows`")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "not slow", "-p", "no:cacheprovider"]
    tests = [__file__, Path(__file__).with_name("test_lazy_images.py")]
    environment = os.environ | {"PYTHONPATH": path, "FEEDLINE_TEST_PILLOW": f"{version}."}
    done = subprocess.run([*command, *tests], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
