"""Writes the files that both copies read."""

import gzip
import io
import json
import struct
import tarfile

import numpy as np
from PIL import Image

CLASSES = ("ant", "bee", "cat")
PHOTOS = 29

CONFIG = """\
train:
  dataset:
    _target_: feedline.ImageFolder
    root: photos
    transform:
      _target_: torchvision.transforms.Compose
      transforms:
        - {_target_: torchvision.transforms.RandomResizedCrop, size: "24", interpolation: bicubic}
        - {_target_: torchvision.transforms.RandomHorizontalFlip, p: 3e-1}
        - {_target_: torchvision.transforms.ToTensor}
  batch_transform: {_target_: feedline.Mixup, num_classes: 3}
  global_batch_size: ${sizes.batch}
  shuffle: yes
  seed: 010
  dtype: bfloat16
sizes: {batch: 8}
train_input: {data_dir: ., batch_size: 8, to_float16: false}
runconfig: {seed: 4}
"""


def write_all(root):
    random = np.random.default_rng(0)
    _write_folders(root, random)
    _write_label_files(root)
    _write_shards(root / "shards", random)
    _write_mnist(root, random)
    _write(root / "config.yaml", CONFIG.encode())
    _write(root / "utf16.yaml", CONFIG.replace("\n", "\r\n").encode("utf-16"))
    fake = {"_target_": "feedline.Fake", "length": 20, "shape": [3], "seed": 1, "dtype": "float16"}
    _write(root / "config.json", json.dumps({"dataset": fake, "batch_size": 8, "shuffle": True}).encode())
    toml = 'batch_size = 8\n[dataset]\n_target_ = "feedline.Fake"\n_args_ = [20, [3]]\nseed = 2\n'
    _write(root / "config.toml", toml.encode())


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _image(random, format="JPEG", mode="RGB", **options):
    """Noise over smooth colours, so that every crop differs and a JPEG is large enough to get seek points."""
    width, height = random.integers(150, 240, 2).tolist()
    smooth = Image.fromarray(random.integers(0, 200, (5, 5, 3), np.uint8)).resize((width, height))
    pixels = np.asarray(smooth) + random.integers(0, 56, (height, width, 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), format, quality=92, **options)
    return file.getvalue()


def _write_folders(root, random):
    for number in range(PHOTOS):
        name = f"{CLASSES[number * number % 7 % 3]}/{number}.jpg"
        exif = Image.Exif()
        exif[0x0112] = 1 + number % 8  # This is the orientation.
        photo = _image(random, subsampling=number % 3, exif=exif)
        _write(root / "photos" / name, photo)
        _write(root / "damaged" / name, photo[:300] if number % 9 == 4 else photo)
        _write(root / "imagenet" / ("train" if number < 22 else "val") / name, photo)
    kinds = [("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "P", "1")]
    kinds += [("JPEG", "L", {}), ("JPEG", "CMYK", {}), ("JPEG", "RGB", {"progressive": True})]
    kinds += [("BMP", "RGB", {}), ("WEBP", "RGB", {})]
    for number, (format, mode, options) in enumerate(kinds):
        name = f"{('2', '10')[number % 2]}/nested/é{number}.{format.lower()}"
        _write(root / "formats" / name, _image(random, format, mode, **options))
    _write(root / "formats" / "2" / "Thumbs.db", b"not an image")


def _write_label_files(root):
    photos = sorted(root.glob("photos/*/*.jpg"), reverse=True)
    numbered = [f"{path.parent.name}/{path.name} {number % 4}" for number, path in enumerate(photos)]
    named = [f'{("Möwe", "sea lion")[number % 2]};"{path.stem}"' for number, path in enumerate(photos)]
    _write(root / "labels" / "plain.txt", "\n".join(["# A comment.", *numbered]).encode())
    _write(root / "labels" / "bom.csv", "\r\n".join(["Label;File", *named]).encode("utf-8-sig"))
    table = "\r".join(["class;image", *named]).replace(";", "\t")
    for encoding in "utf-16", "utf-32":
        _write(root / "labels" / f"{encoding}.tsv", table.encode(encoding))


def _write_shards(folder, random):
    folder.mkdir(parents=True)
    # The last shard holds more samples than a page of the index does.
    shards = [(tarfile.GNU_FORMAT, range(9)), (tarfile.PAX_FORMAT, range(9, 14)), (tarfile.USTAR_FORMAT, range(14, 83))]
    for shard, (format, numbers) in enumerate(shards):
        with tarfile.open(folder / f"{shard}.tar", "w", format=format) as archive:
            for number in numbers:
                np.save(array := io.BytesIO(), random.random(4))
                members = {
                    "png" if number == 11 else "jpg": _image(random, "PNG" if number == 11 else "JPEG"),
                    "cls": str(number % 5).encode(),
                    "json": json.dumps({"number": number}).encode(),
                    "txt.gz": gzip.compress(f"Größe {number}".encode()),
                    "npy": array.getvalue(),
                    "bin": random.bytes(6),
                }
                for extension, content in members.items():
                    member = tarfile.TarInfo(f"part/{number:04}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def _write_mnist(root, random):
    for name, ending, pack in ("MNIST", "", bytes), ("FashionMNIST", ".gz", gzip.compress):
        for split, count in ("train", 37), ("t10k", 13):
            images = struct.pack(">4I", 0x803, count, 28, 28) + random.bytes(count * 28 * 28)
            labels = struct.pack(">2I", 0x801, count) + random.integers(0, 10, count, np.uint8).tobytes()
            _write(root / name / "raw" / f"{split}-images-idx3-ubyte{ending}", pack(images))
            _write(root / name / "raw" / f"{split}-labels-idx1-ubyte{ending}", pack(labels))
