"""What every kind of stream is to its user: a source for a `Loader`, and a fixed snapshot for anything else."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from feedline.errors import ConfigError
from feedline.image.translate.recognize import Transform, check_callable
from feedline.ranks.topology import Topology
from feedline.sources.growing import EpochRange, GrowingSource, Subscription
from feedline.sources.protocol import Reader
from feedline.stream.jobs import first_proposed, fresh_name, shared_name
from feedline.stream.log import Log, Rows
from feedline.stream.modes import Coverage, Mode
from feedline.stream.samples import StreamCut
from feedline.stream.selection import Fields, Selection, check_fields, select
from feedline.stream.subscription import LogSubscription

# How many sources of each kind this process has built. All ranks build theirs in one order.
_built: Counter[str] = Counter()


class Stream(GrowingSource):
    """A subclass supplies `_open` and `_label`. Nothing is asked of the server until the samples are."""

    def __init__(
        self,
        name: str,
        *,
        fields: Fields,
        mode: Mode,
        window: int | None,
        reader: str | None,
        transform: Transform | None,
    ) -> None:
        check_fields(fields)
        check_callable(transform=transform)
        if reader is not None and (not isinstance(reader, str) or not reader):
            raise ConfigError(f"reader={reader!r} cannot name a job; pass some text, or None for a fresh name.")
        self.transform = transform
        self._fields, self._coverage, self._job = fields, Coverage(mode, window), reader
        self._reads_once = mode == "once"
        # Copies in a DataLoader's workers may be made before the snapshot is, and find it under this name.
        self._snapshot_job = reader or fresh_name()
        self._snapshot: StreamCut | None = None
        kind = f"snapshot/{name}/{mode}/{window}"
        _built[kind] += 1
        self._snapshot_purpose = f"{kind}/{_built[kind]}"

    def _open(self, job: str) -> Log:
        """A new view of the log, for the job of this name."""
        raise NotImplementedError

    def _label(self) -> str:
        """Names the log in states, wherever it lies."""
        raise NotImplementedError

    def _select(self, available: Sequence[str]) -> Selection:
        return select(self._fields, available)

    def __len__(self) -> int:
        return len(self._fixed())

    def __getitem__(self, index: int) -> Any:
        return self._fixed()[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not Stream.__getitem__:
            return [self[index] for index in indices]
        return self._fixed().__getitems__(indices)

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return self._fixed()._reader(dtype)

    def _identity(self) -> str:
        return f"{self._label()} {self._coverage.mode} {self._coverage.window}"

    def _subscribe(self, topology: Topology, loader_name: str) -> Subscription:
        if type(self).__getitem__ is not Stream.__getitem__:
            raise ConfigError(
                f"{type(self).__name__} overrides __getitem__, which a Loader does not call on a stream; put that code "
                "in its transform instead."
            )
        job = self._job or shared_name(topology, loader_name)
        return LogSubscription(self._open(job), job, self._coverage, self._dataset)

    def _dataset(self, rows: Rows, cut: EpochRange) -> StreamCut:
        # A stream that ended before its first chunk has no fields.
        return StreamCut(rows, cut, self._select(list(rows.fields)) if rows.fields else Selection(()), self.transform)

    def _fixed(self) -> StreamCut:
        if self._snapshot is None:
            # Under a DistributedSampler or in a Subset, too, all ranks must find one length.
            self._snapshot_job = self._job or first_proposed(self._snapshot_purpose, self._snapshot_job)
            job, coverage = self._snapshot_job, Coverage("snapshot", self._coverage.window)
            subscription = LogSubscription(self._open(job), job, coverage, self._dataset)
            try:
                self._snapshot = subscription.dataset(subscription.epoch_range(0, None, 1))
            finally:
                subscription.close()
        self._snapshot.transform = self.transform
        return self._snapshot
