"""A stream under a trainer, which fixes each epoch's length beforehand and may cut an epoch short."""

from typing import Any

from feedline.lightning.progress import Saved
from feedline.lightning.trainer import batch_counts, count_epoch_as_begun, is_fitting
from feedline.loading.loader import Loader
from feedline.sampling.plan import Plan


class StreamLoader(Loader[Any]):
    """One for a whole run, since it alone knows what was read. It counts its own epochs, and loses no sample."""

    _trainer: Any = None
    _position = _carried = 0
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
            self._length = self._carried + self._plan().count(self._position)
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_trainer": None}

    def hand_to(self, trainer: Any, loaded: Saved | None = None, goes_on: bool = True) -> "StreamLoader":
        """Get ready for a pass: over the rest of an unfinished epoch if `goes_on`, else over the next."""
        self._trainer, self._length, self._position, self._carried = trainer, None, 0, 0
        if trainer is not None:
            trainer.reload_dataloaders_every_n_epochs = 1  # or it would keep the first epoch's length
        if loaded is not None and loaded.loader is not None:
            self.load_state_dict(loaded.loader)
            if trainer is not None and trainer.fit_loop.restarting and loaded.steps < loaded.epoch_steps:
                self._carried = loaded.steps
        cursor = self._cursor
        if cursor.place.position and not cursor.is_at_end:
            if goes_on:
                cursor.jump(cursor.place, at_end=False)
                self._position = cursor.place.position
            else:
                cursor.set_epoch(cursor.place.epoch + 1)
        return self

    def saved(self) -> Saved:
        state, trainer = self.state_dict(), self._trainer
        if trainer is None:
            return Saved(state)
        steps = batch_counts(trainer).processed
        return Saved(state, 0, steps, int(min(trainer.num_training_batches, len(self))), trainer.current_epoch)

    def _follow_trainer(self, plan: Plan) -> None:
        """Its length has allowed for the trainer's count."""
