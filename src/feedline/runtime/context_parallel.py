"""Cuts a batch along its sequence axis, for one of the ranks that share each sequence."""

from collections import UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from feedline.errors import ConfigError, warn
from feedline.runtime.collation import like, map_tensors

_IGNORED_LABEL = -100
_INPUT_KEYS = ("input_ids", "tokens")
_PER_TOKEN_KEYS = ("labels", "shift_labels", "position_ids", "loss_mask")


@dataclass(frozen=True)
class ContextShare:
    """Of 2 * `ranks` equal chunks, a rank takes an early and a late one, which evens out causal attention's work."""

    rank: int
    ranks: int

    def of(self, batch: Any) -> Any:
        if isinstance(batch, tuple | list):
            batch = like(batch, [self._prepared(item) for item in batch])
        batch = self._prepared(batch)
        if self.ranks == 1:
            return batch
        length, chunks = _sequence_length(batch), 2 * self.ranks
        if length % chunks:
            raise ConfigError(
                f"Sequences of {length} do not divide into the {chunks} chunks that {self.ranks} context-parallel "
                f"ranks need; use a length such as {length + -length % chunks}."
            )
        return map_tensors(lambda tensor: self._cut(tensor, length), batch)

    def _cut(self, tensor: torch.Tensor, length: int) -> torch.Tensor:
        if tensor.ndim < 2:
            return tensor
        axis = 2 if tensor.ndim == 4 and tensor.shape[2:] == (length, length) else 1  # A mask is cut by its queries.
        if tensor.shape[axis] != length:
            warn(f"split_context=True leaves a tensor whole, since its second axis is not the sequence of {length}.")
            return tensor
        chunks = tensor.chunk(2 * self.ranks, axis)
        return torch.cat([chunks[self.rank], chunks[-1 - self.rank]], axis)

    def _prepared(self, batch: Any) -> Any:
        """Add what a transformers model would work out from the whole sequence, and cannot from a share of it."""
        if not isinstance(batch, Mapping):
            return batch
        if self.ranks > 1:
            _check_keys(batch)
        if not _has_sequences(inputs := batch.get("input_ids")):
            return batch
        added = {}
        if batch.get("position_ids") is None:
            added["position_ids"] = torch.arange(inputs.shape[1], device=inputs.device).repeat(len(inputs), 1)
        if _has_sequences(labels := batch.get("labels")) and batch.get("shift_labels") is None:
            added["shift_labels"] = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=_IGNORED_LABEL)
        return batch | added if isinstance(batch, dict | UserDict) else {**batch, **added}


def _has_sequences(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim >= 2


def _sequence_length(batch: Any) -> int:
    """The inputs give the length. Unless a key names them, they are the first tensor that has a second axis."""
    tensors = [batch.get(key) for key in _INPUT_KEYS] if isinstance(batch, Mapping) else []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(note, batch)
    for tensor in filter(_has_sequences, tensors):
        return int(tensor.shape[1])
    raise ConfigError(
        f"split_context=True found no tensor of shape (batch, sequence, ...) in this {type(batch).__name__}; make "
        "each sample a sequence of one fixed length, as Tokens(seq_len=) and Packed do."
    )


def _check_keys(batch: Mapping[Any, Any]) -> None:
    for key, value in batch.items():
        if str(key).startswith(("cu_seq_lens", "cu_seqlens")):
            raise ConfigError(
                f"split_context=True cannot cut a flattened batch, since its {key} would no longer be true; use rows "
                "of one length with position_ids."
            )
        if key in _PER_TOKEN_KEYS and _has_sequences(value) and value.shape[1] != (length := _sequence_length(batch)):
            raise ConfigError(
                f"split_context=True cannot cut {key} of shape {tuple(value.shape)} beside inputs of {length} tokens; "
                "give both the same second axis."
            )
