"""What users store with one version and open with another.

Each group has a `write`, which stores things in its folder and yields what reading them must give, and a `read`, which
the other copy runs on the same folder and which yields what it got.
"""

import json
import os
import pickle
import shutil
from types import SimpleNamespace
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils import data

import feedline

from .batches import SHARDS, Noisy, evaluation, loader, numbers, photos, run, training, write_stream
from .recording import command, describe, digest, steps, trace


class States:
    def loaders(self, servers):
        yield "folder", lambda: loader(photos(), batch_transform=feedline.Mixup(num_classes=3))
        yield "label file", lambda: loader(photos(labels="labels/bom.csv"), repeats=2)
        yield "arrays", lambda: loader(numbers(), topology=feedline.Topology(1, 2), pad="mask")
        yield "MNIST", lambda: loader(feedline.MNIST(".", transform=evaluation()))
        yield "blocks", lambda: loader(feedline.Tars(SHARDS, training()), 32, shuffle="blocks", lanes=4)
        yield "Mix", lambda: loader(feedline.Mix([numbers(), feedline.Weighted(numbers(9, 100), "balanced")], [1, 2]))
        yield "Subset", lambda: loader(data.Subset(feedline.Fake(50, (2,), seed=1), range(0, 50, 2)))
        yield "own code", lambda: loader(Noisy(), num_workers=0)

    def write(self, folder, servers):
        for name, make in self.loaders(servers):
            with make() as unbroken:
                passes = [steps(unbroken) for _ in range(3)]
            states = {"in mid-epoch": passes[1][1]["state"], "at an epoch's end": passes[0][-1]["state"]}
            (folder / f"{name}.json").write_text(json.dumps(states))
            yield f"{name} in mid-epoch", [passes[1][2:], passes[2]]
            yield f"{name} at an epoch's end", passes[1:]

    def read(self, folder, servers):
        for name, make in self.loaders(servers):
            for moment, state in json.loads((folder / f"{name}.json").read_text()).items():
                resumed = make()
                resumed.load_state_dict(state)
                yield f"{name} {moment}", trace(resumed)["epochs"]


class Streams:
    """The stream, a job's record of its epochs, and states that name them."""

    def sources(self, servers):
        for mode in "all", "once":
            yield mode, feedline.RedisStream(servers.redis, "kept", mode=mode)
        yield "SmartRedis", feedline.SmartRedisList("list", address=servers.redisai)

    def write(self, folder, servers):
        write_stream(servers.redis, "kept", writers=2)
        for name, source in self.sources(servers):
            with loader(source) as unbroken:
                epoch = steps(unbroken)
            (folder / f"{name}.json").write_text(json.dumps(epoch[1]["state"]))
            yield f"state of {name}", epoch[2:]
        yield "recorded job", run(feedline.RedisStream(servers.redis, "kept", reader="job"))
        yield "second writer", {"samples": 86, "num_classes": 4, "finished": True}

    def read(self, folder, servers):
        write_stream(servers.redis, "kept", writers=2)  # The stream grows, and the stored epochs must not.
        for name, source in self.sources(servers):
            with loader(source) as resumed:
                resumed.load_state_dict(json.loads((folder / f"{name}.json").read_text()))
                yield f"state of {name}", steps(resumed)
        yield "recorded job", run(feedline.RedisStream(servers.redis, "kept", reader="job"))
        whole = feedline.RedisStream(servers.redis, "kept")
        seen = trace(loader(whole), epochs=1)
        yield (
            "second writer",
            {"samples": seen["samples"], "num_classes": whole.num_classes, "finished": seen["finished"]},
        )


def files_in(folder):
    """Yields each file's content, and its inode, which changes if it is written anew. Locks hold nothing to keep."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock" and path.name != "ledger"]
    yield "files", {str(path.relative_to(folder)): digest(split_by_version(path)[0]) for path in paths}
    yield "inodes", {str(path.relative_to(folder)): path.stat().st_ino for path in paths}


def split_by_version(path):
    """Returns what the release would have written of a file, and what version 2 of the tar index appends to that."""
    content = path.read_bytes()
    first, magic, rest = content.partition(b"FLSETS02") if content.startswith(b"FLTARS01") else (content, b"", b"")
    return first, magic + rest


def use_cache(folder):
    return mock.patch.dict(os.environ, FEEDLINE_CACHE=str(folder))


def epoch_and_hit_rate(source):
    with loader(source, 16) as reading:
        return [steps(reading), reading.stats()["index_hit_rate"]]


class PublishedIndex:
    def write(self, folder, servers):
        command("index", SHARDS, "--publish", folder / "index")
        shutil.copytree("shards", folder / "copy" / "shards")
        yield from self.open(folder, "writer")
        yield from files_in(folder / "index")

    def read(self, folder, servers):
        yield from self.open(folder, "reader")
        command("index", SHARDS, "--publish", folder / "index")
        yield from files_in(folder / "index")

    def open(self, folder, role):
        for name, pattern in ("originals", SHARDS), ("copies", f"{folder}/copy/shards/{{1..2}}.tar"):
            with use_cache(folder / role / name):  # It is empty, so seek points can come only from the index.
                seen = epoch_and_hit_rate(feedline.Tars(pattern, training(), index=folder / "index"))
            assert seen[1] == 1, f"the index gave seek points for only {seen[1]} of the JPEGs"
            yield name, seen


class Cache:
    """The reader must find all that it needs, so it keeps what every file holds and adds none."""

    def write(self, folder, servers):
        with use_cache(folder):
            for _, source in self.sources(folder, servers):
                trace(loader(source))
        yield from self.read(folder, servers)

    def read(self, folder, servers):
        with use_cache(folder):
            for name, source in self.sources(folder, servers):
                seen = epoch_and_hit_rate(source)
                assert seen[1] == 1, f"the cache had seek points for only {seen[1]} of the JPEGs in {name}"
                yield name, seen
            kinds = json.loads(command("cache", "--json"))["kinds"]
        kinds["shards"]["bytes"] -= sum(len(split_by_version(path)[1]) for path in folder.glob("tars-v1/*.*"))
        for kind in "seek", "listings", "shards", "remote":
            assert kinds[kind]["bytes"], f"the cache holds nothing of the kind {kind!r}"
            yield f"bytes of {kind}", kinds[kind]["bytes"]
        yield from files_in(folder)

    def sources(self, folder, servers):
        yield "folder", photos()
        yield "local shards", feedline.Tars(SHARDS, training())
        yield "remote shards", feedline.Tars(f"{servers.web}/cached/{SHARDS}", training(), cache_bytes=10**8)


def used_mixup():
    mixup = feedline.Mixup(0.8, cutmix_minmax=(0.2, 0.8), prob=0.9, mode="elem", label_smoothing=0.2, num_classes=3)
    mixup(torch.zeros(2, 3, 4, 4), torch.tensor([0, 1]))
    run(photos(), batch_transform=mixup)
    mixup.switch_prob = 0.3
    return mixup


def mesh_topology():
    """A mesh whose tensor axis is the slowest has a rank order of its own. A real one would need a process group."""
    mesh = SimpleNamespace(mesh=torch.arange(12).view(2, 3, 2), mesh_dim_names=("tp", "dp", "pp"), get_rank=lambda: 9)
    return feedline.Topology.from_mesh(mesh)


def behaviour(value):
    if type(value) is feedline.Mixup:
        torch.manual_seed(0)
        direct = value(torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 2, 1]))
        settings = [value.mixup_alpha, value.cutmix_minmax, value.mix_prob, value.mode, value.mixup_enabled]
        return [describe([direct, settings]), run(photos(), batch_transform=value)]
    assert type(value) is feedline.Topology
    ranks = [value.rank, value.data_rank, value.tensor_rank, value.context_rank, value.pipeline_rank]
    return [ranks, value == mesh_topology(), run(numbers(), topology=value)]


class Pickles:
    def write(self, folder, servers):
        objects = {
            "new Mixup": feedline.Mixup(num_classes=3),
            "used Mixup": used_mixup(),
            "Topology": feedline.Topology(13, 24, tensor_parallel=2, pipeline_parallel=3, context_parallel=2),
            "Topology from a mesh": mesh_topology(),
        }
        (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
        torch.save(objects, folder / "objects.pt")
        for name, value in objects.items():
            expected = behaviour(value)
            for way in "pickle", "torch.load", "weights_only":
                yield f"{name} by {way}", expected

    def read(self, folder, servers):
        def weights_only():
            # torch knows an allowed class by its module and name, which must therefore be those in the file.
            with torch.serialization.safe_globals([feedline.Mixup, feedline.Topology, range]):
                return torch.load(folder / "objects.pt", weights_only=True)

        ways = {
            "pickle": lambda: pickle.loads((folder / "objects.pickle").read_bytes()),
            "torch.load": lambda: torch.load(folder / "objects.pt", weights_only=False),
            "weights_only": weights_only,
        }
        for way, load in ways.items():
            for name, value in load().items():
                yield f"{name} by {way}", behaviour(value)


class PickledSources:
    """A data module's hyper-parameters may hold sources and loaders. A later version must open them."""

    def sources(self, folder, servers):
        np.save(folder / "rows.npy", np.arange(60).reshape(20, 3))
        command("index", SHARDS, "--publish", folder / "index")
        if servers.redis:
            write_stream(servers.redis, "pickled")
        return {
            "folder": photos(),
            "label file": photos(labels="labels/bom.csv"),
            "Cached": feedline.Cached(photos(evaluation())),
            "memory map": feedline.Arrays(np.load(folder / "rows.npy", mmap_mode="r")),
            "Fake": feedline.Fake(20, (2,), seed=1),
            "MNIST": feedline.MNIST(".", transform=evaluation()),
            "Mix": feedline.Mix([numbers(), feedline.Weighted(numbers(9, 100), "balanced")], [1, 2]),
            "shards": feedline.Tars(SHARDS, training()),
            "published shards": feedline.Tars(SHARDS, training(), index=folder / "index"),
            "remote shards": feedline.Tars(f"{servers.web}/pickled/{SHARDS}", training(), cache_bytes=10**8),
            "RedisStream": feedline.RedisStream(servers.redis, "pickled") if servers.redis else numbers(),
            "SmartRedisList": feedline.SmartRedisList("list", address=servers.redisai) if servers.redis else numbers(),
        }

    def write(self, folder, servers):
        for name, source in self.sources(folder, servers).items():
            yield name, trace(loader(source), epochs=1)["epochs"]
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(source))
        for name, value in self.loaders(servers).items():
            (folder / f"{name}.loader").write_bytes(pickle.dumps(value))
            yield name, self.going_on(value)

    def loaders(self, servers):
        weighted = data.WeightedRandomSampler(range(1, 54), 30, replacement=False)
        loaders = {
            "used loader": loader(photos(), batch_transform=feedline.Mixup(num_classes=3)),
            "resumed loader": loader(numbers()),
            "DistributedSampler": loader(numbers(), shuffle=None, sampler=data.DistributedSampler(numbers(), 2, 1)),
            "WeightedRandomSampler": loader(numbers(), shuffle=None, sampler=weighted),
            "stream loader": loader(feedline.RedisStream(servers.redis, "pickled") if servers.redis else numbers()),
        }
        for each in loaders.values():
            list(each)
        loaders["resumed loader"].skip(3)
        module = feedline.lightning.DataModule(numbers(), batch_size=8)
        list(module.train_dataloader())
        return loaders | {"data module": module}

    def going_on(self, value):
        with value if isinstance(value, feedline.Loader) else value.train_dataloader() as batches:
            return [batches.state_dict(), steps(batches), batches.stats()["samples"]]

    def read(self, folder, servers):
        for path in folder.glob("*.pickle"):
            yield path.stem, trace(loader(pickle.loads(path.read_bytes())), epochs=1)["epochs"]
        for path in folder.glob("*.loader"):
            yield path.stem, self.going_on(pickle.loads(path.read_bytes()))


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, index):
        self.seen.append([self.current_epoch, index, describe(batch)])
        return self.weight * 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class UsersDataModule(feedline.lightning.ImageNetDataModule):
    def __init__(self, mixup, topology):
        super().__init__("imagenet", 24, mixup=mixup, topology=topology, batch_size=3)
        self.save_hyperparameters()


class Checkpoints:
    """Lightning's checkpoints, which hold a data module's state and its pickled arguments."""

    def fit(self, module, callbacks=(), **resume):
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=2,
            limit_val_batches=0,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model := Recorder(), module, **resume)
        return model.seen

    def write(self, folder, servers):
        callbacks = [
            pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1),
            pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_on_train_epoch_end=True, save_top_k=-1),
        ]
        seen = self.fit(UsersDataModule(used_mixup(), feedline.Topology(1, 2)), callbacks)
        assert len(seen) == 8
        for name, done in ("step=2", 2), ("epoch=0", 4), ("step=6", 6):
            yield name, seen[done:]
        module = feedline.lightning.DataModule(numbers(), batch_size=8)
        batches = iter(module.train_dataloader())
        next(batches)
        (folder / "state.json").write_text(json.dumps(module.state_dict()))
        yield "without a trainer", describe(list(batches))

    def read(self, folder, servers):
        for name in "step=2", "epoch=0", "step=6":
            path = folder / f"{name}.ckpt"
            module = UsersDataModule.load_from_checkpoint(path, weights_only=False)
            yield name, self.fit(module, ckpt_path=path, weights_only=False)
        module = feedline.lightning.DataModule(numbers(), batch_size=8)
        module.load_state_dict(json.loads((folder / "state.json").read_text()))
        yield "without a trainer", describe(list(module.train_dataloader()))


states, streams, published_index = States(), Streams(), PublishedIndex()
cache, pickles, checkpoints = Cache(), Pickles(), Checkpoints()
pickled_sources = PickledSources()
