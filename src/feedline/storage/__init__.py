"""Bytes from local files and object stores. Nothing here imports torch, and obstore is imported for the first URL.

    storage = Storage(storage_options, cache_bytes)     # picklable; safe on any thread and after a fork
    objects = storage.expand("s3://bucket/train-{0000..0999}.tar")
    data = storage.read(objects[0], start, stop)        # of that version, or a StorageError
    with storage.open(objects[0]) as file: ...          # seekable and buffered, for scanning
    storage.put(url, data); storage.get(url)            # small files, whole or not at all

Read-ahead. A `Reader` whose samples lie in remote objects sets `is_remote` and answers `spans(indices)` with where
their bytes lie. The loader fetches those ahead of time. `fill`, `shape_of` and `sample` just call `storage.read`, on
the thread that they were called on, for a span or any part of one: it returns what was fetched ahead for the batch,
in a worker process too, and otherwise reads directly. `spans` is called on a background thread, and may be slow.
"""

from feedline.storage.handle import Storage
from feedline.storage.objects import Object, Spans, StorageError, check_path, is_url, shown

__all__ = ["Object", "Spans", "Storage", "StorageError", "check_path", "is_url", "shown"]
