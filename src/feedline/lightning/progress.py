"""Keeps the training loader in step with a trainer, which counts epochs and batches by itself.

The loader's own state is not enough. Lightning does not load it if `estimated_stepping_batches` was read, and with
`max_steps` it resumes a finished epoch for one more batch and gives `set_epoch` a number that is one too high.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from feedline.errors import StateError, warn
from feedline.lightning.trainer import batch_counts, count_epoch_as_begun
from feedline.loading.cursor import Place
from feedline.loading.loader import Loader

VERSION = 1


@dataclass(frozen=True)
class Saved:
    """A data module's state. The keys are fixed for good."""

    loader: dict[str, Any] | None = None  # None until training has begun
    global_batch_size: int = 0
    steps: int = 0  # batches of the epoch that were trained on
    epoch_steps: int = 0  # of how many, after `limit_train_batches`
    trainer_epoch: int = 0

    def as_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @staticmethod
    def from_dict(state: Any) -> "Saved":
        remedy = "pass the dict that DataModule.state_dict() returned"
        if not isinstance(state, Mapping):
            raise StateError(f"The state is a {type(state).__name__}; {remedy}.")
        if state.get("version", VERSION) != VERSION:
            raise StateError(
                f"The state has version {state['version']!r} and this Feedline reads version {VERSION}; upgrade "
                "Feedline."
            )
        names = [field.name for field in fields(Saved)]
        if missing := [name for name in ("version", *names) if name not in state]:
            raise StateError(f"The state lacks {', '.join(missing)}; {remedy}.")
        loader, counts = state["loader"], {name: state[name] for name in names[1:]}
        if loader is not None:
            if not isinstance(loader, Mapping):
                raise StateError(f"The state has loader={loader!r}, which is not a loader's state; {remedy}.")
            counts |= {name: loader.get(name) for name in ("epoch", "position")}
        for name, count in counts.items():
            if type(count) is not int or count < 0:
                raise StateError(f"The state has {name}={count!r}, which is not a whole number from 0; {remedy}.")
        return Saved(None if loader is None else dict(loader), *(state[name] for name in names[1:]))


class Progress:
    """How far one trainer has come through a module's training data. Without a trainer, how far its user has."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.load(Saved())

    def load(self, saved: Saved) -> None:
        self._loaded = None if saved.loader is None else saved
        self._loader: Loader[Any] | None = None  # the one that was read last
        self._resumed_in: int | None = None  # the trainer's epoch
        self._lead = 0  # the data's epoch less the trainer's

    @property
    def has_loaded(self) -> bool:
        return self._loaded is not None

    def take_loaded(self) -> Saved | None:
        """For a loader that keeps its own place from here on."""
        loaded, self._loaded = self._loaded, None
        return loaded

    def save(self) -> Saved:
        loader, trainer = self._loader, self.trainer
        if loader is None:
            return self._loaded or Saved()
        state, plan = loader.state_dict(), loader._plan()
        if trainer is None:
            steps = plan.count() - plan.count(state["position"])
            return Saved(state, plan.global_batch_size, steps, plan.count(), state["epoch"])
        steps = batch_counts(trainer).processed
        # A subclass may combine the loader with one that has no length.
        epoch_steps = trainer.num_training_batches if trainer.num_training_batches != float("inf") else steps + 1
        return Saved(state, plan.global_batch_size, steps, int(epoch_steps), trainer.current_epoch)

    def hand_over(self, loader: Loader[Any]) -> None:
        """Without a trainer, a new loader goes on from the one before, or from the loaded state."""
        if self._loader is not None:
            loader._cursor = self._loader._cursor
        elif self._loaded is not None and self._loaded.loader is not None:
            loader.load_state_dict(self._loaded.loader)
        self._loader = loader

    def place(self, loader: Loader[Any]) -> None:
        """Put the loader at the batch that the trainer is about to ask for."""
        trainer = self.trainer
        count_epoch_as_begun(trainer)
        done = batch_counts(trainer).ready if trainer.fit_loop.restarting else 0
        if self._resumed_in is None:
            self._resumed_in = trainer.current_epoch
        elif self._resumed_in != trainer.current_epoch:
            self._loaded = None
        position = self._resume(self._loaded, loader, done) if self._loaded else _position_after(loader, done)
        epoch = trainer.current_epoch + self._lead
        loader._cursor.set_epoch(epoch)
        if done or loader is not self._loader:
            loader._cursor.jump(Place(epoch, position), at_end=False)  # at the end, the pass is empty
        if position < loader._plan().order.length:
            self._loader = loader

    def _resume(self, saved: Saved, loader: Loader[Any], done: int) -> int:
        assert saved.loader is not None
        trainer, plan = self.trainer, loader._plan()
        is_over = saved.steps >= saved.epoch_steps or not trainer.fit_loop.restarting
        is_midway = saved.steps > 0 and not is_over
        # Saved at an epoch's last batch, the trainer carries its count into the next epoch if that is longer.
        is_miscounted = done > 0 and is_over and trainer.current_epoch != saved.trainer_epoch
        if saved.global_batch_size != plan.global_batch_size and (is_midway or is_miscounted):
            raise StateError(
                f"The checkpoint is from step {saved.steps} of an epoch with a global batch of "
                f"{saved.global_batch_size}, and the global batch is now {plan.global_batch_size}. Lightning counts "
                f"the epoch's steps itself, so it would skip samples; pass global_batch_size={saved.global_batch_size}"
                ", or resume from a checkpoint saved in on_train_epoch_end."
            )
        _check_source(loader, saved.loader, is_midway)
        is_next_epoch = done == 0 and saved.steps > 0
        self._lead = saved.loader["epoch"] + is_next_epoch - trainer.current_epoch
        if is_over and done:
            return plan.order.length
        # The last two steps may share their samples differently on another number of ranks.
        position: int = saved.loader["position"]
        return position if -(-position // plan.global_batch_size) == done else _position_after(loader, done)


def _position_after(loader: Loader[Any], steps: int) -> int:
    plan = loader._plan()
    # Lightning starts a loader again if it is combined with a longer one.
    return plan.position_after(0, steps % plan.count()) if plan.count() else 0


def _check_source(loader: Loader[Any], saved: Mapping[str, Any], is_midway: bool) -> None:
    differences = [
        f"{key} was {saved.get(key)!r} and is now {value!r}"
        for key, value in loader.state_dict().items()
        if key not in ("epoch", "position") and saved.get(key) != value
    ]
    if not differences:
        return
    message = f"The checkpoint is from other training data or another order: {'; '.join(differences)}."
    if is_midway:
        raise StateError(f"{message} Use the same, or resume from a checkpoint saved in on_train_epoch_end.")
    warn(f"{message} The next epoch reads what is given now.")
