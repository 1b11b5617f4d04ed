"""The work of `feedline index`."""

import glob
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from feedline.cache import cache_directory
from feedline.errors import ConfigError, warn
from feedline.image.extension import native_missing
from feedline.image.seek_store import SeekStore
from feedline.sources import image_files
from feedline.sources.folder import ImageFolder
from feedline.sources.tars import published
from feedline.sources.tars.index import seek_namespace
from feedline.sources.tars.own_index import OwnIndex
from feedline.sources.tars.parallel import as_finished
from feedline.sources.tars.scanning import LARGEST_JPEG, PointsOf
from feedline.storage import Storage, StorageError, shown

Report = dict[str, Any]
Track = Callable[[Iterable[Any], str, int], Iterator[Any]]


def run(paths: list[str], publish: str | None, seek_points: bool, again: bool, track: Track) -> Report:
    if len(paths) == 1 and os.path.isdir(folder := os.path.expanduser(paths[0])):
        # Compressed shards count too, so that they get their own error.
        patterns = (os.path.join(glob.escape(folder), name) for name in ("*.tar", "*.tar.*", "*.tgz"))
        if (pattern := next((each for each in patterns if glob.glob(each)), None)) is None:
            return _of_folder(folder, publish, seek_points, track)
        paths = [pattern]
    if seek_points and (missing := native_missing()):
        warn(f"Seek points are left out, since the native extension is not in use ({missing}).")
    return _of_shards(paths, publish, seek_points and not native_missing(), again, track)


def _of_shards(paths: list[str], publish: str | None, seek_points: bool, again: bool, track: Track) -> Report:
    storage = Storage()
    shards = storage.expand(paths)
    recorder = _Recorder(SeekStore.of(seek_namespace(shards)) if publish is None else None)
    points_of: PointsOf | None = recorder.points_of if seek_points else None

    def shown_in_turn(finished: Iterator[Any]) -> Iterator[Any]:
        return track(finished, "Indexing shards", len(shards))

    if publish is None:
        own = OwnIndex(storage, shards, shown_in_turn, points_of, again or seek_points)
        summaries, place = own.summaries, own.folder
    else:
        summaries, place = published.publish(storage, shards, publish, points_of, shown_in_turn, again), shown(publish)
    samples, problems = sum(summary.samples for summary in summaries), recorder.finish()
    if not samples:
        problems.append("The shards hold no samples; members must be files named <key>.<extension>.")
    return {
        "kind": "tars",
        "shards": len(shards),
        "samples": samples,
        "bytes": sum(shard.size for shard in shards),
        "extensions": sorted({extension for summary in summaries for extension in summary.extensions}),
        "seek_points": recorder.count,
        "index": place,
        "published": publish is not None,
        "problems": problems,
    }


def _of_folder(folder: str, publish: str | None, seek_points: bool, track: Track) -> Report:
    if publish is not None or not seek_points:
        raise ConfigError(
            f"{folder} has no shards, and an image folder has only seek points, which are kept in the cache; leave out "
            "--publish and --no-seek-points, and set FEEDLINE_CACHE to choose the place."
        )
    if missing := native_missing():
        raise ConfigError(f"Seek points need the native extension, which is not in use ({missing}).")
    listing, storage = ImageFolder(folder)._listing, Storage()
    recorder = _Recorder(image_files.seek_store_of(listing))

    def record(number: int, stop: threading.Event) -> int | str:
        """The file's size, or what is wrong."""
        try:
            if (file := storage.find(listing.paths[number])) is None:
                return f"{listing.paths[number]} is not a file, or leads to none."
            if file.size <= LARGEST_JPEG:
                recorder.points_of(bytes(storage.read(file, 0, file.size)))
        except StorageError as error:
            return str(error)
        return file.size

    size, problems = 0, []
    for _, result in track(as_finished(record, range(len(listing))), "Indexing images", len(listing)):
        if isinstance(result, str):
            problems.append(result)
        else:
            size += result
    return {
        "kind": "folder",
        "samples": len(listing),
        "bytes": size,
        "seek_points": recorder.count,
        "index": cache_directory(),
        "problems": sorted(problems) + recorder.finish(),
    }


class _Recorder:
    """Finds seek points. With a store it keeps them there; without one it hands them over."""

    def __init__(self, store: SeekStore | None) -> None:
        self._store, self._lock = store, threading.Lock()
        self.count = 0

    def points_of(self, jpeg: bytes) -> bytes:
        from feedline import _native

        points = self._store.record(jpeg) if self._store else _native.Catalogue().entry_for(jpeg)
        with self._lock:
            self.count += bool(points)
        return b"" if self._store else points

    def finish(self) -> list[str]:
        """What went wrong."""
        if self._store is None or not self.count:
            return []
        self._store.flush()
        return [f"Not all seek points were kept: {self._store.obstacle}."] if self._store.obstacle else []
