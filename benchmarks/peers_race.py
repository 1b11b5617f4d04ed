"""Who runs which work, the check that all do the same, the search for their settings, and the rounds."""

import argparse
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import harness
import loaders
import numpy as np
import peers_loaders
import steady
import torch
from steady import CORES, Window

CHECK_FILES = 300  # two batches and a short one
WORKERS = (CORES, CORES + (CORES + 1) // 2, 2 * CORES)


@dataclass(frozen=True)
class Peer:
    name: str
    make: Callable[..., Any]
    module: str  # imported before any clock starts
    candidates: tuple[int, ...] = WORKERS
    write: Callable[[Path, str, Path], None] | None = None
    threads: bool = False  # its workers share each batch

    @property
    def library(self) -> str:
        return self.module.split(".")[0]


PILLOW = Peer("torchvision + Pillow", loaders.stock, "torchvision")
V2 = Peer("torchvision v2, decode_jpeg", loaders.stock_v2, "torchvision")
DALI = Peer("DALI on the CPU", peers_loaders.dali, "nvidia.dali.plugin.pytorch", threads=True)
# numba allows no more threads than cores.
FFCV = Peer("FFCV (lossy)", peers_loaders.ffcv, "ffcv.transforms", (CORES,), peers_loaders.write_ffcv, threads=True)
SPDL = Peer("SPDL", peers_loaders.spdl, "spdl.io")
PEERS = {  # the first of each is the reference
    "training": [
        PILLOW,
        V2,
        Peer("webdataset", peers_loaders.webdataset, "webdataset", write=peers_loaders.write_webdataset),
        Peer("litdata", peers_loaders.litdata, "litdata", write=peers_loaders.write_litdata),
        DALI,
        FFCV,
        SPDL,
    ],
    "evaluation": [PILLOW, V2, DALI, FFCV, SPDL],
    "deit": [Peer("timm in a DataLoader", loaders.stock_mixed, "timm.data")],
    "fashion": [
        replace(PILLOW, candidates=(0, *WORKERS[:2])),
        replace(FFCV, name="FFCV", candidates=(1, CORES)),
    ],
}


def summary(make: steady.Make, shape: tuple[int, ...]) -> dict[str, Any]:
    """Of one epoch: how often each class came, the statistics of each channel, and the brightness of each class."""
    labels, moments = [], []
    for images, targets in make():
        steady.check_batch((images, targets), shape)
        labels.append(targets.float() if targets.ndim == 2 else torch.nn.functional.one_hot(targets.long(), 1000))
        moments.append(torch.stack([images.mean((2, 3)), images.std((2, 3))], dim=1))
    classes, samples = torch.cat(labels).float(), torch.cat(moments)
    brightness = samples[:, 0].mean(1)
    return {
        "classes": classes.sum(0).numpy(),
        "channels": samples.mean(0).numpy(),
        "brightness": (classes.T @ (brightness - brightness.mean())).numpy(),
    }


def disagreement(own: dict[str, Any], reference: dict[str, Any], is_mixed: bool) -> str | None:
    if not np.allclose(own["classes"], reference["classes"], atol=0.01):
        return f"its {own['classes'].sum():.0f} labels are not the {reference['classes'].sum():.0f} of an epoch"
    # Mixup draws once a batch, and an even blend lowers the deviation by 0.3.
    if not np.allclose(own["channels"], reference["channels"], atol=0.35 if is_mixed else 0.15):
        return f"its means and deviations are {own['channels'].tolist()}, not {reference['channels'].tolist()}"
    # After DeiT's augmentation, two runs of timm itself correlate at only 0.15.
    if not is_mixed and not np.corrcoef(own["brightness"], reference["brightness"])[0, 1] > 0.3:
        return "its images do not go with their labels"
    return None


class Race:
    """One kind of work."""

    def __init__(self, work: str, options: argparse.Namespace) -> None:
        self.work, self.options = work, options
        own_environment = ("torchvision", "timm")
        self.peers = [peer for peer in PEERS[work] if options.peers or peer.library in own_environment]
        image = (1, 28, 28) if work == "fashion" else (3, 224, 224)
        self.window = Window((loaders.BATCH_SIZE, *image), options.seconds, warm_up=options.seconds / 3)
        self.root = self.files(options.files)

    def files(self, count: int) -> Path:
        options = self.options
        if self.work == "fashion":
            root = steady.prepared(options.folder / "fashion", partial(loaders.unpack_fashion, options.fashion))
        else:
            copy = partial(harness.copy_photos, options.photos, count=count)
            root = steady.prepared(options.folder / f"{harness.label(options.photos)}-{count}", copy)
        for peer in self.peers:
            if peer.write:
                steady.prepared(peers_loaders.converted(root, peer.library), partial(peer.write, root, self.work))
        return root

    def check(self) -> None:
        """Stop unless one epoch of every loader agrees with the reference's."""
        root = self.files(CHECK_FILES)
        makers = {peer.name: partial(peer.make, root, self.work, CORES, False) for peer in self.peers}
        makers["Feedline"] = partial(loaders.ours, root, self.work)
        reference = None
        for name, make in makers.items():
            own = steady.forked(partial(summary, make, self.window.shape))
            reference = reference or own
            if fault := disagreement(own, reference, is_mixed=self.work == "deit"):
                raise SystemExit(f"{name} does other {self.work} work than {self.peers[0].name}: {fault}.")
        steady.note(f"{self.work}: an epoch agrees between {', '.join(makers)}")

    def measure(self, peer: Peer, window: Window, workers: int) -> harness.Result:
        def job() -> harness.Result:
            importlib.import_module(peer.module)
            make = partial(peer.make, self.root, self.work, workers, True)
            return steady.steady(make, window, 1 if peer.threads else workers)

        return steady.forked(job)

    def search(self, known: dict[str, int]) -> dict[str, int]:
        """Each peer's best number of workers, unless it is known."""
        short = replace(self.window, seconds=self.window.seconds / 2, warm_up=self.window.warm_up / 2)
        found = {}
        for peer in self.peers:
            if peer.name in known or len(set(peer.candidates)) == 1:
                found[peer.name] = known.get(peer.name, peer.candidates[0])
            else:
                trial = partial(self.measure, peer, short)
                found[peer.name] = steady.best_workers(f"{self.work}, {peer.name}", trial, peer.candidates)
        return found

    def feedline(self) -> dict[str, Callable[[], harness.Result]]:
        make = partial(loaders.ours, self.root, self.work)
        if self.work == "fashion":
            return {"Feedline": partial(steady.forked, partial(steady.steady, make, self.window))}
        contenders = steady.feedline_contenders(make, self.window)
        if self.work == "evaluation":
            cached = partial(loaders.ours_cached, self.root, self.work)
            contenders["Feedline, Cached"] = partial(steady.forked, partial(steady.steady, cached, self.window))
        return contenders

    def run(self, workers: dict[str, int]) -> dict[str, list[harness.Result]]:
        if self.work == "deit":
            importlib.import_module("timm.data")  # both sides use its transform
        peers = {peer.name: partial(self.measure, peer, self.window, workers[peer.name]) for peer in self.peers}
        return harness.interleaved(self.feedline() | peers, self.options.rounds)
