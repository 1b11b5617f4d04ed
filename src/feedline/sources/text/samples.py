"""Turns a sample, in any of the forms that tokenizers and trainers use, into its tokens and its labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import SampleError

IGNORED = -100  # torch's cross entropy leaves out targets of this value.
_LOSS_MASKS = ("completion_mask", "assistant_masks")  # TRL and chat templates write 0 where there is to be no loss.
COLUMNS = ("input_ids", "labels", "attention_mask", *_LOSS_MASKS)


def tokens_of(sample: Any) -> NDArray[Any]:
    if not isinstance(sample, Mapping):
        return _sequence(sample, "The sample")
    if "input_ids" not in sample:
        raise SampleError(f"The sample has the keys {list(sample)!r:.200} and no input_ids; tokenize the data first")
    return _sequence(sample["input_ids"], "input_ids")


def tokens_and_labels(sample: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """The labels are not shifted. Without any of the sample's own, every token is a label."""
    tokens = labels = tokens_of(sample)
    for name in COLUMNS[1:] if isinstance(sample, Mapping) else ():
        if sample.get(name) is None:
            continue
        values = _sequence(sample[name], name)
        if len(values) != len(tokens):
            raise SampleError(f"The sample has {len(tokens)} input_ids and {len(values)} {name}; give each token one")
        if name == "labels":
            labels = values
        elif name in _LOSS_MASKS:
            labels = np.where(values, labels.astype(np.int64), IGNORED)
        elif not values.all():
            raise SampleError("The sample is padded, since its attention_mask has zeros; tokenize it without padding")
    return tokens, labels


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
