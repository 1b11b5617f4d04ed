"""All that Feedline overrides in Hugging Face's `Trainer`. The tests in tests/trainer guard each hook."""

import contextlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from feedline.errors import ConfigError, StateError, warn
from feedline.loading.hooks import group_steps_together, plan_of, position_of, state_at
from feedline.loading.loader import Loader
from feedline.loading.position import Position
from feedline.ranks.topology import Topology
from feedline.sources.adapters import reader_for
from feedline.sources.datasets_internals import dataset_class
from feedline.sources.growing import GrowingSource
from feedline.sources.parquet import ParquetReader
from feedline.transformers.inputs import ModelInputs, ModelSignature, model_inputs
from feedline.transformers.loaders import EndlessLoader, EvaluationLoader, TrainerLoader
from feedline.util.files import atomic_write

STATE_FILE = "feedline_state.json"  # It holds the loader's state as it is, which carries its own version.

# These options would change what the trainer takes a batch or a rank to be.
_RESERVED_OPTIONS = {
    "batch_size",
    "global_batch_size",
    "collate_fn",
    "topology",
    "split_context",
    "split_stages",
    "pad",
}
_RECURRENT_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"}

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Feeds a subclass of `transformers.Trainer` from a `Loader`. Name it first among the base classes.

    `loader_options` are further arguments for the training loader, such as `{"shuffle": "blocks"}`.
    """

    gather_function: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        bases = cls.__mro__
        if transformers.Trainer in bases[: bases.index(TrainerMixin)]:
            raise ConfigError(f"{cls.__name__} names TrainerMixin after the trainer, to no effect; put it first.")

    def __init__(self, *arguments: Any, loader_options: Mapping[str, Any] | None = None, **options: Any) -> None:
        self._loader_options = dict(loader_options or {})
        allowed = set(inspect.signature(Loader).parameters) - _RESERVED_OPTIONS - {"dataset"}
        if wrong := sorted(set(self._loader_options) - allowed):
            raise ConfigError(
                f"loader_options has {', '.join(wrong)}, which Loader lacks or the trainer sets; use TrainingArguments "
                f"and data_collator for those. The options are {', '.join(sorted(allowed))}."
            )
        self._training_loader: Loader[Any] | None = None
        self._resumed_length: int | None = None  # Another global batch can shorten the epoch that is resumed.
        self._step_starts: dict[int, Position] = {}  # This has the latest step whose batches were fetched.
        self._kept_evaluations: dict[str, tuple[Any, EvaluationLoader]] = {}
        self._evaluation_loader: EvaluationLoader | None = None
        self._warned: set[str] = set()
        super().__init__(*arguments, **options)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        if reason := self._why_not_a_loader(dataset, sampler_fn, is_training):
            if reason not in self._warned:
                self._warned.add(reason)
                warn(f"The {description.lower()} data goes through the stock trainer's loader, since {reason}.")
            return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, dataloader_key)
        if is_training:
            return self._new_training_loader(dataset, description, batch_size)
        kept_for, loader = self._kept_evaluations.get(dataloader_key or "", (None, None))
        if kept_for is not dataset:
            loader = EvaluationLoader(
                *self._model_inputs(dataset, description), batch_size=batch_size, **self._options()
            )
            if dataloader_key and self.args.dataloader_persistent_workers:
                self._kept_evaluations[dataloader_key] = dataset, loader
        return loader

    def _why_not_a_loader(self, dataset: Any, sampler_fn: Callable[[Any], Any] | None, is_training: bool) -> str | None:
        name = "_get_train_sampler" if is_training else "_get_eval_sampler"
        if isinstance(dataset, torch.utils.data.IterableDataset):
            return "an IterableDataset can be resumed only by reading it again; read its files with feedline.Parquet"
        if sampler_fn is not None and getattr(sampler_fn, "__func__", None) is not getattr(transformers.Trainer, name):
            return f"{type(self).__name__} has a sampler of its own; to set the order, pass loader_options instead"
        if is_training and self.args.train_sampling_strategy == "batch_rebalance":
            return 'the batches of "batch_rebalance" depend on the number of ranks; use "group_by_length" instead'
        if self.get_sp_size() > 1 or (self.get_cp_size() > 1 and not is_training):
            return "the trainer spreads each sequence over several ranks in its own way"
        return None

    def _new_training_loader(self, dataset: Any, description: str, batch_size: int) -> TrainerLoader:
        args, strategy = self.args, self.args.train_sampling_strategy
        options = self._options() | {"drop_last": args.dataloader_drop_last}
        options["global_batch_size" if self.accelerator.split_batches else "batch_size"] = batch_size
        if "sampler" not in self._loader_options:
            options["shuffle"] = strategy != "sequential"
        if strategy == "group_by_length":
            options["group_by"] = self._lengths(dataset)
        kind = EndlessLoader if isinstance(dataset, GrowingSource) else TrainerLoader
        loader = kind(*self._model_inputs(dataset, description), **options | self._loader_options)
        group_steps_together(loader, args.gradient_accumulation_steps)
        return loader

    def _lengths(self, dataset: Any) -> Any:
        """Choose as the stock trainer does: the column of lengths, or else the input that the processor names."""
        column, columns = self.args.length_column_name, []
        if _is_table(dataset):
            if column in (columns := dataset.column_names):
                return dataset.with_format("numpy")[column][:]  # It is about to be removed as unused.
        elif not isinstance(dataset, GrowingSource) and isinstance(reader := reader_for(dataset), ParquetReader):
            columns = reader.measurable_columns()
        main_input = getattr(self.processing_class, "model_input_names", [])[:1]
        return next((name for name in (column, *main_input) if name in columns), "input_ids")

    def _options(self) -> dict[str, Any]:
        args, accelerator = self.args, self.accelerator
        peers = {"tensor_parallel": self.get_tp_size(), "context_parallel": self.get_cp_size()}
        return {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "topology": Topology(accelerator.process_index, accelerator.num_processes, **peers),
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),  # Older ones lack it.
            "device": None if accelerator.device.type == "cpu" else accelerator.device,
        }

    def _model_inputs(self, dataset: Any, description: str) -> tuple[Any, ModelInputs]:
        collator = filtering = self.data_collator
        if _is_table(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            filtering = self._get_collator_with_removed_columns(collator, description=description)
        self._set_signature_columns_if_needed()
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper takes anything.
        parameters = dict(inspect.signature(model.forward).parameters)
        config = getattr(model, "config", None)
        text_config = config.get_text_config() if isinstance(config, transformers.PreTrainedConfig) else config
        signature = ModelSignature(
            main_input=getattr(model, "main_input_name", None) or next(iter(parameters)),
            label=self.label_names[0] if self.label_names else "labels",
            parameters=parameters,
            kept_columns=self._signature_columns if self.args.remove_unused_columns else None,
            uses_cache=bool(getattr(config, "use_cache", False)),
            text_model_uses_cache=bool(getattr(text_config, "use_cache", False)),
            is_recurrent=bool(getattr(model, "_is_stateful", False))
            or not _RECURRENT_LAYERS.isdisjoint(getattr(text_config, "layer_types", None) or ()),
            uses_flash_attention="flash" in str(getattr(config, "_attn_implementation", "")),
        )
        return dataset, model_inputs(dataset, collator, filtering, signature)

    def train(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().train(*arguments, **options)
        finally:
            if self._training_loader is not None:
                self._training_loader.close()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        # The loader is noted here, so that one from a subclass's own `get_train_dataloader` resumes too.
        self._training_loader = dataloader if isinstance(dataloader, Loader) else None
        self._step_starts = {}
        return super().set_initial_training_values(args, dataloader)

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        if self._training_loader is not None:
            self._step_starts = {self.state.global_step: position_of(self._training_loader)}
        return super().get_batch_samples(*arguments, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # This comes first, so that a checkpoint with the trainer's state always has the loader's.
        if (loader := self._training_loader) is not None and self.args.should_save:
            # A checkpoint on SIGTERM comes within a step, whose batches have been fetched and not yet learned from.
            start = self._step_starts.get(self.state.global_step)
            state = loader.state_dict() if start is None else state_at(loader, start)
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / STATE_FILE) as file:
                file.write(json.dumps(state, indent=2).encode())
        super()._save_checkpoint(model, trial)

    def _init_training_state(
        self, max_steps: int, steps_an_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Return the epoch to go on in, and how many of its batches are done."""
        epoch, batches = super()._init_training_state(max_steps, steps_an_epoch, epochs, checkpoint, trial)
        loader, self._resumed_length = self._training_loader, None
        if loader is None or checkpoint is None or self.args.ignore_data_skip or not self.state.global_step:
            return epoch, batches
        if not Path(checkpoint, STATE_FILE).exists():
            if batches:
                warn(
                    f"{checkpoint} has no {STATE_FILE}, so it was probably written with another order of the data. The "
                    "rest of this epoch will then repeat some samples and miss others; later epochs are whole."
                )
                loader.set_epoch(epoch)
                loader.skip(batches)
            return epoch, batches
        _load_state(loader, Path(checkpoint, STATE_FILE))
        if isinstance(loader.dataset, GrowingSource):
            return epoch, batches
        # The trainer derives these from its count of steps, which is wrong once an epoch has another number of them.
        position, plan = position_of(loader), plan_of(loader)
        left = plan.count(position.offset)
        if not left:
            return position.epoch + 1, 0
        done = plan.count() - left
        done -= done % self.args.gradient_accumulation_steps
        self._resumed_length = done + left
        return position.epoch, done

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        is_in_place = dataloader is self._training_loader
        return dataloader if is_in_place else super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, *arguments: Any, **options: Any) -> Any:
        loader = self._training_loader
        if loader is None:
            return super()._run_epoch(*arguments, **options)
        if self._resumed_length is not None:
            # The trainer steps on the batch that it takes for the epoch's last, so it must know which that is.
            options["steps_in_epoch"], self._resumed_length = self._resumed_length, None
        with _not_skipping(loader):
            return super()._run_epoch(*arguments, **options)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        stock_gather, self._evaluation_loader = self.gather_function, dataloader
        self.gather_function = partial(dataloader.gather, self.accelerator, self.args.eval_use_gather_object)
        try:
            return super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.gather_function, self._evaluation_loader = stock_gather, None

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        loss, logits, labels = super().prediction_step(*arguments, **options)
        if self._evaluation_loader is not None:
            self._evaluation_loader.check_labels(labels)
        return loss, logits, labels

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """An evaluation's loss is divided by its own batch's targets, so that no other rank's batch enters it."""
        args = self.args
        if self._evaluation_loader is None or not args.average_tokens_across_devices or args.world_size == 1:
            return super()._get_num_items_in_batch(batch_samples, device)
        args.average_tokens_across_devices = False
        try:
            count = super()._get_num_items_in_batch(batch_samples, device)
        finally:
            args.average_tokens_across_devices = True
        return None if count is None else count * args.world_size  # `compute_loss` multiplies by the ranks again.


class Trainer(TrainerMixin, transformers.Trainer):
    """Hugging Face's `Trainer`, which resumes at once and on any number of processes, and evaluates exactly."""


@contextlib.contextmanager
def _not_skipping(loader: Loader[Any]) -> Iterator[None]:
    """Older trainers have no `get_resumed_dataloader`, and call accelerate's function for skipping themselves."""
    if hasattr(transformers.Trainer, "get_resumed_dataloader"):
        yield
        return
    module: Any = import_module("transformers.trainer")
    stock = module.skip_first_batches
    module.skip_first_batches = lambda given, batches: given if given is loader else stock(given, batches)
    try:
        yield
    finally:
        module.skip_first_batches = stock


def _is_table(dataset: Any) -> bool:
    return isinstance(dataset, dataset_class() or ())


def _load_state(loader: Loader[Any], path: Path) -> None:
    way_out = "To start the epoch again with this data, set ignore_data_skip=True."
    try:
        loader.load_state_dict(json.loads(path.read_bytes()))
    except StateError as error:
        raise StateError(f"Cannot resume from {path}. {str(error).partition(' To go on')[0]} {way_out}") from None
    except ValueError as error:
        raise StateError(f"{path} is damaged ({error}); resume from another checkpoint. {way_out}") from None
