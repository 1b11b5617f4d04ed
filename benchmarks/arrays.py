"""Feedline against torchvision's FashionMNIST in a DataLoader: shuffled, with ToTensor and Normalize."""

import gzip
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
import torch
import torchvision
from torchvision import transforms as T

import feedline

BATCH_SIZE = 128


def measure(root: str, stock_workers: int | None, epochs: int) -> harness.Result:
    transform = T.Compose([T.ToTensor(), T.Normalize([0.2860], [0.3530])])
    if stock_workers is None:
        loader = feedline.Loader(feedline.FashionMNIST(root, transform=transform), BATCH_SIZE, shuffle=True)
    else:
        dataset = torchvision.datasets.FashionMNIST(root, transform=transform)
        loader = torch.utils.data.DataLoader(
            dataset, BATCH_SIZE, shuffle=True, num_workers=stock_workers, persistent_workers=stock_workers > 0
        )
    _, *later = harness.timed_epochs(loader, epochs)  # the first one starts the workers
    return {"rate": len(loader.dataset) * len(later) / sum(later)}


def unpack(data: Path, root: Path) -> None:
    """Lay the files out as torchvision wants them."""
    packed = list(data.glob("*-ubyte.gz"))
    if len(packed) != 4:
        sys.exit(f"{data} lacks Fashion-MNIST's four .gz files; install Debian's dataset-fashion-mnist.")
    raw = root / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for path in packed:
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("data", type=Path, nargs="?", default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--stock-workers", type=int, nargs="+", default=[0, 2, 3], help="the best one counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        unpack(options.data, Path(root))
        on_data = partial(harness.apart, root=root)
        contenders = {"feedline": partial(on_data, stock_workers=None, epochs=61)} | {
            f"torchvision with {workers} workers": partial(on_data, stock_workers=workers, epochs=2)
            for workers in options.stock_workers
        }
        harness.compare("Fashion-MNIST", harness.interleaved(contenders, options.rounds), "rate")


if __name__ == "__main__":
    harness.run(main, measure)
