"""The peak memory of each epoch of the training transform, beside that of torchvision in a DataLoader."""

import argparse
import os
import tempfile
from pathlib import Path

import harness
import loaders


def measure(root: str, stock: bool, epochs: int) -> harness.Result:
    cores = len(os.sched_getaffinity(0))
    loader = loaders.stock(Path(root), "training", cores, False) if stock else loaders.ours(Path(root), "training")
    return {"peaks": [round(max(harness.megabytes() for _batch in loader)) for _ in range(epochs)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs")
    photos = parser.parse_args().photos
    with tempfile.TemporaryDirectory() as scratch:
        root = str(harness.copy_photos(photos, Path(scratch)))
        for name, stock, epochs in ("Feedline", False, 20), ("torchvision", True, 3):
            print(f"{name}, peak MB by epoch: {harness.apart(root=root, stock=stock, epochs=epochs)['peaks']}")


if __name__ == "__main__":
    harness.run(main, measure)
