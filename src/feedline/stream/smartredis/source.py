"""`SmartRedisList`, the checks of its arguments and environment, and the log that it makes of the producers' lists."""

import contextlib
import copy
import itertools
import json
import os
import re
import time
from collections.abc import Sequence
from typing import Any

from feedline.errors import ConfigError, StreamError, whole_number
from feedline.image.translate.recognize import Transform
from feedline.sources.growing import EpochRange
from feedline.sources.protocol import digest
from feedline.stream.epoch_dataset import FieldSelection
from feedline.stream.log import Hold, Log, LogStatus, Mode, Rows
from feedline.stream.server import KeyListener, Server, check_timeout
from feedline.stream.smartredis.chunks import ChunkCache, ChunkRows
from feedline.stream.smartredis.datasets import Datasets, TensorChoice, TensorHeader
from feedline.stream.smartredis.merge_order import MergeOrder, MergeState
from feedline.stream.source import Fields, Stream, field_names
from feedline.stream.wire_format import FieldType

_FORMS = "host:port, tcp://host:port or unix://path, with commas between several"
_ENTRIES_AT_A_TIME = 2048


class SmartRedisList(Stream):
    """The rows of the datasets on the aggregation list `name`. docs/reference/streams.md has every argument.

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
        super().__init__(name, fields, mode, window, reader, transform)
        self._name, self._wanted = name, _tensor_choice(sample_name, target_name, fields)
        self._prefixes = prefixes_of(producers)
        self._cache_bytes = whole_number("cache_bytes", cache_bytes, 0)
        self._server = Server(*urls_of(address, cluster), timeout=check_timeout(timeout))

    @property
    def metadata(self) -> dict[str, Any]:
        """Wait for the list or its info dataset, and return the info's fields. Without an info there are none."""
        datasets, deadline = self._datasets(), time.monotonic() + self._server.timeout
        listener = KeyListener(datasets.server, [*datasets.lists, *datasets.infos])
        with contextlib.closing(datasets.server), contextlib.closing(listener):
            while not any(datasets.lengths()) and datasets.info() is None:
                if (left := deadline - time.monotonic()) <= 0:
                    raise StreamError(
                        f"Timed out after {self._server.timeout:g} s waiting for the info or the first dataset of the "
                        f"{datasets}. {_ListLog.timeout_advice}, or raise timeout=."
                    )
                listener.wait(left)
            return datasets.info() or {}

    @property
    def num_classes(self) -> int | None:
        count = self.metadata.get("num_classes")
        return None if count is None else int(count)

    def __repr__(self) -> str:
        return f"SmartRedisList({self._name!r}, address={str(self._server)!r}, {self._coverage})"

    def _label(self) -> str:
        return f"smartredis {json.dumps([self._name, self._prefixes, *self._wanted])}"

    def _open(self, job: str) -> Log:
        return _ListLog(self._datasets(), digest(self._label()), self._wanted, self._cache_bytes)

    def _datasets(self) -> Datasets:
        # Each caller gets a copy of the server, so that closing it closes only its own connections.
        return Datasets(copy.copy(self._server), self._name, self._prefixes)

    def _select(self, rows: Rows) -> FieldSelection:
        assert isinstance(rows, ChunkRows)
        return FieldSelection(rows.names, bare=len(rows.names) == 1) if self._fields is None else super()._select(rows)


def _tensor_choice(sample_name: Any, target_name: Any, fields: Fields) -> TensorChoice:
    if sample_name is not None and (not isinstance(sample_name, str) or not sample_name):
        raise ConfigError(f"sample_name={sample_name!r} cannot name a tensor; pass its name, or leave it out.")
    if target_name is not None and not isinstance(target_name, str):
        raise ConfigError(f'target_name={target_name!r} cannot name a tensor; pass its name, or "" for no targets.')
    if fields is None:
        return TensorChoice(sample_name, target_name, None)
    if (sample_name, target_name) != (None, None):
        raise ConfigError(f"fields={fields!r} already chooses the tensors; leave out sample_name= and target_name=.")
    if isinstance(fields, type) or fields == "dict":
        return TensorChoice(None, None, ())
    return TensorChoice(None, None, tuple(sorted(set(field_names(fields)))))


def urls_of(address: str | None, cluster: bool | None) -> list[str]:
    """Find the database as SmartRedis does. Return one URL, or several for the nodes of a cluster."""
    if cluster is None:
        cluster = os.environ.get("SR_DB_TYPE", "Clustered").lower() == "clustered"
    elif not isinstance(cluster, bool):
        raise ConfigError(f"cluster={cluster!r} is not a truth value; pass True, False, or None to follow SR_DB_TYPE.")
    origin = "SSDB" if address is None else "address="
    address = os.environ.get("SSDB", "") if address is None else address
    if not isinstance(address, str):
        raise ConfigError(f"address= is a {type(address).__name__}; pass a string: {_FORMS}.")
    if not address:
        raise ConfigError(f"{origin} names no database; launch through SmartSim, or pass address= as {_FORMS}.")
    may_have_password = "@" in address or "=" in address
    if address.startswith(("redis://", "rediss://")) or (address.startswith("unix://") and may_have_password):
        return [address]  # It is not split, because its password may hold a comma.
    urls = [_url(part.strip()) for part in address.split(",")]
    if "" in urls:
        shown = "The address" if may_have_password else repr(address)
        raise ConfigError(f"{shown} in {origin} is not {_FORMS}; for a password or TLS, pass a redis:// URL.")
    return urls if cluster else urls[:1]


def prefixes_of(producers: Sequence[str] | None) -> list[str]:
    """Return the prefix of each producer's keys. Outside an ensemble there is one, and it is empty."""
    if producers is None:
        producers = [name for name in os.environ.get("SSKEYIN", "").split(",") if name]
    is_sequence = isinstance(producers, Sequence) and not isinstance(producers, str)
    if not is_sequence or not all(isinstance(name, str) and name for name in producers):
        raise ConfigError(f"producers={producers!r} is not a list of names; pass one, or [] for keys with no prefix.")
    return [f"{name}." for name in dict.fromkeys(producers)] or [""]


def _url(address: str) -> str:
    if address.startswith("unix://"):
        return f"unix://{os.path.abspath(address.removeprefix('unix://'))}"
    found = re.fullmatch(r"(?:tcp://)?([\w.-]+:(\d+))", address, re.ASCII)
    return f"redis://{found[1]}" if found and 0 < int(found[2]) < 65536 else ""


class _ListLog(Log):
    """Merges the producers' lists into one append-only log, which never ends and is never trimmed."""

    timeout_advice = "Check the name, SSKEYIN and that the producers are running"

    def __init__(self, datasets: Datasets, name: str, choice: TensorChoice, cache_bytes: int) -> None:
        self._datasets, self._choice = datasets, choice
        self._order = MergeOrder(datasets.server, name, len(datasets.lists))
        self.server, self.key = datasets.server, self._order.key
        self._listener = KeyListener(self.server, datasets.lists)
        self._cache, self._state = ChunkCache(cache_bytes), MergeState("", 0, [], [])

    def __str__(self) -> str:
        return str(self._datasets)

    def status(self, hold: Hold) -> LogStatus | None:
        goal = self._datasets.lengths()
        while self._merge(state := self._order.state(), goal, is_new_job=not hold.ranges):
            pass
        if state.origin != self._state.origin:
            self._cache = ChunkCache(self._cache.max_bytes)
        self._state = state
        return LogStatus(state.origin, 0, state.stop, ended=False) if state.origin else None

    def wait(self, seconds: float) -> None:
        self._listener.wait(seconds)

    def rows(self, epoch_range: EpochRange) -> ChunkRows:
        self._listener.close()  # Otherwise notifications would pile up on the server during the epoch.
        return ChunkRows(self._datasets, self._order, self._state.tensors, epoch_range, self._cache)

    def close(self) -> None:
        self._listener.close()
        self._cache = ChunkCache(self._cache.max_bytes)
        self.server.close()

    def _merge(self, state: MergeState, goal: list[int], is_new_job: bool) -> bool:
        """MergeOrder more entries, up to about `goal` of each list. Return False if there was nothing to change."""
        share = max(_ENTRIES_AT_A_TIME // len(goal), 1)
        # Each list's last merged entry is read again, to notice a list that was written anew.
        lists = self._datasets.entries([(max(count - 1, 0), count + share - 1) for count, _ in state.taken])
        if any(count and entries[:1] != [last] for (count, last), entries in zip(state.taken, lists, strict=True)):
            if not is_new_job:
                raise StreamError(
                    f"The {self} was deleted, shortened or written anew after this job began to read it. Only append "
                    "to it; to read it as it is now, start with a new loader and no state."
                )
            self._order.delete(state.origin)
            return True
        fresh = [entries[1:] if count else entries for (count, _), entries in zip(state.taken, lists, strict=True)]
        if not any(new and count < length for new, (count, _), length in zip(fresh, state.taken, goal, strict=True)):
            return False
        # The producers take turns, so that a window over a backlog has samples of every producer.
        merged = [entry for turn in itertools.zip_longest(*fresh) for entry in turn if entry is not None]
        # The first dataset settles the tensors on record, so that an info that comes late cannot divide the ranks.
        tensors = state.tensors or self._datasets.sample_tensors(merged[0], self._choice)
        kinds = dict(tensors)
        headers = self._datasets.headers(merged, list(kinds))
        datasets = [(entry, self._count(entry, kinds, found)) for entry, found in zip(merged, headers, strict=True)]
        taken = [(old[0] + len(new), new[-1]) if new else old for old, new in zip(state.taken, fresh, strict=True)]
        if repeated := self._order.append(state._replace(tensors=tensors, taken=taken), datasets):
            raise self._datasets.error_in(
                repeated,
                "is listed twice, so the later one has overwritten the earlier. Give each uploader a rank= of its own, "
                "also after a restart, and write the list anew.",
            )
        return True

    def _count(self, entry: bytes, kinds: dict[str, FieldType], headers: Sequence[TensorHeader]) -> int:
        """Check a dataset's tensors against the first dataset's, and return its number of samples."""
        counts = {}
        for (name, kind), (length, (dtype, shape)) in zip(kinds.items(), headers, strict=True):
            counts[name] = length
            if (dtype, shape) != kind:
                raise self._datasets.error_in(
                    entry,
                    f"has {dtype} samples of shape {shape} in {name!r}, and the first dataset has {kind.dtype} of "
                    f"shape {kind.shape}; only axis 0, which counts the samples, may differ. Write the list anew.",
                )
        if len(set(counts.values())) > 1:
            raise self._datasets.error_in(
                entry,
                f"has tensors of lengths {counts}; each needs one row per sample, on axis 0. Write the list anew.",
            )
        return headers[0].length
