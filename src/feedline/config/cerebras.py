"""Reads the `params.yaml` of the Cerebras Model Zoo's MNIST model, in its flat and its `trainer:` layout."""

import os
from typing import Any, Literal

import torch
from torchvision import transforms

from feedline.config.arguments import coerce
from feedline.config.document import Document, Keys, Location
from feedline.config.targets import BuildOptions, prepare
from feedline.errors import warn, whole_number
from feedline.sources.arrays.fake import Fake
from feedline.sources.arrays.mnist import MNIST

_UNDER_TRAINER = {
    "train_input": [("fit", "train_dataloader")],
    "eval_input": [("fit", "val_dataloader"), ("validate", "val_dataloader"), ("validate_all", "val_dataloaders")],
}
_EVALUATION = {"eval_input", "val_dataloader", "val_dataloaders"}
_SECTIONS = {"train_input", "train_dataloader", *_EVALUATION}
_HALF_TYPES = Literal["float16", "bfloat16", "cbfloat16"]


def section_keys(document: Document, section: Any) -> Keys | None:
    """Return the keys under which the `trainer:` layout keeps what the flat layout calls `section`, if it does."""
    if not isinstance(section, str) or document.has(section):
        return None
    for inner in _UNDER_TRAINER.get(section, []):
        keys = ("trainer", *inner)
        if document.has(*keys, 1):
            raise document.location.at(*keys).error(
                f"it lists several; choose one, as in section='{'.'.join(keys)}.0'."
            )
        if document.has(*keys):
            return (*keys, 0) if document.has(*keys, 0) else keys
    return None


def is_input(config: dict[Any, Any], keys: Keys) -> bool:
    """Tell whether a section is a Cerebras input section, and not the config of a `Loader` under such a name."""
    is_named_so = "data_processor" in config or bool(_SECTIONS.intersection(keys[-2:]))
    return is_named_so and not config.keys() & {"_target_", "dataset"}


def loader_arguments(document: Document, config: dict[Any, Any], location: Location) -> dict[str, Any]:
    """Return the arguments of a `Loader`. The seed and the precision stand outside the input section."""

    def setting(kind: Any, *keys: str) -> Any:
        return coerce(document.read(keys), kind | None, document.location.at(*keys)) if document.has(*keys) else None

    call = prepare(mnist_input, config, location, BuildOptions())
    if location.keys[:1] == ("trainer",):
        precision = "trainer", "init", "precision"
        half, seed = setting(_HALF_TYPES, *precision, "fp16_type"), setting(int, "trainer", "init", "seed")
        # Here the section's own to_float16 is deprecated, and has no effect.
        is_mixed = setting(dict, *precision) is not None and setting(bool, *precision, "enabled") is not False
        call.named["to_float16"] = is_mixed
    else:
        half, seed = setting(_HALF_TYPES, "model", "fp16_type"), setting(int, "runconfig", "seed")
        half = half or ("bfloat16" if setting(bool, "model", "use_bfloat16") else None)
    call.named.setdefault("use_bfloat16", half in ("bfloat16", "cbfloat16"))
    is_evaluation = bool(_EVALUATION.intersection(location.keys[-2:]))
    call.named["split"] = call.named.get("split") or ("val" if is_evaluation else "train")
    if is_evaluation:
        call.named["shuffle"] = False
    arguments: dict[str, Any] = call.run()
    return arguments | {"seed": seed or 0}


def mnist_input(
    *,
    batch_size: int,
    data_processor: Literal["MNISTDataProcessor"] = "MNISTDataProcessor",
    data_dir: str | os.PathLike[str] = "./",
    split: Literal["train", "val"] | None = None,
    shuffle: bool = True,
    drop_last_batch: bool = True,
    to_float16: bool | None = True,
    use_bfloat16: bool = False,
    num_workers: int = 0,
    use_fake_data: bool = False,
    fake_data_seed: int | None = None,
) -> dict[str, Any]:
    """The parameters are the keys of an input section, and the result is the arguments of a `Loader`."""
    whole_number("batch_size", batch_size, 1)
    dtype = torch.float32
    if to_float16 and torch.cuda.is_available():
        dtype = torch.bfloat16 if use_bfloat16 else torch.float16
    elif to_float16:
        warn("The config asks for half precision, but there is no GPU, so the images are float32.")
    dataset: Any
    if use_fake_data:
        dataset = Fake(60_000 if split == "train" else 10_000, (1, 28, 28), num_classes=10, seed=fake_data_seed)
    else:
        normalize = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
        dataset = MNIST(data_dir, split == "train", normalize, download=True)
    return {
        "dataset": dataset,
        "global_batch_size": batch_size,
        "shuffle": shuffle,
        "drop_last": drop_last_batch,
        "dtype": dtype,
        "num_workers": num_workers,
    }
