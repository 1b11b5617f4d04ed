"""A data module for ImageNet, and for any data laid out as it is."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torchvision import transforms as T

from feedline.errors import ConfigError, check_callable, whole_number
from feedline.lightning.module import DataModule
from feedline.lightning.resuming import is_fitting
from feedline.sources.cached import Cached
from feedline.sources.folder import ImageFolder
from feedline.sources.folder.file_names import composed
from feedline.sources.folder.scan import class_folders
from feedline.util.threads import cached_property

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DTYPES = ("float32", "float16", "bfloat16")
_OWN_NAMES = {"dtype": "img_dtype", "batch_transform": "mixup", "repeats": "num_aug_repeats"}


class ImageNetDataModule(DataModule):
    """The class folders under `data_dir/train` and `data_dir/val`. Testing and prediction read `val`.

    Args:
        data_dir: The folder that holds `train` and `val`.
        image_size: The side of the images that the default transforms make.
        train_transforms: In place of `train_transform()`.
        val_transforms: In place of `val_transform()`.
        test_transforms: In place of validation's transform.
        img_dtype: float32, float16 or bfloat16.
        cache_val_dataset: Keep the resized validation images in memory, as uint8.
        mixup: Called on each training batch, with its images and labels.
        num_aug_repeats: Copies of each training sample, augmented differently; 0 and 1 mean no repeats.
        num_workers: Threads or processes for each rank; None for its fair share of the cores.
        batch_size: Samples in each rank's batch; 32 unless `global_batch_size` is given.
        batch_size_eval: Samples in each rank's evaluation batch, if not as many as in training.
        shuffle: Whether training is shuffled.
        pin_memory: Whether batches are in pinned memory, if there is a GPU.
        drop_last: Whether training drops its last, partial batch.
        global_batch_size: Samples in all ranks' batches together.
        seed: Sets the order and the augmentation.
        loader_options: Other arguments of `Loader`.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str],
        image_size: int = 224,
        train_transforms: Any = None,
        val_transforms: Any = None,
        test_transforms: Any = None,
        img_dtype: str | torch.dtype = "float32",
        cache_val_dataset: bool = False,
        mixup: Any = None,
        num_aug_repeats: int = 0,
        num_workers: int | None = 0,
        batch_size: int | None = None,
        batch_size_eval: int | None = None,
        shuffle: bool = True,
        pin_memory: bool = True,
        drop_last: bool = False,
        *,
        global_batch_size: int | None = None,
        seed: int = 0,
        **loader_options: Any,
    ) -> None:
        if not isinstance(data_dir, str | os.PathLike):
            raise ConfigError(f"data_dir={data_dir!r} is not a path; pass the folder that holds train and val.")
        if str(img_dtype).removeprefix("torch.") not in _DTYPES:
            raise ConfigError(f"img_dtype={img_dtype!r} is not a type for images; use {', '.join(_DTYPES)}.")
        for name, own_name in _OWN_NAMES.items():
            if name in loader_options:
                raise ConfigError(f"{name}= has another name in ImageNetDataModule; pass {own_name}=.")
        self.data_dir = os.path.expanduser(data_dir)
        self.image_size = whole_number("image_size", image_size, 1)
        self.train_transforms = train_transforms
        self.val_transforms = val_transforms
        self.test_transforms = test_transforms
        self.mixup = mixup
        for name in ("train_transforms", "val_transforms", "test_transforms", "mixup"):
            check_callable(name, getattr(self, name))
        self.img_dtype = img_dtype
        self.cache_val_dataset = cache_val_dataset
        self.num_aug_repeats = whole_number("num_aug_repeats", num_aug_repeats, 0)
        self.dims = (3, self.image_size, self.image_size)
        super().__init__(
            None,
            None,
            None,
            None,
            batch_size=32 if batch_size is None and global_batch_size is None else batch_size,
            global_batch_size=global_batch_size,
            batch_size_eval=batch_size_eval,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=seed,
            num_workers=num_workers,
            pin_memory=pin_memory,
            **loader_options,
        )

    def train_transform(self) -> Callable[[Any], Any]:
        steps = [T.RandomResizedCrop(self.image_size), T.RandomHorizontalFlip()]
        return _normalised(steps)

    def val_transform(self) -> Callable[[Any], Any]:
        return _normalised([T.Resize(self.image_size + 32), T.CenterCrop(self.image_size)])

    @cached_property
    def num_classes(self) -> int:
        return max(self._class_map().values()) + 1

    @cached_property
    def dataset_train(self) -> Any:
        transform = self.train_transform() if self.train_transforms is None else self.train_transforms
        return ImageFolder(self._split("train"), transform)

    @cached_property
    def dataset_val(self) -> Any:
        dataset = self._evaluation_folder(self.val_transforms)
        return Cached(dataset) if self.cache_val_dataset else dataset

    @cached_property
    def dataset_test(self) -> Any:
        return self._evaluation_folder(self.val_transforms if self.test_transforms is None else self.test_transforms)

    @cached_property
    def dataset_predict(self) -> Any:
        return self.dataset_test

    def setup(self, stage: str | None = None) -> None:
        """Each split is listed when it is first used. Doing so now reports a missing one before any training."""
        splits = {"fit": ["train", "val"], "validate": ["val"], "test": ["test"], "predict": ["predict"]}
        if self.trainer is not None and is_fitting(self.trainer) and self.trainer.limit_val_batches == 0:
            splits["fit"].remove("val")
        if stage is not None and stage not in splits:
            raise ConfigError(f"stage={stage!r} is not a stage; use {', '.join(splits)} or None.")
        for split in splits[stage or "fit"]:
            self._source(split)

    def _options(self) -> dict[str, Any]:
        return {
            **super()._options(),
            "dtype": self.img_dtype,
            "batch_transform": self.mixup,
            "repeats": self.num_aug_repeats or 1,
        }

    def _split(self, name: str) -> str:
        path = os.path.join(self.data_dir, name)
        if not os.path.isdir(path):
            raise ConfigError(
                f"data_dir={self.data_dir!r} has no {name!r} folder; lay the images out as {path}/<class>/<image>."
            )
        return path

    def _class_map(self) -> dict[str, int]:
        """Training's labels, without listing its images; validation's own where there is no training data."""
        if (known := getattr(vars(self).get("dataset_train"), "class_to_idx", None)) is not None:
            return dict(known)
        train, val = (os.path.isdir(os.path.join(self.data_dir, split)) for split in ("train", "val"))
        root = self._split("val" if val and not train else "train")
        folders, _ = class_folders(root)
        if not folders:
            raise ConfigError(f"{root!r} has no class folders; lay the images out as {root}/<class>/<image>.")
        return {name: label for label, name in enumerate(folders)}

    def _evaluation_folder(self, transform: Any) -> ImageFolder:
        root, classes = self._split("val"), self._class_map()
        known = set(map(composed, classes))
        if unknown := [name for name in class_folders(root)[0] if composed(name) not in known]:
            raise ConfigError(
                f"{root!r} has classes that training lacks: {', '.join(unknown[:5])}; give both the same folder names."
            )
        return ImageFolder(root, self.val_transform() if transform is None else transform, classes=classes)


def _normalised(steps: list[Any]) -> Callable[[Any], Any]:
    transform: Callable[[Any], Any] = T.Compose([*steps, T.ToTensor(), T.Normalize(_MEAN, _STD)])
    return transform
