"""Makes one append-only log of the producers' lists."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from feedline.errors import StreamError
from feedline.sources.growing import EpochRange
from feedline.stream.log import Claim, Log, Status
from feedline.stream.smartredis.chunks import ChunkCache, ChunkRows
from feedline.stream.smartredis.datasets import Datasets
from feedline.stream.smartredis.record import Head, Record
from feedline.stream.smartredis.watch import Watch
from feedline.stream.smartredis.wire import Header
from feedline.stream.wire import FieldType

_ENTRIES_AT_A_TIME = 2048


class Wanted(NamedTuple):
    """Which tensors make a sample, as far as the user has said."""

    sample_name: str | None
    target_name: str | None  # empty for none
    fields: tuple[str, ...] | None  # empty for all


class ListLog(Log):
    advice = "Check the name, SSKEYIN and that the producers are running"

    def __init__(self, datasets: Datasets, name: str, wanted: Wanted, cache_bytes: int) -> None:
        self._datasets, self._wanted = datasets, wanted
        self._record = Record(datasets.server, name, len(datasets.lists))
        self.server, self.key = datasets.server, self._record.key
        self._watch = Watch(self.server, datasets.lists)
        self._cache, self._head = ChunkCache(cache_bytes), Head("", 0, [], [])

    def __str__(self) -> str:
        return str(self._datasets)

    def look(self, claim: Claim) -> Status | None:
        goal = self._datasets.lengths()
        while self._merge(head := self._record.head(), goal, is_new_job=not claim.cuts):
            pass
        if head.origin != self._head.origin:
            self._cache = ChunkCache(self._cache.max_bytes)
        self._head = head
        return Status(head.origin, 0, head.stop, ended=False) if head.origin else None

    def wait(self, seconds: float) -> None:
        self._watch.wait(seconds)

    def rows(self, cut: EpochRange) -> ChunkRows:
        self._watch.close()  # or the server would pile up news during the epoch
        return ChunkRows(self._datasets, self._record, self._head.tensors, cut, self._cache)

    def close(self) -> None:
        self._watch.close()
        self._cache = ChunkCache(self._cache.max_bytes)
        super().close()

    def _merge(self, head: Head, goal: list[int], is_new_job: bool) -> bool:
        """Record more entries, up to about `goal` of each list. False if `head` needed no change."""
        share = max(_ENTRIES_AT_A_TIME // len(goal), 1)
        lists = self._datasets.entries([(max(count - 1, 0), count + share - 1) for count, _ in head.taken])
        if any(count and entries[:1] != [last] for (count, last), entries in zip(head.taken, lists, strict=True)):
            if not is_new_job:
                raise StreamError(
                    f"The {self} was deleted, shortened or written anew after this job began to read it. Only append "
                    "to it; to read it as it is now, start with a new loader and no state."
                )
            self._record.retire(head.origin)
            return True
        fresh = [entries[1:] if count else entries for (count, _), entries in zip(head.taken, lists, strict=True)]
        if not any(new and count < length for new, (count, _), length in zip(fresh, head.taken, goal, strict=True)):
            return False
        # In turns, so that a window over a backlog has samples of every producer.
        merged = [entry for turn in itertools.zip_longest(*fresh) for entry in turn if entry is not None]
        tensors = head.tensors or self._tensors(merged[0])
        kinds = dict(tensors)
        headers = self._datasets.headers(merged, list(kinds))
        datasets = [(entry, self._count(entry, kinds, found)) for entry, found in zip(merged, headers, strict=True)]
        taken = [(old[0] + len(new), new[-1]) if new else old for old, new in zip(head.taken, fresh, strict=True)]
        if repeated := self._record.append(head._replace(tensors=tensors, taken=taken), datasets):
            raise self._datasets.fault(
                repeated,
                "is listed twice, so the later one has overwritten the earlier. Give each uploader a rank= of its own, "
                "also after a restart, and write the list anew.",
            )
        return True

    def _tensors(self, entry: bytes) -> list[tuple[str, FieldType]]:
        """The first dataset settles them, on record, so that an info that comes late cannot divide the ranks."""
        held, (sample, target, fields) = self._datasets.tensor_names(entry), self._wanted
        info = (self._datasets.info() if not fields and None in (sample, target) else None) or {}
        sample = sample or str(info.get("sample_name", "samples"))
        if fields is None:
            if target is None:
                target = str(info.get("target_name", "targets"))
                if target == "targets" and target not in held:  # an uploader publishes this name even if it has none
                    target = ""
            fields = (sample, target) if target else (sample,)
        names = fields or sorted(held, key=lambda name: name != sample) or [sample]  # a transform takes the first
        headers = self._datasets.headers([entry], names)[0]
        return [(name, FieldType(dtype, shape[1:])) for name, (dtype, shape) in zip(names, headers, strict=True)]

    def _count(self, entry: bytes, kinds: dict[str, FieldType], headers: Sequence[Header]) -> int:
        counts = {}
        for (name, kind), (dtype, shape) in zip(kinds.items(), headers, strict=True):
            counts[name] = shape[0]
            if (dtype, shape[1:]) != kind:
                raise self._datasets.fault(
                    entry,
                    f"has {dtype} samples of shape {shape[1:]} in {name!r}, and the first dataset has {kind.dtype} of "
                    f"shape {kind.shape}; only axis 0, which counts the samples, may differ. Write the list anew.",
                )
        if len(set(counts.values())) > 1:
            raise self._datasets.fault(
                entry,
                f"has tensors of lengths {counts}; each needs one row per sample, on axis 0. Write the list anew.",
            )
        return headers[0].shape[0]
