"""The loaders that a `Trainer` iterates over, and the gathering of an evaluation's results."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import gather_object, recursively_apply

from feedline.errors import ConfigError
from feedline.loading.hooks import plan_of, silence
from feedline.loading.loader import Loader
from feedline.ranks.topology import Topology
from feedline.sampling.plan import Plan, WholeBatchPlan
from feedline.transformers.inputs import ModelInputs


class TrainerLoader(Loader[Any]):
    """Hands over each batch as the model's keyword arguments."""

    def __init__(self, dataset: Any, inputs: ModelInputs, **options: Any) -> None:
        super().__init__(dataset, collate_fn=inputs.collate_fn, **options)
        self._finish = inputs.finish
        silence(self, "padding")  # The stock trainer evens out an epoch's last step with repeats too.
        if inputs.collate_fn is not None:
            silence(self, "native")  # Under a trainer, a collator is the ordinary way.

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            yield self._finish(batch)


class EndlessLoader(TrainerLoader):
    """A trainer needs epochs of one length, so it sees all of a stream's as a single one of unknown length."""

    def __len__(self) -> int:
        raise TypeError("A stream has no length under a Trainer; set max_steps.")

    def __iter__(self) -> Iterator[Any]:
        while not self.finished:
            yield from super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        pass


class EvaluationLoader(TrainerLoader, DataLoaderStateMixin):  # type: ignore[misc]
    """Deals the batches of a one-process run to the ranks in turn, so that the results are that run's too.

    A rank that is left without a batch in the last step gets a spare one, whose results `gather` drops.
    """

    def __init__(self, dataset: Any, inputs: ModelInputs, *, topology: Topology, **options: Any) -> None:
        super().__init__(dataset, inputs, topology=topology, **options)
        self.gradient_state = GradientState()  # The trainer learns through this which batch is the last.
        self._speaks_for_peers = topology.tensor_rank == 0
        self._counted = 0  # This many samples of the latest batch count.

    def __iter__(self) -> Iterator[Any]:
        self.set_epoch(0)  # Any random masking is then the same in every evaluation.
        self.begin()
        try:
            for batch, step in zip(super().__iter__(), plan_of(self).steps(0, 0), strict=True):
                self._counted = step.real if self._speaks_for_peers else 0
                self.end_of_dataloader = not step.steps_left
                yield batch
        finally:
            self.end()

    def _plan(self) -> Plan:
        return WholeBatchPlan(**vars(super()._plan()))

    def check_labels(self, labels: Any) -> None:
        """The trainer pads each tensor across the ranks in turn, so it would hang on lists of unequal length."""
        if not any(isinstance(each, list) for each in (labels if isinstance(labels, tuple) else [labels])):
            return
        plan = plan_of(self)
        if plan.ranks > 1 and plan.batch_size > 1 and plan.order.length % plan.global_batch_size:
            raise ConfigError(
                f"Labels that are a list cannot be gathered from {plan.ranks} ranks, since {plan.order.length:,} "
                f"samples do not fill global batches of {plan.global_batch_size}; set prediction_loss_only=True, or "
                "evaluate in one process."
            )

    def gather(self, accelerator: Accelerator, as_objects: bool, results: Any) -> Any:
        """Join all ranks' results for the latest step, in the dataset's order."""

        def counted(tensor: torch.Tensor) -> torch.Tensor:
            rows = tensor if tensor.ndim else tensor[None]
            # The loss comes repeated for a full batch. A tensor of another length may have no row for each sample.
            return rows[: self._counted] if len(rows) == self.batch_size or not self._counted else rows

        def gather_tensor(tensor: torch.Tensor) -> torch.Tensor:
            rows = counted(tensor)
            counts = accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
            padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
            shares = accelerator.gather(padded).tensor_split(len(counts))
            return torch.cat([share[:count] for share, count in zip(shares, counts, strict=True)])

        if not as_objects and _has_only_tensors(results):
            return recursively_apply(gather_tensor, results)
        own = counted(results) if isinstance(results, torch.Tensor) else results
        return _joined(gather_object([own] if self._counted else []), accelerator.device)


def _joined(parts: list[Any], device: torch.device) -> Any:
    """Join the ranks' results. A tuple or a dict holds several outputs, and a list one item for each sample."""
    first = parts[0]
    if isinstance(first, tuple):
        return tuple(_joined(list(each), device) for each in zip(*parts, strict=True))
    if isinstance(first, Mapping):
        return {name: _joined([part[name] for part in parts], device) for name in first}
    if isinstance(first, torch.Tensor) and all(part.shape[1:] == first.shape[1:] for part in parts):
        return torch.cat([(part if part.ndim else part[None]).to(device) for part in parts])
    if isinstance(first, np.ndarray) and all(part.shape[1:] == first.shape[1:] for part in parts):
        return np.concatenate(parts)
    if isinstance(first, list | torch.Tensor | np.ndarray):
        return [item for part in parts for item in part]
    return first if first is None or len(parts) == 1 else parts


def _has_only_tensors(results: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, results, error_on_other_type=True)
    except TypeError:
        return False
    return True
