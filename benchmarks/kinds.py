"""What is not ImageNet: Feedline against torchvision in a DataLoader at its best number of workers.

The files are made from the photos, and kept. The transform is ImageNet's for training, or CIFAR's at 32×32.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import harness
import loaders
import steady
from PIL import Image
from steady import CORES

Pictures = Callable[[list[Path]], Iterator[Image.Image]]


def whole(photos: list[Path]) -> Iterator[Image.Image]:
    return (Image.open(path).convert("RGB") for path in photos)


def tiny(photos: list[Path]) -> Iterator[Image.Image]:
    return (image.resize((32, 32)) for image in whole(photos))


def mosaics(photos: list[Path]) -> Iterator[Image.Image]:
    """4,000 × 3,000 pixels, tiled from photos: an enlarged one would have too little detail to cost what it should."""
    for seed in range(8):
        canvas = Image.new("RGB", (4000, 3000))
        for tile, image in enumerate(whole(random.Random(seed).choices(photos, k=64))):
            canvas.paste(image.resize((500, 375)), (tile % 8 * 500, tile // 8 * 375))
        yield canvas


@dataclass(frozen=True)
class Kind:
    title: str
    files: int  # enough for a first epoch of a second or two
    pictures: Pictures | None = None  # None: the photos' own bytes
    saving: dict[str, Any] = field(default_factory=dict)
    batch_size: int = 128
    work: str = "training"
    workers: tuple[int, ...] = (CORES, 2 * CORES)


PNG = {"format": "png"}
JPEG = {"format": "jpeg", "quality": 90}
SMALL = {"work": "cifar", "workers": (0, CORES, 2 * CORES)}
KINDS = {
    "web": Kind("Web photos, 4:2:0, quality 75", 4000, whole, JPEG | {"quality": 75, "subsampling": "4:2:0"}),
    "camera": Kind("12 megapixels, 4:2:2, batch 8", 96, mosaics, JPEG | {"quality": 92, "subsampling": "4:2:2"}, 8),
    "progressive": Kind("Progressive JPEG", 768, whole, JPEG | {"progressive": True}),
    "png": Kind("PNG", 512, whole, PNG),
    "tiny-jpeg": Kind("32×32 JPEG", 20000, tiny, JPEG, **SMALL),
    "tiny-png": Kind("32×32 PNG", 20000, tiny, PNG, **SMALL),
    "batch-8": Kind("ImageNet, batch 8", 4000, batch_size=8),
    "batch-1024": Kind("ImageNet, batch 1,024", 4000, batch_size=1024),
}


def write(kind: Kind, photos: Path, count: int, target: Path) -> None:
    if kind.pictures is None:
        harness.copy_photos(photos, target, count)
        return
    with tempfile.TemporaryDirectory() as scratch:
        originals = sorted(harness.copy_photos(photos, Path(scratch, "originals"), min(count, 250)).glob("*/*"))
        made = [Path(scratch, "made", f"{number:03}", f"0.{kind.saving['format']}") for number in range(len(originals))]
        for path, image in zip(made, kind.pictures(originals), strict=False):
            path.parent.mkdir(parents=True)
            image.save(path, **kind.saving)
        if kind.saving != PNG:
            harness.copy_photos(Path(scratch, "made"), target, count)
            return
        for number, path in enumerate(islice(cycle(made), count)):  # nothing is cached of a PNG, so copies can be equal
            (target / path.parent.name).mkdir(exist_ok=True)
            (target / path.parent.name / f"{number}.png").write_bytes(path.read_bytes())


def race(kind: Kind, root: Path, seconds: float, rounds: int) -> list[Any]:
    side = 32 if kind.work == "cifar" else 224
    window = steady.Window((kind.batch_size, 3, side, side), seconds)

    def stock(workers: int) -> harness.Result:
        make = partial(loaders.stock, root, kind.work, workers, True, kind.batch_size)
        return steady.forked(partial(steady.steady, make, window, workers))

    workers = steady.best_workers(kind.title, stock, kind.workers)
    contenders = steady.feedline_contenders(partial(loaders.ours, root, kind.work, kind.batch_size), window)
    *ours, theirs = harness.interleaved(contenders | {"stock": partial(stock, workers)}, rounds).values()
    rates = [harness.spread(harness.rates(each, "rate")) for each in (theirs, *ours)]
    return [kind.title, workers, *rates, *(harness.ratio(each, theirs, "rate") for each in ours)]


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--scale", type=float, default=1, help="times the usual number of files")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    parser.add_argument("--folder", type=Path, default=harness.WORK_FOLDER, help="for the files")
    options = parser.parse_args()
    rows = []
    with steady.own_cache():
        for name in options.kinds:
            kind = KINDS[name]
            count = max(1, round(kind.files * options.scale))
            folder = f"{harness.label(options.photos)}-{count}" + (f"-{name}" if kind.pictures else "")
            root = steady.prepared(options.folder / folder, partial(write, kind, options.photos, count))
            rows.append(race(kind, root, options.seconds, options.rounds))
            steady.note("; ".join(map(str, rows[-1])))
    rates = ["DataLoader, images/s", "Feedline, first epoch", "Feedline, indexed"]
    harness.table(["Data", "Its workers", *rates, "Ratio, first epoch", "Ratio, indexed"], rows)


if __name__ == "__main__":
    main()
