"""`_target_` trees, against Hydra and objectory themselves."""

import pickle
from pathlib import Path

import objectory
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from support.arrays import write_mnist
from support.common import ids, listed, method_of, rows
from support.config_targets import Engine, Numbers
from support.parquet import write_parquet
from support.shards import write_shards
from support.tokens import documents, write_megatron

import feedline
import feedline.lightning

NUMBERS = {"_target_": "support.config_targets.Numbers"}
CREATOR = {"_target_": "support.config_targets.Creator", "config": NUMBERS}
NEED_A_SERVER = {"feedline.RedisStream", "feedline.SmartRedisList", "feedline.StreamWriter"}
DISTRIBUTED = "gravitorch.experimental.dataloader.DistributedDataLoaderCreator"


def build(dataset=NUMBERS, engine=None, **arguments):
    return feedline.from_config({"dataset": dataset, "batch_size": 4, "num_workers": 0, **arguments}, engine=engine)


def node(target, **arguments):
    return {"_target_": target, **arguments}


def test_hydras_special_keys_mean_what_they_mean_to_hydra():
    config = node(
        "feedline.Loader",
        _args_=[node("support.config_targets.Numbers", _args_=[7], _recursive_=False, inner=NUMBERS), 3],
        collate_fn=node("support.config_targets.scaled", _partial_=True, factor=10, samples="???"),
        topology=node("feedline.Topology", rank=0),
        num_workers=0,
    )
    for loader in instantiate(config), feedline.from_config(config), feedline.from_config(OmegaConf.create(config)):
        assert listed(loader) == [[0, 10, 20], [30, 40, 50], [60]]
        assert loader.dataset.extras == {"inner": NUMBERS}
    assert listed(feedline.from_config(config | {"_partial_": True})(drop_last=True)) == [[0, 10, 20], [30, 40, 50]]


@pytest.mark.parametrize("convert", [None, "none", "partial", "object", "all"])
def test_convert_chooses_the_kind_of_mapping(convert):
    dataset = NUMBERS | {"options": {"a": 1}} | ({"_convert_": convert} if convert else {})
    config = OmegaConf.create(node("feedline.Loader", dataset=dataset, batch_size=1))
    ours, theirs = (make(config).dataset.extras["options"] for make in (feedline.from_config, instantiate))
    assert (type(ours), ours) == (type(theirs), theirs)
    assert type(build(dataset).dataset.extras["options"]) is (DictConfig if convert == "none" else dict)


def test_init_names_another_constructor():
    config = NUMBERS | {"_init_": "dozens", "count": 2}
    assert len(build(config).dataset) == len(objectory.factory(**config)) == 24
    with pytest.raises(feedline.ConfigError, match=r"at dataset\._init_: .*mean 'dozens'"):
        build(config | {"_init_": "dozen"})


def test_a_callers_own_objects_arrive_untouched():
    samples, topology = ["~/a", "${b}", "???", NUMBERS], feedline.Topology(1, 2)
    loader = build(samples, topology=topology, collate_fn=list, seed="${batch_size}")
    assert loader.dataset is samples
    assert list(loader) == [["${b}", NUMBERS]]
    named = build(NUMBERS | {"root": Path("a"), "split": "${.root}/b"})
    assert named.dataset.extras == {"root": Path("a"), "split": "a/b"}
    tensor = torch.arange(4)
    assert build(node("feedline.Arrays", _args_=[tensor])).dataset.arrays[0].data_ptr() == tensor.data_ptr()


def test_dataloader_and_creators_become_loaders_with_their_defaults():
    def batches(target, **arguments):
        loader = feedline.from_config(node(target, dataset=NUMBERS, num_workers=0, **arguments))
        assert isinstance(loader, feedline.Loader)
        return listed(loader)

    assert batches("torch.utils.data.DataLoader") == listed(ids(12, 1))
    assert batches("gravitorch.creators.dataloader.DataLoaderCreator", batch_size=5) == listed(ids(12, 5))
    assert batches(DISTRIBUTED) == listed(ids(12, 1, True))
    assert batches(DISTRIBUTED, batch_size=5, seed=3, drop_last=True) == listed(ids(12, 5, True, seed=3))[:2]
    inner = node("torch.utils.data.DataLoader", _args_=[NUMBERS, 5], num_workers=0)
    wrapper = node("gravitorch.experimental.dataloader.DataLoaderCreator", dataloader=inner, cache=True)
    assert listed(feedline.from_config(wrapper)) == listed(ids(12, 5))


@pytest.mark.filterwarnings("ignore:This loader has been built")
def test_the_source_is_a_dataset_a_config_or_a_creator():
    wrapped = node("gravitorch.creators.dataset.DatasetCreator", dataset=NUMBERS, cache=True)
    for source in Numbers(), NUMBERS, CREATOR, objectory.factory(**CREATOR), wrapped:
        assert listed(build(source, _target_=DISTRIBUTED, _recursive_=False)) == listed(ids(12, 4, True))


def test_each_pass_is_of_the_engines_epoch():
    engine, expected = Engine(-1), ids(12, 4, True)
    loader = build(CREATOR, engine, shuffle=True)
    assert loader.dataset.extras["engine"] is engine
    for engine.epoch in -1, 0, 5, 5, 2:
        expected.set_epoch(max(engine.epoch, 0))
        assert listed(loader) == listed(expected)
    whole = listed(loader)
    assert listed(pickle.loads(pickle.dumps(loader))) == whole
    next(iter(loader))
    resumed = build(CREATOR, engine, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) == whole[1:]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"engine": object()}, "has no epoch"),
        ({"engine": Engine("1")}, "engine.epoch='1'"),
        ({"dataset": node("support.config_targets.refuse")}, "at dataset: refuse raised OSError: the disk is away"),
        ({"dataset": node("support.config_targets.refuse"), "seed": "a"}, "at seed"),
        ({"dataset": node("Numbers")}, "not a full name"),
        ({"dataset": node("math.pi")}, "cannot be called"),
        ({"dataset": node("feedline.Fake", _args_=[1, 2, 3])}, "takes 2 of them"),
        ({"dataset": node("feedline.Fake", _args_=[1, 2], length=1)}, "also given by _args_"),
        ({"dataset": node("feedline.Fake", _args_=[1, [2, "a"]])}, r"dataset._args_\[1\]\[1\]: 'a' is not a whole"),
        ({"topology": {"rank": 0}}, "not a _target_ that builds a Topology"),
        ({"collate_fn": "support.config_targets.scaled"}, "_partial_: true"),
        ({"_convert_": "al"}, "mean 'all'"),
        ({"_target_": "support.config_targets.Numbers"}, "builds a Numbers, not a feedline.Loader"),
        ({"_target_": "gravitorch.creators.dataloader.AutoDataLoaderCreator"}, "add `shuffle`"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(feedline.ConfigError, match=message):
        build(**arguments)


def test_a_data_modules_loader_options_are_checked_too():
    config = node("feedline.lightning.DataModule", train=NUMBERS, batch_size=4, num_workers="0", shuffle="false")
    assert listed(feedline.from_config(config).train_dataloader()) == listed(ids(12, 4))
    with pytest.raises(feedline.ConfigError, match=r"at drop_lats: .*mean 'drop_last'"):
        feedline.from_config(config | {"drop_lats": True})


def public_classes():
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in (feedline, feedline.lightning) for name in m.__all__}
    classes = [name for name, each in found.items() if isinstance(each, type) and not issubclass(each, Exception)]
    return [name for name in classes if name not in NEED_A_SERVER]


def compose(version):
    def step(name, **arguments):
        return node(f"torchvision.transforms.{version}{name}", **arguments)

    steps = [
        step("Resize", size=[30, 32]),
        step("RandomCrop", size=[28, 28], padding=2),
        step("RandomResizedCrop", size=16, scale=[0.5, 1.0], ratio=[0.8, 1.2]),
        step("RandomHorizontalFlip"),
        step("PILToTensor"),
        step("ConvertImageDtype", dtype=node("hydra.utils.get_object", path="torch.float32")),
        step("Normalize", mean=[0.5], std=[0.25]),
    ]
    return step("Compose", transforms=steps)


@pytest.fixture(scope="module")
def cases(folder, tmp_path_factory):
    """Arguments for each public class, with a list or a mapping wherever it takes one."""
    root = tmp_path_factory.mktemp("hydra")
    for split in "train", "val":
        (root / split).symlink_to(folder)
    names = [f"{number:03}" for number in reversed(range(29))]
    images = {"root": str(folder), "transform": compose("")}
    fake = {"length": 9, "shape": [3, 8, 8], "num_classes": 29, "seed": 1}
    shards = write_shards(root / "shards")
    tokens = str(write_megatron(root / "text", documents(9)))
    table = write_parquet(root / "rows.parquet", {"x": [0.5, 1.5, 2.5], "y": [1, 2, 3]})
    mixup = {"cutmix_minmax": [0.2, 0.8], "num_classes": 29}
    return {
        "feedline.Arrays": {"_args_": [[[1.0, 2.0], [3.0, 4.0]], [0, 1]]},
        "feedline.Cached": {"source": node("feedline.ImageFolder", **images, classes=names), "max_bytes": 10**6},
        "feedline.DataLoader": {"dataset": node("feedline.Fake", **fake), "batch_sampler": [[4, 0], [2]]},
        "feedline.Fake": fake,
        "feedline.FashionMNIST": {"root": str(write_mnist(root, "FashionMNIST")), "transform": compose("v2.")},
        "feedline.ImageFolder": images | {"classes": {name: 2 * n for n, name in enumerate(names)}},
        "feedline.Loader": {"dataset": node("feedline.Fake", **fake), "batch_size": 2, "num_workers": 0},
        "feedline.MNIST": {"root": str(write_mnist(root)), "transform": compose("")},
        "feedline.Mix": {"sources": [node("feedline.Fake", **fake | {"seed": n}) for n in (1, 2)], "weights": [1, 3]},
        "feedline.Mixup": mixup,
        "feedline.Packed": {"source": node("feedline.Tokens", pattern=[tokens]), "length": 32},
        "feedline.Parquet": {"pattern": [str(table)], "fields": ["y", "x"]},
        "feedline.Tokens": {"pattern": [tokens], "seq_len": 8, "positions": True},
        "feedline.Weighted": {"source": node("feedline.Fake", **fake), "weights": [0, 1, 2.5] * 3},
        "feedline.Tars": {"pattern": [shards], "transform": compose(""), "fields": ["jpg;png", "cls"]},
        "feedline.Topology": {"rank": 1, "world_size": 2},
        "feedline.lightning.DataModule": {
            "train": node("feedline.Fake", **fake),
            "val": [node("feedline.Fake", **fake)] * 2,
            "test": {"a": node("feedline.Fake", **fake)},
            "batch_size": 4,
        },
        "feedline.lightning.ImageNetDataModule": {
            "data_dir": str(root),
            "image_size": 16,
            "train_transforms": compose("v2."),
            "mixup": node("feedline.Mixup", **mixup),
        },
    }


def behaviour(built):
    """The batches that come of an object, and how they are made."""
    if isinstance(built, feedline.Loader):
        with built:
            return method_of(built), list(map(rows, built))
    if isinstance(built, feedline.DataLoader):
        return list(map(rows, built))
    if isinstance(built, list | dict):
        return [behaviour(each) for each in (built.values() if isinstance(built, dict) else built)]
    if hasattr(built, "train_dataloader"):
        return behaviour([built.train_dataloader(), built.val_dataloader(), built.test_dataloader()])
    role = {feedline.Mixup: "batch_transform", feedline.Topology: "topology"}.get(type(built), "dataset")
    options = {"dataset": feedline.Fake(9, (3, 8, 8), num_classes=29, seed=1), role: built}
    return behaviour(feedline.Loader(**options, batch_size=4, num_workers=0))


@pytest.mark.parametrize("name", public_classes())
def test_hydra_builds_every_public_class(name, cases):
    assert name in cases, "add its arguments to `cases`"
    config = node(name, **cases[name])
    expected = behaviour(instantiate(config, _convert_="all"))
    assert behaviour(instantiate(config)) == expected
    if "Loader" in name or "lightning" in name:
        built = feedline.from_config(config)
    else:
        built = build(NUMBERS | {"inner": config}).dataset.extras["inner"]
    assert behaviour(built) == expected


def test_hydra_builds_the_errors():
    for name in feedline.__all__:
        if isinstance(kind := getattr(feedline, name), type) and issubclass(kind, Exception):
            assert instantiate(node(f"feedline.{name}", _args_=["why"])).args == ("why",)


def test_timms_recipe_is_the_same_from_a_config(folder):
    from timm.data import create_transform

    options = {"input_size": [3, 16, 16], "is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25}
    options |= {"interpolation": "bicubic", "mean": [0.5] * 3, "scale": [0.5, 1.0]}
    expected = behaviour(feedline.ImageFolder(folder, create_transform(**options)))
    config = node("feedline.ImageFolder", root=str(folder), transform=node("timm.data.create_transform", **options))
    assert behaviour(build(config)) == expected


@pytest.mark.parametrize(
    ("target", "arguments"),
    [
        *(
            (f"torchvision.transforms.{version}{name}", arguments)
            for version in ("", "v2.")
            for name, arguments in [
                ("RandomErasing", {"value": "random"}),
                ("RandomErasing", {"value": [0.1, 0.2, 0.3]}),
                ("RandAugment", {"fill": 128}),
                ("RandomCrop", {"size": 8, "fill": [1, 2, 3]}),
            ]
        ),
        ("timm.data.create_transform", {"is_training": True, "color_jitter": None}),
    ],
)
def test_a_library_may_take_more_than_its_annotation_says(target, arguments):
    config = node(target, **arguments)
    built = build(NUMBERS | {"transform": config}).dataset.extras["transform"]
    assert repr(built) == repr(instantiate(config, _convert_="all"))
