"""A data module for any sources."""

import difflib
import inspect
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset

from feedline.errors import ConfigError, whole_number
from feedline.lightning.base import Base
from feedline.lightning.resuming import ModuleLoader, ModuleState, Progress, StreamLoader, is_fitting
from feedline.loading.loader import Loader
from feedline.loading.torch_samplers import unpack_batch_sampler
from feedline.ranks.topology import Topology
from feedline.sources.adapters import check_dataset
from feedline.sources.growing import GrowingSource

# These options are named in the signature, since LightningCLI offers no others.
_ATTRIBUTES = ("batch_size", "global_batch_size", "shuffle", "drop_last", "seed", "num_workers", "pin_memory")
_TRAINING_ONLY = ("shuffle", "sampler", "drop_last", "repeats", "batch_transform")


class DataModule(Base):
    """Loaders for a Lightning `Trainer`, which resume exactly. docs/reference/lightning.md has the details.

    Args:
        train: The source to train on.
        val: A source, or a list or dict of them.
        test: The same, for `Trainer.test`.
        predict: The same, for `Trainer.predict`.
        batch_size: Samples in each data-parallel rank's batch.
        global_batch_size: Or samples in all of their batches together.
        batch_size_eval: Samples in each rank's evaluation batch, if not as many as in training.
        shuffle: Whether training is shuffled; it is, unless a sampler sets the order.
        drop_last: Whether training drops its last, partial batch.
        seed: Sets the order and the augmentation.
        num_workers: Threads or processes for each rank; None for its fair share of the cores.
        pin_memory: Whether batches are in pinned memory, if there is a GPU.
        loader_options: Other arguments of `Loader`. Those for the order and `batch_transform` apply to training only.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        batch_size_eval: int | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        seed: int = 0,
        num_workers: int | None = None,
        pin_memory: bool = False,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        _check_names(loader_options)
        if (batches := loader_options.pop("batch_sampler", None)) is not None:
            loader_options["sampler"], batch_size, drop_last = unpack_batch_sampler(
                batches,
                batch_size=batch_size,
                global_batch_size=global_batch_size,
                shuffle=shuffle,
                sampler=loader_options.get("sampler"),
                drop_last=drop_last,
            )
        if _is_several(train):
            raise ConfigError("train= holds several datasets; join them with torch.utils.data.ConcatDataset.")
        for split, sources in ("train", train), ("val", val), ("test", test), ("predict", predict):
            if sources is not None:
                _for_each(sources, check_dataset)
                setattr(self, f"dataset_{split}", sources)
        self.batch_size = batch_size
        self.global_batch_size = global_batch_size
        self.batch_size_eval = None if batch_size_eval is None else whole_number("batch_size_eval", batch_size_eval, 1)
        self.shuffle, self.drop_last, self.seed = shuffle, drop_last, seed
        self.num_workers, self.pin_memory = num_workers, pin_memory
        self._loader_options = loader_options
        self._progress = Progress(None)
        self._streams: dict[tuple[str, int], StreamLoader] = {}  # The keys are the split and the source's id.
        self._loaders: weakref.WeakSet[Loader[Any]] = weakref.WeakSet()
        # Bad options are refused now, and not after the trainer has started its processes.
        only_evaluates = train is None and batch_size is None and global_batch_size is None
        options = self._evaluation_options() if only_evaluates else self._training_options()
        options.update(topology=None, sampler=None)
        Loader(range(1), **options)

    # A subclass may set these in `setup`.
    dataset_train: Any = None
    dataset_val: Any = None
    dataset_test: Any = None
    dataset_predict: Any = None

    def train_dataloader(self) -> Loader[Any]:
        options = self._training_options()
        if _is_overfitting(self.trainer):
            options |= {"shuffle": False, "sampler": None}
        source, progress = self._source("train"), self._current_progress()
        if isinstance(source, GrowingSource):
            return self._stream_loader("train", source, options).hand_to(self.trainer, progress.take_loaded())
        loader = self._loader(source, options)
        loader.progress = progress
        if self.trainer is None:
            loader.progress.hand_over(loader)
        return loader

    def val_dataloader(self) -> Any:
        if is_fitting(self.trainer) and self.dataset_val is None:
            return []
        return self._evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        progress, stream = self._current_progress(), self._streams.get(("train", id(self.dataset_train)))
        return (progress.save() if stream is None or progress.has_loaded else stream.saved()).as_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A checkpoint that is only evaluated says nothing about where this trainer's training stands.
        if self.trainer is None or not (self.trainer.evaluating or self.trainer.predicting):
            self._current_progress().load(ModuleState.from_dict(state_dict))

    def teardown(self, stage: str | None = None) -> None:
        for loader in list(self._loaders):
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        DataModule.teardown(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaders"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _loaders=weakref.WeakSet())

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ATTRIBUTES} | self._loader_options

    def _training_options(self) -> dict[str, Any]:
        options = self._options()
        if options.get("shuffle") is None and options.get("sampler") is None:
            options["shuffle"] = True
        if options.get("drop_last") and options.get("pad") == "mask":
            del options["pad"]  # The mask is meant for evaluation.
        return options

    def _evaluation_options(self) -> dict[str, Any]:
        options = {name: value for name, value in self._options().items() if name not in _TRAINING_ONLY}
        if options.get("pad") == "repeat":
            del options["pad"]
        if self.batch_size_eval is not None:
            options |= {"batch_size": self.batch_size_eval, "global_batch_size": None}
        return options

    def _evaluation_loaders(self, split: str) -> Any:
        def loader_for(source: Any) -> Loader[Any]:
            if isinstance(source, GrowingSource):
                loader = self._stream_loader(split, source, self._evaluation_options())
                return loader.hand_to(self.trainer, goes_on=False)
            return self._loader(source, self._evaluation_options())

        return _for_each(self._source(split), loader_for)

    def _source(self, split: str) -> Any:
        if (source := getattr(self, f"dataset_{split}")) is None:
            raise ConfigError(f"The data module has no {split} source; pass {split}=, or set dataset_{split} in setup.")
        return source

    def _loader(self, source: Any, options: dict[str, Any]) -> ModuleLoader:
        loader = ModuleLoader(source, **self._on_trainers_ranks(options))
        loader.overfits = _is_overfitting(self.trainer)
        self._loaders.add(loader)
        return loader

    def _stream_loader(self, split: str, source: GrowingSource, options: dict[str, Any]) -> StreamLoader:
        self._current_progress()
        if (split, id(source)) not in self._streams:
            self._streams[split, id(source)] = StreamLoader(source, **self._on_trainers_ranks(options))
        self._loaders.add(self._streams[split, id(source)])
        return self._streams[split, id(source)]

    def _on_trainers_ranks(self, options: dict[str, Any]) -> dict[str, Any]:
        return {**options, "topology": options.get("topology") or _topology_of(self.trainer)}

    def _current_progress(self) -> Progress:
        if self._progress.trainer is not self.trainer:
            self._progress, self._streams = Progress(self.trainer), {}
        return self._progress


def _check_names(options: Mapping[str, Any]) -> None:
    known = [*list(inspect.signature(Loader).parameters)[1:], "batch_size_eval"]
    for name in options:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise ConfigError(f"{name}= is not an option of the data module or of Loader; did you mean {nearest}=?")


def _is_several(sources: Any) -> bool:
    """A list is a source too, unless it holds datasets."""
    if isinstance(sources, Mapping):
        sources = list(sources.values())
    return isinstance(sources, Sequence) and bool(sources) and all(isinstance(each, Dataset) for each in sources)


def _for_each(sources: Any, function: Any) -> Any:
    if not _is_several(sources):
        return function(sources)
    if isinstance(sources, Mapping):
        return {name: function(source) for name, source in sources.items()}
    return [function(source) for source in sources]


def _is_overfitting(trainer: Any) -> bool:
    return is_fitting(trainer) and trainer.overfit_batches > 0


def _topology_of(trainer: Any) -> Topology | None:
    """Return the trainer's own ranks, which need not be the launcher's, or None if it cannot tell."""
    if trainer is None:
        return None
    if trainer.world_size == 1:
        return Topology()
    if trainer.state.status != "running":
        return None  # Its processes may have ended, and left this one alone.
    if (mesh := getattr(trainer.strategy, "device_mesh", None)) is not None:
        return Topology.from_mesh(mesh)
    ranks = trainer.distributed_sampler_kwargs or {"rank": trainer.global_rank, "num_replicas": trainer.world_size}
    return Topology(ranks["rank"], ranks["num_replicas"])
