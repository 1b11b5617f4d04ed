"""Readers that only map indices to other readers, as those of a `Subset` and a `ConcatDataset` do."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.image.seek_cache import ending_epoch
from feedline.sampling.order import Indices
from feedline.sources.protocol import (
    BulkReader,
    Filler,
    LocalFinder,
    RangeFinder,
    Reader,
    Run,
    bulk_reader_of,
    digest,
    filler_of,
    local_finder_of,
    range_finder_of,
)
from feedline.storage import ByteRanges
from feedline.storage.local_prefetch import LocalRead

# A route holds a part's number, which of the given indices fall to that part, and their indices within it.
_Route = tuple[int, Indices | slice, Indices]


class _CombinedReader(Reader):
    """A subclass says only where its indices lead. Whatever the parts can do is then passed along those routes."""

    def __init__(self, dataset: Any, parts: Sequence[Reader]) -> None:
        super().__init__(dataset)
        self.parts = parts
        self.warning = next((part.warning for part in parts if part.warning), None)
        self.sample_stage = max(part.sample_stage for part in parts)

    def routes(self, indices: Indices) -> Iterator[_Route]:
        raise NotImplementedError

    def route(self, index: int) -> tuple[int, int]:
        """Return the number of one sample's part, and the sample's index there."""
        raise NotImplementedError

    def sample(self, index: int, key: int) -> Any:
        number, inner = self.route(index)
        return self.parts[number].sample(inner, key)

    def name(self, index: int) -> str:
        number, inner = self.route(index)
        part = self.parts[number]
        return f"{super().name(index)}, which is {part.name(inner)} of the {type(part.dataset).__name__}"

    def signature(self) -> Any:
        return self.fingerprint(), [part.signature() for part in self.parts]

    def explain(self) -> list[str]:
        lines = list(dict.fromkeys(line for part in self.parts for line in part.explain()))
        if self.filler() is None and all(map(filler_of, self.parts)):
            lines.append("Not native: the parts differ in shape or dtype, so samples are collated one by one.")
        return lines

    def begin_epoch(self, epoch: int) -> None:
        for part in self.parts:
            part.begin_epoch(epoch)

    def end_epoch(self) -> None:
        with ending_epoch():
            for part in self.parts:
                part.end_epoch()

    def filler(self) -> Filler | None:
        fillers = [filler for filler in map(filler_of, self.parts) if filler]
        if len(fillers) < len(self.parts) or any(each.layout != fillers[0].layout for each in fillers):
            return None

        def fill(run: Run) -> None:
            for number, its, indices in self.routes(run.indices):
                fillers[number].fill(run._replace(rows=run.rows[its], indices=indices, keys=run.keys[its]))

        def shape_of(index: int, key: int) -> tuple[int, ...]:
            number, inner = self.route(index)
            return fillers[number].shape_of(inner, key)

        tables = [each.pixel_table for each in fillers if each.pixel_table is not None]
        return Filler(
            fillers[0].layout,
            fill,
            shape_of,
            is_constant=all(each.is_constant for each in fillers),
            in_memory=all(each.in_memory for each in fillers),
            longest_run=min(each.longest_run for each in fillers),
            is_gil_bound=lambda: all(each.is_gil_bound() for each in fillers),
            pixel_table=tables[0] if len(tables) == len(fillers) and all(map(tables[0].equal, tables)) else None,
        )

    def range_finder(self) -> RangeFinder | None:
        finders = [range_finder_of(part) for part in self.parts]

        def find(indices: Indices) -> list[ByteRanges]:
            found, rows = [], np.arange(len(indices))
            for number, its, inner in self.routes(indices):
                if finder := finders[number]:
                    found += [each._replace(rows=rows[its][each.rows]) for each in finder(inner)]
            return found

        return find if any(finders) else None

    def local_finder(self) -> LocalFinder | None:
        finders = [local_finder_of(part) for part in self.parts]

        def find(indices: Indices) -> list[LocalRead]:
            routes = ((finders[number], inner) for number, _, inner in self.routes(indices))
            return [read for finder, inner in routes if finder for read in finder(inner)]

        return find if any(finders) else None


class RemappedReader(_CombinedReader):
    """Sample i is sample `mapping(i)` of `whole`. `name` tells one mapping from another."""

    def __init__(self, dataset: Any, whole: Reader, mapping: Callable[[Indices], Indices], name: str) -> None:
        super().__init__(dataset, [whole])
        self._mapping, self._name = mapping, name

    def routes(self, indices: Indices) -> Iterator[_Route]:
        yield 0, slice(None), self._mapping(indices)

    def route(self, index: int) -> tuple[int, int]:
        return 0, int(self._mapping(np.array([index]))[0])

    def fingerprint(self) -> str:
        return "subset:" + digest(self.parts[0].fingerprint(), self._name)

    def bulk_reader(self) -> BulkReader | None:
        read = bulk_reader_of(self.parts[0])
        return None if read is None else lambda indices: read(self._mapping(np.array(indices)).tolist())


class ConcatReader(_CombinedReader):
    def __init__(self, dataset: Any, parts: Sequence[Reader]) -> None:
        super().__init__(dataset, parts)
        self._starts = np.array([0, *dataset.cumulative_sizes], np.int64)

    def routes(self, indices: Indices) -> Iterator[_Route]:
        numbers = self._starts.searchsorted(indices, "right") - 1
        for number in np.unique(numbers).tolist():
            its = np.flatnonzero(numbers == number)
            yield number, its, indices[its] - self._starts[number]

    def route(self, index: int) -> tuple[int, int]:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return number, index - int(self._starts[number])

    def fingerprint(self) -> str:
        return "concat:" + digest(self._starts, *(part.fingerprint() for part in self.parts))


def leaves_of(reader: Reader) -> list[Reader]:
    """List the readers that do this one's work, which is the reader itself unless it only maps indices."""
    return (
        [leaf for part in reader.parts for leaf in leaves_of(part)] if isinstance(reader, _CombinedReader) else [reader]
    )


def locate(reader: Reader, index: int) -> tuple[Reader, int]:
    """Find the reader that really reads a sample, and the sample's index there."""
    while isinstance(reader, _CombinedReader):
        number, index = reader.route(index)
        reader = reader.parts[number]
    return reader, index
