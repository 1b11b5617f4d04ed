"""Reads through torch's `Subset` and `ConcatDataset` to the datasets inside."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.errors import ConfigError
from feedline.sampling.order import Indices
from feedline.sources.opaque import OpaqueReader
from feedline.sources.protocol import Reader, Run, digest
from feedline.storage import ByteRanges


class _Combined(Reader):
    """Maps each of its indices to a sample of one of its parts."""

    def __init__(self, dataset: Any, parts: Sequence[Reader]) -> None:
        super().__init__(dataset)
        self._parts = parts
        layouts = {part.layout for part in parts}
        self.layout = layouts.pop() if len(layouts) == 1 else None
        self.warning = next((part.warning for part in parts if part.warning), None)
        self.is_constant = all(part.is_constant for part in parts)
        self.longest_run = min((part.longest_run for part in parts if part.longest_run), default=None)
        self.in_memory = all(part.in_memory for part in parts)
        self.is_remote = any(part.is_remote for part in parts)
        self.sample_stage = max(part.sample_stage for part in parts)
        tables = [part.pixel_table for part in parts if part.pixel_table is not None]
        if self.layout is not None and len(tables) == len(parts) and all(map(tables[0].equal, tables)):
            self.pixel_table = tables[0]

    def _locate(self, index: int) -> tuple[Reader, int]:
        raise NotImplementedError

    def sample(self, index: int, key: int) -> Any:
        part, inner = self._locate(index)
        return part.sample(inner, key)

    def shape_of(self, index: int, key: int) -> tuple[int, ...]:
        part, inner = self._locate(index)
        return part.shape_of(inner, key)

    def is_gil_bound(self) -> bool:
        return all(part.is_gil_bound() for part in self._parts)

    def leaves(self) -> list[Reader]:
        return [leaf for part in self._parts for leaf in part.leaves()]

    def name(self, index: int) -> str:
        part, inner = self._locate(index)
        return f"{super().name(index)}, which is {part.name(inner)} of the {type(part.dataset).__name__}"

    def signature(self) -> Any:
        return self.fingerprint(), [part.signature() for part in self._parts]

    def explain(self) -> list[str]:
        lines = list(dict.fromkeys(line for part in self._parts for line in part.explain()))
        if self.layout is None and all(part.layout is not None for part in self._parts):
            lines.append("Not native: the parts differ in shape or dtype, so samples are collated one by one.")
        return lines

    def begin_epoch(self) -> None:
        for part in self._parts:
            part.begin_epoch()

    def end_epoch(self) -> None:
        for part in self._parts:
            part.end_epoch()


class Remapped(_Combined):
    """Sample i is the whole's sample `mapping(i)`. `name` tells one mapping from another."""

    def __init__(self, dataset: Any, whole: Reader, mapping: Callable[[Indices], Indices], name: str) -> None:
        super().__init__(dataset, [whole])
        self._whole, self._mapping, self._name = whole, mapping, name
        self.reads_together = whole.reads_together

    def _locate(self, index: int) -> tuple[Reader, int]:
        return self._whole, int(self._mapping(np.array([index]))[0])

    def together(self, indices: list[int]) -> Any:
        return self._whole.together(self._mapping(np.array(indices)).tolist())

    def fill(self, run: Run) -> None:
        self._whole.fill(run._replace(indices=self._mapping(run.indices)))

    def spans(self, indices: Indices) -> list[ByteRanges]:
        return self._whole.spans(self._mapping(indices))

    def fingerprint(self) -> str:
        return "subset:" + digest(self._whole.fingerprint(), self._name)


def subset_reader(dataset: Any, whole: Reader, chosen: Indices) -> Reader:
    name = digest(chosen)
    if not isinstance(whole, OpaqueReader):  # whose keys need not be positions
        size = len(whole.dataset)
        if (outside := chosen[(chosen < -size) | (chosen >= size)]).size:
            raise ConfigError(f"The Subset has index {outside[0]} and its dataset has {size} samples; remove it.")
        chosen = np.where(chosen < 0, chosen + size, chosen)
    return Remapped(dataset, whole, chosen.__getitem__, name)


class ConcatReader(_Combined):
    def __init__(self, dataset: Any, parts: Sequence[Reader]) -> None:
        super().__init__(dataset, parts)
        self._starts = np.array([0, *dataset.cumulative_sizes], np.int64)

    def _locate(self, index: int) -> tuple[Reader, int]:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return self._parts[number], index - int(self._starts[number])

    def fill(self, run: Run) -> None:
        numbers = self._starts.searchsorted(run.indices, "right") - 1
        for number in np.unique(numbers):
            its = numbers == number
            indices = run.indices[its] - self._starts[number]
            self._parts[number].fill(run._replace(rows=run.rows[its], indices=indices, keys=run.keys[its]))

    def spans(self, indices: Indices) -> list[ByteRanges]:
        numbers = self._starts.searchsorted(indices, "right") - 1
        found = []
        for number in np.unique(numbers):
            rows = np.flatnonzero(numbers == number)
            its = self._parts[number].spans(indices[rows] - self._starts[number])
            found += [spans._replace(rows=rows[spans.rows]) for spans in its]
        return found

    def fingerprint(self) -> str:
        return "concat:" + digest(self._starts, *(part.fingerprint() for part in self._parts))
