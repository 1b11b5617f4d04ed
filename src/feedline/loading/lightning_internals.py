"""Holds a bare loader to the step that a resumed Lightning trainer is at.

Lightning does not load a loader's state if `estimated_stepping_batches` was read, and would then replay the epoch's
start in silence. It offers a loader no hook, so its loop is found among the callers.
"""

import sys
from types import FrameType
from typing import Any

from feedline.errors import StateError
from feedline.loading.cursor import Cursor, Place
from feedline.sampling.plan import Plan

_PACKAGES = ("lightning.", "pytorch_lightning.")


def follow(loader: Any, cursor: Cursor, plan: Plan) -> None:
    loop = _calling_loop()
    if loop is None or loop.trainer.train_dataloader is not loader or not loop.trainer.fit_loop.restarting:
        return
    done, (epoch, position) = loop.batch_progress.current.ready, cursor.place
    if done and position == 0:
        cursor.jump(Place(epoch, plan.position_after(0, done)), at_end=False)  # at the end, the pass is empty
    elif done and not cursor.is_at_end and -(-position // plan.global_batch_size) != done:
        raise StateError(
            f"The checkpoint is from step {done} of an epoch, at sample {position}, and the global batch is now "
            f"{plan.global_batch_size}. Lightning counts the epoch's steps itself, so it would skip samples; use the "
            "same global batch, or resume from a checkpoint saved in on_train_epoch_end."
        )


def _calling_loop() -> Any:
    """Lightning's training loop, if it asks for the batch itself and not through the user's code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (module := frame.f_globals.get("__name__", "")).startswith(("feedline.", *_PACKAGES)):
        if module.endswith(".loops.training_epoch_loop"):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
