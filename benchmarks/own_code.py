"""What Feedline adds to the stock DataLoader's time per sample, on datasets that are all the user's own code."""

import statistics
from functools import partial
from typing import Any

import harness
import torch

import feedline


class Cheap(torch.utils.data.Dataset[Any]):
    """A row of a table."""

    def __init__(self) -> None:
        self.table = torch.rand(50_000, 32)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Any:
        return self.table[index], index


class Bulky(torch.utils.data.Dataset[Any]):
    """No work, and an image's worth of bytes to carry."""

    def __init__(self) -> None:
        self.image = torch.rand(3, 224, 224)

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> Any:
        return self.image, index


class Costly(Bulky):
    """Some milliseconds of augmentation."""

    def __len__(self) -> int:
        return 2048

    def __getitem__(self, index: int) -> Any:
        return (self.image + torch.randn_like(self.image)).sin().exp(), index


DATASETS = {"cheap": Cheap, "bulky": Bulky, "costly": Costly}


def measure(name: str, stock: bool, workers: int) -> harness.Result:
    dataset = DATASETS[name]()
    kind = torch.utils.data.DataLoader if stock else feedline.Loader
    seconds = harness.timed_epochs(kind(dataset, 128, shuffle=True, num_workers=workers), 3)[1:]
    return {"microseconds": 1e6 * statistics.mean(seconds) / len(dataset)}


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    options = parser.parse_args()
    for name in DATASETS:
        for workers in options.workers:
            run = partial(harness.apart, name=name, workers=workers)
            results = harness.interleaved(
                {"feedline": partial(run, stock=False), "stock": partial(run, stock=True)}, options.rounds
            )
            ours, stock = (harness.spread(harness.rates(each, "microseconds"), ".1f") for each in results.values())
            print(f"{name}, {workers} workers, µs a sample: feedline {ours}, DataLoader {stock}", flush=True)


if __name__ == "__main__":
    harness.run(main, measure)
