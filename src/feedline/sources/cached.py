"""`Cached` keeps the part of a source's work that is the same in every epoch."""

from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

from feedline.errors import ConfigError, whole_number
from feedline.ranks.resources import memory_share
from feedline.sources.adapters import check_dataset, reader_for
from feedline.sources.combining import leaves_of
from feedline.sources.growing import GrowingSource
from feedline.sources.images import EncodedImageReader
from feedline.sources.mixtures import DrawnSource
from feedline.sources.pixel_cache import PixelCache
from feedline.sources.protocol import Reader, Source, filler_of, stored_sample_bytes

_MOST_BYTES = 1 << 44  # A mapping of this size still fits in the address space.


class Cached(Source):
    """`source`, with its images kept in memory as uint8, as they are just before the first random or unknown step.

    The batches are identical. It fills as this rank reads, up to `max_bytes`, and never evicts. Without a limit it
    takes up to half of this rank's share of the free memory.
    """

    def __init__(self, source: Any, *, max_bytes: int | None = None) -> None:
        check_dataset(source)
        if isinstance(source, DrawnSource):
            kind = type(source).__name__
            raise ConfigError(f"Cached({kind}(...)) would fix one epoch's draws; write {kind}(Cached(...)) instead.")
        if isinstance(source, GrowingSource):
            raise ConfigError(
                f"A {type(source).__name__} grows, and in Cached the ranks would not agree on its length; give it to "
                "the loader directly."
            )
        self._source = source
        self._max_bytes = None if max_bytes is None else min(whole_number("max_bytes", max_bytes, 0), _MOST_BYTES)
        # This pairs the readers' cache keys with the images that were kept for them.
        self._kept: tuple[list[Any], PixelCache] | None = None

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Any:
        return self._source[index]

    def __getattr__(self, name: str) -> Any:
        """Pass on the source's `classes`, `targets`, `transform` and so on."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and hasattr(self._source, name):
            setattr(self._source, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Only a worker that is being started shares the memory; any other copy starts empty."""
        return vars(self) | ({} if get_spawning_popen() else {"_kept": None})

    def _sample_bytes(self) -> int | None:
        return stored_sample_bytes(self._source)

    def _reader(self, dtype: torch.dtype | None) -> Reader:
        reader = reader_for(self._source, dtype)
        decoders = [each for each in leaves_of(reader) if isinstance(each, EncodedImageReader) and each.cache_key()]
        if not decoders:
            if not all(filler and filler.in_memory for filler in map(filler_of, leaves_of(reader))):
                reader.warning = reader.warning or (
                    f"Cached keeps nothing of {type(self._source).__name__}, since it cannot tell which of its work is "
                    "random; use it on a folder of images whose transform starts with a step that Feedline knows."
                )
            return reader
        contents = [each.cache_key() for each in decoders]
        if self._kept is None or self._kept[0] != contents:
            slots = sum(len(each.dataset) for each in decoders)
            max_bytes = memory_share() // 2 if self._max_bytes is None else self._max_bytes
            self._kept = contents, PixelCache(slots, max_bytes)
        first_slot = 0
        for each in decoders:
            each.use_cache(self._kept[1], first_slot)
            first_slot += len(each.dataset)
        return reader


def cached_source(cached: Cached) -> Any:
    """Return the dataset that `cached` wraps."""
    return cached._source


def empty_cache(cached: Cached) -> None:
    """Drop the kept images, so that the next pass is as slow as the first."""
    cached._kept = None
