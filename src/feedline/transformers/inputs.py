"""Turns the samples of any source into the keyword arguments that a `Trainer` hands to its model."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate
from transformers import DataCollatorWithPadding, DefaultDataCollator, default_data_collator

from feedline.errors import ConfigError, warn
from feedline.sources.adapters import check_dataset, reader_for
from feedline.sources.combining import leaves_of
from feedline.sources.growing import GrowingSource
from feedline.sources.mixtures import pool_of
from feedline.sources.parquet import ParquetReader
from feedline.sources.protocol import filler_of
from feedline.sources.text.dataset import DocumentReader, WindowReader
from feedline.sources.text.packed import Packed

Collator = Callable[[list[Any]], Any]

_LABEL_COLUMNS = ("label", "label_ids")


@dataclass(frozen=True)
class ModelInputs:
    """`collate_fn` runs where the samples are read, and `finish` on each batch that the loader hands over."""

    collate_fn: Collator | None
    finish: Callable[[Any], Any]


@dataclass(frozen=True)
class ModelSignature:
    main_input: str
    label: str
    parameters: Mapping[str, inspect.Parameter]
    kept_columns: list[str] | None  # None keeps them all.
    uses_cache: bool
    text_model_uses_cache: bool  # The trainer's use_cache does not reach the text model within a multimodal one.
    is_recurrent: bool
    uses_flash_attention: bool

    def takes(self, name: str) -> bool:
        return name in self.parameters or any(each.kind is each.VAR_KEYWORD for each in self.parameters.values())

    def named(self, batch: Any) -> Any:
        """Name the tensors of samples that are (input, label) pairs or bare inputs."""
        if isinstance(batch, torch.Tensor):
            return {self.main_input: batch}
        if not isinstance(batch, list | tuple):
            return batch
        if len(batch) > 2:
            raise ConfigError(
                f"The samples have {len(batch)} parts without names, and only an input and a label can be told apart; "
                "make each sample a dict of the model's arguments, or pass data_collator=."
            )
        return dict(zip((self.main_input, self.label), batch, strict=False))

    def filled(self, batch: Any) -> Any:
        """Treat a batch that the threads have filled as the default collator would have treated its samples."""
        if not isinstance(batch, Mapping):
            return self.named(batch)
        kept = batch if self.kept_columns is None else [name for name in batch if name in self.kept_columns]
        tensors = [name for name in kept if isinstance(batch[name], torch.Tensor)]  # That collator drops texts too.
        return {"labels" if name in _LABEL_COLUMNS else name: batch[name] for name in tensors}

    def windows(self, batch: Any) -> dict[str, torch.Tensor]:
        """A model shifts `labels` itself, and so would lose each window's last target without `shift_labels`."""
        tokens, targets, *positions = batch
        labels = torch.cat([tokens[:, :1], targets[:, :-1]], 1)  # These are the tokens, under any loss mask.
        inputs = {"input_ids": tokens, "labels": labels} | dict(zip(["position_ids"], positions, strict=False))
        return inputs | {"shift_labels": targets} if self.takes("shift_labels") else inputs


def model_inputs(dataset: Any, collator: Collator, filtering: Collator, model: ModelSignature) -> ModelInputs:
    """`filtering` is `collator` behind the trainer's removal of unused columns."""
    check_dataset(dataset)
    reader = None if isinstance(dataset, GrowingSource) else reader_for(pool_of(dataset))
    leaves = [] if reader is None else leaves_of(reader)
    is_default = collator is default_data_collator or type(collator) in (DataCollatorWithPadding, DefaultDataCollator)
    if any(isinstance(leaf.dataset, Packed) for leaf in leaves):
        _check_model_for_packing(model)
        # Packed rows are complete. Padding them would add a mask, and removing columns could take their positions.
        return ModelInputs(None if is_default else collator, partial(_kept_apart, model))
    if is_default or type(collator).__module__.startswith("transformers."):
        for leaf in leaves:
            if isinstance(leaf, ParquetReader) and (fields := leaf.unnamed_token_fields()):
                raise ConfigError(
                    f"fields={fields} gives tuples, and the collator finds its inputs by name; pass "
                    f"fields={dict(zip(fields, fields, strict=True))}."
                )
    if not is_default:
        return ModelInputs(filtering, _unchanged)
    if any(isinstance(leaf, DocumentReader) for leaf in leaves):
        raise ConfigError(
            "Tokens without seq_len gives documents of many lengths and no labels; wrap it in feedline.Packed, or pass "
            "a data_collator such as DataCollatorForLanguageModeling."
        )
    is_native = reader is not None and filler_of(reader) is not None
    collate_fn = None if is_native else _AnySamples(filtering)
    if leaves and all(isinstance(leaf, WindowReader) for leaf in leaves):
        return ModelInputs(collate_fn, model.windows)
    if any(isinstance(leaf, WindowReader) for leaf in leaves):
        raise ConfigError(
            "The dataset joins windows of Tokens with other samples, whose labels may not be shifted as theirs are; "
            "pass a data_collator that names the model's arguments."
        )
    return ModelInputs(collate_fn, model.filled if is_native else model.named)


@dataclass(frozen=True)
class _AnySamples:
    """Hugging Face's default collators take only dicts, so torch's takes the other samples."""

    of_dicts: Collator

    def __call__(self, samples: list[Any]) -> Any:
        is_unnamed = isinstance(samples[0], tuple | list | torch.Tensor)
        return default_collate(samples) if is_unnamed else self.of_dicts(samples)


def _unchanged(batch: Any) -> Any:
    return batch


def _check_model_for_packing(model: ModelSignature) -> None:
    if "position_ids" not in model.parameters:
        raise ConfigError(
            "The model's forward has no position_ids, so the documents of a packed row would see each other; use "
            'unpacked samples, with train_sampling_strategy="group_by_length" to save padding.'
        )
    if model.uses_cache:
        raise ConfigError("With use_cache=True, the documents of a packed row would see each other; set it to False.")
    if model.is_recurrent:
        warn(
            "The model has recurrent or convolution layers, which position_ids do not reset, so each document of a "
            'packed row may see the one before it. To rule that out, use unpacked samples with "group_by_length".'
        )


def _kept_apart(model: ModelSignature, batch: Any) -> Any:
    mask = batch.get("attention_mask")
    if "position_ids" not in batch or (mask is not None and mask.ndim == 2):
        fault = "drops position_ids" if mask is None else "adds an attention_mask"
        raise ConfigError(
            f"The data_collator {fault}, so the documents of a packed row would see each other. Packed rows need no "
            "padding; pass data_collator=transformers.default_data_collator."
        )
    if model.uses_flash_attention and (rows := len(batch["position_ids"])) > 1 and "cu_seq_lens_q" not in batch:
        raise ConfigError(
            f"Flash attention keeps packed documents apart only in a batch of one row, and this one has {rows}; set "
            "per_device_train_batch_size and per_device_eval_batch_size to 1 and pack longer rows, or use sdpa."
        )
    return {**batch, "use_cache": False} if model.text_model_uses_cache else batch
