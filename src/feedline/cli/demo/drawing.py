"""Labelled JPEGs that cost about as much to decode as ImageNet's: shapes on a grainy, coloured ground."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw

# Half the width and half the height of each class's shape. Colours are random, so they give nothing away.
_SHAPES = {"beams": (70, 12), "discs": (32, 32), "posts": (12, 70), "rings": (42, 42)}
_SHAPES_AN_IMAGE = 14
_SIZES = (500, 375), (500, 375), (500, 333), (375, 500)
_GRAIN_SIZE = 1024


def draw_images(root: Path, count: int) -> Iterator[Path]:
    """Write `count` images to `root/<class>/`, yielding each as it is done."""
    rng = np.random.default_rng(0)
    grain = _grain(rng)
    for number in range(count):
        shape = list(_SHAPES)[number % len(_SHAPES)]
        path = root / shape / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        _picture(shape, grain, rng).save(path, quality=92, subsampling="4:4:4" if rng.random() < 0.5 else "4:2:0")
        yield path


def _grain(rng: np.random.Generator) -> Image.Image:
    """Noise at several scales around mid-grey. Without it the files would be tiny, and any decoder fast."""
    layers = [
        Image.fromarray(rng.normal(0, 9, (size, size)).astype(np.float32)).resize((_GRAIN_SIZE, _GRAIN_SIZE))
        for size in (_GRAIN_SIZE, _GRAIN_SIZE // 2, _GRAIN_SIZE // 5, _GRAIN_SIZE // 16)
    ]
    brightness = np.sum([np.asarray(layer) for layer in layers], axis=0)[..., np.newaxis]
    tint = rng.normal(0, 5, (_GRAIN_SIZE, _GRAIN_SIZE, 3))
    return Image.fromarray((128 + brightness + tint).clip(0, 255).astype(np.uint8))


def _picture(shape: str, grain: Image.Image, rng: np.random.Generator) -> Image.Image:
    width, height = _SIZES[rng.integers(len(_SIZES))]
    ground = Image.fromarray(rng.integers(30, 150, (3, 3, 3), np.uint8))
    picture = ground.resize((width, height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    for _ in range(_SHAPES_AN_IMAGE):
        centre, reach = rng.uniform((0, 0), (width, height)), rng.uniform(0.7, 1.3) * np.array(_SHAPES[shape])
        box, colour = (*(centre - reach), *(centre + reach)), tuple(rng.integers(110, 256, 3).tolist())
        if shape == "discs":
            pen.ellipse(box, fill=colour)
        elif shape == "rings":
            pen.ellipse(box, outline=colour, width=10)
        else:
            pen.rectangle(box, fill=colour)
    left, top = rng.integers((_GRAIN_SIZE - width, _GRAIN_SIZE - height)).tolist()
    return ImageChops.add(picture, grain.crop((left, top, left + width, top + height)), offset=-128)
