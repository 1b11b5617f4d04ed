"""Notices a `Loader` in the hands of Hugging Face's own `Trainer` or accelerate, where they would get it wrong.

Neither offers a loader a hook, so they are looked for among the callers. Nothing of theirs is imported.
"""

import sys
from types import FrameType

from feedline.errors import ConfigError, warn
from feedline.sampling.plan import Plan

_REMEDY = "use feedline.transformers.Trainer, which takes the same arguments"


def check_skipping(caller: FrameType) -> None:
    """`skip_first_batches` builds torch's loader from a `Loader`'s parts, without its epoch, draws or transform."""
    if not _is_in(caller, "accelerate.data_loader", "skip_first_batches"):
        return
    if caller.f_back is not None and caller.f_back.f_globals.get("__name__") == "transformers.trainer":
        raise ConfigError(f"transformers.Trainer would resume this Loader on the wrong batches; {_REMEDY}.")
    warn(
        "skip_first_batches replaces a Loader by torch's, with other random draws and no batch_transform; call "
        "loader.skip(steps) instead, or load the loader's state."
    )


def check_evaluation(plan: Plan) -> None:
    """The trainer gathers equal shapes only, and takes each rank's batch for the next run of the dataset."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("feedline.loading."):
        frame = frame.f_back
    if plan.ranks == 1 or frame is None or not _is_in(frame, "transformers.trainer", "evaluation_loop"):
        return
    if frame.f_locals.get("description") == "Prediction" and plan.batch_size > 1:
        fault = "return the predictions in the wrong order"
    elif plan.tail == "exact" and plan.order.length % plan.ranks and not plan.forces_padding(0):
        fault = f"abort on the last batch, since {plan.order.length} samples do not divide over the ranks"
    else:
        return
    raise ConfigError(f"On {plan.ranks} ranks over a Loader, transformers.Trainer would {fault}; {_REMEDY}.")


def _is_in(frame: FrameType, module: str, function: str) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, function)
