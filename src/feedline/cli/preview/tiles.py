"""Takes a loader's first batches apart, into pictures and their captions."""

import itertools
import sys
from typing import Any, NamedTuple

import torch
from PIL import Image

from feedline.cli import opening, output, parts
from feedline.cli.preview import pixels
from feedline.errors import SampleError, WorkerError
from feedline.loading.loader import Loader

_SMALLEST_SHARE = 0.005  # of a soft target, that is worth naming


class Tile(NamedTuple):
    picture: Image.Image
    caption: list[str]  # a line for each class


def open_for_preview(path: str, section: str | None, labels: str | None, count: int) -> Loader[Any]:
    options: dict[str, Any] = {"batch_size": count, "shuffle": True, "on_error": "replace", "max_errors": sys.maxsize}
    return opening.open_loader(path, section, labels, opening.usual_transform(), **options)


def first_tiles(loader: Loader[Any], count: int) -> list[Tile]:
    setup = loader._setup()
    count = min(count, setup.plan.sample_count())
    holders = list(parts.holders_of(loader.dataset))
    names = {id(each): parts.class_names(each) for each in holders}
    have_same_names = all(each == names[id(holders[0])] for each in names.values())
    tiles: list[Tile] = []
    try:
        with output.progress("Drawing", count) as advance:
            replaced = 0
            for step, batch in zip(setup.plan.steps(loader.epoch, 0), loader, strict=False):
                if setup.plan.tail == "mask":
                    batch, _ = batch
                images, targets = pixels.images_in(batch), parts.label_field(batch)
                owners = [parts.locate(setup.work.reader, index)[0].dataset for index in step.indices.tolist()]
                # A stand-in or a mixed target may be of another source than its row's.
                has_stand_ins, replaced = loader.stats()["replaced"] > replaced, loader.stats()["replaced"]
                rows = min(step.real if setup.plan.tail == "mask" else len(images), count - len(tiles))
                for row, owner in zip(range(rows), itertools.cycle(owners), strict=False):
                    target = targets[row] if hasattr(targets, "__len__") and len(targets) == len(images) else None
                    is_sure = have_same_names or not (has_stand_ins or loader.batch_transform or setup.work.collate_fn)
                    caption = _caption(target, parts.class_names(owner) if is_sure else {})
                    tiles.append(Tile(pixels.for_the_eye(images[row], parts.steps_of(owner, loader)), caption))
                advance(rows)
                if len(tiles) == count:
                    break
    except (SampleError, WorkerError) as error:
        output.fail(error, output.BAD_DATA)
    return tiles


def _caption(target: Any, names: dict[int, str]) -> list[str]:
    def title(label: int) -> str:
        return parts.class_title(label, names.get(label))

    if isinstance(target, torch.Tensor) and target.numel() == 1:
        target = target.item()
    if isinstance(target, int | float | str):
        return [title(target) if isinstance(target, int) else f"{target:.4g}" if isinstance(target, float) else target]
    if not isinstance(target, torch.Tensor) or target.ndim != 1 or not len(target):
        return []
    values = target.double()
    if set(values.tolist()) <= {0, 1}:
        return [title(label) for label in values.nonzero().flatten().tolist()]
    if values.min() < 0 or abs(values.sum() - 1) > 0.02:
        return [" ".join(f"{value:.3g}" for value in values[:8].tolist())]
    if len(values) > 2:  # with two classes, smoothing cannot be told from mixing
        values = values - values.min()
    shares, labels = (each.tolist() for each in (values / values.sum().clamp(min=1e-12)).topk(2))
    return [f"{share:.0%} {title(n)}" for share, n in zip(shares, labels, strict=True) if share >= _SMALLEST_SHARE]
