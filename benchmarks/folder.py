"""Feedline against torchvision's ImageFolder in a DataLoader, on a folder of photos copied to 4,000 files."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import harness
import torch
import torchvision
from torchvision import transforms as T

import feedline

BATCH_SIZE = 128
GEOMETRY = {
    "training": [T.RandomResizedCrop(224), T.RandomHorizontalFlip()],
    "evaluation": [T.Resize(256), T.CenterCrop(224)],
}


def make_loader(root: str, work: str, stock_workers: int | None) -> Any:
    transform = T.Compose([*GEOMETRY[work], T.ToTensor(), T.Normalize(harness.MEAN, harness.STD)])
    if stock_workers is None:
        return feedline.Loader(feedline.ImageFolder(root, transform), BATCH_SIZE, shuffle=work == "training")
    dataset = torchvision.datasets.ImageFolder(root, transform)
    return torch.utils.data.DataLoader(
        dataset, BATCH_SIZE, shuffle=work == "training", num_workers=stock_workers, persistent_workers=True
    )


def measure(root: str, work: str, stock_workers: int | None, epochs: int, memory: bool = False) -> harness.Result:
    loader = make_loader(root, work, stock_workers)
    if memory:
        peaks = [max(harness.megabytes() for _batch in loader) for _ in range(epochs)]
        return {"peaks": [round(peak) for peak in peaks]}
    first, *later = harness.timed_epochs(loader, epochs)
    return {"first": len(loader.dataset) / first, "later": len(loader.dataset) * len(later) / sum(later)}


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    parser.add_argument("--stock-workers", type=int, nargs="+", default=[2, 3, 4], help="the best one counts")
    parser.add_argument("--memory", action="store_true", help="report the peak memory of 20 epochs instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        on_photos = partial(harness.apart, root=str(harness.copy_photos(options.photos, Path(scratch))))
        if options.memory:
            for name, workers, epochs in ("feedline", None, 20), ("torchvision", min(options.stock_workers), 3):
                peaks = on_photos(work="training", stock_workers=workers, epochs=epochs, memory=True)["peaks"]
                print(f"{name}, peak MB by epoch: {peaks}")
            return
        for work in GEOMETRY:
            contenders = {"feedline": partial(on_photos, work=work, stock_workers=None, epochs=4)} | {
                f"torchvision with {workers} workers": partial(on_photos, work=work, stock_workers=workers, epochs=2)
                for workers in options.stock_workers
            }
            results = harness.interleaved(contenders, options.rounds)
            harness.compare(f"{work}, first epoch", results, "first")
            harness.compare(f"{work}, later epochs", results, "later")


if __name__ == "__main__":
    harness.run(main, measure)
