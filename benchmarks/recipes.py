"""Whole recipes on a folder of photos copied to 4,000 files, against the same recipe in a DataLoader.

deit: timm's DeiT transform with Mixup and CutMix. cached: evaluation from `Cached`, against uncached torchvision.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import harness
import torch
import torchvision
from torchvision import transforms as T

import feedline

BATCH_SIZE = 128
DEIT = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
MIXING = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0}


class Mixed:
    """timm's Mixup where its training script has it: in the loop."""

    def __init__(self, loader: Any, mixup: Any) -> None:
        self.loader, self.mixup, self.dataset = loader, mixup, loader.dataset

    def __iter__(self) -> Iterator[Any]:
        return (self.mixup(*batch) for batch in self.loader)


def stock(root: str, transform: Any, workers: int, shuffle: bool) -> Any:
    dataset = torchvision.datasets.ImageFolder(root, transform)
    return torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle, num_workers=workers, persistent_workers=True)


def deit(root: str, stock_workers: int | None) -> Any:
    import timm.data

    transform = timm.data.create_transform(224, is_training=True, **DEIT)
    if stock_workers is not None:
        return Mixed(stock(root, transform, stock_workers, shuffle=True), timm.data.Mixup(**MIXING))
    mixup = feedline.Mixup(**MIXING)
    return feedline.Loader(feedline.ImageFolder(root, transform), BATCH_SIZE, shuffle=True, batch_transform=mixup)


def cached(root: str, stock_workers: int | None) -> Any:
    transform = T.Compose([T.Resize(256), T.CenterCrop(224), T.ToTensor(), T.Normalize(harness.MEAN, harness.STD)])
    if stock_workers is not None:
        return stock(root, transform, stock_workers, shuffle=False)
    return feedline.Loader(feedline.Cached(feedline.ImageFolder(root, transform)), BATCH_SIZE)


RECIPES = {"deit": (deit, 3), "cached": (cached, 9)}  # with Feedline's epochs, enough to time


def measure(root: str, recipe: str, stock_workers: int | None) -> harness.Result:
    make, epochs = RECIPES[recipe]
    loader = make(root, stock_workers)
    first, *later = harness.timed_epochs(loader, epochs if stock_workers is None else 2)
    return {"first": len(loader.dataset) / first, "later": len(loader.dataset) * len(later) / sum(later)}


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--stock-workers", type=int, nargs="+", default=[2, 3, 4], help="the best one counts")
    parser.add_argument("--files", type=int, default=4000, help="an even number, which timm's Mixup needs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = harness.copy_photos(options.photos, Path(scratch), options.files)
        for recipe in options.recipes:
            on_photos = partial(harness.apart, root=str(root), recipe=recipe)
            contenders = {"feedline": partial(on_photos, stock_workers=None)} | {
                f"DataLoader with {workers} workers": partial(on_photos, stock_workers=workers)
                for workers in options.stock_workers
            }
            results = harness.interleaved(contenders, options.rounds)
            harness.compare(f"{recipe}, first epoch", results, "first")
            harness.compare(f"{recipe}, later epochs", results, "later")


if __name__ == "__main__":
    harness.run(main, measure)
