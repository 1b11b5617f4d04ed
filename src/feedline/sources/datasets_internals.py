"""Reads a Hugging Face `Dataset` as Arrow, without making its rows. This file alone uses that library's internals.

Neither `datasets` nor `pyarrow` is imported until the user's program has made such a dataset.
"""

import hashlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.sampling.order import Indices
from feedline.sources.protocol import digest

_HASHED_BYTES = 1 << 25
_STRETCHES = 64

_fingerprints: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def dataset_class() -> type | None:
    """Return `datasets.Dataset` if it is in use. Many projects have a module of their own called `datasets`."""
    return getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)


def history_of(dataset: Any) -> str:
    """Return the library's own hash of the calls that made the dataset, its transform included."""
    return str(dataset._fingerprint)


def fingerprint_of(dataset: Any) -> str:
    """Hash which rows are chosen, and the contents of the table: all of a small one, and 32 MiB from all over others.

    `history_of` would refuse a resume on the same data, since it changes with the files' times and with the format, and
    is random after a function that cannot be hashed. States hold the result, so it must not change.
    """
    if dataset not in _fingerprints:
        table, hashed, size = dataset.data, hashlib.blake2b(), 0
        names = sorted(table.column_names)
        for start, stop in _spread(table.num_rows):
            rows = table.fast_slice(start, stop - start)
            for part in (part for name in names for part in _contents(rows[name].combine_chunks())):
                hashed.update(part)
                size += len(part)
            if size >= _HASHED_BYTES:
                break
        chosen = _chosen_rows(dataset)
        _fingerprints[dataset] = "datasets:" + digest(*names, hashed.digest(), "" if chosen is None else chosen)
    return _fingerprints[dataset]


def plain_columns(dataset: Any) -> list[str]:
    """Name the columns that a row shows as they are stored. Under `with_transform` there are none."""
    if dataset.format["type"] == "custom":
        return []
    shown = dataset.format["columns"]
    return list(dataset.column_names if shown is None or dataset.format["output_all_columns"] else shown)


def column_numbers(dataset: Any, name: str) -> NDArray[Any] | None:
    """Return each row's number, or the length of its list or text. A column of anything else gives None."""
    import pyarrow as pa
    import pyarrow.compute as pc

    column = dataset.data.column(name)
    if _is_list(column.type):
        column = pc.list_value_length(column)
    elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        column = pc.utf8_length(column)
    elif not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return None
    numbers: NDArray[Any] = column.to_numpy()  # A null becomes NaN.
    chosen = _chosen_rows(dataset)
    return numbers if chosen is None else numbers[chosen]


def is_list_column(dataset: Any, name: str) -> bool:
    return _is_list(dataset.data.schema.field(name).type)


def stored_lists(dataset: Any, index: int, names: list[str]) -> dict[str, Any]:
    """Return these columns of one row. Lists are NumPy arrays over the stored bytes."""
    index = range(len(dataset))[index]  # A Subset may count from the end.
    if dataset._indices is not None:
        index = dataset._indices.fast_slice(index, 1).column(0)[0].as_py()
    row = dataset.data.fast_slice(index, 1)
    cells = {name: row[name][0] for name in names}
    return {
        name: cell.values.to_numpy(zero_copy_only=False) if cell.is_valid and _is_list(cell.type) else cell.as_py()
        for name, cell in cells.items()
    }


def _chosen_rows(dataset: Any) -> Indices | None:
    """Return the rows of the table that `select`, `shuffle` and `filter` have left, or None for all in order."""
    return None if dataset._indices is None else np.asarray(dataset._indices.column(0).to_numpy(), np.int64)


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _spread(rows: int) -> Iterator[tuple[int, int]]:
    """Cut the rows into stretches, and go round them, taking ever more of each until all rows have been taken."""
    stretch, done = max(-(-rows // _STRETCHES), 1), 0
    while done < stretch:
        more = min(4 * done + 1, stretch)
        for first in range(0, rows - done, stretch):
            yield first + done, min(first + more, rows)
        done = more


def _contents(array: Any) -> Iterator[bytes]:
    """Yield an Arrow array's values in a form that does not depend on how they are stored."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if array.null_count:
        yield array.is_null().to_numpy(zero_copy_only=False).tobytes()
        array = array.drop_null()
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        yield from _contents(array.storage)
    elif _is_list(kind):
        yield from _contents(pc.list_value_length(array).cast(pa.int64()))
        yield from _contents(array.flatten())
    elif pa.types.is_struct(kind):
        for field, values in zip(kind, array.flatten(), strict=True):
            # An image or a sound is the same wherever its file lies.
            is_path = field.name == "path" and pa.types.is_string(field.type)
            yield from _contents(pc.replace_substring_regex(values, ".*/", "") if is_path else values)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
        yield array.to_numpy().tobytes()
    elif pa.types.is_temporal(kind):
        yield array.view(pa.int64() if kind.bit_width == 64 else pa.int32()).to_numpy().tobytes()
    else:
        yield b"\0".join(each if isinstance(each, bytes) else str(each).encode() for each in array.to_pylist())
