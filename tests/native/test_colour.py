"""Compares the native colour kernels with the installed Pillow."""

import ctypes
import math
import mmap
import platform
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from support.native import assert_same, instructions

from feedline import _native

needs_unfused_pillow = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="elsewhere Pillow may use fused multiply-adds"
)

ENHANCERS = [
    (_native.adjust_brightness, ImageEnhance.Brightness),
    (_native.adjust_contrast, ImageEnhance.Contrast),
    (_native.adjust_saturation, ImageEnhance.Color),
]
KERNELS = {
    "blend": lambda planes: _native.blend(planes, planes[::-1, ::-1], 0.3),
    "brightness": lambda planes: _native.adjust_brightness(planes, 1.3),
    "contrast": lambda planes: _native.adjust_contrast(planes, 0.7),
    "saturation": lambda planes: _native.adjust_saturation(planes, 1.2),
    "grey": _native.to_grey,
    "to_hsv": _native.rgb_to_hsv,
    "to_rgb": _native.hsv_to_rgb,
    "hue": lambda planes: _native.shift_hue(planes, 20),
    "levels": lambda planes: _native.map_levels(planes, bytes(reversed(range(256)))),
    "histogram": _native.histogram,
    "blur": lambda planes: _native.gaussian_blur(planes, 1.7, 0.6),
    "blur_down": lambda planes: _native.gaussian_blur(planes, 0, 3),
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)

sides = st.integers(1, 70)
factors = st.floats(0, 2) | st.floats(-1e6, 1e6) | st.integers(-20, 40).map(lambda tenths: tenths / 10)
radii = st.floats(0, 2.5) | st.floats(0, 300) | st.floats(0, 1e6) | st.integers(0, 5)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


@st.composite
def images(draw, channels=(1, 3), shape=None):
    """Draw planes of any layout. Some have a narrow range of levels, and some have much black and white."""
    depth, height, width = shape or (draw(st.sampled_from(channels)), draw(sides), draw(sides | st.just(1061)))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    low, high = draw(st.sampled_from([(0, 256), (-300, 556), (100, 104), (250, 270)]))
    gap = draw(st.sampled_from([0, 5]))
    planes = rng.integers(low, high, (depth, height, width + gap)).clip(0, 255).astype(np.uint8)[:, :, gap:]
    layouts = [
        planes,
        planes[::-1, ::-1],
        np.ascontiguousarray(planes.swapaxes(0, 1)).swapaxes(0, 1),
        np.broadcast_to(planes[:1], planes.shape),
        np.broadcast_to(planes[:, :1], planes.shape),
    ]
    return layouts[draw(st.integers(0, len(layouts) - 1))]


def as_image(planes, mode="RGB"):
    bands = [Image.fromarray(np.ascontiguousarray(plane)) for plane in planes]
    return Image.merge(mode, bands) if len(bands) == 3 else bands[0]


def check(kernel, arguments, image):
    expected = np.stack([np.asarray(band) for band in image.split()])
    for vectorised in True, False:
        with instructions(vectorised):
            assert_same(kernel(*arguments), expected)


def check_colour_spaces(planes, shift):
    image = as_image(planes)
    hsv = image.convert("HSV")
    hue, saturation, value = hsv.split()
    shifted = Image.merge("HSV", (hue.point(lambda level: (level + shift) % 256), saturation, value))
    check(_native.to_grey, [planes], image.convert("L"))
    check(_native.rgb_to_hsv, [planes], hsv)
    check(_native.hsv_to_rgb, [planes], as_image(planes, "HSV").convert("RGB"))
    check(_native.shift_hue, [planes, shift], shifted.convert("RGB"))


def check_blur(planes, x_radius, y_radius):
    expected = as_image(planes).filter(ImageFilter.GaussianBlur((x_radius, y_radius)))
    check(_native.gaussian_blur, [planes, x_radius, y_radius], expected)


@needs_unfused_pillow
@given(images(), factors, st.data())
def test_blends_equal_pillows(first, factor, data):
    second = data.draw(images(shape=first.shape))
    check(_native.blend, [first, second, factor], Image.blend(as_image(first), as_image(second), factor))


@needs_unfused_pillow
@given(factors)
def test_every_pair_of_levels_blends_as_in_pillow(factor):
    first, second = np.indices((256, 256), np.uint8)[:, None]
    check(_native.blend, [first, second, factor], Image.blend(as_image(first), as_image(second), factor))


@needs_unfused_pillow
@given(images(), factors)
def test_enhancements_equal_pillows(planes, factor):
    for kernel, enhancer in ENHANCERS:
        check(kernel, [planes, factor], enhancer(as_image(planes)).enhance(factor))


@pytest.mark.parametrize(("levels", "mean"), [([10, 11], 11), ([11, 12], 12), ([10, 10, 11], 10), ([255], 255)])
def test_contrast_rounds_half_a_level_up(levels, mean):
    planes = np.array([[levels]], np.uint8)
    check(_native.adjust_contrast, [planes, 0], ImageEnhance.Contrast(as_image(planes)).enhance(0))
    assert (_native.adjust_contrast(planes, 0) == mean).all()


def test_contrast_sums_more_than_32_bits():
    planes = np.broadcast_to(np.full(4200, 255, np.uint8), (1, 4200, 4200))
    assert _native.adjust_contrast(planes, 0).min() == 255


@given(images(channels=[3]), st.integers(-300, 300))
def test_colour_spaces_equal_pillows(planes, shift):
    check_colour_spaces(planes, shift)


def test_every_hue_equals_pillows():
    # With one channel at 0 and one at 255, or at 170, the third passes through every hue that is a whole number.
    ramp, levels = np.arange(256), (0, 170, 255)
    colours = [
        np.roll([ramp, 0 * ramp + one, 0 * ramp + other], turn, 0)
        for one in levels
        for other in levels
        for turn in range(3)
    ]
    check_colour_spaces(np.stack(colours, 1).astype(np.uint8), 0)


@pytest.mark.slow
def test_all_colours_convert_as_in_pillow():
    planes = np.indices((256, 256, 256), np.uint8).reshape(3, 256, -1)
    for row in range(256):
        check_colour_spaces(planes[:, row : row + 1], shift=row)


def test_grey_stays_grey():
    planes = noise(1, 9, 40)
    check(_native.to_grey, [planes], as_image(planes).convert("L"))


@given(images(), st.integers(0, 2**32))
def test_tables_and_histograms_equal_pillows(planes, seed):
    image, table = as_image(planes), noise(256 * len(planes), seed=seed).tobytes()
    check(_native.map_levels, [planes, table], image.point(list(table)))
    solarise = bytes(level if level < 128 else 255 - level for level in range(256))
    check(_native.map_levels, [planes, solarise], ImageOps.solarize(image))
    assert _native.histogram(planes) == image.histogram()


@needs_unfused_pillow
@settings(max_examples=300)
@given(images(), radii, radii)
def test_blurs_equal_pillows(planes, x_radius, y_radius):
    check_blur(planes, x_radius, y_radius)


@needs_unfused_pillow
def test_blurs_equal_pillows_where_the_box_grows():
    """The box gains a pixel at these radii. From 129 pixels each way, a white box no longer sums to 16 bits."""
    planes = noise(1, 3, 600)
    planes[:, :, :400] = 255
    for reach in 1, 2, 3, 128, 129, 130:
        edge = np.float32(math.sqrt(reach * (reach + 1)))
        for steps in range(-3, 4):
            check_blur(planes, float(edge + steps * np.spacing(edge)), 0)


@needs_unfused_pillow
@pytest.mark.slow
def test_many_radii_blur_as_in_pillow():
    """A weight that is wrong in its last bit moves about one level in 100,000, so this takes many pixels."""
    rng = np.random.default_rng(0)
    for seed in range(400):
        check_blur(noise(3, 224, 224, seed=seed), rng.uniform(0.1, 2), rng.exponential(3))


@pytest.fixture(scope="module")
def fenced_rows():
    """Return read-only planes whose rows are whole pages. Touching the page before or after any row is a crash."""
    height, page = 35, mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, (6 * height + 1) * page), np.uint8).reshape(-1, page)
    pages[:] = noise(*pages.shape)
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for index, row in enumerate(pages):
        assert protect(row.ctypes.data, page, mmap.PROT_READ if index % 2 else 0) == 0
    return pages[1::2].reshape(3, height, page)


@each_kernel
@pytest.mark.parametrize("vectorised", [True, False])
def test_sources_are_not_changed_or_read_beyond_their_rows(kernel, vectorised, fenced_rows):
    with instructions(vectorised):
        for width in 1, 7, 15, 16, 17, 31, 32, 33, 63, 100:
            for planes in fenced_rows[:, :, :width], fenced_rows[:, :, -width:]:
                assert np.array_equal(kernel(planes), kernel(planes.copy()))


def test_results_that_are_held_never_change():
    planes = noise(3, 20, 30)
    held = []
    for level in range(200):
        result = _native.map_levels(planes[:, : 1 + level % 20], bytes([level]) * 256)
        assert result.flags.c_contiguous
        assert result.flags.writeable
        held.append((level, result[1:]))
        if level % 50 == 49:
            del held[::3], held[5:]
        assert all((view == filled).all() for filled, view in held)


def test_results_do_not_fault_in_new_pages():
    if hasattr(ctypes.CDLL(None), "__asan_init"):
        pytest.skip("memory is not recycled under AddressSanitizer")
    planes = noise(3, 500, 500)

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(10):
            views = [_native.adjust_brightness(planes, 0.5) for _ in range(8)]
            del views
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults()
    assert faults() < planes.nbytes / mmap.PAGESIZE


def test_threads_do_not_disturb_each_other():
    work = [(kernel, noise(3, 60 + size, 200 - size)) for size in range(0, 100, 10) for kernel in KERNELS.values()]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: job[0](job[1]), work))
    for (kernel, planes), result in zip(work, results, strict=True):
        assert np.array_equal(result, kernel(planes))


@each_kernel
def test_bad_planes_are_refused(kernel):
    planes = noise(3, 4, 6)
    too_tall = np.broadcast_to(planes[:, :1], (3, 2**24 + 1, 6))
    for bad, rule in (planes[:2], "channels, not 2"), (planes[:, :, ::2], "must be 1, not 2"), (too_tall, "sides"):
        with pytest.raises(ValueError, match=rule):
            kernel(bad)
    for empty in planes[:, :0], planes[:, :, :0]:
        with pytest.raises(ValueError, match="sides"):
            kernel(empty)
    for bad in planes[0], planes.astype(np.int8), planes.astype(np.float32):
        with pytest.raises(TypeError):
            kernel(bad)


def test_other_bad_arguments_are_refused():
    planes = noise(3, 4, 6)
    for number in math.nan, math.inf, -math.inf, 1.1e6, -1e300:
        for kernel, _ in ENHANCERS:
            with pytest.raises(ValueError, match="factor"):
                kernel(planes, number)
        with pytest.raises(ValueError, match="factor"):
            _native.blend(planes, planes, number)
    for number in math.nan, math.inf, 1.1e6, -0.1:
        for pair in (number, 1), (1, number):
            with pytest.raises(ValueError, match="radius"):
                _native.gaussian_blur(planes, *pair)
    for other in planes[:1], planes[:, :3], planes[:, :, :5]:
        with pytest.raises(ValueError, match="shapes"):
            _native.blend(planes, other, 0.5)
    for name in "to_hsv", "to_rgb", "hue":
        with pytest.raises(ValueError, match="3 channels, not 1"):
            KERNELS[name](planes[:1])
    for channels, size in (3, 0), (3, 255), (3, 512), (1, 768):
        with pytest.raises(ValueError, match="table"):
            _native.map_levels(planes[:channels], bytes(size))
