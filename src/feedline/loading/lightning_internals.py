"""All that Feedline uses of the inside of Lightning's loops. tests/lightning/test_lightning_internals.py guards it.

It lives here, and imports nothing of Lightning, because a bare `Loader` under a trainer needs it too.
"""

import re
import sys
from types import FrameType
from typing import Any

from feedline.errors import StateError
from feedline.loading.position import Position
from feedline.sampling.plan import Plan

_PACKAGES = ("feedline.", "lightning.", "pytorch_lightning.")
_OLDEST = 2, 5


def version_problem(package: str) -> str | None:
    """Say what is wrong if this imported package, `lightning` or `pytorch_lightning`, is too old."""
    version = sys.modules[package].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST:
        return None
    upgrade = f'pip install "{package}>={_OLDEST[0]}.{_OLDEST[1]}"'
    return f"{package} {version} would repeat a batch when it resumes, so Feedline cannot resume on it; run {upgrade}."


def is_resuming(trainer: Any) -> bool:
    """Tell whether the trainer is starting from a checkpoint, and refuse that if it would miscount the batches."""
    if not trainer.fit_loop.restarting:
        return False
    if problem := version_problem(type(trainer.fit_loop.epoch_progress).__module__.partition(".")[0]):
        raise StateError(problem)
    return True


def batches_fetched(trainer: Any) -> int:
    """Count the batches of the running epoch that the trainer has asked for."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def batches_trained(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.processed)


def count_epoch_as_begun(trainer: Any) -> None:
    """Count the epoch that follows a resume from an epoch's last batch as begun, which Lightning fails to do.

    It would then take every later mid-epoch checkpoint for an epoch's end, and not resume from it.
    """
    epochs = trainer.fit_loop.epoch_progress
    if getattr(trainer.fit_loop, "restarted_mid_epoch", False) and epochs.current.ready == epochs.current.processed:
        epochs.increment_ready()
        epochs.increment_started()


def steps_resumed_by_caller(loader: Any) -> int:
    """Count the steps that a resumed trainer has already taken in this epoch, if one is asking `loader` for a batch.

    Lightning does not load a loader's state if `estimated_stepping_batches` was read, and would then replay the epoch's
    start in silence. It offers a loader no hook, so its loop is looked for among the callers, up to the user's code.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and (module := frame.f_globals.get("__name__", "")).startswith(_PACKAGES):
        if module.endswith(".loops.training_epoch_loop"):
            trainer = getattr(frame.f_locals.get("self"), "trainer", None)
            is_resumed_on_loader = trainer is not None and trainer.train_dataloader is loader and is_resuming(trainer)
            return batches_fetched(trainer) if is_resumed_on_loader else 0
        frame = frame.f_back
    return 0


def position_to_resume(position: Position, plan: Plan, done: int) -> Position | None:
    """Return where a loader must go to match a trainer that has taken `done` steps, or None if it is there already."""
    if position.offset == 0:
        # This is never marked as the end, so that the trainer gets an empty pass and not the next epoch.
        return Position(position.epoch, plan.position_after(0, done))
    if not position.is_at_end and -(-position.offset // plan.global_batch_size) != done:
        raise StateError(
            f"The checkpoint is from step {done} of an epoch, at sample {position.offset}, and the global batch is now "
            f"{plan.global_batch_size}. Lightning counts the epoch's steps itself, so it would skip samples; use the "
            "same global batch, or resume from a checkpoint saved in on_train_epoch_end."
        )
    return None
