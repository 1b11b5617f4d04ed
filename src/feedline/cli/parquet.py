"""Opens Parquet files for the commands."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

from feedline.cli import output
from feedline.errors import FeedlineError
from feedline.sources.parquet import FILES, BadParquetFile, NoRows, Parquet, rows_of
from feedline.sources.splits import joined_splits_allowed
from feedline.storage import Storage, StoredObject, shown
from feedline.util.threads import as_finished


def names_parquet(path: str) -> bool:
    """Tell whether a name, a pattern or a folder stands for Parquet files."""
    if shown(path).lower().endswith((".parquet", ".parq", ".pq")):
        return True
    with contextlib.suppress(FeedlineError):
        urls = [] if ".tar" in shown(path)[-8:] else [each.url for each in Storage().expand(path, FILES)]
        return bool(urls) and all(url.endswith(".parquet") for url in urls)
    return False


def open_for_batches(pattern: str) -> Parquet:
    """Beside an image, read only the label, since other columns may not be fit to be stacked."""
    source = Parquet(pattern)
    columns = rows_of(source).columns
    if columns.image_column is None or columns.names is None:
        return source
    return Parquet(pattern, fields=[columns.image_column, *filter(columns.is_label, columns.sources)][:2])


@joined_splits_allowed()
def open_sound_files(pattern: str | Sequence[str]) -> tuple[Parquet | None, list[tuple[str, str]]]:
    """Open the files that agree with the first sound one, and return the URL and the fault of each other."""
    with contextlib.suppress(BadParquetFile):
        return Parquet(pattern), []
    files, first = Storage().expand(pattern, FILES), list[str]()

    def fault_of(file: StoredObject, _: threading.Event | None = None) -> str | None:
        """A lost connection is raised, since it says nothing about the file."""
        try:
            Parquet([*first, file.address])
        except BadParquetFile as error:
            return str(error).removeprefix(file.url).strip().removeprefix("is ")
        except NoRows:
            pass
        return None

    first += next(([file.address] for file in files if fault_of(file) is None), [])
    faults = dict(output.track(as_finished(fault_of, files), "Indexing", len(files)))
    bad = [(file.url, fault) for file in files if (fault := faults[file]) is not None]
    with contextlib.suppress(NoRows):
        return Parquet([file.address for file in files if not faults[file]]) if first else None, bad
    return None, bad


def unstacked(samples: list[Any]) -> list[Any]:
    """Stand in for the user's own collate_fn, which rows of text, lists and nulls would need."""
    return samples
