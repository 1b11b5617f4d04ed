"""The index that is built on first use, in the cache directory."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from feedline.errors import warn
from feedline.sources.protocol import digest
from feedline.sources.tars.format import Summary, Unreadable, pack_manifest, unpack_manifest
from feedline.sources.tars.index import Index, index_folder, lock_for, writable
from feedline.sources.tars.scanning import PointsOf, scan
from feedline.storage import Storage, StorageError, StoredObject
from feedline.util.files import building, remove
from feedline.util.threads import as_finished

Finished = Iterator[tuple[int, Summary]]
Track = Callable[[Finished], Finished]  # passes the shards on as they are finished, and may show them

_LONG_SCAN_BYTES = 10**10


class OwnIndex(Index):
    """Each shard has its pages and a summary, which all patterns share; each list of shards has a manifest."""

    def __init__(
        self,
        storage: Storage,
        shards: Sequence[StoredObject],
        track: Track = iter,
        points_of: PointsOf | None = None,
        again: bool = False,
    ) -> None:
        """With `again`, every shard is scanned, whatever is known of it."""
        super().__init__(storage, shards)
        self.folder = index_folder()
        # Files are named by the place alone, so that a new version's index replaces the old one's.
        self._places = [dataclasses.replace(shard, size=0, version="").key for shard in shards]
        known = None if again else self._load(self._manifest_path(), shards)
        if known is None:
            found = dict(track(self._summarise(points_of, again)))
            known = [found[shard] for shard in range(len(shards))]
            with contextlib.suppress(StorageError):  # it only makes the next start quicker
                storage.put(self._manifest_path(), pack_manifest(known))
        self.summaries = known

    def outdated(self, shard: int) -> str:
        remove(self._path(shard, "shard"))
        remove(self._manifest_path())
        return "open the dataset again, which indexes the shard anew."

    def describe(self) -> str:
        return f"in {self.folder}"

    def _summarise(self, points_of: PointsOf | None, again: bool) -> Finished:
        left = []
        for shard in range(len(self.shards)):
            if not again and (known := self._stored(shard)):
                yield shard, known
            else:
                left.append(shard)
        if left:
            self.folder = writable(self.folder)
        if not again and (size := sum(self.shards[shard].size for shard in left)) > _LONG_SCAN_BYTES:
            warn(
                f"Reading {len(left):,} shard(s), {size / 1e9:,.0f} GB, to index them in {self.folder}. To spare other "
                "machines this, run `feedline index SHARDS --publish PLACE` once, and pass index=PLACE."
            )
        # First the shards that no other rank is at, so that ranks share out the work; then wait for the others.
        for wait in False, True:
            turn, left = left, []
            for shard, summary in as_finished(partial(self._summary, points_of, again, wait), turn):
                if summary is None:
                    left.append(shard)
                else:
                    yield shard, summary

    def _summary(
        self, points_of: PointsOf | None, again: bool, wait: bool, shard: int, stop: threading.Event
    ) -> Summary | None:
        lock = lock_for(self._path(shard, "pages"))
        if not wait and os.path.exists(lock):
            return None
        with building(lock):
            return (None if again else self._stored(shard)) or self._scan(shard, points_of, stop)

    def _stored(self, shard: int) -> Summary | None:
        known = self._load(self._path(shard, "shard"), [self.shards[shard]])
        return known[0] if known else None

    def _scan(self, shard: int, points_of: PointsOf | None = None, stop: threading.Event | None = None) -> Summary:
        summary, pages, _ = scan(self.storage, self.shards[shard], points_of, stop)
        self.storage.put(self._path(shard, "pages"), pages)
        self.storage.put(self._path(shard, "shard"), pack_manifest([summary]))
        return summary

    def _restore(self, shard: int, number: int) -> None:
        self._scan(shard)

    def _load(self, path: str, shards: Sequence[StoredObject]) -> list[Summary] | None:
        """None unless they are there, sound, and of just these versions."""
        with contextlib.suppress(StorageError, Unreadable):
            summaries = unpack_manifest(self.storage.get(path) or b"")
            if [each.scanned for each in summaries] == [each.key for each in shards]:
                return summaries
        return None

    def _manifest_path(self) -> str:
        return os.path.join(self.folder, f"{digest(''.join(self._places))}.manifest")

    def _locate(self, shard: int, number: int) -> tuple[str, int]:
        return self._path(shard, "pages"), number

    def _path(self, shard: int, ending: str) -> str:
        return os.path.join(self.folder, f"{self._places[shard]}.{ending}")
