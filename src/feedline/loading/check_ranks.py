"""Compares what every rank of a job is about to read."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from feedline.errors import ConfigError
from feedline.loading.iterator import Setup
from feedline.ranks.topology import in_process_group
from feedline.runtime.batch_queue import engine_for
from feedline.runtime.collation import map_tensors
from feedline.runtime.processes.channel import bytes_of
from feedline.sources.protocol import digest

_FAILED, _SHARE = "failed", "data rank"


def check_ranks(look: Callable[[], tuple[Setup, dict[str, Any]]]) -> None:
    """`look` gives this rank's set-up and state. Its error is shared too, or other ranks would wait for ever."""
    if not in_process_group():
        if (ranks := look()[0].plan.ranks) > 1:
            raise ConfigError(f"check_ranks() needs a process group to reach {ranks} ranks; call init_process_group.")
        return
    cause = None
    try:
        report = _report(*look())
    except Exception as error:
        cause, report = error, {_FAILED: f"{type(error).__name__}: {error}"}
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, report)
    if problems := list(_problems(reports)):
        raise ConfigError(
            f"The ranks do not see the same data: {'; '.join(problems)}. Give every rank the same files, the same "
            "arguments and the same loaded state."
        ) from cause


def _report(setup: Setup, state: dict[str, Any]) -> dict[str, Any]:
    plan = setup.plan
    report = state | {"batch size": plan.batch_size, "data-parallel size": plan.ranks, "tail": plan.tail}
    # Every rank reads data rank 0's first batch: names and lengths can agree where contents do not.
    step = next(dataclasses.replace(plan, rank=0).steps(0, 0), None)
    if step is not None and setup.work.reads:
        hashes: list[str] = []

        def hash_tensor(tensor: torch.Tensor) -> torch.Tensor:
            hashes.append(digest(bytes_of(tensor.detach().cpu().to_dense()).numpy()))
            return tensor

        # A worker reads it, so that later workers do not inherit what the dataset opens on first use.
        work = dataclasses.replace(setup.work, workers=min(setup.work.workers, 1))
        with contextlib.closing(engine_for(work)(work)) as engine:
            map_tensors(hash_tensor, engine.submit(step, None).wait().batch)
        report["first batch"] = digest(*hashes)
    return report | {_SHARE: plan.rank}


def _problems(reports: list[dict[str, Any]]) -> Iterator[str]:
    if failed := [f"rank {rank} failed with {its[_FAILED]}" for rank, its in enumerate(reports) if _FAILED in its]:
        yield from failed
        return
    for topic in dict.fromkeys(topic for report in reports for topic in report if topic != _SHARE):
        values = {rank: report[topic] for rank, report in enumerate(reports) if topic in report}
        usual = Counter(values.values()).most_common(1)[0][0]
        example = next(rank for rank, value in values.items() if value == usual)
        for odd in dict.fromkeys(value for value in values.values() if value != usual):
            odd_ranks = [rank for rank, value in values.items() if value == odd]
            yield f"{topic} is {odd!r} on {_name(odd_ranks)} but {usual!r} on rank {example}"
    readers = Counter(report[_SHARE] for report in reports)
    shares = range(reports[0]["data-parallel size"])
    if len({readers[share] for share in shares}) > 1:
        crowded, lonely = max(shares, key=readers.__getitem__), min(shares, key=readers.__getitem__)
        crowd = [rank for rank, report in enumerate(reports) if report[_SHARE] == crowded]
        yield f"share {crowded} of the data is read by {_name(crowd)} but share {lonely} by {readers[lonely]} ranks"


def _name(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
