"""`feedline preview` takes a loader's first batches apart into pictures and their captions."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.cli import datasets, opening, output, preview_sheet, preview_tokens
from feedline.cli.parquet import unstacked
from feedline.cli.preview_sheet import Tile
from feedline.cli.tokens import TokenOptions
from feedline.errors import ConfigError, SampleError, WorkerError
from feedline.loading.hooks import setup_of
from feedline.loading.loader import Loader
from feedline.sources.adapters import reader_for
from feedline.sources.combining import locate
from feedline.sources.folder.dataset import ImageFileReader
from feedline.storage.objects import shown

_CHANNELS = (1, 3, 4)
_LONGEST_SIDE = 448
_SMALLEST_SHARE = 0.005  # A class with a smaller share of a soft target is not named.


def run_preview(
    path: str,
    section: str | None,
    labels: opening.LabelFile | None,
    tokens: TokenOptions,
    tokenizer: str | None,
    count: int,
    destination: str,
) -> dict[str, Any]:
    """Save the sheet, and return the report that `--json` prints."""
    preview_sheet.check_destination(destination)
    decode = preview_tokens.decoder(tokenizer)
    with opening.open_as_for_training(path, section, labels, tokens, batch_size=count, shuffle=True) as loader:
        preview_sheet.check_outside(destination, _image_folders(loader.dataset))
        try:
            tiles, are_tokens = _first_tiles(loader, count, decode)
        except (SampleError, WorkerError) as error:
            output.fail(error, output.BAD_DATA)
        recipe, replaced = datasets.recipe_of(loader), loader.stats()["replaced"]
    title = [shown(path) + (f", {section}" if section else ""), recipe]
    preview_sheet.save(preview_sheet.draw(tiles, title), destination)
    return {
        "version": 1,
        "output": destination,
        "samples": len(tiles),
        "transform": recipe,
        "captions": [tile.caption for tile in tiles],
        "replaced": replaced,
        "are_tokens": are_tokens,
    }


def show_preview(report: dict[str, Any]) -> None:
    if report["are_tokens"]:
        for number, caption in enumerate(report["captions"]):
            output.titled(f"Row {number}", caption)
    output.say(f"Drew {output.counted(report['samples'], 'sample')} in {report['output']} ({report['transform']}).")
    if replaced := report["replaced"]:
        output.say(f"{output.counted(replaced, 'bad sample')} gave way to others; `feedline check` lists them all.")


def _image_folders(dataset: Any) -> Iterator[str]:
    """Yield the folders in which a new picture could become a sample. A class folder may be a link to elsewhere."""
    for holder in datasets.innermost_of(dataset):
        root = getattr(holder, "root", None)
        is_folder = hasattr(holder, "samples") or isinstance(reader_for(holder), ImageFileReader)
        if is_folder and isinstance(root, str | os.PathLike) and os.path.isdir(root):
            yield os.fspath(root)
            for name in map(str, getattr(holder, "classes", ())):
                if name != ".." and not set(name) & {os.sep, "\0"}:  # A label file may call a class anything.
                    yield os.path.join(root, name)


def _first_tiles(loader: Loader[Any], count: int, decode: preview_tokens.Decode) -> tuple[list[Tile], bool]:
    """Return the tiles, and whether they show tokens."""
    setup = setup_of(loader)
    plan, work = setup.plan, setup.work
    count = min(count, plan.sample_count())
    if work.collate_fn is unstacked:
        return [preview_tokens.tile_of_columns(row, decode) for row in next(iter(loader))[:count]], True
    names = [datasets.class_names(each) for each in datasets.innermost_of(loader.dataset)]
    have_same_names = all(each == names[0] for each in names)
    tiles: list[Tile] = []
    replaced, token_rows = 0, []
    with output.progress("Drawing", count) as advance:
        for step, batch in zip(plan.steps(loader.epoch, 0), loader, strict=False):
            if plan.tail == "mask":
                batch, _ = batch
            if token_rows := preview_tokens.rows_in(batch)[: step.real if plan.tail == "mask" else None]:
                tiles += [preview_tokens.tile_of(row, decode) for row in token_rows[: count - len(tiles)]]
                if len(tiles) == count:
                    break
                continue
            images, targets = _images_in(batch), datasets.label_field(batch)
            owners = [locate(work.reader, index)[0].dataset for index in step.indices.tolist()]
            # A stand-in or a mixed target may come from another source than its row does, with other class names.
            has_stand_ins, replaced = loader.stats()["replaced"] > replaced, loader.stats()["replaced"]
            is_sure = have_same_names or not (has_stand_ins or loader.batch_transform or work.collate_fn)
            rows = min(step.real if plan.tail == "mask" else len(images), count - len(tiles))
            for row, owner in zip(range(rows), itertools.cycle(owners), strict=False):
                target = targets[row] if hasattr(targets, "__len__") and len(targets) == len(images) else None
                caption = _caption(target, datasets.class_names(owner) if is_sure else {})
                tiles.append(Tile(to_picture(images[row], datasets.steps_of(owner, loader)), caption))
            advance(rows)
            if len(tiles) == count:
                break
    return tiles, bool(token_rows)


def _caption(target: Any, names: dict[int, str]) -> list[str]:
    def title(label: int) -> str:
        return datasets.class_title(label, names.get(label))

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
    if len(values) > 2:  # This removes label smoothing, which with two classes cannot be told from mixing.
        values = values - values.min()
    shares, labels = (each.tolist() for each in (values / values.sum().clamp(min=1e-12)).topk(2))
    return [f"{share:.0%} {title(n)}" for share, n in zip(shares, labels, strict=True) if share >= _SMALLEST_SHARE]


def _images_in(batch: Any) -> list[torch.Tensor]:
    """Return the images of the first field that holds any, each as (C, H, W)."""
    for field in datasets.fields_of(batch):
        if isinstance(field, torch.Tensor | np.ndarray | list | tuple) and getattr(field, "ndim", 1) > 0 and len(field):
            images = [image for each in field if (image := _planes(each)) is not None]
            if len(images) == len(field):
                return images
    found = ", ".join(
        str(tuple(getattr(each, "shape", ())) or type(each).__name__) for each in datasets.fields_of(batch)
    )
    raise ConfigError(
        f"A batch holds {found:.200}, and only images can be drawn: (N, H, W), or (N, C, H, W) or (N, H, W, C) with 1, "
        "3 or 4 channels. Rows of tokens are shown too. `feedline check` reads data of any kind."
    )


def to_picture(image: torch.Tensor, steps: list[Any]) -> Image.Image:
    """Undo each normalisation among `steps`. Values of an unknown scale are stretched from black to white."""
    values, is_known = image.detach().float().nan_to_num(0, 0, 0), False
    top = 255.0 if image.dtype == torch.uint8 else 1.0
    for step in reversed(steps if image.is_floating_point() else []):
        if (normalisation := _normalisation(step, len(values))) is not None:
            mean, std = normalisation
            values, is_known, top = values * std + mean, True, 255.0 if mean.max() > 1 else 1.0
    low, high = values.min().item(), values.max().item()
    if not is_known and (low < 0 or high > top):
        values, top = values - low, max(high - low, 1e-12)
    planes = (values[:3] * (255 / top)).round().clamp(0, 255).byte().expand(3, -1, -1)
    picture = Image.fromarray(planes.permute(1, 2, 0).contiguous().numpy())
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return picture


def _planes(value: Any) -> torch.Tensor | None:
    if isinstance(value, Image.Image):
        value = np.asarray(value.convert("RGB"))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value)
    if not isinstance(value, torch.Tensor) or value.ndim not in (2, 3) or not value.numel() or value.is_complex():
        return None
    if value.ndim == 2:
        return value[None]
    if value.shape[0] in _CHANNELS:
        return value
    return value.permute(2, 0, 1) if value.shape[2] in _CHANNELS else None


def _normalisation(step: Any, channels: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    if "Noise" in type(step).__name__:  # Its mean and std describe the noise.
        return None
    try:
        mean, std = (torch.as_tensor(each).float().reshape(-1, 1, 1) for each in (step.mean, step.std))
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None
    return (mean, std) if {len(mean), len(std)} <= {1, channels} else None
