"""Builds the top of a config: a `Loader`, also in place of torch's or gravitorch's loader, or a data module."""

import re
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from feedline.config.document import Location, Verbatim, suggest
from feedline.config.targets import BuildOptions, build, prepare, target_of
from feedline.dropin import DataLoader as DropInLoader
from feedline.errors import ConfigError, whole_number
from feedline.loading.loader import Loader

# gravitorch's creators are matched by name, since it need not be installed and has moved them between its modules.
_GRAVITORCH = r"(?:(?:gravitorch|gtvision)\.[\w.]+\.)?"
_LOADER_CREATOR = re.compile(_GRAVITORCH + r"(Distributed|Auto|Vanilla|)DataLoaderCreator")
_DATASET_CREATOR = re.compile(_GRAVITORCH + r"(?:Vanilla)?DatasetCreator")


class EngineLoader(Loader[Any]):
    """A loader whose every pass is of the epoch that a training engine is in."""

    def _follow(self, engine: Any) -> None:
        self._engine = engine
        # gravitorch's engines count from -1 until training starts.
        self.set_epoch(max(whole_number("engine.epoch", engine.epoch, -1), 0))

    def _prepare_pass(self) -> None:
        self._follow(self._engine)
        super()._prepare_pass()


def build_loader(config: dict[Any, Any], location: Location, engine: Any, wants_omegaconf: bool) -> Any:
    if engine is not None and not hasattr(engine, "epoch"):
        raise ConfigError(f"engine= is a {type(engine).__name__}, which has no epoch; give it that attribute.")
    options = BuildOptions(convert="none" if wants_omegaconf else "all")
    creator = _LOADER_CREATOR.fullmatch(str(config.get("_target_")))
    if creator and "dataloader" in config:
        inner = _unwrap(config, "dataloader", location)
        if not isinstance(inner, dict):
            raise location.at("dataloader").error(f"{inner!r:.60} is not a config; write the loader's arguments here.")
        return build_loader(inner, location.at("dataloader"), engine, wants_omegaconf)
    if creator and creator[1] == "Auto" and "shuffle" not in config:
        raise location.error("whether AutoDataLoaderCreator shuffles depends on the number of ranks; add `shuffle`.")
    target = Loader if creator or "_target_" not in config else target_of(config, location)
    if target not in (Loader, DataLoader):
        return _build_other(target, config, location, options, engine)
    defaults: dict[str, Any] = {"shuffle": True} if creator and creator[1] == "Distributed" else {}
    if (creator or target is DataLoader) and "global_batch_size" not in config:
        defaults["batch_size"] = 1
    _check_is_loader(config, location)
    # `_recursive_: false` leaves nested configs for the target to build. A Loader cannot, so they are built here.
    config = {**config, "_recursive_": True}
    dataset = config.get("dataset")
    if isinstance(dataset, dict) and _DATASET_CREATOR.fullmatch(str(dataset.get("_target_"))):
        inner = _unwrap(dataset, "dataset", location.at("dataset"))
        config["dataset"] = Verbatim(build(inner, location.at("dataset", "dataset"), options))
    elif isinstance(dataset, dict) and "_target_" not in dataset:
        raise location.at("dataset").error("it has no '_target_'; add one, such as `_target_: feedline.ImageFolder`.")
    call = prepare(Loader, config, location, options)
    for name in ("dataset", "batch_size", "shuffle")[: len(call.positional)]:
        defaults.pop(name, None)
    return call._replace(target=partial(_make, engine), named=defaults | call.named).run()


def _make(engine: Any, /, dataset: Any, *positional: Any, **named: Any) -> Loader[Any]:
    if callable(getattr(dataset, "create", None)) and not hasattr(dataset, "__getitem__"):
        dataset = dataset.create(engine)
    if engine is None:
        return Loader(dataset, *positional, **named)
    loader = EngineLoader(dataset, *positional, **named)
    loader._follow(engine)
    return loader


def _unwrap(node: dict[Any, Any], key: str, location: Location) -> Any:
    """Return the config that one of gravitorch's creators wraps."""
    for other in node.keys() - {"_target_", "cache", key}:
        raise location.at(other).error(f"this creator has no argument {other!r}; {suggest(other, [key, 'cache'])}")
    if key not in node:
        raise location.error(f"this creator needs {key!r}; add it.")
    return node[key]


def _check_is_loader(config: dict[Any, Any], location: Location) -> None:
    """If the config is a whole file whose sections are loaders, say which `section` to pass."""
    if not config.keys() & {"_target_", "_args_", "dataset"}:
        inputs = {"_target_", "dataset", "batch_size", "fit"}
        sections = [key for key, part in config.items() if isinstance(part, dict) and part.keys() & inputs]
        if sections and not config.keys() & {"batch_size", "global_batch_size"}:
            names = ["train_input", "eval_input"] if sections == ["trainer"] else sections
            choices = " or ".join(repr(".".join(map(str, (*location.keys, name)))) for name in names)
            raise location.error(f"it has no 'dataset' of its own, but sections; pass section={choices}.")


def _build_other(target: Any, config: dict[Any, Any], location: Location, options: BuildOptions, engine: Any) -> Any:
    """Build a data module, or call the user's own function that returns a loader."""
    name = config["_target_"]
    if engine is not None:
        raise location.at("_target_").error(f"{name} cannot follow engine=; use feedline.Loader, or leave engine out.")
    call = prepare(target, config, location, options)
    built = call.run()
    if call.is_partial or isinstance(built, Loader | DropInLoader) or hasattr(built, "train_dataloader"):
        return built
    raise location.at("_target_").error(
        f"{name} builds a {type(built).__name__}, not a feedline.Loader or a data module; put a dataset's config under "
        "`dataset:`, beside `batch_size:`."
    )
