"""An index at a place of the user's choice, which stays valid wherever the shards are copied."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from feedline.errors import ConfigError
from feedline.sources.tars.format import PAGE_SAMPLES, Summary, TooNew, Unreadable, pack_manifest, unpack_manifest
from feedline.sources.tars.index import Index, Page, Track, writable
from feedline.sources.tars.scanning import PointsOf, scan
from feedline.storage import Storage, StorageError, StoredObject, check_path, is_url, shown
from feedline.util.cache import SHARD_CACHE
from feedline.util.threads import as_finished, cached_property

_MANIFEST = "tars.manifest"
_PAGES_A_COPY = 32


class PublishedIndex(Index):
    """Reads a published index. The pages of a remote one are copied to the cache, a few at a time, when needed."""

    def __init__(self, storage: Storage, shards: Sequence[StoredObject], place: Any) -> None:
        super().__init__(storage, shards)
        self._place = _checked(place)
        self._remedy = f"publish the index with: feedline index SHARDS --publish {shown(self._place)}"
        manifest = _Manifest(self._read_manifest())
        self.summaries = [self._summary_of(shard, manifest) for shard in shards]
        self._copies = writable(SHARD_CACHE.path()) if is_url(self._place) else None
        self._points: dict[int, StoredObject | None] = {}
        self.has_remote_points = is_url(self._place) and any(summary.has_points for summary in self.summaries)

    def prepare(self, pages: Iterable[Page]) -> None:
        if self._copies is None:
            return
        firsts = {(shard, number - number % _PAGES_A_COPY) for shard, number in pages}
        jobs: list[Callable[[], object]] = [
            partial(self.page, *page) for page in firsts if not os.path.exists(self._locate(*page)[0])
        ]
        if self.has_remote_points:
            jobs += [partial(self.points, shard) for shard in {shard for shard, _ in firsts} - set(self._points)]
        for _ in as_finished(lambda job, _: job(), jobs, threads=32):
            pass

    def points(self, shard: int) -> StoredObject | None:
        summary = self.summaries[shard]
        if shard not in self._points:
            found = None
            with contextlib.suppress(StorageError):  # Without seek points, decoding is only slower.
                found = (
                    self.storage.find(_within(self._place, f"{summary.table}.points")) if summary.has_points else None
                )
            self._points[shard] = found
        return self._points[shard]

    def outdated(self, shard: int) -> str:
        return f"unless the shard is at fault, {self._remedy} --again"

    def describe(self) -> str:
        points = "with" if any(summary.has_points for summary in self.summaries) else "without"
        return f"published at {shown(self._place)}, {points} seek points"

    def _read_manifest(self) -> list[Summary]:
        manifest = self.storage.get(_within(self._place, _MANIFEST))
        if manifest is None:
            raise ConfigError(f"There is no index at {shown(self._place)}; {self._remedy}")
        try:
            return unpack_manifest(manifest)
        except Unreadable as problem:
            remedy = "upgrade Feedline." if isinstance(problem, TooNew) else self._remedy
            raise ConfigError(f"The index at {shown(self._place)} {problem}; {remedy}") from None

    def _summary_of(self, shard: StoredObject, manifest: "_Manifest") -> Summary:
        summary = manifest.find(shard)
        if summary is None:
            raise ConfigError(f"The index at {shown(self._place)} does not list {shard.url}; {self._remedy}")
        if summary.size != shard.size:
            raise ConfigError(
                f"{shard.url} has changed since it was indexed, from {summary.size:,} bytes to {shard.size:,}; "
                f"unless the shard is at fault, {self._remedy}"
            )
        return summary

    def _locate(self, shard: int, number: int) -> tuple[str, int]:
        table = self.summaries[shard].table
        if self._copies is None:
            return f"{self._place}/{table}.pages", number
        return f"{self._copies}/{table}-{number // _PAGES_A_COPY}.pages", number % _PAGES_A_COPY

    def _lock_path(self, shard: int, number: int) -> str | None:
        return None if self._copies is None else super()._lock_path(shard, number)

    def _restore(self, shard: int, number: int) -> None:
        summary = self.summaries[shard]
        address, length = _within(self._place, f"{summary.table}.pages"), _PAGES_A_COPY * summary.page_bytes
        start, pages = number // _PAGES_A_COPY * length, None
        if summary.samples <= _PAGES_A_COPY * PAGE_SAMPLES:
            pages = self.storage.get(address)
        elif (file := self.storage.find(address)) and start < file.size:
            pages = bytes(self.storage.read(file, start, min(start + length, file.size)))
        if pages is not None:
            self.storage.put(self._locate(shard, number)[0], pages)


class _Manifest:
    """Finds a shard's summary. A shard that was moved or copied is known by the end of its path."""

    def __init__(self, summaries: list[Summary]) -> None:
        self._by_name = {summary.name: summary for summary in summaries}

    def find(self, shard: StoredObject) -> Summary | None:
        """Among the summaries that share the longest ending with the shard, prefer the latest one of its size."""
        if shard.url in self._by_name:
            return self._by_name[shard.url]
        for ending in _endings(shard.url):
            if alike := self._by_ending.get(ending):
                return next((each for each in reversed(alike) if each.size == shard.size), alike[-1])
        return None

    @cached_property
    def _by_ending(self) -> dict[str, list[Summary]]:
        found: dict[str, list[Summary]] = {}
        for name, summary in self._by_name.items():
            for ending in _endings(name):
                found.setdefault(ending, []).append(summary)
        return found


def _endings(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]


def publish(
    storage: Storage, shards: Sequence[StoredObject], place: str, points_of: PointsOf | None, track: Track, again: bool
) -> list[Summary]:
    """Write the shards' index to `place`, and return their summaries.

    Files are named by their contents and the manifest goes last, so jobs may read the old index meanwhile. Unless
    `again` is set, a shard that was published there and has not changed since is not read. Other shards that were
    published there stay listed.
    """
    place = _checked(place)
    _summaries_at(storage, place)  # If the place cannot be used, this fails before the long scan.
    versions = {shard.url: shard.key for shard in shards}
    if twin := next((shard for shard in shards if versions[shard.url] != shard.key), None):
        raise ConfigError(f"Two shards are called {twin.url}, so an index cannot tell them apart; give each a path.")

    def summarise(number: int, stop: threading.Event) -> Summary:
        shard = shards[number]
        note = _within(place, f"{shard.key}-{'points' if points_of else 'plain'}.shard")
        summary = None if again or not shard.version else _already_published(storage, place, note)
        if summary is None:
            summary, pages, points = scan(storage, shard, points_of, stop)
            storage.put(_within(place, f"{summary.table}.pages"), pages)
            if points:
                storage.put(_within(place, f"{summary.table}.points"), points)
            storage.put(note, pack_manifest([summary]))
        return summary

    found = dict(track(as_finished(summarise, range(len(shards)))))
    summaries = [found[number] for number in range(len(shards))]
    others = [summary for summary in _summaries_at(storage, place) if summary.name not in versions]
    storage.put(_within(place, _MANIFEST), pack_manifest(others + summaries))
    return summaries


def _summaries_at(storage: Storage, place: str) -> list[Summary]:
    try:
        return unpack_manifest(storage.get(_within(place, _MANIFEST)) or b"")
    except TooNew as problem:
        raise ConfigError(f"The index at {shown(place)} {problem}; upgrade Feedline, or publish elsewhere.") from None
    except Unreadable:
        return []


def _already_published(storage: Storage, place: str, note: str) -> Summary | None:
    """Return what an earlier run, even one that did not finish, has published of a shard."""
    with contextlib.suppress(Unreadable):
        for summary in unpack_manifest(storage.get(note) or b""):
            endings = ("pages", "points") if summary.has_points else ("pages",)
            is_whole = all(storage.find(_within(place, f"{summary.table}.{ending}")) for ending in endings)
            if is_whole and not summary.is_version_1:
                return summary
    return None


def _checked(place: Any) -> str:
    if not isinstance(place, str | os.PathLike) or not os.fspath(place):
        raise ConfigError(f"This {type(place).__name__} names no index; pass one folder or URL, where it is published.")
    text = os.fsdecode(place).removeprefix("file://")
    check_path(text)
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def _within(place: str, name: str) -> str:
    folder, mark, query = place.partition("?") if place.lower().startswith("http") else (place, "", "")
    return f"{folder.rstrip('/')}/{name}{mark}{query}"
