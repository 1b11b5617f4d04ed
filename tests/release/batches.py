"""Loaders over every kind of source. Each group yields its cases by name, and paths start from the data folder."""

import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import redis
import torch
import torchvision
from torch.utils import data
from torchvision import transforms as T
from torchvision.transforms import v2

import feedline

from .recording import describe, steps, trace

NORMAL = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHARDS = "shards/{0..2}.tar"


def training(*more):
    return T.Compose([T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(*NORMAL), *more])


def evaluation():
    return T.Compose([T.Resize(28), T.CenterCrop(24), T.ToTensor()])


def photos(transform=None, **options):
    return feedline.ImageFolder("photos", transform or training(), **options)


def numbers(count=53, start=0):
    return feedline.Arrays(np.arange(start, start + count), np.arange(count) ** 2 % 3)


def loader(source, batch_size=8, **options):
    return feedline.Loader(source, batch_size, **{"shuffle": True, "seed": 7, "num_workers": 2} | options)


def run(source, batch_size=8, **options):
    return trace(loader(source, batch_size, **options))


def add_noise(tensor):
    return tensor + torch.rand(()) + np.random.rand() + random.random()


def collate_with_noise(samples):
    images, labels = zip(*samples, strict=True)
    return {"images": add_noise(torch.stack(images)), "labels": list(labels)}


def folders(servers):
    source = photos()
    yield "attributes", describe([source.classes, source.class_to_idx, list(source.targets), list(source.samples)])
    yield "samples", describe([feedline.ImageFolder("photos")[3], photos(evaluation())[-1]])
    yield "threads", run(source)
    yield "no workers", run(source, num_workers=0, shuffle=False)
    yield "other formats", run(feedline.ImageFolder("formats", training()), 4)
    yield "exif", run(photos(exif=True))
    yield "classes", run(photos(classes={"cat": 0, "dog": 1, "ant": 2, "bee": 5}))
    for path in sorted(Path("labels").iterdir()):
        labelled = photos(labels=path)
        yield path.name, [describe(labelled.classes), run(labelled)]
    yield "label mapping", run(photos(labels={f"{number}.jpg": number % 2 for number in range(20)}))
    yield "target_transform", run(photos(target_transform=float))
    yield "torchvision", run(torchvision.datasets.ImageFolder("photos", training()))
    damaged = feedline.ImageFolder("damaged", training())
    yield "replace", run(damaged, on_error="replace")
    yield "replace and mask", run(damaged, on_error="replace", pad="mask")
    for dtype in "float16", "bfloat16", torch.float64:
        yield f"{dtype}", run(source, dtype=dtype)
    yield "channels_last", run(source, channels_last=True, device="cpu")


def transforms(servers):
    from timm.data import create_transform

    bicubic = T.InterpolationMode.BICUBIC
    to_float = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*NORMAL)
    colours = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)]), T.RandomGrayscale(0.3)
    flips = T.RandomChoice([T.RandomVerticalFlip(), T.RandomHorizontalFlip()])
    recipes = {
        "evaluation": evaluation(),
        "padding": T.Compose([T.Resize(24, bicubic), T.RandomCrop(24, 4, padding_mode="reflect"), T.PILToTensor()]),
        "colours": T.Compose([T.Resize((24, 20)), *colours, flips, T.ToTensor()]),
        "erasing": training(T.RandomErasing(0.7, value="random")),
        "v2 on a tensor": v2.Compose([v2.ToImage(), v2.RandomResizedCrop(24, antialias=True), *to_float[1:]]),
        "weights": torchvision.models.ResNet50_Weights.IMAGENET1K_V2.transforms(crop_size=24, resize_size=28),
        "timm evaluation": create_transform(24, crop_pct=0.9, interpolation="bicubic"),
        "timm border": create_transform(24, crop_mode="border"),
        "timm jitter": create_transform(24, True, interpolation="random", train_crop_mode="rkrc", vflip=0.5),
        "own tail": training(add_noise),
        "own head": T.Compose([T.GaussianBlur(3), training()]),
    }
    for policy in "RandAugment", "TrivialAugmentWide", "AutoAugment":
        recipes[policy] = T.Compose([T.RandomResizedCrop(24), getattr(T, policy)(), T.ToTensor()])
        augment = getattr(v2, policy)(interpolation=bicubic)
        recipes[f"v2 {policy}"] = v2.Compose([v2.RandomResizedCrop(24), augment, *to_float, v2.RandomErasing()])
    for policy, erasing in ("rand-m9-mstd0.5-inc1", "pixel"), ("original", "rand"), ("3a", "const"):
        recipes[f"timm {policy}"] = create_transform(24, True, auto_augment=policy, re_prob=0.5, re_mode=erasing)
    for name, recipe in recipes.items():
        yield name, run(photos(recipe))


def mixup(servers):
    for mode in "batch", "pair", "elem":
        yield mode, run(photos(), batch_transform=feedline.Mixup(0.8, 1.0, mode=mode, num_classes=3))
    mix = feedline.Mixup(cutmix_minmax=(0.2, 0.8), prob=0.8, num_classes=3)
    yield "converted", run(photos(), batch_transform=mix, dtype="bfloat16", channels_last=True)
    yield "after own code", run(photos(training(add_noise)), batch_transform=mix)
    yield "masked", run(photos(), batch_transform=mix, pad="mask", topology=feedline.Topology(1, 2))
    yield "torchvision", run(photos(), batch_transform=v2.CutMix(num_classes=3))
    switched = loader(photos(), batch_transform=mix)
    before = steps(switched)
    mix.mixup_enabled = False
    yield "switched off", [before, trace(switched)]


def arrays(servers):
    generator = np.random.default_rng(1)
    pixels, labels = generator.integers(0, 256, (21, 32, 32, 3), np.uint8), generator.integers(0, 5, 21)
    floats = generator.random((21, 3, 4, 4), np.float32)
    yield "images", run(feedline.Arrays(pixels, labels, transform=training()))
    yield "floats", run(feedline.Arrays(torch.from_numpy(floats), transform=T.Normalize(*NORMAL)), dtype="float16")
    yield "strides", run(feedline.Arrays(floats.astype(">f8")[::-1, :, ::2], labels.tolist()))
    yield "strings", run(feedline.Arrays(labels, labels.astype(str)))
    yield "own transform", run(feedline.Arrays(torch.from_numpy(floats), labels, transform=add_noise))
    yield "memmap", run(feedline.Arrays(np.memmap("shards/1.tar", np.uint8, "r", shape=(20, 512))))
    yield "TensorDataset", run(data.TensorDataset(torch.from_numpy(floats), torch.from_numpy(labels)))
    yield "zeros", run(feedline.Fake(20, (2, 3)))
    for dtype in torch.float32, torch.bfloat16, torch.int8, torch.bool, torch.complex64:
        yield f"Fake {dtype}", run(feedline.Fake(20, (2, 3), dtype=dtype, num_classes=5, seed=3))
    digits = T.Compose([T.RandomCrop(28, 2), T.ToTensor(), T.Normalize(0.13, 0.31)])
    yield "MNIST", run(feedline.MNIST(".", transform=digits))
    yield "FashionMNIST", run(feedline.FashionMNIST(".", train=False, transform=digits))
    yield "torchvision's MNIST", run(torchvision.datasets.MNIST(".", transform=digits))


def tars(servers):
    local = feedline.Tars(SHARDS, training())
    yield "targets", describe(np.asarray(local.targets))
    yield "local", run(local, 16)
    yield "blocks", run(local, 16, shuffle="blocks", lanes=4)
    fields = {"image": "jpg;png", "meta": "json", "text": "txt.gz", "array": "npy", "raw": "bin", "key": "__key__"}
    yield "dict", run(feedline.Tars("shards", training(), fields=fields), 16)
    yield "one field", run(feedline.Tars(["shards/1.tar", "shards/0.tar"], fields="npy"))
    yield "sample", describe(feedline.Tars("shards/*.tar", fields=fields)[11])
    remote = feedline.Tars(f"{servers.web}/{SHARDS}", training())
    yield "http", run(remote, 16)
    yield "http blocks", run(remote, shuffle="blocks", lanes=4, topology=feedline.Topology(1, 2))
    yield "http in a Mix", run(feedline.Mix([remote, photos()], length=40), shuffle="blocks")
    yield "http own tail", run(feedline.Tars(f"{servers.web}/shards/0.tar", training(add_noise), cache_bytes=10**8))


def combinations(servers):
    yield "Cached", run(feedline.Cached(photos()))
    yield "Cached in part", run(feedline.Cached(photos(evaluation()), max_bytes=20_000))
    yield "Cached own tail", run(feedline.Cached(photos(training(add_noise))))
    pair = [numbers(), numbers(17, 100)]
    yield "Mix", run(feedline.Mix(pair))
    yield "Mix in order", run(feedline.Mix(pair, [1, 3], length=300), 64, shuffle=False)
    yield "Mix by temperature", run(feedline.Mix(pair, temperature=2.0))
    yield "Weighted", run(feedline.Weighted(numbers(), np.arange(53.0), length=40))
    yield "balanced", run(feedline.Weighted(photos(), "balanced"))
    nested = [feedline.Weighted(photos(), "balanced"), feedline.Tars("shards/0.tar", evaluation())]
    yield "nested", run(feedline.Mix(nested, [2, 1]))
    yield "Subset", run(data.Subset(photos(), range(28, 3, -2)))
    yield "Subset of a Mix", run(data.Subset(feedline.Mix(pair), range(30)))
    formats = feedline.ImageFolder("formats", evaluation())
    yield "ConcatDataset", run(data.ConcatDataset([photos(), formats]))
    yield "ConcatDataset with own code", run(data.ConcatDataset([photos(), photos(training(add_noise))]))
    yield "stock DataLoader", describe(list(data.DataLoader(feedline.Mix(pair), 16)))


@dataclasses.dataclass
class Record:
    values: torch.Tensor
    nothing: None = None


class Noisy(data.Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return {"record": Record(add_noise(torch.full((2,), index))), "name": f"sample {index}", "pair": (index, 0.5)}


class Batched(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Failing(Noisy):
    def __getitem__(self, index):
        if index % 8 == 3:
            raise KeyError(index)
        return super().__getitem__(index)


def own_code(servers):
    yield "workers", run(Noisy())
    yield "persistent workers", run(Noisy(), persistent_workers=True)
    yield "no workers", run(Noisy(), num_workers=0)
    yield "__getitems__", run(Batched())
    yield "replace", run(Failing(), on_error="replace")
    yield "list", run(list(range(20)), num_workers=0)
    yield "collate_fn", run(photos(), collate_fn=collate_with_noise)
    yield "batch_transform", run(photos(), batch_transform=lambda images, labels: (add_noise(images), labels))


def orders(servers):
    source = numbers()
    for seed in 0, 1, 2**40:
        yield f"seed {seed}", run(source, seed=seed)
    yield "long", run(numbers(5000), 1024)
    for repeats in 3, 1.5:
        yield f"repeats {repeats}", run(photos(), repeats=repeats)
    yield "generator", trace(feedline.Loader(source, 8, True, generator=torch.Generator().manual_seed(5)))
    seeded = {"generator": torch.Generator().manual_seed(5)}
    samplers = {
        "sequential": data.SequentialSampler(source),
        "random": data.RandomSampler(source, **seeded),
        "with replacement": data.RandomSampler(source, True, 30, **seeded),
        "weighted": data.WeightedRandomSampler(range(53), 30, **seeded),
        "weighted without replacement": data.WeightedRandomSampler(range(53), 30, False, **seeded),
        "distributed": data.DistributedSampler(source, 3, 1, seed=2),
        "distributed drop_last": data.DistributedSampler(source, 3, 2, drop_last=True),
    }
    for name, sampler in samplers.items():
        yield f"sampler {name}", trace(feedline.Loader(source, 8, sampler=sampler))
    followed = feedline.Loader(source, 8, sampler=samplers["distributed"])
    followed.sampler.set_epoch(4)
    yield "sampler.set_epoch", trace(followed)
    moved = loader(source)
    moved.set_epoch(3)
    yield "views", describe([list(moved.sampler), list(moved.batch_sampler)])
    yield "break", [steps(moved, 2), steps(moved)]
    moved.skip(9)
    yield "skip", trace(moved)


def ranks(servers):
    tails = {"exact": {}, "drop": {"drop_last": True}, "repeat": {"pad": "repeat"}, "mask": {"pad": "mask"}}
    for name, tail in tails.items():
        for rank, world_size in (0, 1), (0, 3), (2, 3), (5, 6):
            options = {"global_batch_size": 12, "topology": feedline.Topology(rank, world_size), **tail}
            yield f"{name} on rank {rank} of {world_size}", run(numbers(50), None, **options)
    for rank in 0, 5, 10, 15, 23:
        topology = feedline.Topology(rank, 24, tensor_parallel=2, pipeline_parallel=3, context_parallel=2)
        yield f"stages on rank {rank}", run(photos(), 4, topology=topology, split_stages=True)


def write_stream(url, name, **options):
    generator = np.random.default_rng(2)
    with feedline.StreamWriter(url, name, metadata={"num_classes": 4}, **options) as writer:
        for count in 5, 17, 1, 20:
            samples = generator.random((count, 3, 4, 4), np.float32)
            writer.put(samples=samples, targets=torch.from_numpy(generator.integers(0, 4, count)))
        writer.finish()


def streams(servers):
    write_stream(servers.redis, "heat")
    write_stream(servers.redis, "bounded", max_samples=24, when_full="drop")

    def read(stream, **options):
        """A state holds the stream's origin, which is the one thing that is drawn anew for each stream."""
        seen = json.dumps(run(stream, **options))
        with redis.Redis.from_url(servers.redis) as client:
            for key in client.scan_iter("feedline:*}"):
                seen = seen.replace(client.hget(key, "origin").decode(), "ORIGIN")
        return json.loads(seen)

    cases = {
        "all": {},
        "once": {"mode": "once"},
        "window": {"mode": "snapshot", "window": 20},
        "dict": {"fields": dict},
        "transform": {"fields": ("samples", "samples"), "transform": T.Normalize(*NORMAL)},
        "own transform": {"transform": add_noise},
    }
    for name, options in cases.items():
        yield name, read(feedline.RedisStream(servers.redis, "heat", **options))
    yield "bounded", read(feedline.RedisStream(servers.redis, "bounded"))
    named = feedline.RedisStream(servers.redis, "heat", reader="job")
    yield "rank", read(named, topology=feedline.Topology(1, 2), pad="mask")
    yield "snapshot", describe([named.metadata, named.num_classes, len(named), named[7]])
    del cases["once"]  # A list has no end, so the second epoch would wait for more.
    for name, options in cases.items():
        yield f"SmartRedis {name}", read(feedline.SmartRedisList("list", address=servers.redisai, **options))


def configs(servers):
    for name in "config.yaml", "utf16.yaml":
        yield name, trace(feedline.from_config(name, "train"))
    for name in "config.json", "config.toml":
        yield name, trace(feedline.from_config(name))
    yield "Cerebras", trace(feedline.from_config("config.yaml", "train_input"))
    mapping = {"_target_": "torch.utils.data.DataLoader", "dataset": numbers(5), "shuffle": "true"}
    yield "mapping", trace(feedline.from_config(mapping))


def data_modules(servers):
    options = {"mixup": feedline.Mixup(num_classes=3), "num_aug_repeats": 2, "cache_val_dataset": True}
    imagenet = feedline.lightning.ImageNetDataModule("imagenet", 24, batch_size=8, img_dtype="float16", **options)
    yield "train", [trace(imagenet.train_dataloader()), imagenet.state_dict(), imagenet.num_classes]
    yield "val", trace(imagenet.val_dataloader())
    plain = feedline.lightning.DataModule(numbers(), test=numbers(11), batch_size=8, batch_size_eval=4, pad="mask")
    yield "any source", [trace(plain.train_dataloader()), trace(plain.test_dataloader()), plain.state_dict()]
