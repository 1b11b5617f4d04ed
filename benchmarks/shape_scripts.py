"""The data code of real training scripts, in each of the shapes that such code has. `shapes.py` times them.

To profile one: `shape = SHAPES["own"]; dataset = shape.dataset(files_for(shape, photos))`.
"""

import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
import numpy as np
import steady
import torch
import torchvision
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from torch.utils.data import Dataset
from torchvision import transforms as T
from torchvision.transforms import functional as F

BICUBIC = T.InterpolationMode.BICUBIC


def normalised() -> list[Any]:
    return [T.ToTensor(), T.Normalize(harness.MEAN, harness.STD)]


def training_transform() -> T.Compose:
    return T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *normalised()])


def image_folder(root: Path, transform: Any = None) -> torchvision.datasets.ImageFolder:
    return torchvision.datasets.ImageFolder(root / "images", transform or training_transform())


class Photos(Dataset[Any]):
    """This is the dataset that most projects write for themselves."""

    def __init__(self, root: Path) -> None:
        self.paths = sorted(root.glob("images/*/*.jpg"))
        self.classes = {name: label for label, name in enumerate(sorted({path.parent.name for path in self.paths}))}
        self.transform = training_transform()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        path = self.paths[index]
        return self.transform(Image.open(path).convert("RGB")), self.classes[path.parent.name]


class FolderWithIndex(torchvision.datasets.ImageFolder):
    def __getitem__(self, index: int) -> Any:
        image, label = super().__getitem__(index)
        return image, label, index


class Preset:
    """torchvision's reference scripts keep their transform in an object like this one."""

    def __init__(self) -> None:
        geometry = [T.RandomResizedCrop(224, antialias=True), T.RandomHorizontalFlip(0.5)]
        conversion = [T.PILToTensor(), T.ConvertImageDtype(torch.float), T.Normalize(harness.MEAN, harness.STD)]
        self.transforms = T.Compose(geometry + conversion)

    def __call__(self, image: Image.Image) -> Any:
        return self.transforms(image)


def collate_as_dict(samples: list[Any]) -> dict[str, torch.Tensor]:
    images, labels = zip(*samples, strict=True)
    return {"pixel_values": torch.stack(images), "labels": torch.tensor(labels)}


def collate_as_tuples(samples: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*samples, strict=True))


def hugging_face(root: Path) -> Any:
    import datasets

    transform = training_transform()

    def preprocess(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return {"pixel_values": [transform(image.convert("RGB")) for image in rows["image"]], "labels": rows["label"]}

    return datasets.load_from_disk(root / "arrow").with_transform(preprocess)


class Blur:
    def __init__(self, chance: float) -> None:
        self.chance = chance

    def __call__(self, image: Image.Image) -> Image.Image:
        if random.random() > self.chance:
            return image
        return image.filter(ImageFilter.GaussianBlur(radius=random.uniform(0.1, 2.0)))


class Solarise:
    def __init__(self, chance: float) -> None:
        self.chance = chance

    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.solarize(image) if random.random() < self.chance else image


class Views:
    """DINO's recipe has two large views of an image, and any number of small ones."""

    def __init__(self, small_views: int) -> None:
        def view(size: int, scale: tuple[float, float], *effects: Any) -> T.Compose:
            geometry = [T.RandomResizedCrop(size, scale, interpolation=BICUBIC), T.RandomHorizontalFlip()]
            colour = [T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8), T.RandomGrayscale(p=0.2)]
            return T.Compose([*geometry, *colour, *effects, *normalised()])

        self.views = [view(224, (0.4, 1.0), Blur(1.0)), view(224, (0.4, 1.0), Blur(0.1), Solarise(0.2))]
        self.views += [view(96, (0.05, 0.4), Blur(0.5))] * small_views

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [view(image) for view in self.views]


def centre_square(image: Image.Image, side: int) -> Image.Image:
    """Diffusion scripts halve with a box filter, resize with a bicubic one, and crop through NumPy."""
    while min(image.size) >= 2 * side:
        image = image.resize((image.width // 2, image.height // 2), resample=Image.Resampling.BOX)
    scale = side / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), resample=Image.Resampling.BICUBIC)
    top, left = (image.height - side) // 2, (image.width - side) // 2
    return Image.fromarray(np.array(image)[top : top + side, left : left + side])


def diffusion_transform() -> T.Compose:
    first = T.Lambda(lambda image: centre_square(image, 256))
    return T.Compose([first, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5] * 3, [0.5] * 3, inplace=True)])


class Detection(Photos):
    """The image and its boxes are flipped, cropped and resized together, at DETR's sizes."""

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.paths[index]).convert("RGB")
        boxes = torch.tensor([[0.1, 0.2, 0.6, 0.7], [0.4, 0.3, 0.9, 0.95]]) * torch.tensor(image.size * 2)
        if random.random() < 0.5:
            image = F.hflip(image)
            boxes = boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + torch.tensor([image.width, 0] * 2)
        if random.random() < 0.5:
            image, boxes = self.resize(image, boxes, random.choice([400, 500, 600]))
            size = [random.randint(min(384, side), min(600, side)) for side in (image.height, image.width)]
            top, left, height, width = T.RandomCrop.get_params(image, size)
            image = F.crop(image, top, left, height, width)
            boxes = (boxes - torch.tensor([left, top] * 2)).clamp(min=0).minimum(torch.tensor([width, height] * 2))
        image, boxes = self.resize(image, boxes, random.randrange(480, 801, 32))
        target = {"boxes": boxes, "labels": torch.tensor([1, 2]), "image_id": index}
        return F.normalize(F.to_tensor(image), harness.MEAN, harness.STD), target

    @staticmethod
    def resize(image: Image.Image, boxes: torch.Tensor, side: int) -> tuple[Image.Image, torch.Tensor]:
        resized = F.resize(image, side, max_size=1333)
        return resized, boxes * torch.tensor([resized.width / image.width, resized.height / image.height] * 2)


class Segmentation(Photos):
    """The image and its PNG mask are resized, flipped and cropped together, at torchvision's reference sizes."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.masks = [root / "masks" / f"{path.stem}.png" for path in self.paths]

    def __getitem__(self, index: int) -> Any:
        image, mask = Image.open(self.paths[index]).convert("RGB"), Image.open(self.masks[index])
        side = random.randint(260, 1040)
        image, mask = F.resize(image, side), F.resize(mask, side, interpolation=T.InterpolationMode.NEAREST)
        if random.random() < 0.5:
            image, mask = F.hflip(image), F.hflip(mask)
        if side < 480:
            padding = [0, 0, max(480 - image.width, 0), max(480 - image.height, 0)]
            image, mask = F.pad(image, padding, fill=0), F.pad(mask, padding, fill=255)
        window = T.RandomCrop.get_params(image, (480, 480))
        pixels = F.convert_image_dtype(F.pil_to_tensor(F.crop(image, *window)), torch.float)
        classes = torch.as_tensor(np.array(F.crop(mask, *window)), dtype=torch.int64)
        return F.normalize(pixels, harness.MEAN, harness.STD), classes


class Rows(Dataset[Any]):
    def __init__(self, root: Path) -> None:
        self.table = torch.from_numpy(np.load(root / "array.npy"))

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Any:
        return self.table[index], index


class Spectrograms(Rows):
    def __getitem__(self, index: int) -> Any:
        spectrogram = self.table[index].repeat(1, 8)
        return spectrogram + 0.1 * torch.randn_like(spectrogram), index


# Each of these writes the files for `count` samples under `root`.


def write_images(photos: Path, root: Path, count: int) -> None:
    harness.copy_photos(photos, root / "images", count)


def write_images_and_masks(photos: Path, root: Path, count: int) -> None:
    write_images(photos, root, count)
    (root / "masks").mkdir()
    for number, path in enumerate(sorted(root.glob("images/*/*.jpg"))):
        with Image.open(path) as image:
            mask = Image.new("P", image.size)
        mask.putpalette(list(range(256)) * 3)
        ImageDraw.Draw(mask).ellipse([side * share for share in (0.2, 0.8) for side in mask.size], 1 + number % 20, 255)
        mask.save(root / "masks" / f"{path.stem}.png")


def write_arrow(photos: Path, root: Path, count: int) -> None:
    """The JPEGs' bytes are stored in the table, as in a data set from the Hub."""
    import datasets

    write_images(photos, root, count)
    paths, labels = zip(*image_folder(root).samples, strict=True)
    columns = {"image": [{"bytes": Path(path).read_bytes(), "path": None} for path in paths], "label": labels}
    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict(columns, features).save_to_disk(root / "arrow")
    shutil.rmtree(root / "images")


def write_rows(_: Path, root: Path, count: int) -> None:
    np.save(root / "array.npy", np.random.default_rng(0).random((count, 32), np.float32))


def write_spectrograms(_: Path, root: Path, count: int) -> None:
    np.save(root / "array.npy", np.random.default_rng(0).random((count, 80, 128), np.float32))


@dataclass(frozen=True)
class Shape:
    """`target` is the speed-up to reach. With two cores, an epoch takes torch's loader about a second."""

    title: str
    target: float
    dataset: Callable[[Path], Any]
    batch_size: int = 48
    batches: int = 12
    collate_fn: Callable[[list[Any]], Any] | None = None
    write: Callable[[Path, Path, int], None] = write_images
    library: str | None = None  # This library has a part in making the dataset or the loader.

    @property
    def has_images(self) -> bool:
        return self.write not in (write_rows, write_spectrograms)


SHAPES = {
    "folder": Shape("Plain ImageFolder", 4, image_folder),
    "own": Shape("Own dataset", 4, Photos),
    "subclass": Shape("ImageFolder subclass", 4, lambda root: FolderWithIndex(root / "images", training_transform())),
    "preset": Shape("Preset object", 4, lambda root: image_folder(root, Preset())),
    "collate": Shape("Own collate_fn", 3.5, image_folder, collate_fn=collate_as_dict),
    "hugging-face": Shape("Hugging Face dataset", 3, hugging_face, write=write_arrow, library="datasets"),
    "two-views": Shape("Two views", 2.5, lambda root: image_folder(root, Views(0)), 12),
    "ten-views": Shape("Ten views (DINO)", 2.5, lambda root: image_folder(root, Views(8)), 6),
    "lambda": Shape("Lambda first (DiT)", 2.5, lambda root: image_folder(root, diffusion_transform()), 32),
    "detection": Shape("Detection", 2, Detection, 8, collate_fn=collate_as_tuples),
    "segmentation": Shape("Segmentation", 2, Segmentation, 12, write=write_images_and_masks),
    "accelerate": Shape("Rebuilt by accelerate", 2, Photos, library="accelerate"),
    "fabric": Shape("Rebuilt by Lightning Fabric", 2, Photos, library="lightning"),
    "install": Shape("Built by timm, after install()", 2, Photos, 32, library="timm"),
    "rows": Shape("No images: rows of a table", 1, Rows, 256, 120, write=write_rows),
    "spectrograms": Shape("No images: spectrograms", 1, Spectrograms, 32, 48, write=write_spectrograms),
}


def files_for(shape: Shape, photos: Path, batches: int | None = None, folder: Path = harness.WORK_FOLDER) -> Path:
    """Return the folder with the files of one epoch. It is written at the first call, and kept."""
    count = shape.batch_size * (batches or shape.batches)
    root = folder / harness.label(photos) / f"{shape.write.__name__.removeprefix('write_')}-{count}"
    return steady.prepared(root, lambda unfinished: shape.write(photos, unfinished, count))
