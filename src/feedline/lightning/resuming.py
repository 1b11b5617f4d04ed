"""The loaders that a data module hands to its trainer, and how they keep in step with it.

A trainer counts epochs and batches by itself, so the loader's own state is not enough. Lightning does not load that
state if `estimated_stepping_batches` was read. With `max_steps` it resumes a finished epoch for one more batch, and
gives `set_epoch` a number that is one too high.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from torch.utils.data import SequentialSampler

from feedline.errors import StateError, warn
from feedline.loading.hooks import plan_of, position_of, seek, share_position
from feedline.loading.lightning_internals import batches_fetched, batches_trained, count_epoch_as_begun, is_resuming
from feedline.loading.loader import Loader
from feedline.loading.position import Position, check_plain, check_version
from feedline.loading.samplers import SamplerView

VERSION = 1


@dataclass(frozen=True)
class ModuleState:
    """A data module's state. The keys are fixed for good."""

    loader: dict[str, Any] | None = None  # This is None until training has begun.
    global_batch_size: int = 0
    steps: int = 0  # This many batches of the epoch were trained on.
    epoch_steps: int = 0  # The epoch has this many batches, after `limit_train_batches`.
    trainer_epoch: int = 0

    def as_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    @staticmethod
    def from_dict(state: Any) -> "ModuleState":
        remedy = "pass the dict that DataModule.state_dict() returned"
        if not isinstance(state, Mapping):
            raise StateError(f"The state is a {type(state).__name__}; {remedy}.")
        check_version(state, VERSION)
        names = [field.name for field in fields(ModuleState)]
        if missing := [name for name in ("version", *names) if name not in state]:
            raise StateError(f"The state lacks {', '.join(missing)}; {remedy}.")
        loader, counts = state["loader"], {name: state[name] for name in names[1:]}
        if loader is not None:
            if not isinstance(loader, Mapping):
                raise StateError(f"The state has loader={loader!r}, which is not a loader's state; {remedy}.")
            counts |= {name: loader.get(name) for name in ("epoch", "position")}
        check_plain(counts, counts)
        for name, count in counts.items():
            if type(count) is not int or count < 0:
                raise StateError(f"The state has {name}={count!r}, which is not a whole number from 0; {remedy}.")
        return ModuleState(None if loader is None else dict(loader), *(state[name] for name in names[1:]))


class Progress:
    """How far one trainer has come through a module's training data. Without a trainer, it follows the user's loop."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.load(ModuleState())

    def load(self, saved: ModuleState) -> None:
        self._loaded = None if saved.loader is None else saved
        self._loader: Loader[Any] | None = None  # This is the loader that was read last.
        self._resumed_in: int | None = None  # This is the trainer's epoch at the first batch after loading.
        self._lead = 0  # The data's epoch is this far ahead of the trainer's.

    @property
    def has_loaded(self) -> bool:
        return self._loaded is not None

    def take_loaded(self) -> ModuleState | None:
        """Give up the loaded state, to a loader that keeps its own position from here on."""
        loaded, self._loaded = self._loaded, None
        return loaded

    def save(self) -> ModuleState:
        loader, trainer = self._loader, self.trainer
        if loader is None:
            return self._loaded or ModuleState()
        state, plan = loader.state_dict(), plan_of(loader)
        if trainer is None:
            steps = plan.count() - plan.count(state["position"])
            return ModuleState(state, plan.global_batch_size, steps, plan.count(), state["epoch"])
        steps = batches_trained(trainer)
        # A subclass may combine the loader with one that has no length.
        epoch_steps = trainer.num_training_batches if trainer.num_training_batches != float("inf") else steps + 1
        return ModuleState(state, plan.global_batch_size, steps, int(epoch_steps), trainer.current_epoch)

    def hand_over(self, loader: Loader[Any]) -> None:
        """Without a trainer, a new loader goes on from the one before, or from the loaded state."""
        if self._loader is not None:
            share_position(loader, self._loader)
        elif self._loaded is not None and self._loaded.loader is not None:
            loader.load_state_dict(self._loaded.loader)
        self._loader = loader

    def align(self, loader: Loader[Any]) -> None:
        """Put the loader at the batch that the trainer is about to ask for."""
        trainer = self.trainer
        count_epoch_as_begun(trainer)
        done = batches_fetched(trainer) if is_resuming(trainer) else 0
        if self._resumed_in is None:
            self._resumed_in = trainer.current_epoch
        elif self._resumed_in != trainer.current_epoch:
            self._loaded = None
        position = self._resume(self._loaded, loader, done) if self._loaded else _position_after(loader, done)
        epoch = trainer.current_epoch + self._lead
        Loader.set_epoch(loader, epoch)  # The loader's own method ignores calls while a trainer reads it.
        if done or loader is not self._loader:
            # This is never marked as the end, so that the trainer gets an empty pass and not the next epoch.
            seek(loader, Position(epoch, position))
        if position < plan_of(loader).order.length:
            self._loader = loader

    def _resume(self, saved: ModuleState, loader: Loader[Any], done: int) -> int:
        assert saved.loader is not None
        trainer, plan = self.trainer, plan_of(loader)
        is_over = saved.steps >= saved.epoch_steps or not is_resuming(trainer)
        is_midway = saved.steps > 0 and not is_over
        # After a checkpoint on an epoch's last batch, the trainer carries its count into a longer next epoch.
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
    plan = plan_of(loader)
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


class _InOrder(SamplerView, SequentialSampler):
    """Under `overfit_batches`, Lightning tries to rebuild a loader with any other sampler as a DataLoader."""


class ModuleLoader(Loader[Any]):
    """Reads a source of fixed length. A new one is made whenever the trainer asks, and `Progress` links them."""

    overfits = False
    progress: Progress | None = None  # Only a training loader has this.
    _is_trainers = False

    @property
    def sampler(self) -> Any:
        return _InOrder(self) if self.overfits else SamplerView(self)

    def set_epoch(self, epoch: int) -> None:
        # Only the loader that a trainer reads gets this call, which tells it from one made for a look at the data.
        self._is_trainers = self.progress is not None and is_fitting(self.progress.trainer)
        if not self._is_trainers:
            super().set_epoch(epoch)

    def _prepare_pass(self) -> None:
        # The trainer has not settled where it resumes until it asks for the first batch.
        if self._is_trainers and self.progress is not None and is_fitting(self.progress.trainer):
            self.progress.align(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "progress"}


class StreamLoader(Loader[Any]):
    """Reads a stream under a trainer, which fixes each epoch's length beforehand and may cut an epoch short.

    One loader serves a whole run, since it alone knows what was read. It counts its own epochs, and loses no sample.
    """

    _trainer: Any = None
    _offset = _carried = 0
    _length: int | None = None

    def set_epoch(self, epoch: int) -> None:
        if is_fitting(self._trainer):
            count_epoch_as_begun(self._trainer)
        elif self._trainer is None:
            super().set_epoch(epoch)

    def __len__(self) -> int:
        if self._trainer is None:
            return super().__len__()
        if self._length is None:
            self._length = self._carried + plan_of(self).count(self._offset)
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trainer": None}

    def hand_to(self, trainer: Any, loaded: ModuleState | None = None, goes_on: bool = True) -> "StreamLoader":
        """Get ready for a pass: over the rest of an unfinished epoch if `goes_on`, else over the next."""
        self._trainer, self._length, self._offset, self._carried = trainer, None, 0, 0
        if trainer is not None:
            trainer.reload_dataloaders_every_n_epochs = 1  # Otherwise it would keep the first epoch's length.
        if loaded is not None and loaded.loader is not None:
            self.load_state_dict(loaded.loader)
            if trainer is not None and is_resuming(trainer) and loaded.steps < loaded.epoch_steps:
                self._carried = loaded.steps
        position = position_of(self)
        if position.offset and not position.is_at_end:
            if goes_on:
                seek(self, position)
                self._offset = position.offset
            else:
                super().set_epoch(position.epoch + 1)
        return self

    def saved(self) -> ModuleState:
        state, trainer = self.state_dict(), self._trainer
        if trainer is None:
            return ModuleState(state)
        steps = batches_trained(trainer)
        return ModuleState(state, 0, steps, int(min(trainer.num_training_batches, len(self))), trainer.current_epoch)

    def _prepare_pass(self) -> None:
        """There is nothing to do, because `__len__` has already allowed for the steps that the trainer has counted."""


def is_fitting(trainer: Any) -> bool:
    return trainer is not None and trainer.state.fn == "fit" and trainer.state.status == "running"
