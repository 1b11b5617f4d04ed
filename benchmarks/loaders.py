"""The loaders that need only the project's own environment.

Each takes (root, work, workers, endless). An endless peer never meets the end of an epoch: with so few files, starting
its next one would cost it far more than on a real data set. Feedline always runs real epochs.
"""

import gzip
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import torch
import torchvision
from torchvision import transforms as T
from torchvision.transforms import v2

import feedline

BATCH_SIZE = 128
LAPS = 100  # over the files, in an endless epoch
FASHION_MEAN, FASHION_STD = 0.2860, 0.3530
DEIT = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
MIXING = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0}


def geometry(work: str, module: Any) -> list[Any]:
    if work == "evaluation":
        return [module.Resize(256), module.CenterCrop(224)]
    if work == "cifar":
        return [module.RandomCrop(32, padding=4), module.RandomHorizontalFlip()]
    return [module.RandomResizedCrop(224), module.RandomHorizontalFlip()]


def pillow_transform(work: str) -> Any:
    if work == "deit":
        import timm.data

        return timm.data.create_transform(224, is_training=True, **DEIT)
    if work == "fashion":
        return T.Compose([T.ToTensor(), T.Normalize([FASHION_MEAN], [FASHION_STD], inplace=True)])
    return T.Compose([*geometry(work, T), T.ToTensor(), T.Normalize(harness.MEAN, harness.STD, inplace=True)])


def tensor_transform(work: str) -> Any:
    """As torchvision advises for speed: resize uint8 tensors, and convert last."""
    convert = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(harness.MEAN, harness.STD, inplace=True)]
    return v2.Compose([*geometry(work, v2), *convert])


def decode_jpeg(data: torch.Tensor) -> torch.Tensor:
    return torchvision.io.decode_jpeg(data, torchvision.io.ImageReadMode.RGB)


def dataset(module: Any, root: Path, work: str) -> Any:
    kind = module.FashionMNIST if work == "fashion" else module.ImageFolder
    return kind(root, transform=pillow_transform(work))


def ours(root: Path, work: str, batch_size: int = BATCH_SIZE) -> feedline.Loader:
    mixup = feedline.Mixup(**MIXING) if work == "deit" else None
    return feedline.Loader(dataset(feedline, root, work), batch_size, work != "evaluation", batch_transform=mixup)


def ours_cached(root: Path, work: str) -> feedline.Loader:
    """With its cache already filled."""
    loader = feedline.Loader(feedline.Cached(dataset(feedline, root, work)), BATCH_SIZE)
    harness.timed_epochs(loader, 1)
    return loader


def data_loader(data: Any, work: str, workers: int, endless: bool, batch_size: int = BATCH_SIZE) -> Any:
    length = len(data) * (LAPS if endless else 1)
    if work == "evaluation":
        sampler = [index % len(data) for index in range(length)]
    else:
        sampler = torch.utils.data.RandomSampler(data, num_samples=length)
    return torch.utils.data.DataLoader(
        data, batch_size, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )


def stock(root: Path, work: str, workers: int, endless: bool, batch_size: int = BATCH_SIZE) -> Any:
    return data_loader(dataset(torchvision.datasets, root, work), work, workers, endless, batch_size)


def stock_v2(root: Path, work: str, workers: int, endless: bool) -> Any:
    data = torchvision.datasets.ImageFolder(
        root, tensor_transform(work), loader=lambda path: decode_jpeg(torchvision.io.read_file(path))
    )
    return data_loader(data, work, workers, endless)


def stock_mixed(root: Path, work: str, workers: int, endless: bool) -> Iterator[Any]:
    """timm's Mixup where its training script has it without a GPU: in the loop."""
    import timm.data

    mixup = timm.data.Mixup(**MIXING)
    return (mixup(*batch) for batch in stock(root, work, workers, endless))


def unpack_fashion(data: Path, root: Path) -> None:
    """Lay the files out as torchvision wants them."""
    packed = list(data.glob("*-ubyte.gz"))
    if len(packed) != 4:
        sys.exit(f"{data} lacks Fashion-MNIST's four .gz files; install Debian's dataset-fashion-mnist.")
    raw = root / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for path in packed:
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
