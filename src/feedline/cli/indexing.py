"""The work of `feedline index`."""

import glob
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from feedline.cli import opening, output
from feedline.cli.parts import holders_of
from feedline.errors import ConfigError, warn
from feedline.image.extension import native_missing
from feedline.image.seek_cache import SeekStore
from feedline.sources.adapters import reader_for
from feedline.sources.folder import ImageFolder
from feedline.sources.folder.dataset import ImageFileReader
from feedline.sources.tars import Tars, index_of, published
from feedline.sources.tars.index import OwnIndex, seek_namespace
from feedline.sources.tars.scanning import LARGEST_JPEG, BadShard, PointsOf
from feedline.storage import Storage, StorageError, StoredObject, shown
from feedline.util.cache import cache_directory
from feedline.util.threads import as_finished

Report = dict[str, Any]  # always with "problems"; with nothing else if they ended the work

_Item = TypeVar("_Item")


class Wishes(NamedTuple):
    publish: str | None
    seek_points: bool
    again: bool


def run(paths: list[str], section: str | None, labels: str | None, wishes: Wishes) -> list[Report]:
    first = os.path.expanduser(paths[0])
    try:
        if len(paths) == 1 and opening.is_config(first):
            return _of_config(first, section, labels, wishes)
        if section is not None:
            raise ConfigError("--section is for one config; leave it out.")
        if len(paths) == 1 and os.path.isdir(first):
            # Compressed shards count too, so that they get their own error.
            patterns = (os.path.join(glob.escape(first), name) for name in ("*.tar", "*.tar.*", "*.tgz"))
            if labels is not None or not (paths := [each for each in patterns if glob.glob(each)][:1]):
                _check_fit_for_folders(wishes)
                return [_of_folder(reader_for(ImageFolder(first, labels=labels)))]
        if labels is not None:
            raise ConfigError("--labels is for one folder of images; leave it out.")
        storage = Storage()
        return [_of_shards(storage, storage.expand(paths), wishes)]
    except BadShard as error:
        return [{"problems": [str(error)]}]


def _of_config(path: str, section: str | None, labels: str | None, wishes: Wishes) -> list[Report]:
    with opening.open_loader(path, section, labels, lambda image: image) as loader:
        holders = list({id(each): each for each in holders_of(loader.dataset)}.values())
    indexes = [index_of(each) for each in holders if isinstance(each, Tars)]
    readers = [reader_for(each) for each in holders if not isinstance(each, Tars)]
    folders = [reader for reader in readers if isinstance(reader, ImageFileReader)]
    if not indexes and not folders:
        raise ConfigError(f"{path!r} reads neither shards nor a folder of images, so there is nothing to index.")
    if not indexes:
        _check_fit_for_folders(wishes)
    reports = [_of_shards(index.storage, index.shards, wishes) for index in indexes]
    return reports + [_of_folder(each) for each in folders if wishes.seek_points and not native_missing()]


def _of_shards(storage: Storage, shards: Sequence[StoredObject], wishes: Wishes) -> Report:
    publish, seek_points, again = wishes
    if seek_points and (missing := native_missing()):
        warn(f"Seek points are left out, since the native extension is not in use ({missing}).")
        seek_points = False
    recorder = _Recorder(SeekStore.of(seek_namespace(shards)) if publish is None else None)
    points_of: PointsOf | None = recorder.points_of if seek_points else None
    track = partial(_tracked, label="Indexing shards", total=len(shards))
    if publish is None:
        # The cache may have dropped seek points since, and only the JPEGs themselves say which it should have.
        own = OwnIndex(storage, shards, track, points_of, again or seek_points)
        summaries, place = own.summaries, own.folder
    else:
        summaries, place = published.publish(storage, shards, publish, points_of, track, again), shown(publish)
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


def _check_fit_for_folders(wishes: Wishes) -> None:
    if wishes.publish is not None or not wishes.seek_points:
        raise ConfigError(
            "There are no shards here, and a folder of images has only seek points, which are kept in the cache; leave "
            "out --publish and --no-seek-points, and set FEEDLINE_CACHE to choose the place."
        )
    if missing := native_missing():
        raise ConfigError(f"Seek points need the native extension, which is not in use ({missing}).")


def _of_folder(reader: Any) -> Report:
    listing, storage, recorder = reader.listing, Storage(), _Recorder(reader.store)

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
    for _, result in _tracked(as_finished(record, range(len(listing))), "Indexing images", len(listing)):
        if isinstance(result, str):
            problems.append(result)
        else:
            size += result
    return {
        "kind": "folder",
        "root": str(reader.dataset.root),
        "samples": len(listing),
        "bytes": size,
        "seek_points": recorder.count,
        "index": cache_directory(),
        "problems": sorted(problems) + recorder.finish(),
    }


def _tracked(items: Iterable[_Item], label: str, total: int) -> Iterator[_Item]:
    with output.progress(label, total) as advance:
        for item in items:
            yield item
            advance(1)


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
