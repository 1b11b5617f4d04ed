"""What the data modules need of a `Trainer`."""

from typing import Any

from feedline.ranks.topology import Topology


def is_fitting(trainer: Any) -> bool:
    return trainer is not None and trainer.state.fn == "fit" and trainer.state.status == "running"


def is_overfitting(trainer: Any) -> bool:
    return is_fitting(trainer) and trainer.overfit_batches > 0


def batch_counts(trainer: Any) -> Any:
    """How many of the epoch's batches are `ready` (fetched) and `processed` (trained on)."""
    return trainer.fit_loop.epoch_loop.batch_progress.current


def count_epoch_as_begun(trainer: Any) -> None:
    """Resumed from an epoch's last batch, Lightning runs the next epoch without counting it as begun.

    It would then take every later mid-epoch checkpoint for an epoch's end, and not resume from it.
    """
    epochs = trainer.fit_loop.epoch_progress
    if getattr(trainer.fit_loop, "restarted_mid_epoch", False) and epochs.current.ready == epochs.current.processed:
        epochs.increment_ready()
        epochs.increment_started()


def topology_of(trainer: Any) -> Topology | None:
    """The trainer's own ranks, which need not be the launcher's. None if it cannot tell."""
    if trainer is None:
        return None
    if trainer.world_size == 1:
        return Topology()
    if trainer.state.status != "running":
        return None  # its processes may have ended, and left this one alone
    if (mesh := getattr(trainer.strategy, "device_mesh", None)) is not None:
        return Topology.from_mesh(mesh)
    ranks = trainer.distributed_sampler_kwargs or {"rank": trainer.global_rank, "num_replicas": trainer.world_size}
    return Topology(ranks["rank"], ranks["num_replicas"])
