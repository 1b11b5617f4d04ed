"""`feedline index` indexes tar shards and Parquet files, and records the seek points of JPEGs, ahead of training."""

import glob
import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from feedline.cli import opening, output
from feedline.cli.datasets import innermost_of
from feedline.cli.parquet import names_parquet, open_sound_files
from feedline.errors import ConfigError, SampleError, warn
from feedline.image.extension import native_missing
from feedline.image.seek_cache import SeekStore
from feedline.sources.adapters import reader_for
from feedline.sources.folder import ImageFolder
from feedline.sources.folder.dataset import ImageFileReader
from feedline.sources.parquet import Parquet, rows_of
from feedline.sources.tars import Tars, index_of, published
from feedline.sources.tars.index import OwnIndex, find_shards, seek_namespace
from feedline.sources.tars.scanning import LARGEST_JPEG, BadShard, PointsOf
from feedline.storage import Storage, StorageError, StoredObject, shown
from feedline.util.cache import cache_directory
from feedline.util.threads import as_finished

_Report = dict[str, Any]


class IndexOptions(NamedTuple):
    publish: str | None
    seek_points: bool
    again: bool


def run_index(
    paths: list[str], section: str | None, labels: opening.LabelFile | None, options: IndexOptions
) -> _Report:
    """Index the data, and return the report that `--json` prints."""
    try:
        indexed = _of_paths(paths, section, labels, options)
        problems = [problem for each in indexed for problem in each.pop("problems")]
    except BadShard as error:
        indexed, problems = [], [str(error)]
    return {"version": 1, "indexed": indexed, "problems": problems}


def show_index(report: _Report) -> None:
    for part in report["indexed"]:
        holder = part.get("root") or output.counted(part["shards"], "shard" if part["kind"] == "tars" else "file")
        output.say(f"{output.counted(part['samples'], 'sample')} in {holder}, {part['bytes'] / 1e6:,.1f} MB.")
        if part.get("extensions"):
            output.say(f"Members: {', '.join(part['extensions'])}.")
        if part.get("columns"):
            output.say(f"Columns: {', '.join(part['columns'])}.")
        if part["seek_points"]:
            output.say(f"Seek points: recorded for {output.counted(part['seek_points'], 'JPEG')}.")
        output.say(f"Index: {part['index']}" + (", to pass as Tars(..., index=)" if part.get("published") else ""))


def _of_paths(
    paths: list[str], section: str | None, labels: opening.LabelFile | None, options: IndexOptions
) -> list[_Report]:
    first = os.path.expanduser(paths[0])
    if len(paths) == 1 and opening.is_config(first):
        return _of_config(first, section, labels, options)
    if section is not None:
        raise ConfigError("--section is for one config; leave it out.")
    if labels is None and names_parquet(first):
        source, faults = open_sound_files(paths)
        if source is None:
            raise BadShard(" ".join(f"{url}: {fault}" for url, fault in faults))
        report = _of_parquet(source, options)
        return [report | {"problems": [f"{url}: {fault}" for url, fault in faults] + report["problems"]}]
    if len(paths) == 1 and os.path.isdir(first):
        # Compressed shards count too, so that they get their own error.
        patterns = (os.path.join(glob.escape(first), name) for name in ("*.tar", "*.tar.*", "*.tgz"))
        if labels is not None or not (paths := [each for each in patterns if glob.glob(each)][:1]):
            _check_fit_for_folders(options)
            file, column = labels or (None, None)
            return [_of_folder(reader_for(ImageFolder(first, labels=file, label_column=column)))]
    if labels is not None:
        raise ConfigError("--labels is for one folder of images; leave it out.")
    storage = Storage()
    return [_of_shards(storage, find_shards(storage, paths), options)]


def _of_config(
    path: str, section: str | None, labels: opening.LabelFile | None, options: IndexOptions
) -> list[_Report]:
    with opening.open_loader(path, section, labels, lambda image: image) as loader:
        datasets = innermost_of(loader.dataset)
    indexes = [index_of(each) for each in datasets if isinstance(each, Tars)]
    readers = [reader_for(each) for each in datasets if not isinstance(each, Tars)]
    folders = [reader for reader in readers if isinstance(reader, ImageFileReader)]
    tables = [_of_parquet(each, options) for each in datasets if isinstance(each, Parquet)]
    if not indexes and not folders and not tables:
        raise ConfigError(
            f"{path!r} reads neither shards, Parquet nor a folder of images, so there is nothing to index."
        )
    if not indexes and not tables:
        _check_fit_for_folders(options)
    reports = tables + [_of_shards(index.storage, index.shards, options) for index in indexes]
    return reports + [_of_folder(each) for each in folders if options.seek_points and not native_missing()]


def _of_shards(storage: Storage, shards: Sequence[StoredObject], options: IndexOptions) -> _Report:
    publish, seek_points, again = options
    if seek_points and (missing := native_missing()):
        warn(f"Seek points are left out, since the native extension is not in use ({missing}).")
        seek_points = False
    recorder = _SeekPointRecorder(SeekStore.of(seek_namespace(shards)) if publish is None else None)
    points_of: PointsOf | None = recorder.points_of if seek_points else None
    track = partial(output.track, label="Indexing shards", total=len(shards))
    if publish is None:
        # The cache may have dropped seek points since, and only the JPEGs themselves say which it should have.
        own = OwnIndex(storage, shards, track, points_of, again or seek_points)
        summaries, location = own.summaries, own.folder
    else:
        summaries, location = published.publish(storage, shards, publish, points_of, track, again), shown(publish)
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
        "index": location,
        "published": publish is not None,
        "problems": problems,
    }


def _of_parquet(source: Parquet, options: IndexOptions) -> _Report:
    if options.publish is not None:
        raise ConfigError("--publish is for tar shards; leave it out, and set FEEDLINE_CACHE to choose the place.")
    rows, problems = rows_of(source), list[str]()
    if options.again:
        rows.index.renew()
    recorder = _SeekPointRecorder(SeekStore.of(seek_namespace(rows.files)))

    def record(segment: int, stop: threading.Event) -> None:
        for sample in range(*rows.index.starts[segment : segment + 2]):
            try:
                if not stop.is_set() and (image := rows.image(sample)) and len(image.data) <= LARGEST_JPEG:
                    recorder.points_of(bytes(image.data))
            except SampleError as error:
                problems.append(str(error))

    if options.seek_points and rows.columns.image is not None and not native_missing():
        segments = range(len(rows.index.table))
        list(output.track(as_finished(record, segments), "Indexing images", len(segments)))
    return {
        "kind": "parquet",
        "shards": len(rows.files),
        "samples": len(rows),
        "bytes": sum(file.size for file in rows.files),
        "columns": rows.columns.sources,
        "seek_points": recorder.count,
        "index": rows.index.footers.folder,
        "problems": sorted(set(problems)) + recorder.finish(),
    }


def _check_fit_for_folders(options: IndexOptions) -> None:
    if options.publish is not None or not options.seek_points:
        raise ConfigError(
            "There are no shards here, and a folder of images has only seek points, which are kept in the cache; leave "
            "out --publish and --no-seek-points, and set FEEDLINE_CACHE to choose the place."
        )
    if missing := native_missing():
        raise ConfigError(f"Seek points need the native extension, which is not in use ({missing}).")


def _of_folder(reader: Any) -> _Report:
    listing, storage, recorder = reader.listing, Storage(), _SeekPointRecorder(reader.store)

    def record(number: int, stop: threading.Event) -> int | str:
        """Return the file's size, or else what is wrong with it."""
        try:
            if (file := storage.find(listing.paths[number])) is None:
                return f"{listing.paths[number]} is not a file, or leads to none."
            if file.size <= LARGEST_JPEG:
                recorder.points_of(bytes(storage.read(file, 0, file.size)))
        except StorageError as error:
            return str(error)
        return file.size

    size, problems = 0, []
    for _, result in output.track(as_finished(record, range(len(listing))), "Indexing images", len(listing)):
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


class _SeekPointRecorder:
    """Finds seek points, and keeps them in the store. Without a store it returns them."""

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
        """Write out the store, and return what went wrong."""
        if self._store is None or not self.count:
            return []
        self._store.finish()
        return [f"Not all seek points were kept: {self._store.obstacle}."] if self._store.obstacle else []
