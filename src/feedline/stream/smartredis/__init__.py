"""Reads what SmartSim's `TrainingDataUploader`, or any SmartRedis client, appends to a list."""

import contextlib
import copy
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.errors import ConfigError, StreamError, whole_number
from feedline.image.translate.recognize import Transform
from feedline.sources.growing import EpochRange
from feedline.sources.protocol import digest
from feedline.stream.log import Log, Rows
from feedline.stream.modes import Mode
from feedline.stream.samples import StreamCut
from feedline.stream.selection import Fields, Selection
from feedline.stream.server import Server, check_timeout
from feedline.stream.smartredis.chunks import ChunkRows
from feedline.stream.smartredis.datasets import Datasets
from feedline.stream.smartredis.environment import prefixes_of, urls_of
from feedline.stream.smartredis.log import ListLog, Wanted
from feedline.stream.smartredis.watch import Watch
from feedline.stream.source import Stream


class SmartRedisList(Stream):
    """The rows of the datasets on the aggregation list `name`. docs/smartsim.md describes every argument.

    `SSDB`, `SR_DB_TYPE` and `SSKEYIN` are read here, once, for the arguments that are left out.
    """

    def __init__(
        self,
        name: str,
        *,
        address: str | None = None,
        cluster: bool | None = None,
        sample_name: str | None = None,
        target_name: str | None = None,
        producers: Sequence[str] | None = None,
        cache_bytes: int = 1 << 30,
        fields: Fields = None,
        mode: Mode = "all",
        window: int | None = None,
        reader: str | None = None,
        timeout: float | None = 600,
        transform: Transform | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"name={name!r} cannot name a list; pass the uploader's list_name.")
        super().__init__(name, fields=fields, mode=mode, window=window, reader=reader, transform=transform)
        self._name, self._wanted = name, _wanted(sample_name, target_name, fields)
        self._prefixes = prefixes_of(producers)
        self._cache_bytes = whole_number("cache_bytes", cache_bytes, 0)
        self._server = Server(*urls_of(address, cluster), timeout=check_timeout(timeout))

    @property
    def metadata(self) -> dict[str, Any]:
        """The fields of the list's info dataset. Waits for that or for the list, and is empty if only the list came."""
        datasets, deadline = self._datasets(), time.monotonic() + self._server.timeout
        watch = Watch(datasets.server, [*datasets.lists, *datasets.infos])
        with contextlib.closing(datasets.server), contextlib.closing(watch):
            while not any(datasets.lengths()) and datasets.info() is None:
                if (left := deadline - time.monotonic()) <= 0:
                    raise StreamError(
                        f"Timed out after {self._server.timeout:g} s waiting for the info or the first dataset of the "
                        f"{datasets}. {ListLog.advice}, or raise timeout=."
                    )
                watch.wait(left)
            return datasets.info() or {}

    @property
    def num_classes(self) -> int | None:
        count = self.metadata.get("num_classes")
        return None if count is None else int(count)

    def __repr__(self) -> str:
        window = "" if self._coverage.window is None else f", window={self._coverage.window}"
        return f"SmartRedisList({self._name!r}, address={str(self._server)!r}, mode={self._coverage.mode!r}{window})"

    def _label(self) -> str:
        return f"smartredis {json.dumps([self._name, self._prefixes, *self._wanted])}"

    def _open(self, job: str) -> Log:
        return ListLog(self._datasets(), digest(self._label()), self._wanted, self._cache_bytes)

    def _datasets(self) -> Datasets:
        return Datasets(copy.copy(self._server), self._name, self._prefixes)  # with connections of its own, to close

    def _dataset(self, rows: Rows, cut: EpochRange) -> StreamCut:
        assert isinstance(rows, ChunkRows)
        if self._fields is not None:
            return super()._dataset(rows, cut)
        return StreamCut(rows, cut, Selection(rows.names, bare=len(rows.names) == 1), self.transform)


def _wanted(sample_name: Any, target_name: Any, fields: Fields) -> Wanted:
    if sample_name is not None and (not isinstance(sample_name, str) or not sample_name):
        raise ConfigError(f"sample_name={sample_name!r} cannot name a tensor; pass its name, or leave it out.")
    if target_name is not None and not isinstance(target_name, str):
        raise ConfigError(f'target_name={target_name!r} cannot name a tensor; pass its name, or "" for no targets.')
    if fields is None:
        return Wanted(sample_name, target_name, None)
    if (sample_name, target_name) != (None, None):
        raise ConfigError(f"fields={fields!r} already chooses the tensors; leave out sample_name= and target_name=.")
    if isinstance(fields, type) or fields == "dict":
        return Wanted(None, None, ())
    names = [fields] if isinstance(fields, str) else fields.values() if isinstance(fields, Mapping) else fields
    return Wanted(None, None, tuple(sorted(set(names))))
