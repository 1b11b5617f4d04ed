"""Turns a sample, in any of the forms that tokenizers and trainers use, into its tokens and its labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import SampleError

IGNORED = -100  # torch's cross entropy leaves out targets of this value.
# TRL, chat templates and OLMo write 0 in these where there is to be no loss.
_LOSS_MASKS = ("completion_mask", "assistant_masks", "label_mask")
_PER_TOKEN = ("labels", "attention_mask", "position_ids", *_LOSS_MASKS)
_MAYBE_SHIFTED = ("loss_mask", "shift_labels")  # Megatron shifts its loss_mask by one token, and other trainers do not.
COLUMNS = ("input_ids", "seq_lengths", *_PER_TOKEN, *_MAYBE_SHIFTED)
_PACKED_ALREADY = "The sample is packed already, as its {} show; pack the single documents, or remove that key"


def tokens_of(sample: Any) -> NDArray[Any]:
    if isinstance(sample, tuple) and sample and isinstance(sample[0], list):
        raise SampleError(
            "The sample is a tuple, whose parts have no names; make it a dict with input_ids, as Parquet does with "
            "fields={'input_ids': 'input_ids'}"
        )
    if not isinstance(sample, Mapping):
        return _sequence(sample, "The sample")
    if "input_ids" not in sample:
        raise SampleError(f"The sample has the keys {list(sample)!r:.200} and no input_ids; tokenize the data first")
    return _sequence(sample["input_ids"], "input_ids")


def tokens_and_labels(sample: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """The labels are not shifted. Without any of the sample's own, every token is a label."""
    tokens = labels = tokens_of(sample)
    if not isinstance(sample, Mapping):
        return tokens, labels
    _check_nothing_is_lost(sample)
    for name in _PER_TOKEN:
        if sample.get(name) is None:
            continue
        values = _sequence(sample[name], name)
        if len(values) != len(tokens):
            raise SampleError(f"The sample has {len(tokens)} input_ids and {len(values)} {name}; give each token one")
        if name == "labels":
            labels = values
        elif name in _LOSS_MASKS:
            labels = np.where(values, labels.astype(np.int64), IGNORED)
        elif name == "position_ids":
            if (values[1:] <= values[:-1]).any():
                raise SampleError(_PACKED_ALREADY.format(name))
        elif not values.all():
            raise SampleError("The sample is padded, since its attention_mask has zeros; tokenize it without padding")
    return tokens, labels


def _check_nothing_is_lost(sample: Mapping[str, Any]) -> None:
    for name in _MAYBE_SHIFTED:
        if sample.get(name) is not None:
            raise SampleError(
                f"The sample has {name}, which a row cannot keep; replace it with labels that are not shifted, and are "
                f"{IGNORED} where there is to be no loss"
            )
    if np.size(sample.get("seq_lengths", 0)) > 1:
        raise SampleError(_PACKED_ALREADY.format("seq_lengths"))


def _sequence(value: Any, name: str) -> NDArray[Any]:
    try:
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    except ValueError:  # Its parts differ in shape.
        array = np.empty((), object)
    if array.ndim != 1 or (array.dtype.kind not in "iub" and len(array)):
        found = f" of {array.dtype} with the shape {array.shape}" if array.ndim else ""
        raise SampleError(
            f"{name} is a {type(value).__name__}{found}; give a 1-D sequence of whole numbers, as a tokenizer does for "
            "one text"
        )
    return array
