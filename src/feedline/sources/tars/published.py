"""An index at a place of the user's choice, which stays valid wherever the shards are copied."""

import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Any

from feedline.errors import ConfigError
from feedline.sources.tars.format import Summary, Unreadable, pack_manifest, unpack_manifest
from feedline.sources.tars.index import Index, common_folder, index_folder, writable
from feedline.sources.tars.own_index import Track
from feedline.sources.tars.parallel import as_finished
from feedline.sources.tars.scanning import PointsOf, scan
from feedline.storage import Object, Storage, StorageError, is_url, shown

_MANIFEST = "tars.manifest"


class PublishedIndex(Index):
    """The pages of a remote one are copied to the cache directory, each shard's when it is first read."""

    def __init__(self, storage: Storage, shards: Sequence[Object], place: Any) -> None:
        super().__init__(storage, shards)
        self._place = _checked(place)
        self._remedy = f"publish the index with: feedline index SHARDS --publish {shown(self._place)}"
        manifest = storage.get(_within(self._place, _MANIFEST))
        if manifest is None:
            raise ConfigError(f"There is no index at {shown(self._place)}; {self._remedy}")
        try:
            by_name = {summary.name: summary for summary in unpack_manifest(manifest)}
        except Unreadable as problem:
            raise ConfigError(f"The index at {shown(self._place)} {problem}; {self._remedy}") from None
        self.summaries = [self._summary_of(shard, by_name) for shard in shards]
        self._folder = writable(index_folder()) if is_url(self._place) else self._place
        self._points: dict[int, Object | None] = {}
        self.has_remote_points = is_url(self._place) and any(summary.has_points for summary in self.summaries)

    def points(self, shard: int) -> Object | None:
        summary = self.summaries[shard]
        if summary.has_points and shard not in self._points:
            try:
                self._points[shard] = self.storage.find(_within(self._place, f"{summary.table}.points"))
            except StorageError:  # without them, decoding is only slower
                self._points[shard] = None
        return self._points.get(shard)

    def outdated(self, shard: int) -> str:
        return f"unless the shard is at fault, {self._remedy} --again"

    def describe(self) -> str:
        points = "with" if any(summary.has_points for summary in self.summaries) else "without"
        return f"published at {shown(self._place)}, {points} seek points"

    def _summary_of(self, shard: Object, by_name: dict[str, Summary]) -> Summary:
        """Shards are known by the end of their path: as much of it as told them apart when they were indexed."""
        name = shard.url
        while name and name not in by_name:
            name = name.partition("/")[2]
        if not name:
            raise ConfigError(f"The index at {shown(self._place)} does not list {shard.url}; {self._remedy}")
        if by_name[name].size != shard.size:
            raise ConfigError(
                f"{shard.url} has changed since it was indexed, from {by_name[name].size:,} bytes to {shard.size:,}; "
                f"unless the shard is at fault, {self._remedy}"
            )
        return by_name[name]

    def _pages_path(self, shard: int) -> str:
        return os.path.join(self._folder, f"{self.summaries[shard].table}.pages")

    def _lock_path(self, shard: int) -> str | None:
        return super()._lock_path(shard) if is_url(self._place) else None

    def _restore(self, shard: int) -> None:
        address = _within(self._place, f"{self.summaries[shard].table}.pages")
        if is_url(address) and (pages := self.storage.get(address)) is not None:
            self.storage.put(self._pages_path(shard), pages)


def publish(
    storage: Storage, shards: Sequence[Object], place: str, points_of: PointsOf | None, track: Track, again: bool
) -> list[Summary]:
    """Files are named by their contents and the manifest goes last, so jobs may read the old index meanwhile.

    Unless `again`, a shard that was published there and has not changed since is not read.
    """
    place, folder = _checked(place), common_folder(shards)
    versions = {shard.url: shard.key for shard in shards}
    if twin := next((shard for shard in shards if versions[shard.url] != shard.key), None):
        raise ConfigError(f"Two shards are called {twin.url}, so an index cannot tell them apart; give each a path.")

    def summarise(number: int, stop: threading.Event) -> Summary:
        shard = shards[number]
        note = _within(place, f"{shard.key}-{'points' if points_of else 'plain'}.shard")
        summary = None if again or not shard.version else _noted(storage, place, note)
        if summary is None:
            summary, pages, points = scan(storage, shard, points_of, stop)
            storage.put(_within(place, f"{summary.table}.pages"), pages)
            if points:
                storage.put(_within(place, f"{summary.table}.points"), points)
            storage.put(note, pack_manifest([summary._replace(name="")]))
        return summary._replace(name=shard.url.removeprefix(folder))

    found = dict(track(as_finished(summarise, range(len(shards)))))
    summaries = [found[number] for number in range(len(shards))]
    storage.put(_within(place, _MANIFEST), pack_manifest(summaries))
    return summaries


def _noted(storage: Storage, place: str, note: str) -> Summary | None:
    """What an earlier run, even one that did not finish, has published of a shard."""
    with contextlib.suppress(Unreadable):
        for summary in unpack_manifest(storage.get(note) or b""):
            endings = ("pages", "points") if summary.has_points else ("pages",)
            if all(storage.find(_within(place, f"{summary.table}.{ending}")) for ending in endings):
                return summary
    return None


def _checked(place: Any) -> str:
    if not isinstance(place, str | os.PathLike) or not os.fspath(place):
        raise ConfigError(f"index={place!r:.80} names no place; pass the folder or URL that the index is published at.")
    text = os.fsdecode(place).removeprefix("file://")
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def _within(place: str, name: str) -> str:
    folder, mark, query = place.partition("?") if place.lower().startswith("http") else (place, "", "")
    return f"{folder.rstrip('/')}/{name}{mark}{query}"
