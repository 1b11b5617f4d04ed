"""What each stage of a pipeline keeps of a batch."""

from typing import Any, Literal

from feedline.errors import ConfigError
from feedline.ranks.topology import Topology
from feedline.runtime.structure import like

Part = Literal["all", "inputs", "targets", "nothing"]


def part_for(topology: Topology, split_stages: bool) -> Part:
    if not split_stages or topology.pipeline_parallel == 1:
        return "all"
    if topology.pipeline_rank == 0:
        return "inputs"
    return "targets" if topology.pipeline_rank == topology.pipeline_parallel - 1 else "nothing"


def keep(part: Part, batch: Any) -> Any:
    if part in ("all", "nothing"):
        return batch
    if callable(own_method := getattr(batch, f"only_{part}", None)):
        return own_method()
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise ConfigError(
            f"split_stages=True cannot tell inputs from targets in this {type(batch).__name__}; make each sample an "
            "(input, target) pair, or give the batch only_inputs() and only_targets() methods."
        )
    inputs, *targets = batch
    kept = [inputs, *[None] * len(targets)] if part == "inputs" else [None, *targets]
    return like(batch, kept) if isinstance(batch, tuple) else tuple(kept)
