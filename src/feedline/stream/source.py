"""The base of every kind of stream: a growing source for a `Loader`, and a fixed snapshot for anything else."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from feedline.errors import ConfigError
from feedline.image.translate.recognize import Transform, check_callable
from feedline.ranks.topology import Topology
from feedline.sources.growing import EpochRange, GrowingSource
from feedline.sources.protocol import Reader
from feedline.stream.epoch_dataset import EpochDataset, FieldSelection
from feedline.stream.jobs import first_proposed, fresh_name, shared_name
from feedline.stream.log import Consumer, Coverage, Log, Mode, Rows

Fields = str | Sequence[str] | Mapping[str, str] | type[dict[str, Any]] | None

_PAIR = ("samples", "targets")

# This counts the sources of each kind that the process has built. All ranks build theirs in the same order, so the
# count names the same source on each of them.
_built: Counter[str] = Counter()


class Stream(GrowingSource):
    """A subclass supplies `_open` and `_label`. The server is not contacted until samples are needed."""

    def __init__(
        self, name: str, fields: Fields, mode: Mode, window: int | None, reader: str | None, transform: Transform | None
    ) -> None:
        _check_fields(fields)
        check_callable(transform=transform)
        if reader is not None and (not isinstance(reader, str) or not reader):
            raise ConfigError(f"reader={reader!r} cannot name a job; pass some text, or None for a fresh name.")
        self.transform = transform
        self._fields, self._coverage, self._job = fields, Coverage(mode, window), reader
        self._reads_once = mode == "once"
        # A DataLoader may copy this source to its workers before the snapshot is taken. They find it by this name.
        self._snapshot_job = reader or fresh_name()
        self._snapshot: EpochDataset | None = None
        kind = f"snapshot/{name}/{mode}/{window}"
        _built[kind] += 1
        self._snapshot_purpose = f"{kind}/{_built[kind]}"

    def _open(self, job: str) -> Log:
        """Make a new view of the log for the job of this name."""
        raise NotImplementedError

    def _label(self) -> str:
        """Name the log in states. The name holds no address, so that the server may move."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._take_snapshot())

    def __getitem__(self, index: int) -> Any:
        return self._take_snapshot()[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not Stream.__getitem__:
            return [self[index] for index in indices]
        return self._take_snapshot().__getitems__(indices)

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        return self._take_snapshot()._reader(dtype)

    def _identity(self) -> str:
        return f"{self._label()} {self._coverage.mode} {self._coverage.window}"

    def _subscribe(self, topology: Topology, loader_name: str) -> Consumer:
        if type(self).__getitem__ is not Stream.__getitem__:
            raise ConfigError(
                f"{type(self).__name__} overrides __getitem__, which a Loader does not call on a stream; put that code "
                "in its transform instead."
            )
        job = self._job or shared_name(topology, loader_name)
        return Consumer(self._open(job), job, self._coverage, self._dataset)

    def _dataset(self, rows: Rows, epoch_range: EpochRange) -> EpochDataset:
        return EpochDataset(rows, epoch_range, self._select(rows), self.transform)

    def _select(self, rows: Rows) -> FieldSelection:
        fields, available = self._fields, rows.fields
        if not available:  # The stream ended before its first chunk.
            return FieldSelection(())
        if fields is None and set(available) == set(_PAIR):
            return FieldSelection(_PAIR)
        if fields is None or isinstance(fields, type) or (fields == "dict" and "dict" not in available):
            # The transform takes the first field, which must not depend on the order in which some writer named them.
            names = tuple(sorted(available, key=lambda name: name != "samples"))
            return FieldSelection(names, names)
        names = field_names(fields)
        if missing := [name for name in names if name not in available]:
            raise ConfigError(f"The stream has no field {missing[0]!r}; choose fields= from {', '.join(available)}.")
        return FieldSelection(names, tuple(fields) if isinstance(fields, Mapping) else None, isinstance(fields, str))

    def _take_snapshot(self) -> EpochDataset:
        """Return the snapshot, which is taken at the first call."""
        if self._snapshot is None:
            # All ranks must find the same length, under a DistributedSampler or in a Subset too.
            job = self._snapshot_job = self._job or first_proposed(self._snapshot_purpose, self._snapshot_job)
            consumer = Consumer(self._open(job), job, Coverage("snapshot", self._coverage.window), self._dataset)
            try:
                self._snapshot = consumer.dataset(consumer.epoch_range(0, None, 1))
            finally:
                consumer.close()
        self._snapshot.transform = self.transform
        return self._snapshot


def field_names(fields: str | Sequence[str] | Mapping[str, str]) -> tuple[str, ...]:
    """Return the stream's fields that `fields=` names."""
    return (fields,) if isinstance(fields, str) else tuple(fields.values() if isinstance(fields, Mapping) else fields)


def _check_fields(fields: Any) -> None:
    if fields is None or fields is dict or isinstance(fields, str):
        return
    names = [*fields, *fields.values()] if isinstance(fields, Mapping) else fields
    if not isinstance(names, Sequence) or not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(
            f"fields={fields!r} does not name fields; pass one name, a tuple of names, a mapping from the batch's keys "
            "to names, or dict for all of them."
        )
