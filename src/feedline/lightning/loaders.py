"""The loaders that a data module hands to its trainer."""

from typing import Any

from torch.utils.data import SequentialSampler

from feedline.lightning.progress import Progress
from feedline.lightning.trainer import is_fitting
from feedline.loading.cursor import Place
from feedline.loading.iteration import Setup
from feedline.loading.loader import Loader
from feedline.loading.views import SamplerView
from feedline.sampling.plan import Plan


class _InOrder(SamplerView, SequentialSampler):
    """Under `overfit_batches`, Lightning tries to rebuild a loader with any other sampler as a DataLoader."""


class ModuleLoader(Loader[Any]):
    overfits = False
    progress: Progress | None = None  # for training
    _is_trainers = False

    @property
    def sampler(self) -> Any:
        return _InOrder(self) if self.overfits else SamplerView(self)

    def set_epoch(self, epoch: int) -> None:
        # Only the loader that a trainer reads gets this call, which tells it from one made for a look at the data.
        self._is_trainers = self.progress is not None and is_fitting(self.progress.trainer)
        if not self._is_trainers:
            super().set_epoch(epoch)

    def _begin(self) -> tuple[Setup, Place]:
        # Not before the first batch has the trainer settled where it resumes.
        if self._is_trainers and self.progress is not None and is_fitting(self.progress.trainer):
            self.progress.place(self)
        return super()._begin()

    def _follow_trainer(self, plan: Plan) -> None:
        """`progress` has done so."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "progress"}
